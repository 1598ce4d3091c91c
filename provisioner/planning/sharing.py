"""Rule 7, and the quotas: grants pilots one at a time, to the group with the lowest dominant share."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from provisioner.config.backends import Quota
from provisioner.config.settings import Settings
from provisioner.model import Group, Pilot, Snapshot
from provisioner.planning.evidence import Evidence
from provisioner.planning.results import Why

_DIMENSIONS = ("pilots", "cpus", "memory", "gpus")


@dataclass(eq=False)
class Limit:
    """How many more pilots a rule allows. Bids that share a limit share the object."""

    why: Why
    left: int
    spills: bool = True  # False: the demand waits here, since more pilots will follow soon


@dataclass(eq=False)
class Bid:
    """Identical pilots that are wanted."""

    group: Group
    count: int
    limits: list[Limit] = field(default_factory=list)
    exempt_from: Limit | None = None  # does not stop the first pilot
    granted: int = 0
    stopped_by: Limit | None = None


B = TypeVar("B", bound=Bid)


@dataclass(eq=False)
class _Account:
    """One dimension of one quota."""

    why: Why
    dimension: int
    total: int
    used: int
    held: bool = False  # what is left, and what is freed, is for a group that is waiting for more
    lacking: int = 0  # for that group's first pilot; 0 if it has one


def _cost(group: Group) -> tuple[int, int, int, int]:
    return 1, group.shape.cpus, group.shape.memory_mib, group.shape.gpus


class Quotas:
    def __init__(self, snapshot: Snapshot, settings: Settings, evidence: Evidence) -> None:
        self._snapshot, self._settings, self._launched = snapshot, settings, evidence.launched
        self._pilots = defaultdict(int, {group: len(members) for group, members in evidence.groups.items()})
        self._shared: dict[object, list[_Account]] = {}
        self._accounts: dict[Group, list[_Account]] = {}

    def _accounts_of(self, group: Group) -> list[_Account]:
        """The widest first."""
        if group not in self._accounts:
            policy = self._settings.policy(group.flavor_id)
            found = [*self._quota(group.backend, (), policy.backend.quota, f"backend {group.backend}")]
            for ceiling in self._snapshot.backends[group.backend].ceilings:
                if not ceiling.flavors or group.flavor in ceiling.flavors:
                    totals = (ceiling.pilots, ceiling.cpus, ceiling.memory_mib, ceiling.gpus)
                    whys = [Why(ceiling.reason, ceiling.detail)] * len(totals)
                    found += self._open(group.backend, tuple(ceiling.flavors), totals, whys)
            found += self._quota(
                group.backend, (group.flavor,), policy.flavor.quota, f"flavor {group.flavor_id}"
            )
            for most in (policy.backend.quota.pilots_per_group, policy.flavor.quota.pilots_per_group):
                if most is not None:
                    why = Why("quota.pilots_per_group", f"a group may have {most}")
                    found.append(_Account(why, 0, most, self._pilots[group]))
            self._accounts[group] = [account for account in found if _cost(group)[account.dimension]]
        return self._accounts[group]

    def _quota(self, backend: str, flavors: tuple[str, ...], quota: Quota, owner: str) -> list[_Account]:
        totals = tuple(getattr(quota, name) for name in _DIMENSIONS)
        whys = [
            Why(f"quota.{name}", f"{owner} may have {total}{' MiB' * (name == 'memory')}")
            for name, total in zip(_DIMENSIONS, totals, strict=True)
        ]
        return self._open(backend, flavors, totals, whys)

    def _open(
        self, backend: str, flavors: tuple[str, ...], totals: tuple[int | None, ...], whys: Sequence[Why]
    ) -> list[_Account]:
        key = (backend, flavors, totals, whys[0])
        if key not in self._shared:
            held = [
                (_cost(group), pilots)
                for group, pilots in self._pilots.items()
                if group.backend == backend and (not flavors or group.flavor in flavors)
            ]
            self._shared[key] = [
                _Account(whys[dimension], dimension, total, sum(cost[dimension] * n for cost, n in held))
                for dimension, total in enumerate(totals)
                if total is not None
            ]
        return self._shared[key]

    def _turn(self, group: Group) -> tuple[float, int, float, tuple[int, ...]]:
        """Ties go to the fewest CPUs, then the longest wait, then the larger, which is harder to fit."""
        cost, pilots = _cost(group), self._pilots[group]
        shares = (pilots * cost[each.dimension] / max(1, each.total) for each in self._accounts_of(group))
        size = tuple(-n for n in cost[::-1])
        return max(shares, default=0), pilots * group.shape.cpus, self._launched.get(group, 0), size

    def grant(self, bids: Iterable[B]) -> list[B]:
        """Fills in the bids. Returns one of them for each pilot granted, in the order of granting."""
        queues: dict[Group, deque[B]] = defaultdict(deque)
        for bid in bids:
            queues[bid.group].append(bid)
        heap = [(self._turn(group), index, group) for index, group in enumerate(queues)]
        heapq.heapify(heap)
        granted = []
        while heap:
            _, index, group = heapq.heappop(heap)
            bid = queues[group].popleft()
            bid.stopped_by = self._obstacle(bid)
            if not bid.stopped_by:
                self._charge(bid)
                granted.append(bid)
                if bid.granted < bid.count:
                    queues[group].append(bid)
            if queues[group]:
                heapq.heappush(heap, (self._turn(group), index, group))
        return granted

    def _obstacle(self, bid: Bid) -> Limit | None:
        cost = _cost(bid.group)
        exempt = None if bid.granted else bid.exempt_from
        limit = next((limit for limit in bid.limits if limit.left <= 0 and limit is not exempt), None)
        if limit and limit.spills:
            return limit
        accounts = self._accounts_of(bid.group)
        short = [each for each in accounts if each.held or each.used + cost[each.dimension] > each.total]
        if not short:
            return limit
        # Quota is held only for a shape that can ever fit, and that waits for nothing narrower.
        account = short[-1]
        if not (limit or account.held) and all(cost[each.dimension] <= each.total for each in short):
            account.held = True
            if not self._pilots[bid.group]:
                account.lacking = account.used + cost[account.dimension] - account.total
        return Limit(account.why, 0)

    def in_the_way(self, slow: Sequence[Pilot]) -> set[str]:
        """Of pilots that find no room, the latest whose quota a group with no pilot is waiting for."""
        names = set()
        for account in [each for some in self._shared.values() for each in some if each.lacking]:
            lacking = account.lacking
            for pilot in reversed(slow):
                if lacking > 0 and account in self._accounts_of(pilot.group):
                    names.add(pilot.name)
                    lacking -= _cost(pilot.group)[account.dimension]
        return names

    def _charge(self, bid: Bid) -> None:
        for account in self._accounts_of(bid.group):
            account.used += _cost(bid.group)[account.dimension]
        for limit in bid.limits:
            limit.left -= 1
        self._pilots[bid.group] += 1
        bid.granted += 1
