"""Shows the simulated pool to the engine, as the collector and the schedds would."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from provisioner.accounting import Holding
from provisioner.model import JobClass, PoolView, Queue, Slot
from provisioner.pool.fitting import FlavorDescription
from provisioner.pool.known_demand import KnownDemand, LastReading, known_demand
from provisioner.pool.schedd import JobQuery
from provisioner.simulation.matching import SimulatedMatching, slot_ad
from provisioner.simulation.pool import Startd
from provisioner.simulation.scenario import FaultKind, JobKind
from provisioner.simulation.world import World
from provisioner.sources import SourceState


class SimulatedPoolReader:
    def __init__(self, world: World) -> None:
        self.match_limit = world.scenario.match_limit  # as the service has read it
        self.shows_submitters = True  # if not, all jobs and claims seem to be one submitter's
        self._world = world
        self._kinds: dict[str, JobKind] = {}
        self._schedds = sorted({job.kind.schedd for job in world.scenario.jobs})
        self._matching = SimulatedMatching()
        self._last_queues: dict[str, Queue] = {}
        self._began, self._steady_since = world.clock.now, 0.0
        self._view, self._demand = PoolView(ok=False), KnownDemand((), False)
        self._unread: list[SourceState] = []

    async def read(
        self, query: JobQuery, slot_attributes: frozenset[str], legacy: bool, wait_timeout: float | None
    ) -> None:
        self._view = self._read_collector()
        classes = defaultdict(list)
        for kind in self._world.pool.idle:
            classes[kind.schedd].append(self._job_class(kind, query.waits))
        readings = [self._read_schedd(schedd, classes[schedd]) for schedd in self._schedds]
        uptime = self._world.clock.now - self._steady_since if self._view.ok else None
        self._demand = known_demand(readings, uptime)
        self._unread = [
            SourceState("schedd", schedd, False, "no answer", each.age, bool(each.queue))
            for schedd, each in zip(self._schedds, readings, strict=True)
            if not each.ok
        ]

    def _read_collector(self) -> PoolView:
        world = self._world
        if world.has_fault(FaultKind.COLLECTOR_UNREAD):
            self._steady_since = world.clock.now
            return replace(self._view, ok=False)
        slots = {name: startd.slot or self._advertise(startd) for name, startd in world.pool.startds.items()}
        return PoolView(slots, True, self._steady_since, world.scenario.negotiation_period)

    def _read_schedd(self, schedd: str, classes: Sequence[JobClass]) -> LastReading:
        now = self._world.clock.now
        if ok := not self._world.has_fault(FaultKind.SCHEDD_UNREAD, schedd):
            self._last_queues[schedd] = Queue(schedd, now, tuple(classes), match_limit=self.match_limit)
        queue = self._last_queues.get(schedd)
        return LastReading(queue, now - (queue.read_at if queue else self._began), ok)

    def _job_class(self, kind: JobKind, waits: Sequence[float]) -> JobClass:
        idle, now = self._world.pool.idle[kind], self._world.clock.now
        self._kinds[kind.name] = kind
        return JobClass(
            kind.name,
            len(idle),
            kind.schedd,
            first_job=f"{idle[0].number}.0",
            submitter=self._submitter(kind),
            waited={wait: sum(now - entry.since >= wait for entry in idle) for wait in waits},
            places=((idle[0].number,), (max(idle).number,)) if self.match_limit else None,
        )

    def queues(self) -> tuple[Queue, ...]:
        return self._demand.queues

    def is_complete(self) -> bool:
        return self._demand.complete

    def view(self) -> PoolView:
        return self._view

    async def fit(
        self, queues: Sequence[Queue], flavors: Sequence[FlavorDescription], wait_timeout: float | None
    ) -> tuple[Queue, ...]:
        if not any(queue.classes for queue in queues):
            return tuple(queues)
        fits = self._matching.fits([self._kinds[each.key] for q in queues for each in q.classes], flavors)
        return tuple(
            replace(q, classes=tuple(replace(each, fits=fits[self._kinds[each.key]]) for each in q.classes))
            for q in queues
        )

    def states(self) -> Sequence[SourceState]:
        return self._unread

    def token_expiry(self) -> float | None:
        return None

    def _submitter(self, kind: JobKind) -> str:
        return kind.submitter if self.shows_submitters else "user"

    def _advertise(self, startd: Startd) -> Slot:
        held: dict[str, Holding] = {}
        for entry in startd.running:
            submitter, need = self._submitter(entry.job.kind), entry.job.kind.need
            held[submitter] = Holding.of(need.cpus, need.gpus).plus(held.get(submitter, Holding()))
        startd.slot = Slot(
            slot_ad(startd.gpu),
            startd.free,
            len(startd.running),
            startd.jobs_run,
            startd.retires,
            startd.retires + startd.rules.retirement,
            tuple((at, entry.job.kind.need) for entry, at in startd.running.items()),
            startd.idle_since,
            can_drain=True,
            held=tuple(held.items()),
        )
        return startd.slot
