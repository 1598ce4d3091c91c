"""Flavors and largest shapes from the nodes' labels and allocatable resources."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from provisioner.backend import Flavor, FlavorSettings, GpuModel, Shape
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.pod_flavors import ARCH_LABEL, PodFlavor, model_label, requirements, with_arch
from provisioner_kubernetes.pod_settings import PodSettings, Requirement, tolerated
from provisioner_kubernetes.quantities import MIB, amount

_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-.+?)(\.shared)?|amd\.com/(gpu|[a-z]px_nps\d)")


@dataclass(frozen=True)
class Node:
    labels: Mapping[str, str]
    allocatable: Mapping[str, str]
    taints: Sequence[Json] = ()

    @classmethod
    def read(cls, node: Json) -> "Node":
        allocatable = (node.get("status") or {}).get("allocatable") or {}
        return cls(node["metadata"].get("labels") or {}, allocatable, node["spec"].get("taints") or ())

    def has(self, resource: str) -> int:
        return int(amount(self.allocatable.get(resource, "0")))

    def admits(self, pod: PodSettings, gpu_resource: str = "") -> bool:
        tolerations = [toleration.manifest() for toleration in pod.tolerations]
        return (
            all(_holds(rule, self.labels.get(rule.key)) for rule in requirements(pod))
            and all(tolerated(taint, tolerations) for taint in self.taints)
            and all(self.has(resource) for resource in [*pod.resources, gpu_resource] if resource)
        )

    def largest(self, pod: PodSettings, gpu_resource: str = "") -> Shape:
        gpus = self.has(gpu_resource)
        sharing = self.labels.get(gpu_resource.removesuffix(".shared") + ".sharing-strategy", "none")
        product = self.labels.get(model_label(gpu_resource, pod), "")
        if gpu_resource.endswith(".shared") or product.endswith("-SHARED") or sharing != "none":
            gpus = min(gpus, 1)  # two shares are not two GPUs
        memory, disk = self.has("memory") // MIB, self.has("ephemeral-storage") // MIB
        return Shape(
            self.has("cpu"), max(0, memory - pod.memory_headroom), max(0, disk - pod.disk_headroom), gpus
        )

    def gpu_model(self, resource: str, label: str) -> GpuModel:
        def number(key: str) -> int | None:
            text = self.labels.get(key, "").removesuffix("G")
            return int(text) if text.isdecimal() else None

        # The device's name stays unknown: in the label, spaces have become dashes.
        model = GpuModel(self.labels.get(label, ""))
        if resource.startswith("amd.com/"):
            whole = number("amd.com/gpu.vram") if resource == "amd.com/gpu" else None
            return replace(model, memory_mib=whole and whole * 1024)
        major, minor = (number(f"nvidia.com/gpu.compute.{part}") for part in ("major", "minor"))
        cuda, cuda_minor = (
            number(f"nvidia.com/cuda.runtime-version.{part}") or number(f"nvidia.com/cuda.runtime.{part}")
            for part in ("major", "minor")
        )
        return replace(
            model,
            capability=float(f"{major}.{minor or 0}") if major else None,
            memory_mib=number(resource.removesuffix(".shared") + ".memory"),
            runtime=cuda and cuda * 1000 + (cuda_minor or 0) * 10,
        )


def _holds(rule: Requirement, value: str | None) -> bool:
    if rule.operator in ("Gt", "Lt"):
        sign = 1 if rule.operator == "Gt" else -1
        return value is not None and value.isdecimal() and sign * (int(value) - int(rule.values[0])) > 0
    found = value in rule.values if rule.values else value is not None
    return found == (rule.operator in ("In", "Exists"))


def _serves(pod_flavor: PodFlavor, node: Node) -> bool:
    if not node.admits(pod_flavor.pod, pod_flavor.gpu_resource):
        return False
    value = node.labels.get(pod_flavor.gpu_label)
    listed = any(value in values for values in pod_flavor.gpu_values.values())
    return listed or not pod_flavor.gpu_values or (value is None and pod_flavor.unlabelled)


def discover(
    backend: str,
    pod: PodSettings,
    configured: Sequence[PodFlavor],
    tables: Mapping[str, FlavorSettings],
    nodes: Sequence[Node],
) -> tuple[list[PodFlavor], list[str]]:
    """The configured flavors, sized to their nodes. Then one flavor for each GPU model that they lack."""
    pod_flavors, warnings = [], []
    for pod_flavor in configured:
        if own := [node for node in nodes if _serves(pod_flavor, node)]:
            pod_flavor = _fitted(pod_flavor, own, tables.get(pod_flavor.flavor.name) or FlavorSettings())
        else:
            warnings.append(
                f"no node suits flavor {pod_flavor.flavor.name} now; its settings are used as they are"
            )
        pod_flavors.append(pod_flavor)
    found = sorted(_unlisted(backend, pod, configured, nodes), key=_size)
    for rank, pod_flavor in enumerate(found, 1):
        name = pod_flavor.flavor.name
        if any(name == other.flavor.name for other in pod_flavors):
            name = f"{name[:59]}-{rank}"
        pod_flavors.append(replace(pod_flavor, flavor=replace(pod_flavor.flavor, name=name, rank=rank)))
    return pod_flavors, warnings


def _size(pod_flavor: PodFlavor) -> tuple[float, str]:
    return pod_flavor.flavor.gpus[0].memory_mib or float("inf"), pod_flavor.flavor.name


def _fitted(pod_flavor: PodFlavor, nodes: Sequence[Node], table: FlavorSettings) -> PodFlavor:
    flavor, resource = pod_flavor.flavor, pod_flavor.gpu_resource
    shapes = [node.largest(pod_flavor.pod, resource) for node in nodes]
    if not flavor.shapes:
        # The maximum of each resource over all nodes. One node's shape would exclude jobs that fit another.
        most = map(max, zip(*shapes, strict=True))
        stated = [key in table.max.model_fields_set for key in ("cpus", "memory", "disk", "gpus")]
        parts = zip(most, flavor.max, stated, strict=True)
        flavor = replace(flavor, max=Shape(*(min(a, b) if cap else a or b for a, b, cap in parts)))
    flavor = with_arch(flavor, {node.labels.get(ARCH_LABEL, "") for node in nodes})
    if flavor.gpus != (GpuModel(),):
        return replace(pod_flavor, flavor=flavor)
    label = model_label(resource, pod_flavor.pod)
    models: dict[str, GpuModel] = {}
    for model in (node.gpu_model(resource, label) for node in nodes):
        # Drivers differ from node to node, and one suitable node is enough.
        models[model.id] = max(models.get(model.id, model), model, key=lambda each: each.runtime or 0)
    if "" in models:  # an unlabelled node may have any GPU
        return replace(pod_flavor, flavor=flavor)
    flavor = replace(flavor, gpus=tuple(models[key] for key in sorted(models)))
    return replace(pod_flavor, flavor=flavor, gpu_label=label, gpu_values={key: (key,) for key in models})


def _unlisted(
    backend: str, pod: PodSettings, configured: Sequence[PodFlavor], nodes: Sequence[Node]
) -> Iterator[PodFlavor]:
    kinds: dict[tuple[str, str], list[Node]] = {}
    for node in nodes:
        for resource in filter(_GPU_RESOURCE.fullmatch, node.allocatable):
            product = node.labels.get(model_label(resource, pod), "")
            listed = any(
                pod_flavor.gpu_resource == resource and _serves(pod_flavor, node) for pod_flavor in configured
            )
            if node.admits(pod, resource) and not listed and not product.endswith("-INVALID"):
                kinds.setdefault((resource, product), []).append(node)
    for (resource, product), own in kinds.items():
        words = re.findall(r"[a-z0-9.]+", (product or resource.replace(".com", "")).lower())
        name = "-".join(words)[:63].strip("-.")
        flavor = Flavor(
            backend, name, FlavorSettings().max.shape(gpu=True), gpus=(GpuModel(),), note="discovered"
        )
        yield _fitted(PodFlavor(flavor, pod, resource), own, FlavorSettings())
