"""Once a flavor has run a job, a group may have more unclaimed pilots as its pilots get jobs."""

from collections.abc import Iterator, Sequence

from provisioner.model import Group, State
from provisioner.planning.limits import Limit, PilotRequest, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.state.failures import OfClass
from provisioner.state.faults import Fault
from provisioner.state.pilots import CLOCK_TOLERANCE, ActivePilot

UNCLAIMED_PER_BUSY_PILOT = 4
MOST_SHARING = 4  # groups with unclaimed pilots share the CPUs of a large first burst, down to a quarter
FAST_SCALE_UP_FACTOR = 60  # a fast scale-up adds this many times `first_burst / work_per_pilot` CPUs


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    if wanted.group.flavor_id in situation.evidence.flavors.proven:
        for models, requests in wanted.by_gpu_models().items():
            yield from _limits(situation, wanted.group, models, requests)


def _limits(
    situation: Situation, group: Group, models: tuple[str, ...], requests: Sequence[PilotRequest]
) -> Iterator[Limit]:
    scaling, slow = situation.settings.scaling, group in situation.slow
    busy = [each for each in situation.pilots_of(group) if each.state is State.BUSY]
    unclaimed, ignored = situation.count_unclaimed(group, models)
    sharing = situation.groups_with_unclaimed[group.flavor_id] + (not situation.unclaimed(group))
    burst = situation.first_burst(group, group.shape.weight * min(sharing, MOST_SHARING))
    # A large first burst takes the place of the fast scale-up, and is not renewed until its jobs have lasted.
    is_large = situation.has_large_burst(group)
    new = situation.just_claimed(group) if is_large else 0
    usual = burst + UNCLAIMED_PER_BUSY_PILOT * (len(busy) - new) - unclaimed - new
    cpus = int(FAST_SCALE_UP_FACTOR * scaling.careful_burst / max(1, scaling.work_per_pilot))
    extra = cpus // group.shape.weight
    fast = extra and not is_large and _can_scale_up_fast(situation, group, busy)
    # Pilots that left unclaimed show a limit on their submitter's jobs, which more pilots would also meet.
    failures = situation.pauses.unclaimed.get(group, ())
    limited = {situation.evidence.submitter_of(each.pilot.job_class) for each in failures}
    ordinary = {
        request.number
        for request in requests
        if not fast
        or limited & {"", request.submitter}
        or not _has_had_a_job(situation, group, request.job_class)
    }
    why = Why(Reason.RAMP)
    yield Limit(Scope.of(group, (ignored, "usual")), usual, why, ordinary, slow)
    yield Limit(Scope.of(group, (ignored, "fast")), usual + extra, why, {r.number for r in requests}, slow)


def _can_scale_up_fast(situation: Situation, group: Group, busy: Sequence[ActivePilot]) -> bool:
    if group in situation.slow:  # more pilots would find no room either
        return False
    if situation.evidence.run_times.of(group).run_time is not None:  # the rule for short jobs then applies
        return bool(busy)
    return any(each.is_working(situation.now) and not each.jobs_ended for each in busy)


def _has_had_a_job(situation: Situation, group: Group, job_class: str) -> bool:
    """Whether a pilot that was started for these very jobs has had one, since the last restart."""
    progress = situation.evidence.progress.get(job_class)
    created = situation.evidence.failures.last_success(OfClass(group, job_class, Fault.UNCLAIMED))
    return bool(progress and progress.has_moved and created > progress.since - CLOCK_TOLERANCE)
