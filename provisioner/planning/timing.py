"""Which jobs of a class get a pilot now, if some are deferred or in a cool-down."""

import math
from collections import defaultdict
from datetime import UTC, datetime

from provisioner.model import Timing
from provisioner.planning.demand import Demand, Early, Jobs
from provisioner.planning.situation import Situation
from provisioner.planning.waiting import why_unserved
from provisioner.reasons import Reason, Why

REASONS = (Reason.DEFERRED, Reason.DEFERRAL_MISSED, Reason.COOL_DOWN)
MAX_NODE_WAIT = 600  # that is allowed for, however long `spill_after` is
_LAST_DATE = 253402300799  # the end of the year 9999


def date(time: float) -> str:
    return f"{datetime.fromtimestamp(min(max(time, 0), _LAST_DATE), UTC):%F %T} UTC"


def why(timing: Timing, now: float, read_at: float) -> Why | None:
    """Why jobs cannot be matched now; None if they can."""
    if timing.start is not None and now >= timing.closes:
        if read_at < timing.closes:
            detail = f"it was to start at {date(timing.start)}, after the queue was last read"
            return Why(Reason.DEFERRED, detail)
        return Why(Reason.DEFERRAL_MISSED, f"it had to start by {date(timing.closes)}")
    if now < timing.cool_down:
        return Why(Reason.COOL_DOWN, f"until {date(timing.cool_down)}")
    if timing.start == math.inf:
        return Why(Reason.DEFERRED, "the schedd has not worked out its next start yet")
    if timing.start is not None and now < timing.opens:
        return Why(Reason.DEFERRED, f"it starts at {date(timing.start)}")
    return None


def apply(situation: Situation, demand: Demand) -> Demand:
    """Leaves the jobs that can be matched now, and deferred ones whose pilot must be launched now."""
    if demand.job_class.blocked or not demand.job_class.timings:
        return demand
    now, lead = situation.now, _lead(situation, demand)
    by_state: dict[str, list[Timing]] = defaultdict(list)
    for each in demand.job_class.timings:
        if now >= each.closes:
            by_state["missed" if demand.read_at >= each.closes else "unseen"].append(each)
        elif now < each.cool_down:
            by_state["cooling"].append(each)
        elif now < each.opens and each.start is not None:
            by_state["later" if now < each.start - each.prep - lead else "early"].append(each)
    ineligible = []
    for state, some in by_state.items():
        jobs = sum(each.jobs for each in some)
        first = min(some, key=lambda each: each.cool_down if state == "cooling" else each.start or 0)
        reason = why(first, now, demand.read_at)
        assert reason
        if len(some) > 1:
            reason = Why(reason.reason, f"for the first, {reason.detail}")
        if state == "early":
            demand = demand._replace(early=Early(jobs, max(each.opens for each in some), lead, reason))
        elif state == "missed":
            ineligible.append(Jobs(jobs, None, reason, first.first_job))
        elif demand.is_servable:
            ineligible.append(Jobs(jobs, demand.first_group, reason, first.first_job))
        else:  # the owner should learn this now, and not at the start time
            ineligible.append(Jobs(jobs, None, why_unserved(demand.job_class.fits)))
    if not ineligible:
        return demand
    # Unmaterialized jobs may have to wait too, so they are left out.
    left = demand.job_class.count - sum(jobs.number for jobs in ineligible)
    return demand._replace(left=left, ineligible=(*demand.ineligible, *ineligible))


def _lead(situation: Situation, demand: Demand) -> float:
    """The seconds from the last cycle that could launch a pilot to its match, with a wait for a node."""
    settings, run_times = situation.settings, situation.evidence.run_times
    node_wait = min(settings.scaling.spill_after, MAX_NODE_WAIT)
    start_up = max((run_times.of(demand.group(flavor)).start_up for flavor in demand.flavors), default=0)
    return settings.service.poll_interval + node_wait + start_up + situation.snapshot.pool.period
