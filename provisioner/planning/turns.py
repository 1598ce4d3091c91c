"""The order in which requests get pilots: by accounting group, by submitter, by pilot group, by job class."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

from provisioner.accounting import Holding
from provisioner.model import Group
from provisioner.planning import holdings, share_tree
from provisioner.planning.limits import Limit, PilotRequest, Wanted
from provisioner.planning.share_tree import Node, Rank
from provisioner.planning.situation import Situation

Quotas = Mapping[Group, Sequence[Limit]]
_GroupKey = tuple[float, int, float, tuple[int, ...]]
_Entry = tuple[_GroupKey, int, Group, deque[PilotRequest]]


class _Line:
    """A node of the share tree, with the requests that wait below it."""

    def __init__(self, node: Node, entries: Mapping[str, list[_Entry]], held: Mapping[str, int]) -> None:
        self.node, self.entries = node, [] if node.children else entries.get(node.name, [])
        below = [_Line(child, entries, held) for child in node.children]
        self.held: int = sum(each.held for each in below) if below else held.get(node.name, 0)
        self.below = sorted(each.place() for each in below if each.is_waiting)

    @property
    def is_waiting(self) -> bool:
        return bool(self.entries or self.below)

    def place(self) -> "tuple[Rank, _GroupKey, str, bool, _Line]":
        key = self.entries[0][0] if self.entries else self.below[0][1]
        return self.node.rank(self.held), key, self.node.name, bool(self.entries), self

    def first(self) -> "list[_Line]":
        """The path to the submitter whose turn it is."""
        return [self, *self.below[0][-1].first()] if self.below else [self]


class Turns:
    """Counts what each submitter and each group holds, during one plan."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._granted: Counter[Group] = Counter()
        self._granted_to: list[tuple[str, Holding]] = []

    def pilots(self, group: Group) -> int:
        return len(self._situation.pilots_of(group)) + self._granted[group]

    def granted(self, group: Group) -> int:
        return self._granted[group]

    def count(self, group: Group, request: PilotRequest) -> None:
        """One more pilot has been granted."""
        self._granted[group] += 1
        self._granted_to.append((request.submitter, holdings.of_group(group)))

    def order(self, wanted: Sequence[Wanted], quotas: Quotas) -> Iterator[tuple[Group, deque[PilotRequest]]]:
        """Yields the requests whose turn it is, until the caller has emptied every queue."""
        lines = {
            gpus: self._line(some, quotas, gpus=gpus)
            for gpus in (False, True)
            if (some := [each for each in wanted if bool(each.group.shape.gpus) == gpus])
        }
        while waiting := [gpus for gpus, line in lines.items() if line.is_waiting]:
            if len(waiting) > 1:
                waiting.sort(key=lambda gpus: self._kind_key(lines[gpus], quotas))
            path = lines[waiting[0]].first()
            _, index, group, queue = heapq.heappop(path[-1].entries)
            before = self._granted[group]
            yield group, queue
            if queue:
                heapq.heappush(path[-1].entries, (self._group_key(group, quotas[group]), index, group, queue))
            added = (self._granted[group] - before) * (group.shape.gpus or group.shape.cpus)
            for parent, child in zip(path[-2::-1], path[:0:-1], strict=True):
                child.held += added
                heapq.heappop(parent.below)
                if child.is_waiting:
                    heapq.heappush(parent.below, child.place())

    def _line(self, wanted: Sequence[Wanted], quotas: Quotas, *, gpus: bool) -> _Line:
        entries: dict[str, list[_Entry]] = defaultdict(list)
        for index, (group, requests, _) in enumerate(wanted):
            by_submitter: dict[str, deque[PilotRequest]] = defaultdict(deque)
            for request in requests:
                by_submitter[request.submitter].append(request)
            key = self._group_key(group, quotas[group])
            for submitter, queue in by_submitter.items():
                heapq.heappush(entries[submitter], (key, index, group, queue))
        if len(entries) < 2:
            return _Line(Node("", 1, 0, [Node(name, 1) for name in entries]), entries, {})
        pool = self._situation.holdings
        sums = holdings.total([*pool.in_pool.items(), *self._granted_to])
        held = {name: holdings.amount(holding, gpus=gpus) for name, holding in sums.items() if name}
        # Without groups, what is held by submitters who want nothing does not change the order.
        submitters = {*entries, *held} if pool.policy.groups else entries
        cpus = pool.pool_cpus + sum(each.all_cpus for _, each in self._granted_to) + _growth(wanted, quotas)
        return _Line(share_tree.build(pool.policy, submitters, cpus, gpus=gpus), entries, held)

    def _group_key(self, group: Group, quotas: Sequence[Limit]) -> _GroupKey:
        """The lowest dominant share, then the fewest CPUs, the longest wait and the largest shape."""
        cost, pilots = group.shape.cost, self.pilots(group)
        shares = (pilots * cost[each.resource] / max(1, each.quota or 0) for each in quotas)
        last_created = self._situation.evidence.flavors.last_created.get(group, 0)
        return max(shares, default=0), pilots * group.shape.cpus, last_created, tuple(-n for n in cost[::-1])

    def _kind_key(self, line: _Line, quotas: Quotas) -> tuple[float, int, _GroupKey]:
        """Of pilots with and without GPUs, those that have less of their quotas go first."""
        key, _, first, _ = line.first()[-1].entries[0]
        groups = {*self._situation.evidence.pilots.by_group, *self._granted}
        pilots = [
            (each, self.pilots(each)) for each in groups if bool(each.shape.gpus) == bool(first.shape.gpus)
        ]
        shares = (
            sum(
                number * each.shape.cost[quota.resource]
                for each, number in pilots
                if quota.scope.covers(each)
            )
            / max(1, quota.quota or 0)
            for quota in quotas[first]
        )
        return max(shares, default=0), sum(number * each.shape.weight for each, number in pilots), key


def _growth(wanted: Sequence[Wanted], quotas: Quotas) -> float:
    """About how many CPUs the quotas leave for these requests. Groups' quotas depend on the pool's size."""
    pilots = {each.group: sum(request.pilots for request in each.requests) for each in wanted}
    asked: Counter[object] = Counter()
    for group, number in pilots.items():
        for quota in quotas[group]:
            asked[quota.scope, quota.resource] += number * group.shape.cost[quota.resource]
    return sum(
        number
        * group.shape.cpus
        * min([1, *(max(0, q.amount) / asked[q.scope, q.resource] for q in quotas[group])])
        for group, number in pilots.items()
        if number
    )
