"""Which jobs of a class earn a pilot now, if some are deferred or in a cool-down."""

import math
from collections import defaultdict
from datetime import UTC, datetime

from provisioner.config.settings import Settings
from provisioner.model import JobClass, Snapshot, Timing
from provisioner.planning.demand import Demand, Early, Option, why_unserved
from provisioner.planning.evidence import Evidence, Live
from provisioner.planning.results import Why

REASONS = ("deferred", "deferral_missed", "cool_down")
LONGEST_QUEUEING = 600  # that is allowed for, however long `spill_after` is
_LAST_DATE = 253402300799  # the end of the year 9999


def date(time: float) -> str:
    return f"{datetime.fromtimestamp(min(max(time, 0), _LAST_DATE), UTC):%F %T} UTC"


def matchable(job_class: JobClass, now: float) -> tuple[int, float]:
    """How many of its jobs can be matched now, and since when one of them could."""
    jobs, since = job_class.count - sum(each.jobs for each in job_class.timings), math.inf
    if jobs > 0:
        since = 0
    for each in job_class.timings:
        if (opens := max(each.opens, each.cool_down)) <= now < each.closes:
            jobs, since = jobs + each.jobs, min(since, opens)
    return jobs, since


def why(timing: Timing, now: float, read_at: float) -> Why | None:
    """Why jobs cannot be matched now; None if they can."""
    if timing.start is not None and now >= timing.closes:
        if read_at < timing.closes:
            return Why("deferred", f"it was to start at {date(timing.start)}, after the queue was last read")
        return Why("deferral_missed", f"it had to start by {date(timing.closes)}")
    if now < timing.cool_down:
        return Why("cool_down", f"until {date(timing.cool_down)}")
    if timing.start == math.inf:
        return Why("deferred", "the schedd has not worked out its next start yet")
    if timing.start is not None and now < timing.opens:
        return Why("deferred", f"it starts at {date(timing.start)}")
    return None


def apply(demand: Demand, snapshot: Snapshot, settings: Settings, evidence: Evidence) -> None:
    """Leaves the jobs that can be matched now, and deferred ones whose pilot must be launched now."""
    if not demand.job_class.timings:
        return
    now, lead = snapshot.now, _lead(demand, snapshot, settings, evidence)
    waiting: dict[str, list[Timing]] = defaultdict(list)
    for each in demand.job_class.timings:
        if now >= each.closes:
            waiting["missed" if demand.read_at >= each.closes else "unseen"].append(each)
        elif now < each.cool_down:
            waiting["cooling"].append(each)
        elif now < each.opens and each.start is not None:
            waiting["later" if now < each.start - each.prep - lead else "early"].append(each)
    barred = 0
    for state, some in waiting.items():
        jobs = sum(each.jobs for each in some)
        first = min(some, key=lambda each: each.cool_down if state == "cooling" else each.start or 0)
        reason = why(first, now, demand.read_at)
        assert reason
        if len(some) > 1:
            reason = Why(reason.reason, f"for the first, {reason.detail}")
        demand.examples[reason] = first.first_job
        if state == "early":
            demand.early = Early(jobs, max(each.opens for each in some), lead, reason)
            continue
        if state == "missed":
            demand.bar(jobs, None, reason)
        elif demand.is_servable:
            demand.bar(jobs, demand.group, reason)
        else:  # its owner should know now, and not at its start
            demand.bar(jobs, None, why_unserved(demand.job_class.fits))
        barred += jobs
    if barred:  # the jobs that a factory has yet to make may have to wait too
        demand.left = demand.job_class.count - barred


def will_wait(live: Live, demand: Demand, option: Option, snapshot: Snapshot) -> bool:
    """Whether a pilot will still take jobs when deferred ones can be matched."""
    assert demand.early
    needed_until, slot = demand.early.opens + snapshot.pool.period, live.slot
    if live.pilot.job_class == demand.job_class.key and not live.claimed:
        return True  # it was told to wait
    if slot and slot.retires < needed_until:
        return False
    idle_since = snapshot.now if not slot or slot.running else max(slot.changed, live.pilot.started or 0)
    return idle_since + option.policy.idle_timeout(snapshot.pool.negotiation_period) >= needed_until


def _lead(demand: Demand, snapshot: Snapshot, settings: Settings, evidence: Evidence) -> float:
    """From the last cycle that could launch a pilot to its match, with a wait for a node."""
    queueing = min(settings.scaling.spill_after, LONGEST_QUEUEING)
    start_up = max((evidence.start_up(option.group) for option in demand.options), default=0)
    return settings.service.poll_interval + queueing + start_up + snapshot.pool.period
