"""What a node of an instance type gives to pods, and how many addresses it takes."""

import math
from dataclasses import dataclass

from provisioner.backend import GpuModel
from provisioner_eks.settings import Cni, NodeReserve
from provisioner_kubernetes.api import Json

DEFAULT_DISK_GIB = 20
_VISIBLE_MEMORY = 0.925  # of the nominal size: Karpenter's estimate
_RESOURCES = {"NVIDIA": "nvidia.com/gpu", "AMD": "amd.com/gpu"}
# EC2 does not report these.
_CAPABILITIES = {"K80": 3.7, "M60": 5.2, "V100": 7.0, "T4": 7.5, "T4G": 7.5, "A100": 8.0, "A10G": 8.6}
_CAPABILITIES |= {"L4": 8.9, "L40S": 8.9, "H100": 9.0, "H200": 9.0, "B200": 10.0}
_USABLE_MIB = {"T4": 15360, "T4G": 15360}  # EC2's figure includes what error correction takes


@dataclass(frozen=True)
class Allocatable:
    """What pilots' pods may request of one node."""

    millicores: int
    memory_mib: int
    disk_mib: int
    gpus: int


@dataclass(frozen=True)
class InstanceType:
    name: str
    arch: str  # as Kubernetes spells it
    vcpus: int
    memory_mib: int
    interfaces: int
    addresses_per_interface: int
    gpus: int = 0
    gpu_resource: str = ""
    gpu_name: str = ""
    gpu: GpuModel | None = None
    fractional_gpu: bool = False  # EC2 counts it as 0, and so do both autoscalers

    @classmethod
    def read(cls, found: Json) -> "InstanceType":
        network = found["NetworkInfo"]
        card = (network.get("NetworkCards") or [network])[network.get("DefaultNetworkCardIndex", 0)]
        basics = (
            found["InstanceType"],
            "arm64" if "arm64" in found["ProcessorInfo"]["SupportedArchitectures"] else "amd64",
            found["VCpuInfo"]["DefaultVCpus"],
            found["MemoryInfo"]["SizeInMiB"],
            card["MaximumNetworkInterfaces"],
            network["Ipv4AddressesPerInterface"],
        )
        gpu = (found.get("GpuInfo", {}).get("Gpus") or [{}])[0]
        if not (resource := _RESOURCES.get(gpu.get("Manufacturer", "").upper())):
            return cls(*basics)
        name = gpu["Name"]
        memory = _USABLE_MIB.get(name.upper()) or gpu["MemoryInfo"]["SizeInMiB"]
        # The device's name stays unknown: EC2's is not the driver's.
        model = GpuModel(capability=_CAPABILITIES.get(name.upper()), memory_mib=memory)
        count = gpu.get("Count")
        return cls(*basics, count or gpu.get("LogicalGpuCount", 1), resource, name, model, not count)

    def room(self, disk_gib: int, reserve: NodeReserve, cni: Cni, *, karpenter: bool = False) -> Allocatable:
        """The node's size, minus what the EKS images reserve for the kubelet and for eviction."""
        cores = self.vcpus
        kept_millicores = 60 + 10 * (cores > 1) + 5 * min(2, max(0, cores - 2)) + int(2.5 * max(0, cores - 4))
        # The images reserve memory for a pod on each address, also if a managed group allows fewer pods.
        most_pods = self.interfaces * (self.addresses_per_interface - 1) + 2
        if cni.enable_prefix_delegation:  # some then reserve it for the raised limit
            most_pods = max(most_pods, 110 if cores < 30 else 250)
        memory = self.memory_mib - 64 * (karpenter and self.arch == "arm64")
        return Allocatable(
            cores * 1000 - kept_millicores - round(reserve.cpus * 1000),
            int(memory * _VISIBLE_MEMORY) - (255 + 11 * most_pods) - 100 - reserve.memory,
            int(disk_gib * 1024 * 0.9) - 1024 - reserve.disk,
            self.gpus,
        )

    def addresses(self, cni: Cni) -> int:
        """How many subnet addresses a node takes when it is full of the smallest pilots."""
        pods = (self.gpus or self.vcpus) + 1  # and the device plug-in
        slots = max(1, self.addresses_per_interface - 1)
        by_target = cni.warm_ip_target or cni.minimum_ip_target
        wanted = max(cni.minimum_ip_target, pods + cni.warm_ip_target)
        if cni.enable_prefix_delegation:
            prefixes = math.ceil(wanted / 16) + (0 if by_target else cni.warm_prefix_target)
            return 16 * prefixes + math.ceil(prefixes / slots)
        if by_target:
            secondary = min(self.interfaces * slots, wanted)
            return secondary + math.ceil(secondary / slots)
        interfaces = min(self.interfaces, math.ceil(pods / slots) + cni.warm_eni_target)
        return interfaces * self.addresses_per_interface
