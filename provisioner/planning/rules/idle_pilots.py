"""No new pilot, not even a probe, for jobs that do not start on an idle pilot which fits them."""

from collections import defaultdict
from collections.abc import Iterator

from provisioner.model import State, Verdict
from provisioner.planning.limits import Limit, Load, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.state.pilots import ActivePilot

LEAST_TIME = 120  # that they get to start, even if two negotiation cycles take less


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    time = max(LEAST_TIME, 2 * situation.snapshot.pool.period)
    pilots = situation.evidence.pilots.current.get(wanted.group, ())
    idle = defaultdict(list)
    for each in pilots:
        if each.state is State.IDLE and situation.now - each.idle_since > time:
            idle[each.pilot.made_for].append(each)
    for request in wanted.requests if idle and situation.snapshot.pool.ok else ():
        alike = idle.get(request.made_for, ())
        unused = (e for e in alike if all(_did_not_start(situation, load, e, time) for load in request.loads))
        if request.loads and (first := next(unused, None)):
            why = Why(Reason.PILOTS_UNCLAIMED, f"pilot {first.pilot.name} is idle")
            yield Limit(Scope.of(wanted.group), 0, why, {request.number})


def _did_not_start(situation: Situation, load: Load, each: ActivePilot, time: float) -> bool:
    slot, fit, read_at = each.slot, load.fit, load.demand.read_at
    progress = situation.evidence.progress.get(load.demand.job_class.key)
    if not (slot and progress and fit.verdict is Verdict.YES) or load.demand.early:
        return False
    accepts = slot.ad.id not in fit.refused_by and fit.avoids.isdisjoint(slot.names)
    if not accepts or slot.dies - situation.now < fit.duration:
        return False
    return read_at - max(each.idle_since, progress.moved, progress.opened) > time
