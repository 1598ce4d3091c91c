"""The HTCondor side of the model: queue, negotiator, and partitionable slots whose claims are reused."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from provisioner import sizes
from provisioner.model import GpuModel, Shape, Slot
from provisioner.simulation.clock import Clock
from provisioner.simulation.cycle_timer import CycleTimer
from provisioner.simulation.scenario import Job, JobKind, Scenario
from provisioner.testing.fake import StoredPilot

CLAIM_WORKLIFE = 1200  # HTCondor's default
UNDECLARED_CAPABILITY = 8.0


@dataclass(frozen=True)
class PilotRules:
    """When a pilot ends, and which jobs it takes."""

    idle_timeout: float
    lifetime: float = 86400
    retirement: float = 86400
    wait: float = 0  # for its first job, if that is longer than the idle limit
    reserve_above: Shape | None = None
    only: frozenset[JobKind] | None = None  # a static slot that starts no other jobs


@dataclass(eq=False, slots=True)
class QueuedJob:
    """A job in the queue."""

    number: int
    job: Job
    since: float  # when it became idle, or began to run
    waited: float = 0
    completed: bool = False

    def __lt__(self, other: "QueuedJob") -> bool:
        return self.number < other.number


@dataclass(eq=False, slots=True)
class Startd(StoredPilot):
    """The true state of a pilot. Its backend reports only `pilot`."""

    rules: PilotRules
    free: Shape
    gpu: GpuModel | None = None
    registered: bool = False  # it has joined the pool, and may have left it since
    draining: bool = False
    retires: float = math.inf
    idle_since: float = 0
    jobs_run: int = 0
    busy_seconds: float = 0
    running: dict[QueuedJob, float] = field(default_factory=dict)  # with the time of the claim
    slot: Slot | None = None  # its ad, if that has been read since its last change


def gpu_serves(model: GpuModel, kind: JobKind) -> bool:
    return (model.capability or UNDECLARED_CAPABILITY) >= kind.capability


class SimulatedPool:
    def __init__(
        self, clock: Clock, timer: CycleTimer, scenario: Scenario, on_idle: Callable[[Startd], None]
    ) -> None:
        self._clock, self._timer, self._scenario, self._on_idle = clock, timer, scenario, on_idle
        self.idle: dict[JobKind, list[QueuedJob]] = {}  # heaps, the oldest job first
        self.startds: dict[str, Startd] = {}  # those in the collector
        self.completed: Counter[JobKind] = Counter()
        self.waits: list[float] = []  # of completed jobs
        self.waits_of: dict[str, list[float]] = defaultdict(list)  # the same, by submitter
        self.used_core_seconds = self.used_gpu_seconds = 0.0  # by runs that completed
        self.lost_core_seconds = 0.0  # by runs that were evicted
        self.progressed = clock.now  # when a job was last submitted or completed
        self.last_claim = -math.inf
        self._held: Counter[str] = Counter()  # CPUs, by submitter
        self._open: dict[Startd, None] = {}  # with a free CPU
        self._last_cycle, self._next_cycle = -math.inf, math.inf

    def submit(self, number: int, job: Job) -> None:
        self._enqueue(QueuedJob(number, job, 0))
        self.progressed = self._clock.now
        self._timer.note_submission()
        self.negotiate_by(max(self._clock.now, self._last_cycle + self._scenario.negotiation_delay))

    def _enqueue(self, entry: QueuedJob) -> None:
        entry.since = self._clock.now
        heapq.heappush(self.idle.setdefault(entry.job.kind, []), entry)

    def join(self, startd: Startd) -> None:
        startd.registered = True
        self.startds[startd.pilot.name] = startd
        self._open[startd] = None
        self._timer.note_change()
        self._on_idle(startd)

    def leave(self, startd: Startd) -> None:
        """Its jobs go back to the queue, and will start from the beginning."""
        self.startds.pop(startd.pilot.name, None)
        self._open.pop(startd, None)
        for entry in list(startd.running):
            self.lost_core_seconds += (self._clock.now - entry.since) * entry.job.kind.need.cpus
            self._stop(startd, entry)
            self._enqueue(entry)

    def negotiate_by(self, time: float) -> None:
        if time < self._next_cycle:
            self._next_cycle = time
            self._clock.at(time, self._negotiate, time)

    def _negotiate(self, due: float) -> None:
        if due != self._next_cycle:
            return
        self._last_cycle, self._next_cycle = due, math.inf
        self.negotiate_by(due + self._scenario.negotiation_period)
        if self._scenario.match_limit:
            self._negotiate_within(self._scenario.match_limit)
        elif kinds := [kind for kind in self.idle if kind.matchable]:
            by_room = defaultdict(list)
            for startd in self._open:
                by_room[startd.free].append(startd)
            # The submitter who holds least goes first, and a job is given the slot that it fits most tightly.
            rooms, turns = sorted(by_room.items()), defaultdict[str, deque[Iterator[bool]]](deque)
            for kind in kinds:
                turns[kind.submitter].append(self._matches(kind, rooms))
            while turns:
                submitter = min(turns, key=self._held.__getitem__)
                if next(turn := turns[submitter].popleft(), False):
                    turns[submitter].append(turn)
                elif not turns[submitter]:
                    del turns[submitter]

    def _negotiate_within(self, limit: int) -> None:
        """Only a submitter's first jobs are offered, whether or not they can match."""
        kinds = defaultdict(list)
        for kind in self.idle:
            kinds[kind.schedd, kind.submitter].append(kind)
        offers = [
            heapq.nsmallest(limit, (entry for kind in some for entry in self.idle[kind]))
            for some in kinds.values()
        ]
        for entry in filter(None, chain.from_iterable(zip_longest(*offers))):  # submitters take turns
            kind = entry.job.kind
            fitting = (startd for startd in self._open if kind.matchable and self._accepts(startd, kind))
            if startd := min(fitting, key=lambda startd: startd.free, default=None):
                if kind in self.idle:
                    self._start(startd, kind, self._clock.now)
                self._fill(startd, kinds[kind.schedd, kind.submitter])

    def _fill(self, startd: Startd, kinds: list[JobKind]) -> None:
        """The schedd claims the rest of a matched slot itself, which the limit does not count."""
        while fitting := [k for k in kinds if k.matchable and k in self.idle and self._accepts(startd, k)]:
            self._start(startd, min(fitting, key=lambda kind: self.idle[kind][0].number), self._clock.now)

    def _matches(self, kind: JobKind, rooms: list[tuple[Shape, list[Startd]]]) -> Iterator[bool]:
        for room, startds in rooms:
            for startd in startds if room.holds(kind.need) else ():
                while kind in self.idle and self._accepts(startd, kind):
                    self._start(startd, kind, self._clock.now)
                    yield True
                if kind not in self.idle:
                    return

    def _accepts(self, startd: Startd, kind: JobKind) -> bool:
        rules, now = startd.rules, self._clock.now
        if startd.draining or now >= startd.retires or not startd.free.holds(kind.need):
            return False
        if startd.gpu and not (kind.need.gpus and gpu_serves(startd.gpu, kind)):
            return False
        if rules.only is not None:
            return kind in rules.only and not startd.running
        reserved_for = sizes.reserved_for(rules.idle_timeout, after_a_job=bool(startd.jobs_run))
        if rules.reserve_above and not startd.running and now < startd.idle_since + reserved_for:
            return all(size > low for size, low in zip(kind.need, rules.reserve_above, strict=True) if low)
        return True

    def _start(self, startd: Startd, kind: JobKind, claimed: float) -> None:
        entry = heapq.heappop(self.idle[kind])
        if not self.idle[kind]:
            del self.idle[kind]
        entry.waited += self._clock.now - entry.since
        entry.since = self._clock.now
        startd.running[entry] = claimed
        self.last_claim = max(self.last_claim, claimed)
        self._timer.note_change()
        self._held[kind.submitter] += kind.need.cpus
        startd.jobs_run += 1
        startd.slot = None
        startd.free = startd.free.minus(kind.need)
        if not startd.free.cpus:
            self._open.pop(startd, None)
        self._clock.after(entry.job.seconds, self._complete, startd, entry)

    def _stop(self, startd: Startd, entry: QueuedJob) -> float:
        seconds, need = self._clock.now - entry.since, entry.job.kind.need
        self._held[entry.job.kind.submitter] -= need.cpus
        startd.busy_seconds += seconds
        startd.slot = None
        startd.free = startd.free.minus(need, -1)
        self._timer.note_change()
        return startd.running.pop(entry)

    def _complete(self, startd: Startd, entry: QueuedJob) -> None:
        if entry not in startd.running:
            return
        claimed, kind, now = self._stop(startd, entry), entry.job.kind, self._clock.now
        entry.completed = True
        self.completed[kind] += 1
        self.used_core_seconds += entry.job.seconds * kind.need.cpus
        self.used_gpu_seconds += entry.job.seconds * kind.need.gpus
        self.waits.append(entry.waited)
        self.waits_of[kind.submitter].append(entry.waited)
        self.progressed = now
        self._open[startd] = None
        if (
            kind in self.idle
            and now - claimed < CLAIM_WORKLIFE
            and now < startd.retires
            and not startd.draining
        ):
            self._start(startd, kind, claimed)
        elif not startd.running:
            self._on_idle(startd)
