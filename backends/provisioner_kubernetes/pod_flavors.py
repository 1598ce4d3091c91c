"""A flavor, with the settings that put its pods on the right nodes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from provisioner.backend import Flavor
from provisioner.expressions import literal
from provisioner_kubernetes.pod_settings import PodSettings, Requirement

ARCH_LABEL = "kubernetes.io/arch"
_ARCH = {"amd64": "X86_64", "arm64": "aarch64", "ppc64le": "ppc64le"}


@dataclass(frozen=True)
class PodFlavor:
    flavor: Flavor
    pod: PodSettings
    gpu_resource: str = ""
    gpu_label: str = ""  # the node label that names the GPU model
    gpu_values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # model id -> its values
    unlabelled: bool = False  # nodes without that label are accepted too


def model_label(resource: str, pod: PodSettings) -> str:
    if pod.gpu_label:
        return pod.gpu_label
    if resource.startswith("amd.com/"):
        return "amd.com/gpu.product-name"
    return resource.removesuffix(".shared") + ".product" if resource.startswith("nvidia.com/") else ""


def requirements(pod: PodSettings) -> list[Requirement]:
    selector = (Requirement(key=key, values=[value]) for key, value in pod.node_selector.items())
    return [*selector, *pod.node_affinity]


def with_arch(flavor: Flavor, architectures: set[str]) -> Flavor:
    if len(architectures) != 1 or not (arch := _ARCH.get(next(iter(architectures)))):
        return flavor
    return replace(flavor, attributes={**flavor.attributes, "Arch": literal(arch)})


def make_pod_flavor(flavor: Flavor, pod: PodSettings, gpu_resource: str = "") -> PodFlavor:
    """Uses only the settings, not the nodes."""
    rules = requirements(pod)
    allowed = [set(rule.values) for rule in rules if rule.key == ARCH_LABEL and rule.operator == "In"]
    flavor = with_arch(flavor, set.intersection(*allowed) if allowed else set())
    label = model_label(gpu_resource, pod)
    names = [model.id for model in flavor.gpus if model.id]
    only_one = len(names) == 1
    # If the settings already select nodes by this label, a single model needs no further rule.
    if not label or not names or (only_one and any(rule.key == label for rule in rules)):
        return PodFlavor(flavor, pod, gpu_resource)
    values = {name: _label_values(name, gpu_resource, pod) for name in names}
    return PodFlavor(flavor, pod, gpu_resource, label, values, unlabelled=only_one and not pod.gpu_label)


def _label_values(name: str, resource: str, pod: PodSettings) -> tuple[str, ...]:
    if name in pod.gpu_label_values:
        return (pod.gpu_label_values[name],)
    amd = resource.startswith("amd.com/")
    value = re.sub(r"[^\w.-]", "", name.replace(" ", "_" if amd else "-"), flags=re.ASCII)
    return (value, f"{value}-SHARED") if resource.startswith("nvidia.com/") else (value,)
