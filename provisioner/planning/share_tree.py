"""Divides CPUs or GPUs among accounting groups and submitters, by the negotiator's rules.

At each level of the tree, static quotas and floors are filled first. The rest is divided in proportion to
the groups' quotas, or to the inverse of the submitters' priorities. A group without a quota comes last.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from provisioner.accounting import NO_GROUP, Policy, parent_of

Rank = tuple[int, float]


class Node(NamedTuple):
    """A submitter, a group, or the submitters who are directly in a group that has subgroups."""

    name: str
    weight: float
    guaranteed: float = 0
    children: Sequence["Node"] = ()  # none for a submitter

    def rank(self, held: float) -> Rank:
        """Of several nodes with one parent, the lowest is served first."""
        if held < self.guaranteed:
            return 0, held / self.guaranteed
        # With the half, a bad priority also counts for a submitter who holds nothing.
        return (1, (held + 0.5) / self.weight) if self.weight else (2, held)


class Bounds(NamedTuple):
    least: float  # what it holds in places that are not being divided
    most: float  # with all that it asks for


def group_quotas(policy: Policy, pool_cpus: float) -> dict[str, float]:
    """In CPUs, with their subgroups, in a pool of this size."""
    static, fractions = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, group in policy.groups.items():
        (fractions if group.dynamic else static)[parent_of(name)] += group.quota
    quotas = {NO_GROUP: pool_cpus}
    for name, group in sorted(policy.groups.items()):  # a parent before its children
        parent = parent_of(name)
        unit = max(0, quotas[parent] - static[parent]) / max(1, fractions[parent]) if group.dynamic else 1
        quotas[name] = group.quota * unit
    return quotas


def build(policy: Policy, submitters: Iterable[str], pool_cpus: float, *, gpus: bool) -> Node:
    """Quotas and floors are in CPUs. So for GPUs, quotas count only as proportions, and floors not at all."""
    members, subgroups = defaultdict(list), defaultdict[str, set[str]](set)
    for submitter in submitters:
        account, group = policy.account(submitter), policy.group_of(submitter)
        members[group].append(Node(submitter, 1 / account.priority, 0 if gpus else account.floor))
        while group:
            subgroups[parent_of(group)].add(group)
            group = parent_of(group)
    quotas = group_quotas(policy, pool_cpus)
    own_quotas = dict(quotas)
    for name in policy.groups:
        if not (parent_of(name) and policy.oversubscribed):
            own_quotas[parent_of(name)] -= quotas[name]

    def node(name: str) -> Node:
        children = [node(each) for each in sorted(subgroups[name])]
        if children and members[name]:
            children.append(Node(name, max(0, own_quotas[name]), 0, members[name]))
        is_static = bool(name) and not (gpus or policy.groups[name].dynamic)
        return Node(name, quotas[name], quotas[name] * is_static, children or members[name])

    return node(NO_GROUP)


def divide(root: Node, total: float, bounds: Mapping[str, Bounds]) -> dict[str, float]:
    """The share of each submitter in the tree."""
    sums: dict[int, Bounds] = {}

    def add_up(node: Node) -> Bounds:
        parts = [add_up(child) for child in node.children]
        sums[id(node)] = Bounds(*map(sum, zip(*parts, strict=True))) if parts else bounds[node.name]
        return sums[id(node)]

    for child in root.children:
        add_up(child)
    shares, waiting = {}, [(root, total)]
    while waiting:
        node, amount = waiting.pop()
        parts = _among(node.children, [sums[id(child)] for child in node.children], amount)
        for child, part in zip(node.children, parts, strict=True):
            if child.children:
                waiting.append((child, part))
            else:
                shares[child.name] = part
    return shares


def _among(nodes: Sequence[Node], bounds: Sequence[Bounds], total: float) -> Sequence[float]:
    """In the three stages of `Node.rank`. Each has a weight for a node, and a limit."""
    stages: tuple[Callable[[Node], tuple[float, float]], ...] = (
        lambda node: (node.guaranteed, node.guaranteed),
        lambda node: (node.weight, math.inf if node.weight else 0),
        lambda node: (1, math.inf),
    )
    parts = [each.least for each in bounds]
    for weights, limits in (zip(*map(stage, nodes), strict=True) for stage in stages if nodes):
        most = [max(part, min(limit, b.most)) for part, limit, b in zip(parts, limits, bounds, strict=True)]
        if sum(most) > total:
            return _in_proportion(list(zip(weights, parts, most, strict=True)), total)
        parts = most
    return parts


def _in_proportion(nodes: Sequence[tuple[float, float, float]], total: float) -> list[float]:
    """Each has a weight, a least and a most. Finds the multiple of the weights that uses up the total."""
    growing = [(weight, least, most) for weight, least, most in nodes if most > least]
    levels = sorted({each / weight for weight, *ends in growing for each in ends})

    def parts(level: float) -> list[float]:
        return [min(max(least, weight * level), most) for weight, least, most in nodes]

    low, high = 0, len(levels) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if sum(parts(levels[middle])) <= total else (low, middle)
    below, above = (parts(levels[index] if levels else 0) for index in (low, high))
    step = max(0, total - sum(below)) / (sum(above) - sum(below) or math.inf)
    return [first + step * (second - first) for first, second in zip(below, above, strict=True)]
