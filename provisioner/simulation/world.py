"""The backends' side of the model: pilots queue, start, fail, are preempted, and end themselves."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol

from provisioner.model import Cause, Ending, Flavor, Pilot, State
from provisioner.simulation.clock import Clock
from provisioner.simulation.pool import Pool, Terms, Worker, gpu_serves
from provisioner.simulation.scenario import Kind, Scenario, Site, Trouble

NODES = [f"node-{index}" for index in range(50)]
BLACK_HOLE = NODES[0]
CRASH_AFTER = 5


class Policy(Protocol):
    """Whatever decides which pilots to start."""

    interval: float

    def cycle(self) -> None: ...


@dataclass(frozen=True)
class Outcome:
    mean_wait_s: float
    p95_wait_s: float
    wasted_core_hours: float
    wasted_gpu_hours: float
    used_core_hours: float
    pilots_started: float  # that got a node
    useless_pilots: float  # of those, the ones that ran no job
    completed_jobs: float
    unserved_jobs: float  # that could never run, or had not when the run gave up


@dataclass
class _Backend:
    site: Site
    listed: dict[str, Worker] = field(default_factory=dict)  # ended ones too, until they are removed
    queued: dict[Worker, tuple[Sequence[str], Sequence[str]]] = field(default_factory=dict)
    cpus: int = 0  # in use


class World:
    give_up_after = 86400  # with no job submitted or completed, beyond the longest job's run time

    def __init__(self, scenario: Scenario, flavors: Sequence[Flavor], seed: int) -> None:
        self.scenario, self.flavors = scenario, {flavor.id: flavor for flavor in flavors}
        self.random = random.Random(seed)
        self.clock = Clock(scenario.start)
        self.pool = Pool(self.clock, scenario, self._idle)
        self.backends = {f.backend: _Backend(scenario.sites.get(f.backend, scenario.site)) for f in flavors}
        self.live: dict[str, Worker] = {}
        self.spares = 0  # live pilots that wait for a first job beyond their idle limit
        self._faults = defaultdict(list)
        for fault in scenario.faults:
            self._faults[fault.trouble].append(fault)
        self._started = self._useless = 0
        self._held_core_seconds = self._held_gpu_seconds = 0.0

    def suffers(self, trouble: Trouble, where: str = "") -> bool:
        if trouble not in self._faults:
            return False
        elapsed = self.clock.now - self.scenario.start
        return any(f.start <= elapsed < f.end and f.where in ("", where) for f in self._faults[trouble])

    def can_run(self, kind: Kind) -> bool:
        return kind.matchable and any(serves(flavor, kind) for flavor in self.flavors.values())

    def launch(
        self, pilot: Pilot, terms: Terms, avoid: Sequence[str] = (), suspect: Sequence[str] = ()
    ) -> Worker:
        worker, backend = Worker(pilot, terms, pilot.group.shape), self.backends[pilot.group.backend]
        self.live[pilot.name] = backend.listed[pilot.name] = worker
        self.spares += bool(terms.wait)
        if not self._place(worker, avoid, suspect):
            backend.queued[worker] = (avoid, suspect)
        return worker

    def remove(self, pilot: Pilot) -> None:
        if worker := self.backends[pilot.group.backend].listed.pop(pilot.name, None):
            self._end(worker, Cause.WITHDRAWN)

    def _place(self, worker: Worker, avoid: Sequence[str], suspect: Sequence[str]) -> bool:
        pilot = worker.pilot
        backend = self.backends[pilot.group.backend]
        site = backend.site
        if site.cpus is not None and backend.cpus + pilot.group.shape.cpus > site.cpus:
            return False
        nodes = NODES
        if avoid or suspect:
            allowed = [node for node in NODES if node not in avoid]
            if not (nodes := [node for node in allowed if node not in suspect] or allowed):
                return False
        # A node on which pilots die at once is always the emptiest.
        swallowed = BLACK_HOLE in nodes and self.suffers(Trouble.BLACK_HOLE, pilot.group.backend)
        node = BLACK_HOLE if swallowed else self.random.choice(nodes)
        backend.cpus += pilot.group.shape.cpus
        worker.report(state=State.STARTING, placed=self.clock.now, node=node)
        models = self.flavors[pilot.group.flavor_id].gpus
        if models := tuple(m for m in models if not pilot.gpu_models or m.id in pilot.gpu_models):
            worker.gpu = self.random.choice(models)
        self.clock.after(site.start_up * self.random.uniform(0.5, 1.5), self._start, worker)
        if site.preempted_after:
            life = self.random.expovariate(1 / site.preempted_after)
            self.clock.after(life, self._end, worker, Cause.PREEMPTED)
        return True

    def _start(self, worker: Worker) -> None:
        pilot, terms, now = worker.pilot, worker.terms, self.clock.now
        backend = pilot.group.backend
        if pilot.ending:
            return
        if self.suffers(Trouble.MISSING_IMAGE, backend):
            worker.report(stuck=True, detail="the image cannot be pulled")
            self.clock.after(300, self._start, worker)  # the kubelet's longest back-off
            return
        worker.report(started=now, stuck=False, detail="")
        swallowed = pilot.node == BLACK_HOLE and self.suffers(Trouble.BLACK_HOLE, backend)
        if swallowed or self.suffers(Trouble.CRASHING_IMAGE, backend):
            self.clock.after(CRASH_AFTER, self._end, worker, Cause.FAILED)
            return
        worker.retires = now + terms.lifetime
        self.clock.after(self.backends[backend].site.registration, self._register, worker)
        self.clock.after(terms.lifetime + terms.retirement, self._end, worker, Cause.LIFETIME)

    def _register(self, worker: Worker) -> None:
        if not worker.pilot.ending:
            self.pool.join(worker)

    def _idle(self, worker: Worker) -> None:
        terms, now = worker.terms, self.clock.now
        worker.idle_since = now
        patience = max(terms.idle_timeout, 0 if worker.jobs_run else terms.wait)
        cause = Cause.IDLE if now + patience < worker.retires else Cause.LIFETIME
        delay = min(patience, max(0, worker.retires - now))
        self.clock.after(delay, self._end_if_unused, worker, worker.jobs_run, cause)

    def _end_if_unused(self, worker: Worker, jobs_run: int, cause: Cause) -> None:
        if worker.jobs_run == jobs_run:
            self._end(worker, cause)

    def _end(self, worker: Worker, cause: Cause) -> None:
        pilot, now = worker.pilot, self.clock.now
        if pilot.ending:
            return
        backend, shape = self.backends[pilot.group.backend], pilot.group.shape
        self.pool.leave(worker)
        del self.live[pilot.name]
        self.spares -= bool(worker.terms.wait)
        record = worker.jobs_run if pilot.started is not None else None
        ending = Ending(cause, now, "", record, worker.busy_seconds)
        worker.report(state=State.ENDED, ending=ending)
        if pilot.placed is None:
            del backend.queued[worker]
            return
        self._started += 1
        self._useless += not worker.jobs_run
        self._held_core_seconds += (now - pilot.placed) * shape.cpus
        self._held_gpu_seconds += (now - pilot.placed) * shape.gpus
        backend.cpus -= shape.cpus
        for waiting, nodes in list(backend.queued.items()):
            if backend.cpus == backend.site.cpus:
                break
            if self._place(waiting, *nodes):
                del backend.queued[waiting]

    def run(self, policy: Policy, on_progress: Callable[[float], None] | None = None) -> Outcome:
        """Until every job that can run has completed, and the pilots have left."""
        scenario, clock, pool = self.scenario, self.clock, self.pool
        jobs = sorted(scenario.jobs, key=lambda job: job.submitted)
        for number, job in enumerate(jobs):
            clock.after(job.submitted, pool.submit, number, job)
        kinds = Counter(job.kind for job in jobs)
        runnable = {kind: count for kind, count in kinds.items() if self.can_run(kind)}
        total = sum(runnable.values())

        def tick() -> None:
            policy.cycle()
            clock.after(policy.interval, tick)
            if on_progress:
                on_progress(len(pool.waits) / max(1, total))

        clock.after(self.random.uniform(0, policy.interval), tick)
        pool.negotiate_by(clock.now + self.random.uniform(0, scenario.negotiation_period))
        last = scenario.start + (jobs[-1].submitted if jobs else 0)
        earliest = max(last, scenario.start + scenario.lasts)
        patience = self.give_up_after + max((job.seconds for job in jobs), default=0)
        while clock.now <= earliest:
            clock.step()
        if scenario.match_limit:  # they would keep the jobs behind them from being offered, for good
            for kind in kinds.keys() - runnable.keys():
                pool.idle.pop(kind, None)
        for kind, count in runnable.items():
            while pool.completed[kind] < count and clock.now < pool.progressed + patience:
                clock.step()
        stranded = [entry for kind in runnable for entry in pool.idle.get(kind, ())]
        waits = sorted(pool.waits + [entry.waited + clock.now - entry.since for entry in stranded])
        pool.idle.clear()
        deadline = clock.now + 86400
        while len(self.live) > self.spares and clock.now < deadline:
            clock.step()
        for worker in reversed(list(self.live.values())):
            self._end(worker, Cause.SIGTERM)
        return self._outcome(waits)

    def _outcome(self, waits: Sequence[float]) -> Outcome:
        pool = self.pool
        return Outcome(
            fmean(waits) if waits else 0,
            waits[math.ceil(0.95 * len(waits)) - 1] if waits else 0,
            (self._held_core_seconds - pool.used_core_seconds) / 3600,
            (self._held_gpu_seconds - pool.used_gpu_seconds) / 3600,
            pool.used_core_seconds / 3600,
            self._started,
            self._useless,
            len(pool.waits),
            len(self.scenario.jobs) - len(pool.waits),
        )


def serves(flavor: Flavor, kind: Kind) -> bool:
    """Whether some pilot of a flavor is large enough for a job, and has the right GPU or none."""
    if not any(shape.holds(kind.need) for shape in flavor.shapes or [flavor.max]):
        return False
    return any(gpu_serves(model, kind) for model in flavor.gpus) if kind.need.gpus else not flavor.gpus
