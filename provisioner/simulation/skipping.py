"""Which of the service's cycles need not be simulated, because they would do nothing.

A cycle always runs after a job or a pilot has changed. This is about what time alone can cause.
"""

from collections.abc import Iterator

from provisioner.engine import Cycle
from provisioner.model import State, Subgroup
from provisioner.planning import Plan, arrivals
from provisioner.planning.situation import Situation
from provisioner.planning.supply import CLAIM_TO_START
from provisioner.reasons import Reason
from provisioner.state.failures import STABLE_AFTER
from provisioner.state.pilots import ActivePilot

LONGEST_SKIP = 6 * 3600

# Jobs that wait for one of these get no pilot until something changes, or until a time that is known.
_LASTING = frozenset(
    {
        *(Reason.PILOT_ON_ITS_WAY, Reason.PAUSED, Reason.PILOTS_FAILING, Reason.PILOTS_UNCLAIMED),
        *(Reason.QUOTA_PILOTS, Reason.QUOTA_CPUS, Reason.QUOTA_MEMORY, Reason.QUOTA_GPUS),
        *(Reason.QUOTA_PILOTS_PER_GROUP, Reason.NO_FLAVOR, Reason.NO_MATCH, Reason.TOO_LARGE),
        *(Reason.OTHER_KIND, Reason.PILOT_READY, Reason.FAIR_SHARE),
    }
)


def quiet_until(cycle: Cycle, last_claim: float) -> float:
    """No cycle before this time would start, drain or withdraw a pilot."""
    now, plan, settings = cycle.snapshot.now, cycle.plan, cycle.settings
    policies = [settings.policy(flavor.id) for flavor in cycle.snapshot.flavors]
    if plan.grants or plan.surplus or any(policy.flavor.spares for policy in policies):
        return now
    if plan.waiting and (
        now < last_claim + CLAIM_TO_START
        or plan.is_contested
        or any(each.why.reason not in _LASTING for each in plan.waiting)
        or any(policy.min_job_wait for policy in policies)
    ):
        return now
    until = now + LONGEST_SKIP
    for time in _deadlines(cycle):
        if time <= now:
            return now
        until = min(until, time)
    return until


def _deadlines(cycle: Cycle) -> Iterator[float]:
    now, plan, settings, evidence = cycle.snapshot.now, cycle.plan, cycle.settings, cycle.evidence
    situation = Situation(cycle.snapshot, settings, evidence)
    asked, busy = {each.pilot.name for each in plan.drains}, State.BUSY
    for each in [each for each in evidence.pilots.active.values() if each.state is not busy]:
        pilot, policy = each.pilot, settings.policy(each.pilot.group.flavor_id)
        if not each.slot:  # it may become late
            limits = settings.scaling.spill_after, policy.backend.start_timeout, policy.pilot.connect_timeout
            yield (pilot.placed or pilot.created) + min(limits)
        elif each.state is State.IDLE and pilot.name not in asked:
            yield _idle_until(situation, each, plan)
    if evidence.black_holes.suspicious:
        yield now
    yield from (pause.until for pause in plan.pauses if pause.until > now)
    if any(fit.learned for each in plan.waiting for fit in each.job_class.fits.values()):
        retries = (at + settings.scaling.max_pause for at in evidence.flavors.last_created.values())
        yield from (at for at in retries if at > now)


def _idle_until(situation: Situation, each: ActivePilot, plan: Plan) -> float:
    """Until when the plan for an idle pilot that it did not ask to leave stays the same."""
    group, now = each.pilot.group, situation.now
    if not situation.idle_pilots_leave(group.flavor_id):
        return now if plan.waiting else now + LONGEST_SKIP
    is_expected = arrivals.likely(plan.arrivals[Subgroup(group, each.pilot.made_for)])
    if each.claimed or each.pilot.name not in plan.needed or is_expected:
        return now
    # So it stays for a waiting job.
    return min(situation.reserved_until(each), (each.pilot.started or 0) + STABLE_AFTER)
