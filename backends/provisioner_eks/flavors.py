"""Turns node groups, and the instance types that Karpenter may start, into flavors."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from provisioner.backend import Flavor, GpuModel, Shape
from provisioner_eks.fleet import GROUP_LABEL, Fleet, NodeGroup
from provisioner_eks.instances import DEFAULT_DISK_GIB, Allocatable, InstanceType
from provisioner_eks.settings import EksFlavor, EksSettings
from provisioner_kubernetes.discovery import Node
from provisioner_kubernetes.pod_flavors import ARCH_LABEL, PodFlavor, requirements, with_arch
from provisioner_kubernetes.pod_settings import PodSettings, Requirement, Toleration

TYPE_LABEL = "node.kubernetes.io/instance-type"


@dataclass(frozen=True)
class Placement:
    """A flavor, and the nodes that run it."""

    pod_flavor: PodFlavor
    room: Allocatable
    group: NodeGroup | None = None


class UnusableFlavor(Exception):
    """The message says why the flavor cannot be used."""


def placements(backend: str, settings: EksSettings, fleet: Fleet) -> tuple[list[Placement], dict[str, str]]:
    """The usable flavors, in the order to try them, and the reason for each one that is left out."""
    found, left_out = [], {}
    for name, table, group in _wanted(settings, fleet):
        try:
            if group:
                found.append(_of_group(backend, name, table, group, settings, fleet))
            else:
                found.append(_of_types(backend, name, table, settings, fleet))
        except UnusableFlavor as error:
            left_out[name] = str(error)

    def order(each: Placement) -> tuple[object, ...]:
        group = each.group
        unwanted = bool(group and settings.prefer and group.capacity != settings.prefer)
        return unwanted, not (group and group.warm), each.room.gpus, each.room.millicores

    ranked = [
        replace(each, pod_flavor=replace(each.pod_flavor, flavor=replace(each.pod_flavor.flavor, rank=rank)))
        for rank, each in enumerate(sorted(found, key=order))
    ]
    return ranked, left_out


def _wanted(settings: EksSettings, fleet: Fleet) -> Iterator[tuple[str, EksFlavor, str]]:
    """Each flavor's name, table and node group. Flavors that need no data from AWS are left out."""
    groups = dict.fromkeys([*fleet.groups, *fleet.unusable, *(settings.node_groups or ())])
    taken = set(settings.flavors)
    for name, table in settings.flavors.items():
        if table.instance_types:
            yield name, table, ""
        elif table.node_group or name in groups:
            taken.add(table.node_group or name)
            yield name, table, table.node_group or name
    yield from ((name, EksFlavor(), name) for name in groups if name not in taken)


def known_labels(group: NodeGroup) -> dict[str, str]:
    """The labels that every node of the group will have."""
    labels = {**group.labels, "kubernetes.io/os": "linux", ARCH_LABEL: group.types[0].arch}
    return labels | ({TYPE_LABEL: group.types[0].name} if len(group.types) == 1 else {})


def allows(labels: dict[str, str], rule: Requirement) -> bool:
    return Node(labels, {}).admits(PodSettings(node_affinity=[rule]))


def _of_group(
    backend: str, name: str, table: EksFlavor, group_name: str, settings: EksSettings, fleet: Fleet
) -> Placement:
    if not (group := fleet.groups.get(group_name)):
        why = fleet.unusable.get(group_name, "the cluster has no managed node group of that name")
        raise UnusableFlavor(f"node group {group_name} cannot be used: {why}")
    pod, labels = settings.pod_settings(table), known_labels(group)
    for rule in requirements(pod):
        if rule.key in labels and not allows(labels, rule):
            raise UnusableFlavor(f"the settings exclude its nodes, which have {rule.key}={labels[rule.key]}")
    # Other taints may reserve the group for somebody else. Tolerate them only if the settings name it.
    named = name in settings.flavors or name in (settings.node_groups or ())
    resource = table.gpu[0].resource if table.gpu else group.types[0].gpu_resource
    tolerations = [
        Toleration(key=taint["key"], effect=taint["effect"])
        for taint in group.taints
        if named or taint["key"] == resource
    ]
    pod = pod.pod_settings(PodSettings(node_selector={GROUP_LABEL: group.name}, tolerations=tolerations))
    for taint in group.taints:
        if not Node({}, {}, [taint]).admits(PodSettings(tolerations=pod.tolerations)):
            raise UnusableFlavor(
                f"its nodes have the taint {taint['key']}; to use them, list it in `node_groups`"
            )
    # The group picks the type, so a pilot must fit every one.
    rooms = [astuple(each.room(group.disk_gib, settings.node_reserve, settings.cni)) for each in group.types]
    room = Allocatable(*map(min, zip(*rooms, strict=True)))
    note = f"node group {group.name}: {_kinds(group.types)}, {group.capacity}"
    note += f", {group.size} of at most {group.max_size} nodes"
    note += ", no warm pool" if group.warm is None else f", {group.warm} warm"
    flavor = Flavor(backend, name, _largest(room, min(each.vcpus for each in group.types), pod), note=note)
    return Placement(_pod_flavor(flavor, table, pod, group.types), room, group)


def _of_types(backend: str, name: str, table: EksFlavor, settings: EksSettings, fleet: Fleet) -> Placement:
    if unknown := [each for each in table.instance_types if each not in fleet.types]:
        raise UnusableFlavor(f"{settings.region} has no instance type {unknown[0]}; correct `instance_types`")
    types = [fleet.types[each] for each in table.instance_types if not fleet.types[each].fractional_gpu]
    if not types:
        raise UnusableFlavor(
            f"{table.instance_types[0]} has only a part of a GPU, which Karpenter counts as none;"
            " use other `instance_types`, or a node group"
        )
    own = PodSettings(
        node_affinity=[Requirement(key=TYPE_LABEL, values=[each.name for each in types])],
        tolerations=[Toleration(key=key, effect="NoSchedule") for key in {types[0].gpu_resource} if key],
    )
    pod = settings.pod_settings(table).pod_settings(own)
    # Karpenter picks a type that holds the pod. Its disk is set where we cannot read it.
    best = max(types, key=lambda each: (each.gpus, each.vcpus, each.memory_mib))
    room = best.room(DEFAULT_DISK_GIB, settings.node_reserve, settings.cni, karpenter=True)
    if "disk" in table.max.model_fields_set or table.shapes:
        most = max(shape.disk for shape in table.shapes or [table.max])
        room = replace(room, disk_mib=most + pod.disk_headroom)
    flavor = Flavor(backend, name, _largest(room, best.vcpus, pod), note=_kinds(types))
    return Placement(_pod_flavor(flavor, table, pod, types), room)


def _kinds(types: Sequence[InstanceType]) -> str:
    return " or ".join(
        f"{each.name} ({each.gpus} {each.gpu_name})" if each.gpus else each.name for each in types
    )


def _largest(room: Allocatable, vcpus: int, pod: PodSettings) -> Shape:
    cpus = min(vcpus, int(room.millicores / 1000 / pod.cpu_request_fraction))
    shape = Shape(cpus, room.memory_mib - pod.memory_headroom, room.disk_mib - pod.disk_headroom, room.gpus)
    if min(shape[:3]) < 1:
        raise UnusableFlavor(
            "`node_reserve` and the headrooms leave nothing of its nodes; use larger nodes or disks"
        )
    return shape


def _pod_flavor(
    flavor: Flavor, table: EksFlavor, pod: PodSettings, types: Sequence[InstanceType]
) -> PodFlavor:
    """What the nodes allow, narrowed by what the flavor's table states."""
    if len({each.gpu_resource for each in types}) > 1:
        raise UnusableFlavor("its instance types do not all have GPUs of one vendor; split them")
    gpu = bool(flavor.max.gpus)
    if len(table.gpu) > 1:
        raise UnusableFlavor(
            "its nodes decide the GPU model, so `gpu` cannot be a list; make a flavor for each"
        )
    if table.gpu and not gpu:
        raise UnusableFlavor("it has a `gpu`, but its nodes have none; remove the key, or use other nodes")
    stated = [key in table.max.model_fields_set for key in ("cpus", "memory", "disk", "gpus")]
    parts = zip(flavor.max, table.max.shape(gpu=gpu), stated, strict=True)
    largest = Shape(*(min(most, cap) if is_stated else most for most, cap, is_stated in parts))
    shapes = tuple(shape.shape(gpu=gpu) for shape in table.shapes)
    spares = [each.shape.shape(gpu=gpu) for each in table.spares if each.shape]
    if too_large := [shape for shape in (*shapes, *spares) if not flavor.max.holds(shape)]:
        raise UnusableFlavor(f"no node holds its shape ({too_large[0]}); the most is {flavor.max}")
    if shapes:
        largest = Shape(*map(max, zip(*shapes, strict=True)))
    flavor = replace(flavor, max=largest, shapes=shapes, gpus=(_model(table, types),) if gpu else ())
    resource = table.gpu[0].resource if table.gpu else types[0].gpu_resource
    return PodFlavor(with_arch(flavor, {each.arch for each in types}), pod, resource)


def _model(table: EksFlavor, types: Sequence[InstanceType]) -> GpuModel:
    """What every node's GPU is sure to have. It needs no node label, which an empty group would lack."""
    models = [each.gpu for each in types if each.gpu]
    stated = table.gpu[0].gpu_model() if table.gpu else GpuModel()
    return replace(
        stated,
        capability=stated.capability or min(model.capability or 0 for model in models) or None,
        memory_mib=stated.memory_mib or min(model.memory_mib or 0 for model in models) or None,
    )
