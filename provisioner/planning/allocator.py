"""Grants pilots one at a time, in fair order, under the limits of all rules."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from provisioner.model import FlavorId, Group, Pilot, Resource
from provisioner.planning.limits import Limit, PilotRequest, Scope, Wanted
from provisioner.planning.results import KeptQuota, Plan
from provisioner.planning.situation import Situation
from provisioner.planning.turns import Turns

Rule = Callable[[Situation, Wanted], Iterable[Limit]]
_Count = tuple[int, Scope, Resource]  # the first is the rule's position


class Outcome(NamedTuple):
    group: Group
    request: PilotRequest
    granted: int
    stopped_by: Limit | None


class Allocation(NamedTuple):
    outcomes: Sequence[Outcome]  # one for each request, in the order given
    order: Sequence[tuple[Group, PilotRequest]]  # one for each pilot, in the order of granting


class Shortage(NamedTuple):
    """Pilots that only quotas stop."""

    group: Group
    request: PilotRequest
    pilots: int
    quotas: Sequence[Limit]  # all of the group's, the widest first
    stopped_by: Limit


class _Limits(NamedTuple):
    """On the requests of one group, each with its count."""

    of_request: dict[int, list[tuple[_Count, Limit]]]
    quotas: list[tuple[_Count, Limit]]  # the widest first


class Allocator:
    """It lasts for one plan, and holds all of the plan's counters."""

    def __init__(self, situation: Situation, rules: Sequence[Rule], previous: Plan) -> None:
        self._situation, self._rules, self._previous = situation, rules, previous
        self._used: Counter[_Count] = Counter()
        self._turns = Turns(situation)
        # The quotas whose remainder is kept for a pilot that does not fit yet, and who waits after it.
        self._kept: dict[_Count, tuple[Group, str]] = {}
        self._after: dict[_Count, set[str]] = defaultdict(set)
        self._lacking: dict[_Count, int] = {}  # for the first pilot of a group
        self._used_up: set[_Count] = set()  # limits that will stop every further request in their scope
        self._latest: Mapping[Group, _Limits] = {}  # of this round
        self.shortages: list[Shortage] = []  # in fair order

    def allocate(self, wanted: Sequence[Wanted]) -> Allocation:
        limits = self._latest = {each.group: self._limits(each) for each in wanted}
        quotas = {group: [quota for _, quota in each.quotas] for group, each in limits.items()}
        order: list[tuple[Group, PilotRequest]] = []
        granted: Counter[tuple[Group, int]] = Counter()
        stopped_by: dict[tuple[Group, int], Limit] = {}
        for group, request in self._kept_for_earlier(wanted, limits):
            self._charge(group, request, limits[group])
            order.append((group, request))
            granted[group, request.number] += 1
        lacking = [
            each._replace(requests=[r for r in each.requests if granted[each.group, r.number] < r.pilots])
            for each in (wanted if order else ())
        ]
        for group, queue in self._turns.order(lacking or wanted, quotas):
            while queue and (limit := self._obstacle(group, queue[0], limits[group])):
                request = queue.popleft()
                stopped_by[group, request.number] = limit
                if limit.quota is not None:
                    pilots = self._allowed(group, request, granted[group, request.number], limits[group])
                    self.shortages.append(Shortage(group, request, pilots, quotas[group], limit))
            if queue:
                request = queue.popleft()
                self._charge(group, request, limits[group])
                order.append((group, request))
                granted[group, request.number] += 1
                if granted[group, request.number] < request.pilots:
                    queue.append(request)
        outcomes = [
            Outcome(group, request, granted[group, request.number], stopped_by.get((group, request.number)))
            for group, requests, _ in wanted
            for request in requests
        ]
        return Allocation(outcomes, order)

    def _kept_for_earlier(
        self, wanted: Sequence[Wanted], limits: Mapping[Group, _Limits]
    ) -> Iterator[tuple[Group, PilotRequest]]:
        """Those that fit now. Such a pilot keeps its turn, or others would take what they had to give."""
        requests = {each.group: each.requests for each in wanted}
        for group, submitter, others in self._previous.kept:
            if request := next((r for r in requests.get(group, ()) if r.submitter == submitter), None):
                short = [c for c, q in limits[group].quotas if self._lacks(c, q, group.shape.cost) > 0]
                for count in short:
                    self._after[count] |= others
                if not (short or self._obstacle(group, request, limits[group])):
                    yield group, request

    @property
    def kept(self) -> list[KeptQuota]:
        """Only what is kept from other submitters."""
        found = ((group, name, self._after[count] - {name}) for count, (group, name) in self._kept.items())
        return [KeptQuota(group, name, frozenset(others)) for group, name, others in found if others]

    def _limits(self, wanted: Wanted) -> _Limits:
        found, costs = _Limits(defaultdict(list), []), wanted.group.shape.cost
        for position, rule in enumerate(self._rules):
            for limit in rule(self._situation, wanted):
                counted = (position, limit.scope, limit.resource), limit
                if not limit.taken(costs):
                    continue
                if limit.quota is not None:
                    found.quotas.append(counted)
                else:
                    for number in range(len(wanted.requests)) if limit.only is None else limit.only:
                        found.of_request[number].append(counted)
        return found

    def _obstacle(self, group: Group, request: PilotRequest, limits: _Limits) -> Limit | None:
        """The limit that stops the next pilot. Of several, it is the one that tells the operator most."""
        cost, is_first = group.shape.cost, not self._turns.granted(group)
        rule = None
        for count, limit in limits.of_request[request.number]:
            if self._lacks(count, limit, cost) > 0 and not (is_first and limit.allows_first):
                rule = limit
                self._note_stop(group, count, limit)
                break
        if rule and rule.spills:
            return rule
        submitter = request.submitter
        closed = {c for c, _ in limits.quotas if c in self._kept or submitter in self._after.get(c, ())}
        short = [(c, quota) for c, quota in limits.quotas if c in closed or self._lacks(c, quota, cost) > 0]
        if not short:
            return rule
        count, narrowest = short[-1]
        for each in closed:
            self._after[each].add(submitter)
        # Quota is kept only for a pilot that nothing else stops, and that an empty quota could hold.
        is_stopped = rule or count in closed or (group, submitter) in self._previous.beyond_share
        if not is_stopped and all(cost[q.resource] <= (q.quota or 0) for _, q in short):
            self._kept[count] = group, submitter
            self._note_stop(group, count, narrowest)
        self._used_up.update(
            c for c, q in short if q.everywhere and (c in self._kept or self._used[c] >= q.amount)
        )
        return narrowest

    def _allowed(self, group: Group, request: PilotRequest, granted: int, limits: _Limits) -> int:
        """How many more of the request's pilots the limits that are not quotas would allow."""
        cost, rules = group.shape.cost, limits.of_request[request.number]
        room = (
            max(each.allows_first, (each.amount - self._used[c]) // each.taken(cost)) for c, each in rules
        )
        return min([request.pilots - granted, *room])

    def only_lacks_quota(self, outcome: Outcome) -> int:
        """The pilots of a request of this round that only a quota stops."""
        group, request, granted, limit = outcome
        is_short = limit and limit.quota is not None and group.shape.cost[limit.resource] <= limit.quota
        return self._allowed(group, request, granted, self._latest[group]) if is_short else 0

    def promise(self, outcome: Outcome, pilots: int) -> None:
        """Counts so many of those against the other limits, as they will soon have their quota."""
        for count, limit in self._latest[outcome.group].of_request[outcome.request.number]:
            self._used[count] += pilots * limit.taken(outcome.group.shape.cost)

    def _lacks(self, count: _Count, limit: Limit, cost: Sequence[int]) -> int:
        """By how much one more pilot would exceed the limit."""
        return self._used[count] + limit.taken(cost) - limit.amount

    def _note_stop(self, group: Group, count: _Count, limit: Limit) -> None:
        if limit.everywhere and self._used[count] >= limit.amount:
            self._used_up.add(count)
        if limit.withdraws and not self._turns.pilots(group):
            self._lacking.setdefault(count, self._lacks(count, limit, group.shape.cost))

    def _charge(self, group: Group, request: PilotRequest, limits: _Limits) -> None:
        costs = group.shape.cost
        for count, limit in (*limits.of_request[request.number], *limits.quotas):
            self._used[count] += limit.taken(costs)
        self._turns.count(group, request)

    def full_flavors(self) -> set[FlavorId]:
        """Those that are known to get no more pilots in this plan."""
        return {
            flavor.id
            for _, scope, resource in self._used_up
            for flavor in (() if scope.shape else self._situation.flavors.values())
            if scope.covers(flavor.id) and flavor.max.cost[resource]
        }

    def pilots_to_withdraw(self, long_queued: Sequence[Pilot]) -> set[str]:
        """The newest of these pilots that use up a limit for which a group without any pilot waits."""
        names = set()
        for (_, scope, resource), lacking in self._lacking.items():
            for pilot in reversed(long_queued):
                if lacking > 0 and scope.covers(pilot.group) and (held := pilot.group.shape.cost[resource]):
                    names.add(pilot.name)
                    lacking -= held
        return names
