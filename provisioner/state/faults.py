"""Decides whether a pilot has failed, and what is to blame."""

from collections.abc import Iterator, Mapping
from enum import StrEnum, auto
from typing import NamedTuple

from provisioner.config.settings import ScalingSettings
from provisioner.model import FAILURES, Cause, Pilot, Purpose, Snapshot
from provisioner.state.pilots import CLOCK_TOLERANCE, PilotInventory, collector_was_up
from provisioner.state.progress import QueueProgress

NORMAL_ENDS = (Cause.IDLE, Cause.LIFETIME, Cause.DRAINED)
EARLY_DEATH = 1800  # a pilot that fails after it has run jobs for longer than this counts against nothing


class Fault(StrEnum):
    BROKEN = auto()  # it failed, was stuck or never registered
    MADE_FOR = auto()  # the same, and the cause may be the image or the user that it is made for
    UNCLAIMED = auto()  # it left without a job, while the jobs that it was started for waited
    JOB = auto()  # its job ended it


class PilotFailure(NamedTuple):
    pilot: Pilot
    fault: Fault
    at: float
    detail: str
    shows_pause: bool = False  # found after a restart, and it would not be there without an earlier pause
    rebuilt_at: float = 0  # for an unclaimed pilot that was found after a restart: when

    @property
    def blames_job_image(self) -> bool:
        pilot = self.pilot
        no_collector = pilot.ending and pilot.ending.cause is Cause.NO_COLLECTOR
        return bool(pilot.made_for.image) and not (pilot.pilot_image_failed or no_collector)

    def __str__(self) -> str:
        return f"pilot {self.pilot.name}: {self.detail}"


def find(
    snapshot: Snapshot,
    scaling: ScalingSettings,
    pilots: PilotInventory,
    progress: Mapping[str, QueueProgress],
) -> Iterator[PilotFailure]:
    """Of the current pilots that have a problem now, or have just ended."""
    for members in pilots.current.values():
        for each in members:
            if each.problem:
                pilot = each.pilot
                shows_pause = pilot.name in pilots.just_found and (
                    each.overdue or pilot.purpose is Purpose.PROBE
                )
                yield PilotFailure(pilot, _if_broken(pilot), each.problem_since, each.problem, shows_pause)
    for pilot in filter(pilots.is_current, pilots.just_ended):
        assert pilot.ending
        waiting = progress.get(pilot.job_class)
        if pilot.ending.cause in FAILURES:
            failure = _if_failed(pilot, snapshot, pilots, waiting)
        else:
            failure = waiting and _if_unclaimed(pilot, snapshot, scaling, pilots, waiting)
        if failure:
            yield failure


def _if_failed(
    pilot: Pilot, snapshot: Snapshot, pilots: PilotInventory, waiting: QueueProgress | None
) -> PilotFailure | None:
    ending = pilot.ending
    assert ending
    detail = ending.detail or (f"out of {ending.overrun}" if ending.overrun else ending.cause)
    if ending.cause is Cause.NO_COLLECTOR and not collector_was_up(pilot, snapshot):
        return None
    had_a_job = bool(ending.jobs_run) or pilot.name in pilots.seen_with_a_job
    # If the class of the pilot has not moved since the launch, the job was of another class.
    watched = waiting and waiting.since <= pilot.created + CLOCK_TOLERANCE
    own_job = pilot.job_class and not (waiting and watched and not waiting.has_moved_since(pilot.created))
    if ending.overrun:
        due_to_job = ending.jobs_run != 0
    else:
        early = ending.at - (pilot.started or pilot.created) <= EARLY_DEATH
        due_to_job = had_a_job and early and ending.cause is Cause.FAILED
    if own_job and due_to_job:
        return PilotFailure(pilot, Fault.JOB, ending.at, detail)
    if had_a_job:
        return None
    shows_pause = pilot.name in pilots.just_found and pilot.purpose is Purpose.PROBE
    return PilotFailure(pilot, _if_broken(pilot), ending.at, detail, shows_pause)


def _if_broken(pilot: Pilot) -> Fault:
    return Fault.MADE_FOR if any(pilot.made_for) else Fault.BROKEN


def _if_unclaimed(
    pilot: Pilot, snapshot: Snapshot, scaling: ScalingSettings, pilots: PilotInventory, waiting: QueueProgress
) -> PilotFailure | None:
    ending, started = pilot.ending, pilot.started or pilot.created
    assert ending
    gave_up = ending.cause in (Cause.IDLE, Cause.LIFETIME)
    if not gave_up or ending.jobs_run != 0 or not collector_was_up(pilot, snapshot):
        return None
    if ending.at - max(started, waiting.opened) < 2 * snapshot.pool.period:  # it had no time to be matched
        return None
    if waiting.since > started:
        # After a restart, we have not seen the class wait for all that time. Other signs must show it.
        cluster = pilot.first_job.partition(".")[0] + "."
        same_submission = any(job.startswith(cluster) for job in waiting.first_jobs)
        in_first_pause = snapshot.now - ending.at < scaling.first_pause
        probed = pilots.last_probe.get(pilot.group, 0) >= pilot.created
        if not (same_submission or (pilot.name in pilots.just_found and (in_first_pause or probed))):
            return None
    detail = f"it had no job in {ending.at - started:.0f} s"
    rebuilt_at = snapshot.now if pilot.name in pilots.just_found else 0
    return PilotFailure(pilot, Fault.UNCLAIMED, ending.at, detail, rebuilt_at=rebuilt_at)
