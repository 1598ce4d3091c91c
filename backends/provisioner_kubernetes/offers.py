"""A flavor together with what its pods need in order to land on the right nodes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from provisioner.backend import Flavor
from provisioner.expressions import literal
from provisioner_kubernetes.pod_settings import PodSettings, Requirement

ARCH_LABEL = "kubernetes.io/arch"
_ARCH = {"amd64": "X86_64", "arm64": "aarch64", "ppc64le": "ppc64le"}


@dataclass(frozen=True)
class Offer:
    flavor: Flavor
    pod: PodSettings
    gpu_resource: str = ""
    gpu_label: str = ""  # the node label that tells the flavor's models apart
    gpu_values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # model id -> its values
    unlabelled: bool = False  # nodes without that label will do too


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


def make_offer(flavor: Flavor, pod: PodSettings, gpu_resource: str = "") -> Offer:
    """From the settings alone."""
    rules = requirements(pod)
    allowed = [set(rule.values) for rule in rules if rule.key == ARCH_LABEL and rule.operator == "In"]
    flavor = with_arch(flavor, set.intersection(*allowed) if allowed else set())
    label = model_label(gpu_resource, pod)
    names = [model.id for model in flavor.gpus if model.id]
    only_one = len(names) == 1
    # An operator who selects by the label has already said where the one model is.
    if not label or not names or (only_one and any(rule.key == label for rule in rules)):
        return Offer(flavor, pod, gpu_resource)
    values = {name: _label_values(name, gpu_resource, pod) for name in names}
    return Offer(flavor, pod, gpu_resource, label, values, unlabelled=only_one and not pod.gpu_label)


def _label_values(name: str, resource: str, pod: PodSettings) -> tuple[str, ...]:
    if name in pod.gpu_label_values:
        return (pod.gpu_label_values[name],)
    amd = resource.startswith("amd.com/")
    value = re.sub(r"[^\w.-]", "", name.replace(" ", "_" if amd else "-"), flags=re.ASCII)
    return (value, f"{value}-SHARED") if resource.startswith("nvidia.com/") else (value,)
