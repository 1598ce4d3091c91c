"""Frees a part of a full quota for submitters who have less than their share, and evicts no job.

Pilots of submitters who have more than theirs are withdrawn if they are queued, and drained if not.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from provisioner.model import Fit, Group, Pilot, Purpose, State
from provisioner.planning import handover, quota_shares
from provisioner.planning.allocator import Shortage
from provisioner.planning.demand import Demand
from provisioner.planning.donors import Donors, Room
from provisioner.planning.quota_shares import ROUNDING, Contest
from provisioner.planning.results import Grant, KeptQuota
from provisioner.planning.situation import Situation
from provisioner.reasons import Kind, Why, wording_of
from provisioner.state.pilots import ActivePilot

AT_ONCE, SHARE_AT_ONCE = 2, 0.1  # new pilots that room is made for; the share is of a quota's pilots
FIRST_AT_ONCE, FIRST_SHARE_AT_ONCE = 4, 0.25  # the same, for submitters who have no pilot
MOST_FAILURES = 20  # searches for room that find none, in one plan and quota. Each looks at every pilot


class Rebalanced(NamedTuple):
    demands: Sequence[Demand]  # with the reasons that follow from the shares
    to_withdraw: frozenset[str] = frozenset()
    to_drain: Sequence[Pilot] = ()
    is_contested: bool = False  # a submitter who waits for a quota has less than their share
    beyond_share: frozenset[tuple[Group, str]] = (
        frozenset()
    )  # further pilots that their submitter is not owed


def find(
    situation: Situation,
    shortages: Sequence[Shortage],
    kept: Sequence[KeptQuota],
    before: Sequence[Demand],
    grants: Sequence[Grant],
) -> Rebalanced:
    if not (shortages and _has_several_submitters(situation)):
        return Rebalanced(before)
    unserved = [
        each
        for each in shortages
        if any(before[load.position].left for load in each.request.loads)
        and wording_of(each.stopped_by.why.reason).kind is Kind.LIMITED
        and all(each.group.shape.cost[quota.resource] <= (quota.quota or 0) for quota in each.quotas)
    ]
    demands, room, is_contested = list(before), Room(grants), False
    later, beyond_share = {each[:2]: each.others for each in kept}, set[tuple[Group, str]]()
    for contest in quota_shares.find(situation, unserved, grants):
        held, total = Counter(contest.held), sum(contest.held.values())
        owed = [
            _still_lacking(each, before, room) for each in contest.shortages if _is_owed(contest, held, each)
        ]
        owed.sort(key=lambda each: _key(each) not in later)
        is_contested |= bool(owed)
        if len(contest.waiting) > 1 and contest.divides_its_own_resource:
            beyond_share |= {_key(s) for s in contest.shortages if situation.pilots_of(s.group)}
            beyond_share -= set(map(_key, owed))
        is_read = situation.snapshot.is_pool_read
        served = _make_room(situation, contest, owed, held, room, later) if is_read else ()
        for group, request, _, _, limit in contest.shortages:
            why = contest.why_over(request.submitter, total)
            if request.submitter in served and room.leaving:
                details = (limit.why.detail, "other submitters' pilots are leaving to make room")
                why = Why(limit.why.reason, "; ".join(filter(None, details)))
            for position, *_ in request.loads:
                if why and demands[position].first_rejection == (group, limit.why):
                    demands[position] = demands[position]._replace(first_rejection=(group, why))
    queued = frozenset(each.pilot.name for each in room.chosen if each.state is State.QUEUED)
    running = [each.pilot for each in room.chosen if each.pilot.name not in queued]
    return Rebalanced(demands, queued, running, is_contested, frozenset(beyond_share))


def _key(shortage: Shortage) -> tuple[Group, str]:
    return shortage.group, shortage.request.submitter


def _still_lacking(shortage: Shortage, demands: Sequence[Demand], room: Room) -> Shortage:
    """A job that may run on several backends needs room on only one."""
    loads = shortage.request.loads
    most = max(
        math.ceil((demands[load.position].left - room.jobs[load.position]) / load.jobs) for load in loads
    )
    return shortage._replace(pilots=min(shortage.pilots, most))


def _count_served(shortage: Shortage, held: Counter[str], room: Room) -> None:
    held[shortage.request.submitter] += _size(shortage)
    room.jobs.update({load.position: load.jobs for load in shortage.request.loads})


def _has_several_submitters(situation: Situation) -> bool:
    known = {*situation.evidence.submitters.values()}
    return len(known) > 1 or not situation.holdings.in_pool.keys() <= known


def _is_owed(contest: Contest, held: Counter[str], shortage: Shortage) -> bool:
    """Whether one more pilot is within the submitter's share, or would be their first."""
    submitter = shortage.request.submitter
    is_within = held[submitter] + _size(shortage) <= contest.shares.get(submitter, 0) + ROUNDING
    return bool(submitter) and (is_within or not held[submitter])


def _size(shortage: Shortage) -> int:
    return shortage.group.shape.gpus or shortage.group.shape.cpus


def _make_room(
    situation: Situation,
    contest: Contest,
    owed: Sequence[Shortage],
    held: Counter[str],
    room: Room,
    later: Mapping[tuple[Group, str], Set[str]],
) -> set[str]:
    """Returns the submitters for whom there will be room. It counts the changes in `held`."""
    handed_over: set[str] = set()
    lacking = list(_after_handovers(situation, contest, owed, held, room, handed_over))
    if not lacking:
        return set()
    donors, served, failures = Donors(situation, contest, held, room, handed_over), set(), 0
    more = max(AT_ONCE, int(SHARE_AT_ONCE * donors.pilots))
    more_first = max(FIRST_AT_ONCE, int(FIRST_SHARE_AT_ONCE * donors.pilots))
    for shortage, pilots in lacking:
        submitter = shortage.request.submitter
        # One pilot is enough for a trial or a probe.
        for _ in range(pilots if shortage.request.purpose is Purpose.DEMAND else 1):
            is_allowed = (more if held[submitter] else more_first) > 0 and failures < MOST_FAILURES
            if not (is_allowed and _is_owed(contest, held, shortage)):
                break
            since = _waiting_since(situation, shortage)
            if not donors.make_room(shortage, since, later.get(_key(shortage), frozenset())):
                failures += 1
                break
            _count_served(shortage, held, room)
            more, more_first = more - 1, more_first - 1
            served.add(submitter)
    return served


def _after_handovers(
    situation: Situation,
    contest: Contest,
    owed: Sequence[Shortage],
    held: Counter[str],
    room: Room,
    taken: set[str],
) -> Iterator[tuple[Shortage, int]]:
    """The pilots that each shortage still lacks, when the negotiator has handed over those that fit."""
    fitting: dict[tuple[Group, Fit], Iterator[ActivePilot]] = {}
    for shortage in owed:
        group, request, pilots, *_ = shortage
        if situation.now - _waiting_since(situation, shortage) < situation.snapshot.pool.period:
            continue
        key = group, request.loads[0].fit
        if key not in fitting:
            fitting[key] = handover.fitting(situation, *key)
        while pilots > 0 and _is_owed(contest, held, shortage):
            if not (each := next(fitting[key], None)):
                yield shortage, pilots
                break
            holders = contest.held_on(situation, each)
            must_give = (contest.must_give(name, request.submitter, held) for name in holders)
            if each.pilot.name not in taken and any(must_give):
                taken.add(each.pilot.name)
                held.subtract(holders)
                _count_served(shortage, held, room)
                pilots -= 1


def _waiting_since(situation: Situation, shortage: Shortage) -> float:
    progress = situation.evidence.progress.get(shortage.request.job_class)
    return progress.since if progress else situation.now
