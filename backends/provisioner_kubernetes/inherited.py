"""The legacy provisioner's pods, which count as pilots during a hand-over."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from provisioner.backend import Flavor, Group, Pilot, Shape
from provisioner_kubernetes import identity
from provisioner_kubernetes.api import Api, Json
from provisioner_kubernetes.cache import Cache
from provisioner_kubernetes.states import from_pod


def legacy_cache(api: Api, app_name: str) -> Cache:
    # Our own pods may have the same labels, if the operator has kept them.
    selector = f"prp-htcondor-portal=wn,k8s-app={app_name},{identity.MANAGED_BY}!={identity.MANAGER}"
    return Cache(api, "pods", selector, from_legacy_pod)


def from_legacy_pod(pod: Json) -> Pilot:
    labels = pod["metadata"]["labels"]
    texts = (labels.get(key, "") for key in ("PodCPUs", "PodMemory", "PodDisk", "PodGPUs"))
    cpus, memory, disk_kib, gpus = (int(text) if text.isdecimal() else 0 for text in texts)
    shape = Shape(cpus, memory, disk_kib // 1024, gpus)
    return replace(from_pod(pod), group=Group("", "", shape), inherited=True)


def in_our_flavors(pilots: Sequence[Pilot], backend: str, flavors: Sequence[Flavor]) -> Iterator[Pilot]:
    """The live pilots. Each gets the first CPU or GPU flavor that it fits, or else the first one."""
    for pilot in pilots:
        if not pilot.ending:
            shape = pilot.group.shape
            same_kind = [flavor for flavor in flavors if bool(flavor.gpus) == bool(shape.gpus)]
            names = [flavor.name for flavor in same_kind if flavor.max.holds(shape)] + [
                flavor.name for flavor in same_kind
            ]
            yield replace(pilot, group=Group(backend, names[0] if names else "inherited", shape))
