"""Rule 3: subtract the pilots that waiting jobs really fit."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from provisioner import sizes
from provisioner.config.settings import Settings
from provisioner.model import FlavorId, Group, Pilot, Purpose, Shape, Slot, Snapshot, State, Verdict
from provisioner.planning import timing
from provisioner.planning.demand import Demand, Option
from provisioner.planning.evidence import Evidence, Live
from provisioner.planning.results import Why

CLAIM_TO_START = 2  # seconds for which a job may still read idle once its slot reads claimed
SLOW_START = 15  # likewise, if the slot shows that a job has yet to start


class _Kind(NamedTuple):
    """What decides whether a job can use a room, apart from its size."""

    group: Group
    stage: str  # "ready", "placed", "queued" or "slow"
    ad: str
    gpu_models: tuple[str, ...]
    reserved: bool  # it takes only jobs of its own group
    trial: bool


@dataclass(slots=True)
class _Room:
    live: Live
    free: Shape
    claimed_at: float = float("inf")  # only schedds read before then can still show its job as idle


class Supply:
    def __init__(self, snapshot: Snapshot, settings: Settings, evidence: Evidence) -> None:
        self._snapshot, self._settings, self._evidence = snapshot, settings, evidence
        self._flavors = {f.id: f for observation in snapshot.backends.values() for f in observation.flavors}
        self._rooms: dict[FlavorId, dict[_Kind, deque[_Room]]] = defaultdict(lambda: defaultdict(deque))
        self.used: set[str] = set()  # pilots that some job or spare needs
        self.slow_groups: set[Group] = set()
        self.long_queued: list[Pilot] = []  # the oldest first
        self.jobs_served: dict[Group, int] = defaultdict(int)
        self._oldest_read = min(
            (queue.read_at for queue in snapshot.queues if queue.ok), default=snapshot.now
        )
        for group, members in evidence.groups.items():
            if group.flavor_id in self._flavors:
                self._add(group, [live for live in members if not (live.pilot.terminating or live.problem)])
        self.long_queued.sort(key=lambda pilot: pilot.created)

    def _add(self, group: Group, members: Sequence[Live]) -> None:
        flavor, snapshot = group.flavor_id, self._snapshot
        reserved_for = self._settings.policy(flavor).idle_timeout(snapshot.pool.negotiation_period) / 2
        sized = not self._flavors[flavor].shapes
        for live in members:
            pilot, slot = live.pilot, live.slot
            if slot:
                stage, rooms = "ready", self._rooms_in(live, slot)
            elif live.state is State.RETIRING or self.is_obsolete(live):
                continue
            else:
                stage, rooms = self._stage(live), [_Room(live, group.shape)]
            if rooms:
                reserved = sized and self._is_reserved(live, reserved_for)
                ad, trial = slot.ad.id if slot else "", pilot.purpose is Purpose.TRIAL
                self._rooms[flavor][_Kind(group, stage, ad, pilot.gpu_models, reserved, trial)].extend(rooms)

    def _rooms_in(self, live: Live, slot: Slot) -> list[_Room]:
        now = self._snapshot.now
        rooms = (
            [_Room(live, slot.free)] if slot.free.cpus and slot.free.memory_mib and now < slot.retires else []
        )
        unstarted = slot.running - slot.jobs_started
        for index, (at, size) in enumerate(sorted(slot.claims, reverse=True)):
            started = at + (SLOW_START if index < unstarted else CLAIM_TO_START)
            if self._oldest_read < started and at < now + 60:
                rooms.append(_Room(live, size, started))
        return rooms

    def _stage(self, live: Live) -> str:
        """Of a pilot that has not registered. It notes those that are slow."""
        pilot, queued = live.pilot, live.state is State.QUEUED
        late = self._snapshot.now - (pilot.placed or pilot.created) > self._settings.scaling.spill_after
        if late and queued and not pilot.inherited:
            self.long_queued.append(pilot)
        if late or (queued and pilot.group.backend in self._snapshot.unread):
            self.slow_groups.add(pilot.group)
            return "slow"
        return "queued" if queued else "placed"

    def is_obsolete(self, live: Live) -> bool:
        """A queued pilot of a paused flavor, or from older settings, makes way for others."""
        pilot = live.pilot
        if live.state is not State.QUEUED or pilot.inherited:
            return False
        policy = self._settings.policy(pilot.group.flavor_id)
        return policy.backend.withdraw and (policy.paused or pilot.revision not in ("", policy.revision))

    def _is_reserved(self, live: Live, seconds: float) -> bool:
        pilot, slot = live.pilot, live.slot
        if pilot.inherited or pilot.purpose is Purpose.SPARE:
            return False
        if not (slot and pilot.started):
            return True
        if not live.claimed:
            return self._snapshot.now - pilot.started < seconds
        return not slot.running and self._snapshot.now - slot.changed < sizes.reserved_for(
            2 * seconds, after_a_job=True
        )

    def subtract(self, demands: Sequence[Demand]) -> None:
        """Earlier demands choose first."""
        self._settle(demands, "ready")
        self._settle(demands, "placed")
        unplaced = {demand: demand.left for demand in demands}
        queued = self._settle(demands, "queued")
        # Slow pilots hold no demand back. They stay, as they may yet start before those of other flavors.
        for demand, jobs in unplaced.items():
            for option in demand.options:
                flavor = option.flavor.id
                left = jobs - queued.get((demand, flavor), 0)
                if taken := list(self._take(demand, option, left, "slow", own_group=False)):
                    pilot = taken[0][0].live.pilot
                    demand.slow[flavor] = (sum(jobs for _, jobs in taken), pilot.group, pilot.detail)

    def _settle(self, demands: Sequence[Demand], stage: str) -> dict[tuple[Demand, FlavorId], int]:
        settled: dict[tuple[Demand, FlavorId], int] = defaultdict(int)
        ready = Why("pilot_ready" if stage == "ready" else "pilot_on_its_way")
        for own_group, demand in product((True, False), demands):
            for option in demand.options:
                why = ready if option.fit.verdict is Verdict.YES else Why("trial", option.fit.detail)
                for room, jobs in self._take(demand, option, demand.left, stage, own_group=own_group):
                    demand.settle(jobs, room.live.pilot.group, why)
                    self.jobs_served[room.live.pilot.group] += jobs
                    settled[demand, option.flavor.id] += jobs
        return settled

    def _take(
        self, demand: Demand, option: Option, jobs: int, stage: str, *, own_group: bool
    ) -> Iterator[tuple[_Room, int]]:
        need = option.fit.need
        assert need
        cpus, memory, disk, gpus = need
        for kind, rooms in self._rooms[option.flavor.id].items() if jobs > 0 else ():
            if kind.stage != stage or not _serves(kind, option, own_group):
                continue
            for room in list(rooms):
                free = room.free
                # Most rooms are scraps that every class looks at, so this is spelt out for speed.
                if free[1] < memory or free[0] < cpus or free[3] < gpus or free[2] < disk:
                    continue
                if not self._in_time(room, demand, option) or _is_avoided(room, option):
                    continue
                taken = min(jobs, free.copies_of(need))
                room.free = free.minus(need, taken)
                jobs -= taken
                if not room.free.cpus and rooms[0] is room:  # later classes need not look at it again
                    rooms.popleft()
                self.used.add(room.live.pilot.name)
                yield room, taken
                if not jobs:
                    return

    def _in_time(self, room: _Room, demand: Demand, option: Option) -> bool:
        slot = room.live.slot
        if demand.early and not timing.will_wait(room.live, demand, option, self._snapshot):
            return False
        if not slot:
            return True
        if room.claimed_at != float("inf"):
            return demand.read_at < room.claimed_at
        return slot.dies - self._snapshot.now >= option.fit.duration

    def keep_spares(self, group: Group, count: int) -> int:
        """Sets idle pilots, and those on their way, aside as spares. Returns how many there are."""
        rooms = (
            room
            for kind, some in self._rooms[group.flavor_id].items()
            if kind.group == group
            for room in some
        )
        free = {room.live.pilot.name: None for room in rooms if room.live.state is not State.BUSY}
        spares = [name for name in free if name not in self.used][:count]
        self.used.update(spares)
        return len(spares)


def _is_avoided(room: _Room, option: Option) -> bool:
    slot = room.live.slot
    return slot is not None and not option.fit.avoids.isdisjoint(slot.names)


def _serves(kind: _Kind, option: Option, own_group: bool) -> bool:
    fit = option.fit
    if kind.group != option.group and (own_group or kind.reserved or fit.exact):
        return False
    if kind.ad:
        # A pilot that has just registered may not have been fitted yet: it is no cause for another.
        return not fit.learned and kind.ad not in fit.refused_by
    if fit.learned and not kind.trial:
        return False
    if kind.stage == "slow":  # the GPUs that it waits for may be scarcer than others that would do
        return kind.gpu_models == fit.gpu_models
    return not fit.gpu_models or (bool(kind.gpu_models) and set(kind.gpu_models) <= set(fit.gpu_models))
