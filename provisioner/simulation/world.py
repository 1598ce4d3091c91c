"""The clusters' side of the model: pilots queue, start, fail, are preempted, and end themselves."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any, Protocol

from provisioner.backend import BackendError, Rejected
from provisioner.model import Cause, Ceiling, Ending, Flavor, Launch, Pilot, State
from provisioner.reasons import Reason
from provisioner.service.launches import DetailedLaunch
from provisioner.simulation.clock import Clock
from provisioner.simulation.costs import Costs
from provisioner.simulation.cycle_timer import CycleTimer
from provisioner.simulation.pool import PilotRules, QueuedJob, SimulatedPool, Startd, gpu_serves
from provisioner.simulation.scenario import Fault, FaultKind, JobKind, Scenario, Site
from provisioner.testing import FakeSite

NODES = [f"node-{index}" for index in range(50)]
BLACK_HOLE = NODES[0]
CRASH_AFTER = 5
DRAIN_DELAY = 1  # from a request to drain until the pilot takes no new job
SHUTDOWN = 3  # from leaving the pool until the backend has the node back, and lists the pilot as ended
LATE_LAUNCH = 40  # a launch whose reply was lost may make its pilot this much later


class Policy(Protocol):
    """Whatever decides which pilots to start."""

    interval: float

    def cycle(self) -> float | None:
        """May return a time before which cycles can be skipped, for as long as nothing changes."""

    def close(self) -> None: ...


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
    unserved_jobs: float  # that can never run, or had not run when the simulation gave up
    lost_core_hours: float  # the part of the waste that evicted runs used
    overlong_jobs: float  # the part of the unserved jobs that ran for longer than a pilot may
    small_submitters_p95_wait_s: float = (
        0  # of those whose jobs need less core time than the mean submitter's
    )
    cost: float = 0  # of all pilots, at the prices in the settings


class Cluster(FakeSite):
    """The place behind a fake backend. Calls to it fail as the scenario says."""

    def __init__(self, name: str, site: Site, world: "World") -> None:
        super().__init__(lambda: world.clock.now)
        self.name, self.site, self._world = name, site, world
        self.queued: dict[Startd, tuple[Sequence[str], Sequence[str]]] = {}  # with avoided and suspect nodes
        self.used_cpus = 0
        self.intercept = self._fail_by_scenario
        if site.is_quota:
            self.ceilings = (Ceiling(Reason.RESOURCE_QUOTA, cpus=site.cpus),)

    def _fail_by_scenario(self, method: str, argument: Any) -> None:
        world = self._world
        if method == "observe" and world.has_fault(FaultKind.BACKEND_UNREAD, self.name):
            raise BackendError("the cluster does not answer")
        if method == "launch" and world.has_fault(FaultKind.REFUSALS, self.name):
            raise Rejected("the cluster refuses every pilot")
        if method == "launch" and world.has_fault(FaultKind.LOST_REPLIES, self.name):
            if world.random.random() < 0.5:
                world.clock.after(world.random.uniform(0, LATE_LAUNCH), self.create, argument, world.service)
            raise BackendError("the reply was lost")

    def create(self, launch: Launch, service: str) -> None:
        assert isinstance(launch, DetailedLaunch)
        rules = PilotRules(
            launch.idle_timeout, launch.lifetime, launch.retirement, launch.wait, launch.reserve_above
        )
        startd = self._world.launch(launch.pilot, rules, launch.avoid_nodes, launch.suspect_nodes)
        startd.update(image=launch.program.image, drainable=True)

    def drain(self, name: str, reason: str) -> None:
        super().drain(name, reason)
        self._world.clock.after(DRAIN_DELAY, self._world.drain, self._world.live[name])

    def delete(self, name: str) -> None:
        if startd := self._world.live.get(name):
            self._world.end(startd, Cause.WITHDRAWN)
        super().delete(name)


class World:
    give_up_after = 86400  # with no job submitted or completed, beyond the longest job's run time

    def __init__(self, scenario: Scenario, flavors: Sequence[Flavor], seed: int) -> None:
        self.scenario, self.flavors = scenario, {flavor.id: flavor for flavor in flavors}
        self.random = random.Random(seed)
        self.clock = Clock(scenario.start)
        self.timer = CycleTimer(self.clock)
        self.pool = SimulatedPool(self.clock, self.timer, scenario, self._idle)
        self.clusters = {
            f.backend: Cluster(f.backend, scenario.sites.get(f.backend, scenario.site), self) for f in flavors
        }
        self.service = ""  # the name of the service that owns the pilots
        self.costs: Costs | None = None
        self.live: dict[str, Startd] = {}
        self.spares = 0  # live pilots that wait for a first job beyond their idle limit
        self.faults: dict[FaultKind, list[Fault]] = defaultdict(list)
        for fault in scenario.faults:
            self.faults[fault.kind].append(fault)
        self._started = self._useless = 0
        self._overlong: set[QueuedJob] = set()
        self._held_core_seconds = self._held_gpu_seconds = 0.0

    def has_fault(self, fault_kind: FaultKind, where: str = "") -> bool:
        if fault_kind not in self.faults:
            return False
        elapsed = self.clock.now - self.scenario.start
        return any(f.start <= elapsed < f.end and f.where in ("", where) for f in self.faults[fault_kind])

    def can_run(self, kind: JobKind) -> bool:
        return kind.matchable and any(serves(flavor, kind) for flavor in self.flavors.values())

    def launch(
        self, pilot: Pilot, rules: PilotRules, avoid: Sequence[str] = (), suspect: Sequence[str] = ()
    ) -> Startd:
        startd = Startd(pilot, self.service, rules, pilot.group.shape)
        cluster = self.clusters[pilot.group.backend]
        self.live[pilot.name] = cluster.stored[pilot.name] = startd
        self.spares += bool(rules.wait)
        self.timer.note_change()
        if not self._place(startd, avoid, suspect):
            cluster.queued[startd] = (avoid, suspect)
        return startd

    def _place(self, startd: Startd, avoid: Sequence[str], suspect: Sequence[str]) -> bool:
        pilot = startd.pilot
        cluster = self.clusters[pilot.group.backend]
        site = cluster.site
        if site.cpus is not None and cluster.used_cpus + pilot.group.shape.cpus > site.cpus:
            return False
        nodes = NODES
        if avoid or suspect:
            allowed = [node for node in NODES if node not in avoid]
            if not (nodes := [node for node in allowed if node not in suspect] or allowed):
                return False
        # A node on which pilots die at once is always the emptiest.
        on_black_hole = BLACK_HOLE in nodes and self.has_fault(FaultKind.BLACK_HOLE, cluster.name)
        node = BLACK_HOLE if on_black_hole else self.random.choice(nodes)
        cluster.used_cpus += pilot.group.shape.cpus
        startd.update(state=State.STARTING, placed=self.clock.now, node=node)
        self.timer.note_change()
        models = self.flavors[pilot.group.flavor_id].gpus
        if models := tuple(m for m in models if not pilot.gpu_models or m.id in pilot.gpu_models):
            startd.gpu = self.random.choice(models)
        self.clock.after(site.start_up * self.random.uniform(0.5, 1.5), self._start, startd)
        if site.preempted_after:
            self._end_after(self.random.expovariate(1 / site.preempted_after), startd, Cause.PREEMPTED)
        return True

    def _start(self, startd: Startd) -> None:
        pilot, rules, now = startd.pilot, startd.rules, self.clock.now
        cluster = self.clusters[pilot.group.backend]
        if pilot.ending:
            return
        if self.faults:  # an ordinary start changes no plan
            self.timer.note_change()
        if self.has_fault(FaultKind.MISSING_IMAGE, cluster.name):
            startd.update(stuck=True, detail="the image cannot be pulled")
            self.clock.after(300, self._start, startd)  # the kubelet's longest back-off
            return
        startd.update(started=now, stuck=False, detail="")
        if startd.draining:
            self._shut_down(startd, Cause.DRAINED)
            return
        on_black_hole = pilot.node == BLACK_HOLE and self.has_fault(FaultKind.BLACK_HOLE, cluster.name)
        if on_black_hole or self.has_fault(FaultKind.CRASHING_IMAGE, cluster.name):
            self.clock.after(CRASH_AFTER, self.end, startd, Cause.FAILED)
            return
        startd.retires = now + rules.lifetime
        self.clock.after(cluster.site.registration, self._register, startd)
        self.clock.after(rules.lifetime, self._show, startd)
        self._end_after(rules.lifetime + rules.retirement, startd, Cause.LIFETIME)

    def _end_after(self, seconds: float, startd: Startd, cause: Cause) -> None:
        """The last cycle before that is not skipped, since it counts the run time of the pilot's jobs."""
        self.clock.after(max(0, seconds - self.timer.interval), self._show, startd)
        self.clock.after(seconds, self.end, startd, cause)

    def _show(self, startd: Startd) -> None:
        if not startd.pilot.ending:
            self.timer.note_change()

    def _register(self, startd: Startd) -> None:
        if not (startd.pilot.ending or startd.draining):
            self.pool.join(startd)

    def drain(self, startd: Startd) -> None:
        startd.draining = True
        if startd.pilot.started is not None and not startd.running:
            self._shut_down(startd, Cause.DRAINED)

    def _idle(self, startd: Startd) -> None:
        if startd.draining:
            self._shut_down(startd, Cause.DRAINED)
            return
        rules, now = startd.rules, self.clock.now
        startd.idle_since = now
        wait = max(rules.idle_timeout, 0 if startd.jobs_run else rules.wait)
        cause = Cause.IDLE if now + wait < startd.retires else Cause.LIFETIME
        delay = min(wait, max(0, startd.retires - now))
        self.clock.after(delay, self._end_if_unused, startd, startd.jobs_run, cause)

    def _end_if_unused(self, startd: Startd, jobs_run: int, cause: Cause) -> None:
        if startd.jobs_run == jobs_run:
            self._shut_down(startd, cause)

    def _shut_down(self, startd: Startd, cause: Cause) -> None:
        if not startd.pilot.ending:
            self._leave(startd, cause)
            self.clock.after(SHUTDOWN, self.end, startd, cause)

    def _leave(self, startd: Startd, cause: Cause) -> None:
        self.pool.leave(startd)
        if self.pool.idle or cause is not Cause.DRAINED:  # the service already counts a draining pilot out
            self.timer.note_change()

    def end(self, startd: Startd, cause: Cause) -> None:
        pilot, now = startd.pilot, self.clock.now
        if pilot.ending:
            return
        cluster, shape = self.clusters[pilot.group.backend], pilot.group.shape
        longest = startd.rules.lifetime + startd.rules.retirement
        self._overlong.update(entry for entry in startd.running if entry.job.seconds > longest)
        self._leave(startd, cause)
        del self.live[pilot.name]
        self.spares -= bool(startd.rules.wait)
        record = startd.jobs_run if pilot.started is not None else None
        ending = Ending(cause, now, "", record, startd.busy_seconds)
        startd.update(state=State.ENDED, ending=ending)
        if pilot.placed is None:
            del cluster.queued[startd]
            return
        self._started += 1
        self._useless += not startd.jobs_run
        self._held_core_seconds += (now - pilot.placed) * shape.cpus
        self._held_gpu_seconds += (now - pilot.placed) * shape.gpus
        if self.costs:
            self.costs.add(pilot, now)
        cluster.used_cpus -= shape.cpus
        for waiting, nodes in list(cluster.queued.items()):
            if cluster.used_cpus == cluster.site.cpus:
                break
            if self._place(waiting, *nodes):
                del cluster.queued[waiting]

    def run(self, policy: Policy, on_progress: Callable[[float], None] | None = None) -> Outcome:
        """Until every job that can run has completed, and the pilots have left."""
        with closing(policy):
            return self._run(policy, on_progress)

    def _run(self, policy: Policy, on_progress: Callable[[float], None] | None) -> Outcome:
        scenario, clock, pool = self.scenario, self.clock, self.pool
        jobs = sorted(scenario.jobs, key=lambda job: job.submitted)
        for number, job in enumerate(jobs):
            clock.after(job.submitted, pool.submit, number, job)
        kinds = Counter(job.kind for job in jobs)
        runnable = {kind: count for kind, count in kinds.items() if self.can_run(kind)}
        total = sum(runnable.values())

        def cycle() -> float | None:
            if on_progress:
                on_progress(len(pool.waits) / max(1, total))
            return policy.cycle()

        self.timer.start(cycle, policy.interval, self.random.uniform(0, policy.interval))
        pool.negotiate_by(clock.now + self.random.uniform(0, scenario.negotiation_period))
        last = scenario.start + (jobs[-1].submitted if jobs else 0)
        earliest = max(last, scenario.start + scenario.lasts)
        give_up_after = self.give_up_after + max((job.seconds for job in jobs), default=0)
        clock.advance(earliest - clock.now)
        if scenario.match_limit:  # jobs that never run would block the jobs behind them for ever
            for kind in kinds.keys() - runnable.keys():
                pool.idle.pop(kind, None)
            self.timer.note_change()
        for kind, count in runnable.items():
            while pool.completed[kind] < count and clock.now < pool.progressed + give_up_after:
                clock.step()
        stranded = [entry for kind in runnable for entry in pool.idle.get(kind, ())]
        for entry in stranded:
            pool.waits_of[entry.job.kind.submitter].append(entry.waited + clock.now - entry.since)
        pool.idle.clear()
        self.timer.note_change()
        deadline = clock.now + 86400
        while len(self.live) > self.spares and clock.now < deadline:
            clock.step()
        for startd in reversed(list(self.live.values())):
            self.end(startd, Cause.SIGTERM)
        return self._outcome()

    def _outcome(self) -> Outcome:
        pool, needed = self.pool, defaultdict[str, float](float)
        waits = sorted(chain.from_iterable(pool.waits_of.values()))
        for job in self.scenario.jobs:
            needed[job.kind.submitter] += job.seconds * job.kind.need.cpus
        mean = fmean(needed.values()) if needed else 0
        small = [wait for name, some in pool.waits_of.items() if needed[name] < mean for wait in some]
        return Outcome(
            fmean(waits) if waits else 0,
            _p95(waits),
            (self._held_core_seconds - pool.used_core_seconds) / 3600,
            (self._held_gpu_seconds - pool.used_gpu_seconds) / 3600,
            pool.used_core_seconds / 3600,
            self._started,
            self._useless,
            len(pool.waits),
            len(self.scenario.jobs) - len(pool.waits),
            pool.lost_core_seconds / 3600,
            sum(not entry.completed for entry in self._overlong),
            _p95(small),
            self.costs.total if self.costs else 0,
        )


def _p95(waits: Sequence[float]) -> float:
    return sorted(waits)[math.ceil(0.95 * len(waits)) - 1] if waits else 0


def serves(flavor: Flavor, kind: JobKind) -> bool:
    """Whether some pilot of a flavor is large enough for a job, and has the right GPU or none."""
    if not any(shape.holds(kind.need) for shape in flavor.shapes or [flavor.max]):
        return False
    return any(gpu_serves(model, kind) for model in flavor.gpus) if kind.need.gpus else not flavor.gpus
