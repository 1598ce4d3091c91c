"""The pilots that failed, and the latest that worked. `planning.pauses` turns them into pauses.

A restart rebuilds both from the pilots that the backends still list.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from provisioner.config.settings import ScalingSettings
from provisioner.model import FlavorId, Group, MadeFor, Pilot, Purpose, Snapshot
from provisioner.state import faults
from provisioner.state.faults import NORMAL_ENDS, Fault, PilotFailure
from provisioner.state.pilots import MAX_AGE, PilotInventory
from provisioner.state.progress import QueueProgress

FAILURES_TO_PAUSE = 3
STABLE_AFTER = 60  # a registered pilot that has run for so long did not die at once
MAX_FAILURES = 16  # that are kept for one node or job class of a group: enough to reach the longest pause

Progress = Mapping[str, QueueProgress]


class OnNode(NamedTuple):
    flavor_id: FlavorId
    node: str


class OfClass(NamedTuple):
    """The pilots of a group that were started for one job class, as to one kind of fault."""

    group: Group
    job_class: str
    fault: Fault

    @property
    def flavor_id(self) -> FlavorId:
        return self.group.flavor_id


class OfMadeFor(NamedTuple):
    """The pilots of a flavor that are made for one image, one user, or both."""

    flavor_id: FlavorId
    made_for: MadeFor

    @classmethod
    def of(cls, pilot: Pilot) -> "OfMadeFor":
        return cls(pilot.group.flavor_id, pilot.made_for)

    @property
    def all_alike(self) -> "OfMadeFor":
        """Those for any image, or any user. They have the pilot image and the settings in common."""
        return OfMadeFor(self.flavor_id, MadeFor(*("*" if name else "" for name in self.made_for)))


Scope = FlavorId | Group | OnNode | OfClass | OfMadeFor
_on_node = lru_cache(maxsize=4096)(OnNode)  # faster than making it again in each cycle


@dataclass(frozen=True)
class FailureHistory:
    by_pilot: Mapping[str, PilotFailure] = field(default_factory=dict)
    successes: Mapping[Scope, float] = field(default_factory=dict)  # when the newest good pilot was created
    flavors: frozenset[FlavorId] = frozenset()  # that they may be about

    def last_success(self, scope: Scope) -> float:
        return self.successes.get(scope, -1)

    def of_fault(self, fault: Fault) -> list[PilotFailure]:
        """The latest last."""
        return sorted((each for each in self.by_pilot.values() if each.fault is fault), key=lambda f: f.at)

    @cached_property
    def due_to_jobs(self) -> Mapping[OfClass, Sequence[PilotFailure]]:
        """For each class, the pilots that its jobs have ended since its last good one."""
        found = defaultdict(list)
        for failure in self.of_fault(Fault.JOB):
            scope = OfClass(failure.pilot.group, failure.pilot.job_class, Fault.JOB)
            if failure.pilot.created > self.last_success(scope):
                found[scope].append(failure)
        return dict(found)

    def update(
        self, snapshot: Snapshot, scaling: ScalingSettings, pilots: PilotInventory, progress: Progress
    ) -> "FailureHistory":
        now = snapshot.now
        failures = {
            name: failure
            for name, failure in self.by_pilot.items()
            if failure.at > now - MAX_AGE and failure.pilot.group.flavor_id in pilots.unchanged
        }
        successes = dict(self.successes)
        for scope in [scope for scope, at in successes.items() if at <= now - MAX_AGE]:
            del successes[scope]
        for scope in self.successes if self.flavors - pilots.unchanged else ():
            if (scope if isinstance(scope, FlavorId) else scope.flavor_id) not in pilots.unchanged:
                successes.pop(scope, None)
        failed_classes = {failure.pilot.job_class for failure in failures.values()}
        for good in _good_pilots(now, pilots):
            _record(successes, _successes(good, progress, failed_classes))
        for name in [name for name in failures if name in pilots.active]:
            if pilots.active[name].pilot.started is not None and not pilots.active[name].problem:
                del failures[name]  # it has started, or joined the pool, after all
        for failure in faults.find(snapshot, scaling, pilots, progress):
            failures.setdefault(failure.pilot.name, failure)
        failures = _latest(failures.values())
        for scope, streak in FailureHistory(failures, successes).due_to_jobs.items():
            _record(successes, ((scope, pilot.created) for pilot in survivors(now, scope, streak, pilots)))
        return FailureHistory(failures, successes, frozenset(pilots.revisions))


def _record(successes: dict[Scope, float], new: Iterable[tuple[Scope, float]]) -> None:
    for scope, created in new:
        if created > successes.get(scope, -1):
            successes[scope] = created


def _good_pilots(now: float, pilots: PilotInventory) -> Iterator[list[tuple[Pilot, bool]]]:
    """Lists of pilots of one group, the oldest first, each with whether it has had a job."""
    for members in pilots.current.values():
        good = [
            (each.pilot, each.claimed)
            for each in members
            if each.pilot.started is not None
            and (each.claimed or (each.slot and now - each.pilot.started > STABLE_AFTER))
        ]
        if good:
            yield good
    for pilot in filter(pilots.is_current, pilots.just_ended):
        if pilot.ending and pilot.ending.cause in NORMAL_ENDS:
            yield [(pilot, bool(pilot.ending.jobs_run))]


def _successes(
    good: Sequence[tuple[Pilot, bool]], progress: Progress, failed_classes: set[str]
) -> Iterator[tuple[Scope, float]]:
    newest, _ = good[-1]
    group, flavor = newest.group, newest.group.flavor_id
    # A pilot inside a job's image does not show that the flavor's own image works.
    if ordinary := next((pilot for pilot, _ in reversed(good) if not pilot.made_for.image), None):
        yield flavor, ordinary.created
        yield group, ordinary.created
    for node, created in {pilot.node: pilot.created for pilot, _ in good}.items():
        yield _on_node(flavor, node), created
    for made_for, created in {pilot.made_for: pilot.created for pilot, _ in good}.items():
        if any(made_for):
            yield (scope := OfMadeFor(flavor, made_for)), created
            yield scope.all_alike, created
    claimed = [pilot for pilot, had_a_job in good if had_a_job]
    # A job of another class may have taken the pilot. That is no success for the pilot's own class.
    classes = {
        p.job_class: p.created
        for p in claimed
        if p.job_class not in progress or _has_moved_since(progress[p.job_class], p)
    }
    for key, created in classes.items():
        yield OfClass(group, key, Fault.UNCLAIMED), created
    # The paused classes of a group share one probe. It counts for each class that has moved since.
    if failed_classes and (probes := [p.created for p in claimed if p.purpose is Purpose.PROBE]):
        for key in failed_classes & progress.keys():
            if progress[key].moved >= probes[-1]:
                yield OfClass(group, key, Fault.UNCLAIMED), probes[-1]


def _has_moved_since(progress: QueueProgress, pilot: Pilot) -> bool:
    """Whether jobs of the class that a pilot was started for have left the queue since its launch."""
    return progress.moved >= pilot.created and (
        progress.has_moved or pilot.first_job not in progress.first_jobs
    )


def survivors(
    now: float, scope: OfClass, streak: Sequence[PilotFailure], pilots: PilotInventory
) -> Iterator[Pilot]:
    """Pilots of the class that have finished a job, or run twice as long as any that its jobs ended."""
    longest = max(failure.at - (failure.pilot.started or failure.pilot.created) for failure in streak)
    for each in pilots.current.get(scope.group, ()):
        outlasted = each.slot and each.claimed and now - (each.pilot.started or now) > 2 * longest
        if each.pilot.job_class == scope.job_class and (each.jobs_ended or outlasted):
            yield each.pilot
    for pilot in pilots.just_ended:
        worked = pilot.ending and pilot.ending.jobs_run and pilot.ending.cause in NORMAL_ENDS
        if worked and (pilot.group, pilot.job_class) == (scope.group, scope.job_class):
            yield pilot


def _latest(failures: Iterable[PilotFailure]) -> dict[str, PilotFailure]:
    alike = defaultdict(list)
    for failure in sorted(failures, key=lambda failure: failure.at):
        pilot = failure.pilot
        where = pilot.node if failure.fault is Fault.BROKEN else pilot.job_class
        alike[pilot.group, failure.fault, where].append(failure)
    return {failure.pilot.name: failure for some in alike.values() for failure in some[-MAX_FAILURES:]}
