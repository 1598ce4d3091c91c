"""How far the node groups can grow. Other people's pods are not seen, so these limits may be too high."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from provisioner.backend import Ceiling
from provisioner_eks.flavors import Placement
from provisioner_eks.fleet import NodeGroup
from provisioner_eks.settings import EksSettings

GROUP_MAX, NO_ADDRESSES = "node_group_max", "subnet_addresses"


@dataclass(frozen=True)
class _Nodes:
    """A node group, and the most that pilots can use of one node."""

    group: NodeGroup
    flavors: frozenset[str]
    each: Mapping[str, int]  # by the fields of a ceiling
    addresses: int


def ceilings(
    placements: Sequence[Placement], free: Mapping[str, int], settings: EksSettings
) -> list[Ceiling]:
    """If two ceilings are both reached, the later one gives the reason."""
    groups = list(_nodes(placements, settings))
    found = []
    for nodes in groups:
        most = nodes.group.max_size
        detail = f"node group {nodes.group.name} may have {most} nodes; raise its maximum size"
        found.append(
            Ceiling(GROUP_MAX, detail, nodes.flavors, **{k: most * n for k, n in nodes.each.items()})
        )
    watched = [nodes for nodes in groups if nodes.group.subnets and nodes.group.subnets <= free.keys()]
    # Each group alone, then those that use the same subnets together.
    sharing = [[nodes] for nodes in watched]
    for subnets in dict.fromkeys(nodes.group.subnets for nodes in watched):
        sharing.append([nodes for nodes in watched if nodes.group.subnets <= subnets])
    return list(dict.fromkeys([*found, *filter(None, (_of_subnets(some, free) for some in sharing))]))


def _nodes(placements: Sequence[Placement], settings: EksSettings) -> Iterator[_Nodes]:
    users = defaultdict(list)
    for placement in placements:
        if placement.group:
            users[placement.group.name].append((placement.group, placement.pod_flavor))
    for pairs in users.values():
        group, pod_flavors = pairs[0][0], [pod_flavor for _, pod_flavor in pairs]
        rooms = [each.room(group.disk_gib, settings.node_reserve, settings.cni) for each in group.types]
        fraction = min(pod_flavor.pod.cpu_request_fraction for pod_flavor in pod_flavors)
        each = {
            "cpus": int(max(room.millicores for room in rooms) / 1000 / fraction),
            "memory_mib": max(room.memory_mib for room in rooms),
        }
        # A GPU that is shared or split counts as many, and only its node knows how many.
        if all(pod_flavor.gpu_resource == group.types[0].gpu_resource for pod_flavor in pod_flavors):
            each["gpus"] = max(room.gpus for room in rooms)
        addresses = max(kind.addresses(settings.cni) for kind in group.types)
        yield _Nodes(group, frozenset(pod_flavor.flavor.name for pod_flavor in pod_flavors), each, addresses)


def _of_subnets(sharing: Sequence[_Nodes], free: Mapping[str, int]) -> Ceiling | None:
    subnets = sorted({subnet for nodes in sharing for subnet in nodes.group.subnets})
    smallest = min(nodes.addresses for nodes in sharing)
    more = sum(free[subnet] // smallest for subnet in subnets)  # a node is in one subnet
    if more >= sum(max(0, nodes.group.max_size - nodes.group.size) for nodes in sharing):
        return None
    limits = {
        key: sum(nodes.group.size * nodes.each[key] for nodes in sharing)
        + more * max(nodes.each[key] for nodes in sharing)
        for key in ("cpus", "memory_mib", "gpus")
        if all(key in nodes.each for nodes in sharing)
    }
    detail = (
        f"{sum(free[subnet] for subnet in subnets)} addresses are free in {', '.join(subnets)},"
        f" and a node takes {smallest}; add a subnet, or lower the CNI's warm targets and set `cni`"
    )
    return Ceiling(NO_ADDRESSES, detail, frozenset().union(*(nodes.flavors for nodes in sharing)), **limits)
