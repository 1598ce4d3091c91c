"""Back-off after failed pilots: what is paused, and until when.

Nothing here is stored. It is worked out from the failures in each cycle, so a restart gives the same result.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from provisioner.backoff import Backoff
from provisioner.config.settings import ScalingSettings
from provisioner.model import ANY_JOB, Cause, Fit, FlavorId, Group, MadeFor, Purpose, State, Verdict
from provisioner.planning import nodes
from provisioner.planning.results import Pause
from provisioner.reasons import Reason, Why
from provisioner.state import Evidence
from provisioner.state.failures import FAILURES_TO_PAUSE, MAX_FAILURES, OfClass, OfMadeFor, survivors
from provisioner.state.faults import Fault, PilotFailure
from provisioner.state.progress import QueueProgress

JOB_LEASE = 2400  # HTCondor's default. For so long, the job of a dead pilot still shows as running


@dataclass(frozen=True)
class Pauses:
    """The pauses that are caused by failures since the last success."""

    scaling: ScalingSettings
    evidence: Evidence
    by_scope: Mapping[tuple[FlavorId | Group, str], Pause]  # with the job class, if it is for only one
    recent: Mapping[tuple[Group, str], Sequence[PilotFailure]]  # of a job class, since the last success
    unclaimed: Mapping[Group, Sequence[PilotFailure]]  # the latest last
    nodes: nodes.BadNodes
    of_made_for: Mapping[OfMadeFor, Pause]

    @cached_property
    def of_broken_pilots(self) -> list[FlavorId | Group]:
        return [where for where, job_class in self.by_scope if not job_class]

    @cached_property
    def _unclaimed_of_class(self) -> Mapping[tuple[Group, str], Sequence[PilotFailure]]:
        found = defaultdict(list)
        for group, failures in self.unclaimed.items():
            for failure in failures:
                found[group, failure.pilot.job_class].append(failure)
        return dict(found)

    def on(self, group: Group, job_class: str, fit: Fit | None, spare: MadeFor = ANY_JOB) -> Pause | None:
        """The pause on a new pilot's image or user, or else the widest. A spare has no class and no fit."""
        made_for = fit.made_for if fit else spare
        if own := self.on_made_for(OfMadeFor(group.flavor_id, made_for)):
            return own
        for where in (group.flavor_id, group) if self.by_scope and not made_for.image else ():
            pause = self.by_scope.get((where, ""))
            if pause and pause.submitter in ("", self.evidence.submitter_of(job_class)):
                return pause
        of_jobs = self.by_scope.get((group, job_class)) if fit else None
        unclaimed = self._if_unclaimed(group, job_class, fit) if fit and group in self.unclaimed else None
        return max(filter(None, (of_jobs, unclaimed)), key=lambda pause: pause.until, default=None)

    def on_made_for(self, scope: OfMadeFor) -> Pause | None:
        """That on all images or users, or else that on this one."""
        pauses = self.of_made_for
        return pauses.get(scope.all_alike) or pauses.get(scope) if pauses else None

    def _waited_beside(self, failure: PilotFailure, job_class: str, progress: QueueProgress) -> bool:
        """Whether no job of the class started while this pilot was idle."""
        if progress.moved <= (failure.pilot.started or 0):
            return True
        # A restart has lost that knowledge. We assume it for the other classes of the same submitter.
        submitter = self.evidence.submitter_of(job_class)
        same_submitter = bool(submitter) and submitter == self.evidence.submitter_of(failure.pilot.job_class)
        return same_submitter and progress.moved <= failure.rebuilt_at

    def _if_unclaimed(self, group: Group, job_class: str, fit: Fit) -> Pause | None:
        failures = self.unclaimed[group]
        found = {each.pilot.name: each for each in self._unclaimed_of_class.get((group, job_class), ())}
        # A pilot for another class counts too, if this class fitted it and did not move while it was idle.
        progress = self.evidence.progress.get(job_class)
        if progress and fit.verdict is Verdict.YES and not fit.refused_by:
            found |= {
                each.pilot.name: each
                for each in failures[-MAX_FAILURES:]
                if (each.pilot.gpu_models, each.pilot.made_for) == (fit.gpu_models, fit.made_for)
                and self._waited_beside(each, job_class, progress)
            }
        # Pilots of the same burst may have had jobs. So only one that was created after it left counts.
        success = self.evidence.failures.last_success(OfClass(group, job_class, Fault.UNCLAIMED))
        streak = sorted((each for each in found.values() if each.at > success), key=lambda each: each.at)
        if not streak:
            return None
        # A few unclaimed pilots may be chance. Many show a limit, under which single jobs still start.
        if (
            len(streak) < FAILURES_TO_PAUSE
            and progress
            and progress.moved > max(progress.since, streak[-1].at)
        ):
            return None
        seconds = Backoff(self.scaling.first_pause, self.scaling.max_pause).pause(_probes(streak))
        # Each such probe takes an idle limit, so the first doublings alone would leave almost no pause.
        seconds = max(seconds, min((streak[-1].at - streak[0].at) / 2, self.scaling.max_pause))
        why = Why(Reason.PILOTS_UNCLAIMED, str(streak[-1]))
        return Pause(group, why, streak[-1].at + seconds, "a new pilot gets one of these jobs", job_class)


def find(now: float, scaling: ScalingSettings, evidence: Evidence) -> Pauses:
    history = evidence.failures
    broken = history.of_fault(Fault.BROKEN)
    bad_nodes = nodes.find(now, scaling.max_pause, evidence)
    unexplained = [f for f in broken if f.shows_pause or f.pilot.name not in bad_nodes.to_blame_for]
    pauses = (*_of_broken(scaling, evidence, unexplained), *_of_jobs(now, scaling, evidence))
    by_scope = {(pause.where, pause.job_class): pause for pause in pauses}
    recent = defaultdict(
        list, {(s.group, s.job_class): list(some) for s, some in history.due_to_jobs.items()}
    )
    for failure in broken:
        if failure.pilot.created > history.last_success(failure.pilot.group):
            recent[failure.pilot.group, failure.pilot.job_class].append(failure)
    made_for = defaultdict(list)
    for failure in history.of_fault(Fault.MADE_FOR):
        if failure.pilot.created > history.last_success(OfMadeFor.of(failure.pilot)):
            recent[failure.pilot.group, failure.pilot.job_class].append(failure)
            made_for[OfMadeFor.of(failure.pilot)].append(failure)
    unclaimed = defaultdict(list)
    for failure in history.of_fault(Fault.UNCLAIMED):
        unclaimed[failure.pilot.group].append(failure)
    own = {
        OfMadeFor(FlavorId(*p.where[:2]), p.made_for): p for p in _of_made_for(scaling, evidence, made_for)
    }
    return Pauses(scaling, evidence, by_scope, dict(recent), dict(unclaimed), bad_nodes, own)


def _end_of_pause(scaling: ScalingSettings, streak: Sequence[PilotFailure]) -> float:
    longest = min(scaling.max_pause, max(scaling.first_pause, scaling.max_failure_pause))
    return streak[-1].at + Backoff(scaling.first_pause, longest).pause(_probes(streak))


def _of_made_for(
    scaling: ScalingSettings, evidence: Evidence, streaks: Mapping[OfMadeFor, Sequence[PilotFailure]]
) -> Iterator[Pause]:
    common: dict[OfMadeFor, list[PilotFailure]] = defaultdict(list)
    for (flavor, made_for), streak in streaks.items():
        # One stuck pilot is enough, since its backend has already tried it several times.
        if len(streak) >= FAILURES_TO_PAUSE or any(each.pilot.stuck or each.shows_pause for each in streak):
            why = Why(
                Reason.IMAGE_FAILING if streak[-1].blames_job_image else Reason.PILOTS_FAILING,
                str(streak[-1]),
            )
            until = _end_of_pause(scaling, streak)
            yield Pause(flavor, why, until, "a new pilot for these jobs works", made_for=made_for)
        alike = OfMadeFor(flavor, made_for).all_alike
        success = evidence.failures.last_success(alike)
        common[alike] += (
            each for each in streak if each.pilot.created > success and not each.blames_job_image
        )
    for (flavor, made_for), some in common.items():
        if len({evidence.owner_of(each.pilot) for each in some}) >= FAILURES_TO_PAUSE:
            some.sort(key=lambda each: each.at)
            why, until = Why(Reason.PILOTS_FAILING, str(some[-1])), _end_of_pause(scaling, some)
            yield Pause(
                flavor, why, until, "a new pilot works, or the pilots' settings change", made_for=made_for
            )


def _of_broken(
    scaling: ScalingSettings, evidence: Evidence, broken: Sequence[PilotFailure]
) -> Iterator[Pause]:
    streaks: dict[FlavorId | Group, list[PilotFailure]] = defaultdict(list)
    for failure in broken:
        for scope in (failure.pilot.group, failure.pilot.group.flavor_id):
            if failure.pilot.created > evidence.failures.last_success(scope):
                streaks[scope].append(failure)
    for scope, streak in streaks.items():
        # The failures of only one group may be due to its shape, so they do not pause the flavor.
        widespread = isinstance(scope, Group) or len({each.pilot.group for each in streak}) > 1
        # Only one stuck pilot is kept as the sign of a pause, and that may have been the flavor's.
        widespread |= any(each.shows_pause and not each.pilot.ending for each in streak)
        if widespread and (len(streak) >= FAILURES_TO_PAUSE or any(each.shows_pause for each in streak)):
            until = _end_of_pause(scaling, streak)
            why = Why(Reason.PILOTS_FAILING, str(streak[-1]))
            ends_when = "a new pilot works, or the pilots' settings change"
            yield Pause(scope, why, until, ends_when, submitter=_submitter_to_blame(evidence, streak))


def _submitter_to_blame(evidence: Evidence, streak: Sequence[PilotFailure]) -> str:
    """A job may have killed a pilot that left no exit record. We suspect that first, while others work."""
    endings = [each.pilot.ending if each.pilot.started else None for each in streak]
    submitters = {evidence.submitter_of(each.pilot.job_class) for each in streak}
    if len(submitters) > 1 or not all(e and e.cause is Cause.FAILED and e.jobs_run is None for e in endings):
        return ""
    flavor = streak[0].pilot.group.flavor_id
    members = (
        each for group, some in evidence.pilots.current.items() if group.flavor_id == flavor for each in some
    )
    return submitters.pop() if any(each.state is State.BUSY for each in members) else ""


def _of_jobs(now: float, scaling: ScalingSettings, evidence: Evidence) -> Iterator[Pause]:
    backoff = Backoff(scaling.first_pause, scaling.max_pause)
    for scope, streak in evidence.failures.due_to_jobs.items():
        last, progress = streak[-1], evidence.progress.get(scope.job_class)
        overrun = last.pilot.ending and last.pilot.ending.overrun
        if len(streak) >= FAILURES_TO_PAUSE and (overrun or not _works(now, evidence, scope, streak)):
            # A pause that began with the pilot's end would be over before its job is idle again.
            begins = min(max(last.at, progress.since if progress else 0), last.at + JOB_LEASE)
            until = begins + backoff.pause(_probes(streak))
            ends_when = "a new pilot finishes one of these jobs, or runs twice as long as the failed ones"
            why = Why(Reason.PILOTS_OVERRUN if overrun else Reason.PILOTS_FAILING, str(last))
            yield Pause(scope.group, why, until, ends_when, scope.job_class)


def _works(now: float, evidence: Evidence, scope: OfClass, streak: Sequence[PilotFailure]) -> bool:
    """Whether older pilots of the class work. If so, another class's jobs probably ended these pilots."""
    return any(not pilot.ending for pilot in survivors(now, scope, streak, evidence.pilots))


def _probes(streak: Sequence[PilotFailure]) -> int:
    return sum(each.pilot.purpose is Purpose.PROBE for each in streak)
