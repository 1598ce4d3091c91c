"""The order in which requests get pilots: by submitter, then by group, then by job class."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from provisioner.model import FlavorId, Group, Resource
from provisioner.planning.limits import Limit, PilotRequest, Wanted
from provisioner.planning.situation import Situation

Quotas = Mapping[Group, Sequence[Limit]]
_Held = dict[str, dict[FlavorId, list[int]]]  # by submitter: the use of each `Resource`, and the weight
_WEIGHT = len(Resource)
_GroupKey = tuple[float, int, float, tuple[int, ...]]


class Turns:
    """Counts what each submitter and each group holds, during one plan."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._granted: Counter[Group] = Counter()

    def pilots(self, group: Group) -> int:
        return len(self._situation.pilots_of(group)) + self._granted[group]

    def granted(self, group: Group) -> int:
        return self._granted[group]

    def order(self, wanted: Sequence[Wanted], quotas: Quotas) -> Iterator[tuple[Group, deque[PilotRequest]]]:
        """Yields the requests whose turn it is, until the caller has emptied every queue."""
        groups: dict[str, list[tuple[_GroupKey, int, Group, deque[PilotRequest]]]] = defaultdict(list)
        for index, (group, requests, _) in enumerate(wanted):
            by_submitter: dict[str, deque[PilotRequest]] = defaultdict(deque)
            for request in requests:
                by_submitter[request.submitter].append(request)
            key = self._group_key(group, quotas[group])
            for submitter, queue in by_submitter.items():
                heapq.heappush(groups[submitter], (key, index, group, queue))

        def submitter_key(submitter: str) -> tuple[tuple[float, int], _GroupKey, str]:
            key, _, group, _ = groups[submitter][0]
            return self._share(submitter, quotas[group]), key, submitter

        submitters = sorted(map(submitter_key, groups))
        while submitters:
            submitter = heapq.heappop(submitters)[-1]
            _, index, group, queue = heapq.heappop(groups[submitter])
            yield group, queue
            if queue:
                heapq.heappush(
                    groups[submitter], (self._group_key(group, quotas[group]), index, group, queue)
                )
            if groups[submitter]:
                heapq.heappush(submitters, submitter_key(submitter))

    def count(self, group: Group, request: PilotRequest) -> None:
        """One more pilot has been granted."""
        self._granted[group] += 1
        _add(self._held, request.submitter, group, 1)

    def _group_key(self, group: Group, quotas: Sequence[Limit]) -> _GroupKey:
        """The lowest dominant share, then the fewest CPUs, the longest wait and the largest shape."""
        cost, pilots = group.shape.cost, self.pilots(group)
        shares = (pilots * cost[each.resource] / max(1, each.quota or 0) for each in quotas)
        last_created = self._situation.evidence.flavors.last_created.get(group, 0)
        return max(shares, default=0), pilots * group.shape.cpus, last_created, tuple(-n for n in cost[::-1])

    def _share(self, submitter: str, quotas: Sequence[Limit]) -> tuple[float, int]:
        """The submitter's dominant share of these quotas, then the weight of all their pilots."""
        held = self._held[submitter]
        shares = (
            sum(usage[quota.resource] for flavor, usage in held.items() if quota.scope.covers(flavor))
            / max(1, quota.quota or 0)
            for quota in quotas
        )
        return max(shares, default=0), sum(usage[_WEIGHT] for usage in held.values())

    @cached_property
    def _held(self) -> _Held:
        evidence = self._situation.evidence
        held: _Held = defaultdict(dict)
        for group, members in evidence.pilots.by_group.items():
            for job_class, pilots in Counter(each.pilot.job_class for each in members).items():
                _add(held, evidence.submitter_of(job_class), group, pilots)
        return held


def _add(held: _Held, submitter: str, group: Group, pilots: int) -> None:
    usage = held[submitter].setdefault(group.flavor_id, [0] * (_WEIGHT + 1))
    for index, amount in enumerate((*group.shape.cost, group.shape.weight)):
        usage[index] += amount * pilots
