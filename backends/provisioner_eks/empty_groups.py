"""Checks that Cluster Autoscaler will add a pilot's node to an empty node group.

It predicts the node from the group's first instance type and first zone, its labels, and tags.
"""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction

from provisioner.backend import Finding, Shape
from provisioner_eks.flavors import TYPE_LABEL, allows, known_labels
from provisioner_eks.fleet import NodeGroup
from provisioner_kubernetes.pod_flavors import PodFlavor, requirements
from provisioner_kubernetes.pod_settings import tolerated
from provisioner_kubernetes.quantities import amount

_TAG = "k8s.io/cluster-autoscaler/node-template/"
_ACCELERATOR = "k8s.amazonaws.com/accelerator"
_ZONE, _REGION = "topology.kubernetes.io/zone", "topology.kubernetes.io/region"
_DISK = "ephemeral-storage"


def findings(pod_flavor: PodFlavor, group: NodeGroup) -> Iterator[Finding]:
    labels = _labels(group)
    yield _scaling(pod_flavor, group, labels)
    if pod_flavor.gpu_resource and _ACCELERATOR not in labels:
        problem = "Cluster Autoscaler may add a second node while the first one's GPUs are not yet registered"
        remedy = f"give node group {group.name} the label {_ACCELERATOR}, with the GPU's name as its value"
        yield Finding(f"GPU label of flavor {pod_flavor.flavor.name}", problem, remedy, warning=True)


def _scaling(pod_flavor: PodFlavor, group: NodeGroup, labels: dict[str, str]) -> Finding:
    flavor = pod_flavor.flavor
    subject = f"scaling flavor {flavor.name} from zero"
    if group.min_size:
        return Finding(subject)
    if group.scaling_tags is None:
        problem = f"it is not checked, because the Auto Scaling group of {group.name} cannot be read"
        return Finding(subject, problem, "grant the service deploy/eks-iam-policy.json", warning=True)
    blocks_all = list(_other_remedies(pod_flavor, group, labels))
    label_tags = [
        f"{_TAG}label/{rule.key}={next(iter(rule.values), 'VALUE')}"
        for rule in requirements(pod_flavor.pod)
        if rule.key not in (TYPE_LABEL, _ZONE, _REGION) and not allows(labels, rule)
    ]
    remedies = blocks_all
    if tags := [*_resource_tags(pod_flavor, group, flavor.max), *label_tags]:
        # The node group's own tag for a resource hides that of its Auto Scaling group.
        own = [tag for tag in tags if tag not in label_tags and tag.partition("=")[0] in group.tags]
        places = {"its Auto Scaling group": [tag for tag in tags if tag not in own], "the node group": own}
        remedies = [
            *blocks_all,
            *(f"tag {what} with {', '.join(some)}" for what, some in places.items() if some),
        ]
    if not remedies:
        return Finding(subject)
    smallest = flavor.shapes or [Shape(1, 1, 1, 1)]
    some_fit = not (
        blocks_all or label_tags or all(_resource_tags(pod_flavor, group, each) for each in smallest)
    )
    pilot = "the largest pilots" if some_fit else "a pilot"
    problem = f"Cluster Autoscaler will not add a node for {pilot} while node group {group.name} is empty"
    return Finding(subject, problem, "; ".join(remedies), warning=some_fit or group.size > 0)


def _tagged(tags: Mapping[str, str] | None, kind: str) -> dict[str, str]:
    prefix = f"{_TAG}{kind}/"
    return {key.removeprefix(prefix): text for key, text in (tags or {}).items() if key.startswith(prefix)}


def _labels(group: NodeGroup) -> dict[str, str]:
    """A label's tag counts only on the Auto Scaling group."""
    labels = known_labels(group) | {TYPE_LABEL: group.types[0].name}
    if group.zones:
        labels |= {_ZONE: group.zones[0], _REGION: group.zones[0][:-1]}
    return labels | _tagged(group.scaling_tags, "label") | dict(group.labels)


def _other_remedies(pod_flavor: PodFlavor, group: NodeGroup, labels: dict[str, str]) -> Iterator[str]:
    for rule in requirements(pod_flavor.pod):
        if rule.key in (TYPE_LABEL, _ZONE, _REGION) and not allows(labels, rule):
            yield (
                f"it expects {rule.key}={labels.get(rule.key)}, so do not select by that label,"
                " or use a node group of one zone and one instance type"
            )
    tolerations = [each.manifest() for each in pod_flavor.pod.tolerations]
    for key, text in _tagged(group.scaling_tags, "taint").items():
        value, _, effect = text.partition(":")
        taint = {"key": key, "value": value, "effect": effect}
        if effect in ("NoSchedule", "NoExecute") and not tolerated(taint, tolerations):
            yield f"tolerate the taint {key}, or remove the tag {_TAG}taint/{key}"


def _resource_tags(pod_flavor: PodFlavor, group: NodeGroup, shape: Shape) -> list[str]:
    """The tags that a pilot of this shape lacks. One that is no quantity counts as absent."""
    pod, first = pod_flavor.pod, group.types[0]
    has = {"nvidia.com/gpu": Fraction(0 if first.fractional_gpu else first.gpus)}
    for tags in (group.scaling_tags, group.tags):
        has |= {
            name: amount(text)
            for name, text in _tagged(tags, "resources").items()
            if amount(text) or text == "0"
        }
    disk_mib = shape.disk_mib + pod.disk_headroom
    needs = {_DISK: f"{disk_mib}Mi", **pod.resources}
    if pod_flavor.gpu_resource:
        needs[pod_flavor.gpu_resource] = str(shape.gpus)
    advised = needs | {_DISK: f"{max(int(group.disk_gib * 0.9) - 1, math.ceil(disk_mib / 1024))}Gi"}
    return [
        f"{_TAG}resources/{name}={advised[name]}" for name in needs if has.get(name, 0) < amount(needs[name])
    ]
