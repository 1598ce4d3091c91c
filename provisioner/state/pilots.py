"""The pilots that exist now, as their backends and the collector show them together.

A restart loses when each pilot got its first job, and that a pilot which has left the pool was ever in it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from provisioner.config.settings import Settings
from provisioner.model import (
    COLLECTOR_REFILL,
    Cause,
    Ending,
    FlavorId,
    Group,
    Pilot,
    Purpose,
    Slot,
    Snapshot,
    State,
    Subgroup,
)

MAX_AGE = 86400  # older evidence is forgotten
CLOCK_TOLERANCE = 5  # backends round a pilot's creation time
MIN_RUN_TIME = 10  # a job that has run for so long did not fail at once
REGISTRATION_GRACE = 60  # beyond the pilot's own `connect_timeout`
STUCK_TIMEOUT = 30  # for a pilot that is made for some jobs. It must not keep the quota from others
EXIT_RECORD_DELAY = 30  # from leaving the pool to being listed as ended


class ActivePilot(NamedTuple):
    """A pilot that has not ended."""

    pilot: Pilot
    state: State
    slot: Slot | None = None
    claimed: bool = False  # it has had a job
    problem: str = ""  # it is stuck, or has not registered in time
    problem_since: float = 0
    overdue: bool = False  # it has not started within `start_timeout`, and may be removed
    listed: bool = True  # False while only its launch is known
    missing_since: float | None = None  # from the collector
    claimed_at: float = 0  # when it got its first job; 0 if that was before we first saw it
    job_started_at: float = 0  # when its latest job started; after a restart, when its latest claim began

    @property
    def jobs_ended(self) -> int:
        # The collector can show a claim before it counts the job as started.
        return max(0, self.slot.jobs_started - self.slot.running) if self.slot else 0

    @property
    def idle_since(self) -> float:
        """For a pilot that has no job now."""
        return max(self.slot.changed if self.slot else 0, self.pilot.started or 0)

    @property
    def is_draining(self) -> bool:
        """An older image ignores the request, which shows only when the pilot has joined the pool."""
        return bool(self.pilot.drain) and (not self.slot or self.slot.can_drain)

    @property
    def is_leaving(self) -> bool:
        """Whether it will take no new job."""
        return self.pilot.terminating or self.state is State.RETIRING or self.is_draining

    def is_working(self, now: float) -> bool:
        """Whether it got its first job at least MIN_RUN_TIME ago."""
        return self.claimed and now - self.claimed_at >= MIN_RUN_TIME


@dataclass(frozen=True)
class PilotInventory:
    active: Mapping[str, ActivePilot] = field(default_factory=dict)  # by name
    ended: Mapping[str, Pilot] = field(default_factory=dict)  # those that the backends still list
    just_ended: tuple[Pilot, ...] = ()  # since the last cycle
    just_found: frozenset[str] = frozenset()  # not known in the last cycle, as after a restart
    seen_with_a_job: frozenset[str] = frozenset()  # of those that have just ended
    revisions: Mapping[FlavorId, str] = field(default_factory=dict)
    # The flavors whose revision is as in the last cycle. Evidence about the others is dropped, so that a
    # repaired image is tried at once, and a changed one has to prove itself.
    unchanged: frozenset[FlavorId] = frozenset()
    jobs_just_started: Mapping[Subgroup, int] = field(default_factory=dict)

    def is_current(self, pilot: Pilot) -> bool:
        """Whether a pilot is like those that its flavor would start now."""
        return self.revisions.get(pilot.group.flavor_id) == pilot.revision and not pilot.inherited

    def is_outdated(self, pilot: Pilot) -> bool:
        """Whether a pilot is known to be made from settings that no longer apply."""
        if pilot.inherited or not pilot.revision:
            return False
        return self.revisions.get(self.flavor_of(pilot)) != pilot.revision

    def flavor_of(self, pilot: Pilot) -> FlavorId:
        """If its flavor is gone, a flavor with the same settings is taken to be the new name."""
        flavor = pilot.group.flavor_id
        if flavor in self.revisions:
            return flavor
        return self._by_revision.get((flavor.backend, pilot.revision), flavor)

    @cached_property
    def _by_revision(self) -> Mapping[tuple[str, str], FlavorId]:
        return {(flavor.backend, revision): flavor for flavor, revision in self.revisions.items()}

    @cached_property
    def by_group(self) -> Mapping[Group, Sequence[ActivePilot]]:
        """The active pilots, the oldest first."""
        groups = defaultdict(list)
        for each in sorted(self.active.values(), key=attrgetter("pilot.created")):
            groups[each.pilot.group].append(each)
        return dict(groups)

    @cached_property
    def by_subgroup(self) -> Mapping[Subgroup, Sequence[ActivePilot]]:
        """The same, by the image and the user that they are made for too."""
        found = {}
        for group, members in self.by_group.items():
            alike = defaultdict(list)
            for each in members:
                alike[each.pilot.made_for].append(each)
            found.update({Subgroup(group, made_for): some for made_for, some in alike.items()})
        return found

    @cached_property
    def current(self) -> Mapping[Group, Sequence[ActivePilot]]:
        """Of `by_group`, the pilots that are current."""
        found = {}
        for group, members in self.by_group.items():
            revision = self.revisions.get(group.flavor_id)
            found[group] = [m for m in members if m.pilot.revision == revision and not m.pilot.inherited]
        return found

    @cached_property
    def last_probe(self) -> Mapping[Group, float]:
        """When the newest listed probe of each group was created."""
        pilots = (*(each.pilot for each in self.active.values()), *self.ended.values())
        probes = sorted((p for p in pilots if p.purpose is Purpose.PROBE), key=lambda pilot: pilot.created)
        return {pilot.group: pilot.created for pilot in probes}

    def _as_seen(self, pilot: Pilot) -> Pilot:
        """A slow backend may take a short pilot for one that never started. The collector knows better."""
        if not (pilot.ending and pilot.ending.cause is Cause.STUCK):
            return pilot
        last = self.active.get(pilot.name)
        if last and last.state not in (State.QUEUED, State.STARTING):
            return replace(pilot, ending=Ending(Cause.IDLE, pilot.ending.at))
        return replace(pilot, ending=self.ended.get(pilot.name, pilot).ending)

    def update(self, snapshot: Snapshot, settings: Settings) -> "PilotInventory":
        active, ended, changed = {}, {}, []
        now, slots, busy = snapshot.now, snapshot.pool.slots, State.BUSY
        for observation in snapshot.backends.values():
            for pilot in observation.pilots:
                name = pilot.name
                if pilot.ending:
                    ended[name] = self._as_seen(pilot)
                elif (
                    (last := self.active.get(name))
                    and last.state is busy
                    and last.pilot is pilot
                    and (slot := slots.get(name))
                    and last.slot is slot
                    and now < slot.retires
                ):
                    active[name] = last  # most pilots, in most cycles
                else:
                    active[name] = _active(pilot, last, snapshot, settings)
                    changed.append((last, active[name]))
        for pilot in snapshot.launching:
            if pilot.name not in active and pilot.name not in ended:
                active[pilot.name] = ActivePilot(pilot, State.QUEUED, listed=False)
        just_ended = [pilot for name, pilot in ended.items() if name not in self.ended]
        just_ended += [
            _vanished(last, snapshot.now)
            for name, last in self.active.items()
            if name not in active
            and name not in ended
            and last.listed
            and last.pilot.group.backend in snapshot.backends
        ]
        revisions = {flavor.id: settings.policy(flavor.id).revision for flavor in snapshot.flavors}
        unchanged = frozenset(flavor for flavor, _ in revisions.items() & self.revisions.items())
        found = frozenset(active).union(ended).difference(self.active, self.ended)
        had_a_job = frozenset(
            p.name for p in just_ended if (last := self.active.get(p.name)) and last.claimed
        )
        started = _jobs_started(changed)
        return PilotInventory(
            active, ended, tuple(just_ended), found, had_a_job, revisions, unchanged, started
        )


def _jobs_started(changed: Iterable[tuple[ActivePilot | None, ActivePilot]]) -> Counter[Subgroup]:
    started: Counter[Subgroup] = Counter()
    for last, each in changed:
        if each.slot and last and each.slot is not last.slot:
            before = last.slot.jobs_started if last.slot else 0
            started[Subgroup(each.pilot.group, each.pilot.made_for)] += each.slot.jobs_started - before
    return started


def cannot_drain(each: ActivePilot, snapshot: Snapshot) -> str:
    """Why a request to drain would not reach the pilot. Empty if it would, as far as is known."""
    if cause := snapshot.backends[each.pilot.group.backend].cannot_drain:
        return cause
    if not each.pilot.drainable:
        return "it was started by an older version of the service, or by another provisioner"
    if each.slot and not each.slot.can_drain:
        return "its image is too old to drain; build the pilot image again"
    return ""


def collector_was_up(pilot: Pilot, snapshot: Snapshot) -> bool:
    """Whether the collector has been up for all of the pilot's run. If not, the pilot is not to blame."""
    return snapshot.pool.ok and snapshot.pool.steady_since <= (pilot.started or pilot.created)


def _active(pilot: Pilot, last: ActivePilot | None, snapshot: Snapshot, settings: Settings) -> ActivePilot:
    now, pool = snapshot.now, snapshot.pool
    slot = pool.slots.get(pilot.name)
    claimed = bool(last and last.claimed)
    if slot is None:
        refilled = pool.ok and now - pool.steady_since > COLLECTOR_REFILL
        trusted = refilled or collector_was_up(pilot, snapshot)
        if not last or last.state in (State.QUEUED, State.STARTING):
            if last and pilot.group.backend in snapshot.unread:  # an old reading cannot show that it is late
                return last
            return _unregistered(pilot, now, settings, trusted)
        if trusted or not last.slot:
            return _left_the_pool(pilot, last, now)
        slot = last.slot
    if pilot.started is None:  # the backend lags behind the collector
        pilot = replace(pilot, started=now)
    retiring = pilot.terminating or now >= slot.retires or (pilot.drain and slot.can_drain)
    state = State.RETIRING if retiring else State.BUSY if slot.running else State.IDLE
    claimed_at = last.claimed_at if last else 0
    if last and not claimed:
        claimed_at = min([now, *(at for at, _ in slot.claims)])
    claimed = claimed or slot.running > 0 or slot.jobs_started > 0
    job_started_at = slot.newest_claim
    if last and last.slot:
        job_started_at = now if slot.jobs_started > last.slot.jobs_started else last.job_started_at
    return ActivePilot(pilot, state, slot, claimed, claimed_at=claimed_at, job_started_at=job_started_at)


def _left_the_pool(pilot: Pilot, last: ActivePilot, now: float) -> ActivePilot:
    since = last.missing_since or now
    # The exit record of an unclaimed pilot may cause a pause, so we wait for it before we replace the pilot.
    if not (last.claimed or pilot.terminating) and now - since < EXIT_RECORD_DELAY:
        return last._replace(pilot=pilot, missing_since=since)
    return ActivePilot(pilot, State.RETIRING, None, last.claimed, missing_since=since)


def _unregistered(pilot: Pilot, now: float, settings: Settings, collector_trusted: bool) -> ActivePilot:
    """A problem is dated by the pilot's own times, so that it has the same date in every cycle."""
    if pilot.state is State.QUEUED and not pilot.stuck:
        return ActivePilot(pilot, pilot.state)
    policy, placed = settings.policy(pilot.group.flavor_id), pilot.placed or pilot.created
    if pilot.stuck:
        problem, since = pilot.detail or "it cannot start", min(now, placed)
    elif pilot.started is None:
        problem = f"it has not started within `start_timeout` ({pilot.detail or 'no cause given'})"
        since = placed + policy.backend.start_timeout
    else:
        problem = "it runs, but has not appeared in the collector" if collector_trusted else ""
        since = pilot.started + policy.pilot.connect_timeout + REGISTRATION_GRACE
    if not (problem and (pilot.stuck or now > since)):
        return ActivePilot(pilot, pilot.state)
    timeout = policy.backend.start_timeout
    if pilot.stuck and any(pilot.made_for):
        timeout = min(timeout, STUCK_TIMEOUT)
    overdue = pilot.started is None and now > placed + timeout
    return ActivePilot(pilot, pilot.state, problem=problem, problem_since=since, overdue=overdue)


def _vanished(last: ActivePilot, now: float) -> Pilot:
    if last.pilot.started is not None:
        ending = Ending(Cause.VANISHED, now)
    else:
        ending = Ending(Cause.STUCK if last.problem else Cause.WITHDRAWN, now, last.problem)
    return replace(last.pilot, state=State.ENDED, ending=ending)
