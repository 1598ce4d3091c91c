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

    @property
    def divides_its_own_resource(self) -> bool:
        """If not, it is a quota of pilots, for example, and what is free of it is in nobody's share."""
        return _is_of(self.quota, gpus=self.gpus)

    def why_over(self, submitter: str, total: int) -> Why | None:
        """If the submitter holds more than their share, while another waits."""
        held, share = self.held.get(submitter, 0), self.shares.get(submitter, 0)
        if len(self.waiting) < 2 or held <= share + ROUNDING:
            return None
        detail = f"{submitter} holds {held} of {total} {'GPUs' if self.gpus else 'CPUs'}"
        quota = self.quota.why.detail or self.quota.why.reason
        return Why(Reason.FAIR_SHARE, f"{detail}; their share is {round(share, 1):g}; {quota}")


class _Pool(NamedTuple):
    """What is held in the whole pool, with the pilots that this plan grants."""

    by_submitter: Counter[str]
    by_group: Counter[str]


def find(situation: Situation, shortages: Sequence[Shortage], grants: Sequence[Grant]) -> Iterator[Contest]:
    by_quota: dict[tuple[Scope, Resource, bool], list[Shortage]] = defaultdict(list)
    for each in shortages:
        by_quota[each.stopped_by.scope, each.stopped_by.resource, bool(each.group.shape.gpus)].append(each)
    pools = {gpus: _pool(situation, grants, gpus=gpus) for gpus in {key[2] for key in by_quota}}
    for (_, _, gpus), some in by_quota.items():
        yield _contest(situation, some, grants, pools[gpus], gpus=gpus)


def _pool(situation: Situation, grants: Sequence[Grant], *, gpus: bool) -> _Pool:
    pool, found = situation.holdings, _Pool(Counter(), Counter())
    new = ((pool.started_for(pilot), holdings.of_group(pilot.group)) for pilot, *_ in grants)
    for name, holding in holdings.total([*pool.in_pool.items(), *new]).items():
        if name:
            found.by_submitter[name] = holdings.amount(holding, gpus=gpus)
            found.by_group[pool.policy.group_of(name)] += found.by_submitter[name]
    return found


def _is_of(quota: Limit, *, gpus: bool) -> bool:
    return quota.resource is (Resource.GPUS if gpus else Resource.CPUS)


def _contest(
    situation: Situation, shortages: Sequence[Shortage], grants: Sequence[Grant], whole: _Pool, *, gpus: bool
) -> Contest:
    """What a submitter holds outside of the quota counts, but is not divided."""
    pool, quota = situation.holdings, shortages[0].stopped_by
    groups = situation.evidence.pilots.by_group.items()
    old = [held for group, some in groups if quota.scope.covers(group) for e in some for held in pool.on(e)]
    new = [
        (pool.started_for(p), holdings.of_group(p.group)) for p, *_ in grants if quota.scope.covers(p.group)
    ]
    inside = Counter({n: holdings.amount(each, gpus=gpus) for n, each in holdings.total(old + new).items()})
    free = quota.amount - sum(holdings.amount(each, gpus=gpus) for _, each in new)
    asked = Counter[str]()
    for group, request, pilots, *_ in shortages:
        asked[request.submitter] += max(1, pilots) * (group.shape.gpus or group.shape.cpus)
    held = {name: whole.by_submitter[name] for name in sorted({*asked, *+inside} - {""})}
    bounds = {name: Bounds(held[name] - inside[name], held[name] + asked[name]) for name in held}
    # Those who do not compete matter only for what their group holds, so they count as one submitter in it.
    rest = whole.by_group.copy() if pool.policy.groups else Counter()
    for name, amount in held.items():
        rest[pool.policy.group_of(name)] -= amount
    rest = Counter({f"{group}.*": amount for group, amount in (+rest).items()})
    bounds = {name: Bounds(amount, amount) for name, amount in rest.items()} | bounds
    tree = share_tree.build(pool.policy, bounds, pool.pool_cpus, gpus=gpus)
    total = sum((dict(rest) | held).values()) + (max(0, free) if _is_of(quota, gpus=gpus) else 0)
    return Contest(quota, gpus, shortages, held, share_tree.divide(tree, total, bounds), frozenset(asked))
