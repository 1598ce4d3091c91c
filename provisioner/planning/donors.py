"""Chooses the pilots that give up their part of a quota: just enough, and those that will end soonest."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

from provisioner.model import Group, Resource, State
from provisioner.planning.allocator import Shortage
from provisioner.planning.limits import Limit, Scope
from provisioner.planning.quota_shares import ROUNDING, Contest
from provisioner.planning.results import Grant
from provisioner.planning.situation import Situation
from provisioner.state.pilots import ActivePilot

# A pilot that was started while a submitter already waited had its fair turn, and keeps it for this long.
LEAST_LIFE = 1200  # HTCondor's default for how long a claim is reused
# A pilot that is leaving no longer counts if it needs twice another's time, and this much more.
LATE = 600  # or its jobs' usual run time, if that is longer
UNKNOWN_RUN_TIME = 86400

_Lacking = Mapping[tuple[Scope, Resource], int]


class _Candidate(NamedTuple):
    each: ActivePilot
    time_to_end: float
    holders: Mapping[str, int]


class Room:
    """The pilots that will come and go, during one plan."""

    def __init__(self, grants: Sequence[Grant]) -> None:
        self.change = Counter(grant.pilot.group for grant in grants)
        self.leaving: set[str] = set()
        self.chosen: list[ActivePilot] = []  # those that must be told to leave
        self.jobs: Counter[int] = Counter()  # by demand: the jobs that will have a pilot, under any quota

    def count_out(self, each: ActivePilot) -> None:
        if each.pilot.name not in self.leaving:
            self.leaving.add(each.pilot.name)
            self.change[each.pilot.group] -= 1

    def lacking(self, group: Group, quota: Limit) -> int:
        """By how much one more pilot of the group would exceed the quota."""
        change = (number * _part(each, quota.scope, quota.resource) for each, number in self.change.items())
        return group.shape.cost[quota.resource] + sum(change) - quota.amount


class Donors:
    """For one quota. It counts down what each submitter holds."""

    def __init__(
        self, situation: Situation, contest: Contest, held: Counter[str], room: Room, needed: Set[str]
    ) -> None:
        self._situation, self._contest, self._held, self._room = situation, contest, held, room
        groups = {
            g: some for g, some in situation.evidence.pilots.by_group.items() if contest.quota.scope.covers(g)
        }
        self._interactive = {c.key for q in situation.snapshot.queues for c in q.classes if c.interactive}
        self.pilots = sum(map(len, groups.values()))
        self._parts = Counter[bool]()  # of the quota: for the contest's kind of pilot, and for the other
        for group, some in groups.items():
            self._parts[contest.covers(group)] += len(some) * group.shape.cost[contest.quota.resource]
        found = [
            _Candidate(each, time_to_end(situation, each), contest.held_on(situation, each))
            for some in groups.values()
            for each in some
            if each.is_leaving or (each.pilot.name not in needed and _can_leave(situation, each))
        ]
        found.sort(key=lambda c: (c.each.state is not State.QUEUED, c.time_to_end, -c.each.pilot.created))
        self._staying = [c for c in found if not c.each.is_leaving]
        covered = set(filter(contest.covers, groups))
        self._other_kind = deque(c for c in self._staying if c.each.pilot.group not in covered)
        large = {name for name, share in contest.shares.items() if held[name] > share + ROUNDING}
        self._over_share = deque(
            c for c in self._staying if c.each.pilot.group in covered and large.issuperset(c.holders)
        )
        busy = (c for c in self._over_share or self._other_kind if c.each.state is State.BUSY)
        soonest = next((c.time_to_end for c in busy), UNKNOWN_RUN_TIME)
        for each, seconds, holders in found:
            is_soon = each.is_leaving and seconds <= 2 * soonest + max(LATE, _usual_run_time(situation, each))
            if is_soon or each.pilot.name in room.leaving:
                held.subtract(holders)
                room.count_out(each)

    def make_room(self, shortage: Shortage, waiting_since: float, later: Set[str]) -> bool:
        """For one of its pilots. If the quota is kept for that one, the `later` submitters wait for it."""
        held, contest, submitter = self._held, self._contest, shortage.request.submitter

        def keep_their_shares(candidate: _Candidate, given: Mapping[str, int]) -> bool:
            parts = candidate.holders.items()
            return all(
                held[name] - given[name] - part >= contest.shares[name] - ROUNDING for name, part in parts
            )

        def must_give(candidate: _Candidate, _: object = None) -> bool:
            return all(contest.must_give(name, submitter, held) for name in candidate.holders)

        choose = partial(self._choose, shortage, waiting_since)
        if held[submitter]:
            return choose(self._over_share, keep_their_shares)
        # CPUs and GPUs have no common share. The kind of pilot that has more of the quota gives.
        cost, own = shortage.group.shape.cost[contest.quota.resource], self._parts[True]
        if (not own or own + 2 * cost <= self._parts[False]) and choose(self._other_kind):
            return True
        # For a first pilot the others may fall below their shares, or a large job would never start.
        if choose(self._over_share, must_give):
            return True
        # The quota would be partly unused until these pilots end.
        waiting = [c for c in self._staying if not later.isdisjoint(c.holders)] if later else []
        return choose(deque(sorted(waiting, key=lambda candidate: not must_give(candidate))))

    def _choose(
        self,
        shortage: Shortage,
        waiting_since: float,
        candidates: deque[_Candidate],
        may_give: Callable[[_Candidate, Mapping[str, int]], bool] = lambda *_: True,
    ) -> bool:
        """If they cannot make enough room, no pilot is chosen."""
        room, submitter = self._room, shortage.request.submitter
        lacking: _Lacking = {(q.scope, q.resource): room.lacking(shortage.group, q) for q in shortage.quotas}
        created_by = max(waiting_since, self._situation.now - LEAST_LIFE)
        chosen, given = list[_Candidate](), Counter[str]()
        while candidates and candidates[0].each.pilot.name in room.leaving:
            candidates.popleft()
        for candidate in candidates:
            if max(lacking.values()) <= 0:
                break
            pilot = candidate.each.pilot
            if pilot.name in room.leaving or pilot.created > created_by or self._is_awaited(candidate, given):
                continue
            helps = any(amount > 0 and _part(pilot.group, *key) for key, amount in lacking.items())
            if helps and submitter not in candidate.holders and may_give(candidate, given):
                chosen.append(candidate)
                given.update(candidate.holders)
                lacking = _after(lacking, pilot.group, -1)
        if max(lacking.values()) > 0:
            return False
        for each, _, holders in reversed(chosen):
            if max((without := _after(lacking, each.pilot.group, 1)).values()) <= 0:
                lacking = without  # a later, larger pilot makes this one unnecessary
            else:
                self._held.subtract(holders)
                room.count_out(each)
                room.chosen.append(each)
        room.change[shortage.group] += 1
        return True

    def _is_awaited(self, candidate: _Candidate, given: Mapping[str, int]) -> bool:
        """Whether it is all that its submitter has, and a person waits for its first job to start."""
        each, parts = candidate.each, candidate.holders.items()
        is_for_a_person = not each.claimed and each.pilot.job_class in self._interactive
        return is_for_a_person and all(self._held[name] - given[name] <= part for name, part in parts)


def time_to_end(situation: Situation, each: ActivePilot) -> float:
    """A guess, if it takes no new job. A job that is overdue is expected to need as long as it is late."""
    slot, now = each.slot, situation.now
    if not (slot and slot.running):
        return 0
    usual = _usual_run_time(situation, each) or UNKNOWN_RUN_TIME
    started = each.job_started_at or each.pilot.started or now
    if each.jobs_ended and each.pilot.started:  # its own jobs say more than those of its group
        usual = (started - each.pilot.started) * slot.running / each.jobs_ended
    return min(abs(started + usual - now), max(0, slot.dies - now))


def _usual_run_time(situation: Situation, each: ActivePilot) -> float:
    """Or 0, if it is not known."""
    return situation.evidence.run_times.of(each.pilot.group).run_time or 0


def _can_leave(situation: Situation, each: ActivePilot) -> bool:
    pilot = each.pilot
    if pilot.inherited or pilot.group.backend in situation.snapshot.unread:
        return False
    if each.state is State.QUEUED:
        return situation.settings.backends[pilot.group.backend].withdraw and pilot.started is None
    return bool(each.slot) and situation.can_be_drained(each)


def _part(group: Group, scope: Scope, resource: Resource) -> int:
    """What a pilot of the group takes of a quota."""
    return group.shape.cost[resource] if scope.covers(group) else 0


def _after(lacking: _Lacking, group: Group, pilots: int) -> _Lacking:
    return {key: amount + pilots * _part(group, *key) for key, amount in lacking.items()}
