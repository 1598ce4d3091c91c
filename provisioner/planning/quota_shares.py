"""Each submitter's share of a full quota."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from provisioner.model import Group, Resource
from provisioner.planning import holdings, share_tree
from provisioner.planning.allocator import Shortage
from provisioner.planning.limits import Limit, Scope
from provisioner.planning.results import Grant
from provisioner.planning.share_tree import Bounds
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.state.pilots import ActivePilot

ROUNDING = 1e-6


class Contest(NamedTuple):
    """The submitters who hold or want a part of one quota, in its CPUs or in its GPUs."""

    quota: Limit
    gpus: bool
    shortages: Sequence[Shortage]  # in fair order
    held: Mapping[str, int]  # in the whole pool, with the pilots that this plan grants
    shares: Mapping[str, float]
    waiting: frozenset[str]

    def covers(self, group: Group) -> bool:
        return self.quota.scope.covers(group) and bool(group.shape.gpus) == self.gpus

    def held_on(self, situation: Situation, each: ActivePilot) -> dict[str, int]:
        return {name: holdings.amount(held, gpus=self.gpus) for name, held in situation.holdings.on(each)}

    def must_give(self, holder: str, submitter: str, held: Mapping[str, int]) -> bool:
        """Whether the holder is over their share, and their turn comes later, as a nice user's does."""
        share = self.shares.get(holder)
        if share is None or held[holder] <= share + ROUNDING:
            return False
        return held[holder] * self.shares[submitter] > (held[submitter] + 0.5) * share - ROUNDING

    def why_over(self, submitter: str, total: int) -> Why | None:
        """If the submitter holds more than their share, while another waits."""
        held, share = self.held.get(submitter, 0), self.shares.get(submitter, 0)
        if len(self.waiting) < 2 or held <= share + ROUNDING:
            return None
        detail = f"{submitter} holds {held} of {total} {'GPUs' if self.gpus else 'CPUs'}"
        quota = self.quota.why.detail or self.quota.why.reason
        return Why(Reason.FAIR_SHARE, f"{detail}; their share is {round(share, 1):g}; {quota}")


def find(situation: Situation, shortages: Sequence[Shortage], grants: Sequence[Grant]) -> Iterator[Contest]:
    by_quota: dict[tuple[Scope, Resource, bool], list[Shortage]] = defaultdict(list)
    for each in shortages:
        by_quota[each.stopped_by.scope, each.stopped_by.resource, bool(each.group.shape.gpus)].append(each)
    for (_, _, gpus), some in by_quota.items():
        yield _contest(situation, some, grants, gpus=gpus)


def _contest(
    situation: Situation, shortages: Sequence[Shortage], grants: Sequence[Grant], *, gpus: bool
) -> Contest:
    """What a submitter holds outside of the quota counts, but is not divided."""
    pool, quota = situation.holdings, shortages[0].stopped_by
    inside, outside, asked = Counter[str](), Counter[str](), Counter[str]()
    members = (
        some for group, some in situation.evidence.pilots.by_group.items() if quota.scope.covers(group)
    )
    for name, holding in holdings.total(
        held for some in members for e in some for held in pool.on(e)
    ).items():
        inside[name] = holdings.amount(holding, gpus=gpus)
    for name, holding in pool.in_pool.items():
        outside[name] = holdings.amount(holding, gpus=gpus) - inside[name]
    free = quota.amount if quota.resource is (Resource.GPUS if gpus else Resource.CPUS) else 0
    for pilot, *_ in grants:
        size, is_inside = (
            holdings.amount(holdings.of_group(pilot.group), gpus=gpus),
            quota.scope.covers(pilot.group),
        )
        (inside if is_inside else outside)[pool.started_for(pilot)] += size
        free -= size * is_inside
    for group, request, pilots, *_ in shortages:
        asked[request.submitter] += max(1, pilots) * (group.shape.gpus or group.shape.cpus)
    competing = {*asked, *(name for name, number in inside.items() if number)} - {""}
    # A submitter who is not competing matters only for what their group holds.
    names = sorted(competing | (outside.keys() - {""} if pool.policy.groups else set()))
    held = {name: outside[name] + inside[name] for name in names}
    bounds = {name: Bounds(outside[name], held[name] + asked[name]) for name in names}
    tree = share_tree.build(pool.policy, names, pool.pool_cpus, gpus=gpus)
    shares = share_tree.divide(tree, sum(held.values()) + max(0, free), bounds)
    return Contest(quota, gpus, shortages, held, shares, frozenset(asked))
