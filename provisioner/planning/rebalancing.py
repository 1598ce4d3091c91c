"""Frees a part of a full quota for submitters who have less than their share, and evicts no job.

Pilots of submitters who have more than theirs are withdrawn if they are queued, and drained if not.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from provisioner.model import Fit, Group, Pilot, Purpose, State
from provisioner.planning import handover, quota_shares
from provisioner.planning.allocator import Shortage
from provisioner.planning.demand import Demand
from provisioner.planning.donors import Donors, Room
from provisioner.planning.quota_shares import ROUNDING, Contest
from provisioner.planning.results import Grant
from provisioner.planning.situation import Situation
from provisioner.reasons import Kind, Why, wording_of
from provisioner.state.pilots import ActivePilot

AT_ONCE, SHARE_AT_ONCE = 2, 0.1  # new pilots that room is made for; the share is of a quota's pilots
MOST_FAILURES = 20  # searches for room that find none, in one plan and quota. Each looks at every pilot


class Rebalanced(NamedTuple):
    demands: Sequence[Demand]  # with the reasons that follow from the shares
    to_withdraw: frozenset[str] = frozenset()
    to_drain: Sequence[Pilot] = ()
    is_contested: bool = False  # a submitter who waits for a quota has less than their share


def find(
    situation: Situation, shortages: Sequence[Shortage], before: Sequence[Demand], grants: Sequence[Grant]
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
    for contest in quota_shares.find(situation, unserved, grants):
        held, total = Counter(contest.held), sum(contest.held.values())
        owed = [each for each in contest.shortages if _is_owed(contest, held, each)]
        is_contested |= bool(owed)
        served = _make_room(situation, contest, owed, held, room) if situation.snapshot.is_pool_read else ()
        for group, request, _, _, limit in contest.shortages:
            why = contest.why_over(request.submitter, total)
            if request.submitter in served:
                details = (limit.why.detail, "other submitters' pilots are leaving to make room")
                why = Why(limit.why.reason, "; ".join(filter(None, details)))
            for position, *_ in request.loads:
                if why and demands[position].first_rejection == (group, limit.why):
                    demands[position] = demands[position]._replace(first_rejection=(group, why))
    queued = frozenset(each.pilot.name for each in room.chosen if each.state is State.QUEUED)
    running = [each.pilot for each in room.chosen if each.pilot.name not in queued]
    return Rebalanced(demands, queued, running, is_contested)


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
    situation: Situation, contest: Contest, owed: Sequence[Shortage], held: Counter[str], room: Room
) -> set[str]:
    """Returns the submitters for whom there will be room. It counts the changes in `held`."""
    handed_over: set[str] = set()
    lacking = list(_after_handovers(situation, contest, owed, held, handed_over))
    if not lacking:
        return set()
    donors, served, failures = Donors(situation, contest, held, room, handed_over), set(), 0
    more = max(AT_ONCE, int(SHARE_AT_ONCE * donors.pilots))
    for shortage, pilots in lacking:
        submitter = shortage.request.submitter
        # One pilot is enough for a trial or a probe.
        for _ in range(pilots if shortage.request.purpose is Purpose.DEMAND else 1):
            if (
                failures >= MOST_FAILURES
                or not _is_owed(contest, held, shortage)
                or (more <= 0 < held[submitter])
            ):
                break
            if not donors.make_room(shortage, _waiting_since(situation, shortage)):
                failures += 1
                break
            held[submitter] += _size(shortage)
            more -= 1
            served.add(submitter)
    return served


def _after_handovers(
    situation: Situation, contest: Contest, owed: Sequence[Shortage], held: Counter[str], taken: set[str]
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
                held[request.submitter] += _size(shortage)
                pilots -= 1


def _waiting_since(situation: Situation, shortage: Shortage) -> float:
    progress = situation.evidence.progress.get(shortage.request.job_class)
    return progress.since if progress else situation.now
