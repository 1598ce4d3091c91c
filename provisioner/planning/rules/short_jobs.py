"""No more pilots than the queue can keep busy for `work_per_pilot` times a pilot's overhead."""

import math
from collections.abc import Iterator, Sequence

from provisioner.model import Group, Purpose, State, Subgroup
from provisioner.planning.limits import Limit, Load, PilotRequest, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.state.run_times import MIN_JOBS


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    for made_for, requests in wanted.by_made_for().items():
        covered = wanted.jobs_covered.get(Subgroup(wanted.group, made_for), 0)
        yield from _limits(situation, wanted.group, requests, covered)


def _limits(
    situation: Situation, group: Group, alike: Sequence[PilotRequest], covered: int
) -> Iterator[Limit]:
    scaling = situation.settings.scaling
    limited = frozenset(request.number for request in alike if _is_limited(situation, request))
    if not limited:
        return
    requests = [request for request in alike if request.purpose is not Purpose.PROBE]
    loads = [load for request in requests for load in request.loads]
    jobs = sum(request.pilots * load.jobs for request in requests for load in request.loads)
    later = sum({load.position: load.demand.later for load in loads}.values())
    under_way = covered + _running(situation, group, loads)

    work = situation.evidence.run_times.of(group)
    worthwhile = scaling.work_per_pilot * (work.start_up + situation.idle_timeout(group.flavor_id))
    if work.run_time is None or work.run_time >= worthwhile:
        return
    at_once = max(1, math.ceil((jobs + under_way + later) * work.run_time / worthwhile))
    amount = math.ceil(sum(request.pilots for request in requests) * (at_once - under_way) / jobs)
    if work.jobs < MIN_JOBS:
        amount = max(amount, scaling.careful_burst - len(situation.unclaimed(group)))
    pilots = situation.pilots_of(group)
    if len(pilots) == 1 and situation.evidence.black_holes.is_suspicious(pilots[0].pilot.name):
        amount = max(amount, 1)  # only a second pilot can show whether the first is a black hole
    why = Why(Reason.SHORT_JOBS, f"jobs take about {work.run_time:.0f} s")
    # The amount is for these very jobs. Others, which ask in a later round, have a count of their own.
    scope = Scope.of(group, frozenset(load.position for load in loads))
    yield Limit(scope, amount, why, limited, spills=group in situation.slow)


def _is_limited(situation: Situation, request: PilotRequest) -> bool:
    # The group's run times say nothing about a class until some of its jobs have left the queue.
    progress = situation.evidence.progress.get(request.job_class)
    if not (request.purpose is Purpose.DEMAND and progress and progress.has_moved) or request.interactive:
        return False
    # Deferred jobs must start at their time, so they cannot take turns on a few pilots.
    return not any(load.demand.is_deferred for load in request.loads)


def _running(situation: Situation, group: Group, loads: Sequence[Load]) -> int:
    """The jobs that run on pilots which can take the waiting jobs next."""
    refused = frozenset().union(*(load.fit.refused_by for load in loads))
    needed_until = situation.now + max(load.fit.duration for load in loads)
    pilots = situation.pilots_made_for(group, loads[0].fit.made_for)
    slots = (each.slot for each in pilots if each.state is State.BUSY and each.slot)
    return sum(slot.running for slot in slots if slot.ad.id not in refused and slot.dies > needed_until)
