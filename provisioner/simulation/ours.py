"""The service, in the model: reads the world into a snapshot, calls `learn` and `plan`, and acts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from provisioner import sizes
from provisioner.backend import Backend, make_backend
from provisioner.config.settings import Settings
from provisioner.model import Flavor, JobClass, Observation, Pilot, PoolView, Queue, Slot, Snapshot
from provisioner.planning import Plan, plan
from provisioner.planning.results import Grant
from provisioner.simulation.matching import Fits, slot_ad
from provisioner.simulation.pool import Terms, Worker
from provisioner.simulation.scenario import Kind, Trouble
from provisioner.simulation.world import World
from provisioner.state import Evidence, learn

DEMAND_EXPIRES = 600
QUIET_INTERVAL = 600  # between cycles while no job waits and no pilot is on its way
LATE_LAUNCH = 40  # after which a launch that got no answer may still make a pilot


def flavors_of(settings: Settings) -> list[Flavor]:
    """A backend that has to ask for its flavors is taken to have those of its settings."""
    backends = [make_backend(settings, name) for name in settings.backends]
    return [flavor for backend in backends for flavor in backend.flavors() or Backend.flavors(backend)]


def _slot(worker: Worker) -> Slot:
    return Slot(
        slot_ad(worker.gpu),
        worker.free,
        len(worker.running),
        worker.jobs_run,
        worker.retires,
        worker.retires + worker.terms.retirement,
        tuple((at, entry.job.kind.need) for entry, at in worker.running.items()),
        worker.idle_since,
    )


class Ours:
    def __init__(self, world: World, settings: Settings, *, skip: bool = True) -> None:
        self.world, self.settings = world, settings
        self.interval = settings.service.poll_interval
        self.match_limit = world.scenario.match_limit  # as the service has read it
        self._flavors = list(world.flavors.values())
        policies = [settings.policy(flavor) for flavor in world.flavors]
        self._skip = skip and not any(policy.flavor.spares for policy in policies)
        self._waits = {policy.min_job_wait for policy in policies} - {0}
        self._kinds = {job.kind.name: job.kind for job in world.scenario.jobs}
        self._schedds = sorted({kind.schedd for kind in self._kinds.values()})
        self._fits = Fits(settings, self._flavors)
        self._names = (f"pilot-{number}" for number in count())
        self._forget()

    def _forget(self) -> None:
        self.evidence, self.plan = Evidence(), Plan()
        self._queues: dict[str, Queue] = {}
        self._seen: dict[str, Observation] = {}
        self._slots: dict[Worker, tuple[object, Slot]] = {}
        self._began, self._steady_since = self.world.clock.now, 0.0
        self._sent: dict[str, Pilot] = {}  # and neither seen nor known to have failed

    def cycle(self) -> None:
        world = self.world
        if world.suffers(Trouble.RESTART):
            self._forget()
        elif not (self._skip and self._is_quiet()):
            snapshot = self._snapshot()
            self.evidence = learn(snapshot, self.settings, self.evidence)
            snapshot = replace(snapshot, queues=tuple(map(self._fitted, snapshot.queues)))
            self.plan = plan(snapshot, self.settings, self.evidence, self.plan)
            self.act(snapshot)

    def _is_quiet(self) -> bool:
        """Such a cycle would start and withdraw nothing. What it would learn, the next one does."""
        world = self.world
        return (
            not (world.pool.idle or self.plan.waiting)
            and len(world.live) == len(world.pool.workers)
            and world.clock.now - self.evidence.at < QUIET_INTERVAL
        )

    def _snapshot(self) -> Snapshot:
        world, now = self.world, self.world.clock.now
        unread = frozenset(name for name in world.backends if world.suffers(Trouble.BACKEND_UNREAD, name))
        for name, backend in world.backends.items():
            flavors = tuple(flavor for flavor in self._flavors if flavor.backend == name)
            if name not in unread:
                self._seen[name] = Observation(flavors, tuple([w.pilot for w in backend.listed.values()]))
            self._seen.setdefault(name, Observation(flavors))
        self._sent = {
            name: pilot
            for name, pilot in self._sent.items()
            if pilot.group.backend in unread
            or not (name in world.backends[pilot.group.backend].listed or now - pilot.created > LATE_LAUNCH)
        }
        queues = tuple(self._read_queues())
        complete = len(self._queues) == len(self._schedds) or now - self._began > DEMAND_EXPIRES
        launching = tuple(self._sent.values())
        return Snapshot(now, queues, self._read_pool(), dict(self._seen), unread, launching, (), complete)

    def _read_queues(self) -> Iterator[Queue]:
        world, now = self.world, self.world.clock.now
        classes = defaultdict(list)
        for kind in world.pool.idle:
            classes[kind.schedd].append(self._job_class(kind))
        for schedd in self._schedds:
            if not world.suffers(Trouble.SCHEDD_UNREAD, schedd):
                self._queues[schedd] = Queue(
                    schedd, now, tuple(classes[schedd]), match_limit=self.match_limit
                )
                yield self._queues[schedd]
            elif (last := self._queues.get(schedd)) and now - last.read_at < DEMAND_EXPIRES:
                yield replace(last, ok=False)

    def _job_class(self, kind: Kind) -> JobClass:
        idle, now = self.world.pool.idle[kind], self.world.clock.now
        waited = {wait: sum(now - entry.since >= wait for entry in idle) for wait in self._waits}
        return JobClass(
            kind.name,
            len(idle),
            kind.schedd,
            first_job=f"{idle[0].number}.0",
            submitter=kind.submitter,
            waited=waited,
            places=((idle[0].number,), (max(idle).number,)) if self.match_limit else None,
        )

    def _fitted(self, queue: Queue) -> Queue:
        kinds = [self._kinds[each.key] for each in queue.classes]
        fits = self._fits.of(kinds, self.evidence)
        classes = (replace(each, fits=fits[kind]) for each, kind in zip(queue.classes, kinds, strict=True))
        return replace(queue, classes=tuple(classes))

    def _read_pool(self) -> PoolView:
        world, period = self.world, self.world.scenario.negotiation_period
        if world.suffers(Trouble.COLLECTOR_UNREAD):
            self._steady_since = world.clock.now
            return PoolView({}, False, self._steady_since, period)
        slots, before, self._slots = {}, self._slots, {}
        for name, worker in world.pool.workers.items():
            state, last = (worker.jobs_run, len(worker.running)), before.get(worker)
            if not last or last[0] != state:
                last = state, _slot(worker)
            self._slots[worker], slots[name] = last, last[1]
        return PoolView(slots, True, self._steady_since, period)

    def act(self, snapshot: Snapshot) -> None:
        world = self.world
        for removal in self.plan.removals:
            world.remove(removal.pilot)
        for grant in self.plan.grants:
            pilot = replace(grant.pilot, name=next(self._names), created=snapshot.now)
            self._sent[pilot.name] = pilot
            arguments = (pilot, self._terms(grant), grant.avoid_nodes, grant.suspect_nodes)
            if not world.suffers(Trouble.LOST_REPLIES, pilot.group.backend):
                self.launch(*arguments)
            elif world.random.random() < 0.5:
                world.clock.after(world.random.uniform(0, LATE_LAUNCH), self.launch, *arguments)

    def launch(self, pilot: Pilot, terms: Terms, avoid: Sequence[str], suspect: Sequence[str]) -> None:
        self.world.launch(pilot, terms, avoid, suspect)

    def _terms(self, grant: Grant) -> Terms:
        group = grant.pilot.group
        policy = self.settings.policy(group.flavor_id)
        return Terms(
            policy.idle_timeout(self.world.scenario.negotiation_period),
            policy.pilot.lifetime,
            policy.pilot.retirement,
            grant.wait,
            sizes.rung_below(group.shape) if grant.reserve else None,
        )
