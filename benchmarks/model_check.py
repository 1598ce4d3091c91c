"""Runs one workload on real pilots, with the last release and with this version, and then in the simulator.

python -m lab run python -m benchmarks.model_check

Each version has its own pool and pilot image. The second begins while the first has only idle pilots.
"""

import math
import os
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from random import Random
from statistics import fmean, stdev
from typing import NamedTuple

from benchmarks.scale.results import Results
from lab import images, release
from lab.host import LabError, wait_for
from lab.sandbox import Sandbox
from lab.service import BACKEND
from provisioner.cli.terminal import print_table
from provisioner.config.loading import load
from provisioner.config.settings import Settings
from provisioner.model import Cause
from provisioner.simulation.history import read_history
from provisioner.simulation.pool import Startd
from provisioner.simulation.scenario import Scenario, Site
from provisioner.simulation.service import SimulatedService, flavors_of
from provisioner.simulation.world import World

WAVES = (0, 77, 163)  # seconds; not in step with the cycles of the service or the negotiator
JOBS = {1: 16, 2: 4}  # CPUs -> jobs in each wave
MEAN_RUN_TIME = 15
NEGOTIATION_PERIOD = 5
SETTINGS = {
    "service": {"poll_interval": "5s"},
    "pilot": {"idle_timeout": None, "connect_timeout": None},  # the defaults, not the lab's
    "backends": {BACKEND: {"quota": {"pilots": 8}}},
}
SECOND_BEGINS = WAVES[-1] + 90
DEADLINE = 600
SEEDS = 20


class Figures(NamedTuple):
    mean_wait: float
    p95_wait: float
    idle: float
    idle_at_the_end: float
    pilots: float


LABELS = (
    *("mean wait, s", "95th percentile wait, s", "idle core-seconds"),
    *("of those, after a pilot's last job", "pilots started"),
)


@dataclass
class SeenPod:
    cpus: int
    placed: float
    last_alive: float
    running: float = 0


class Run:
    """One version of the service, on real pilots."""

    def __init__(self, sandbox: Sandbox, *, is_release: bool) -> None:
        self.name, self.is_release = "last release" if is_release else "this version", is_release
        periods = dict.fromkeys(("NEGOTIATOR_INTERVAL", "NEGOTIATOR_CYCLE_DELAY"), NEGOTIATION_PERIOD)
        self.pool = sandbox.pool({**periods, "COLLECTOR_DEBUG": "D_SUB_SECOND"})
        self.namespace = sandbox.namespace(self.pool)
        image = (release.pilot() if is_release else images.PILOT).load()
        self.service = sandbox.service(self.pool, self.namespace)
        self.service.configure({"pilot": {"image": image}}).configure(SETTINGS)
        self.service.start(env=os.environ | (release.environment() if is_release else {}))
        wait_for(lambda: self.service.get("/readyz").ok, "the service to read the pool")
        self.pods: dict[str, SeenPod] = {}

    def play(self, delay: float) -> None:
        """Submits the jobs, and watches the pods until all have ended."""
        time.sleep(delay)
        began, waves, random = time.time(), list(WAVES), Random(1)
        while time.time() - began < DEADLINE:
            if waves and time.time() - began >= waves[0]:
                waves.pop(0)
                self._submit_wave(random)
            if not (self._watch_pods() or waves or self.pool.jobs()):
                return
            time.sleep(0.3)
        raise LabError(f"{self.name}: the jobs and pilots had not ended after {DEADLINE} s")

    def _submit_wave(self, random: Random) -> None:
        mu = math.log(MEAN_RUN_TIME) - 0.5**2 / 2
        for (cpus, jobs), user in zip(JOBS.items(), ("alice", "bob"), strict=True):
            times = ", ".join(str(round(random.lognormvariate(mu, 0.5))) for _ in range(jobs))
            requests = f"request_cpus = {cpus}\nrequest_memory = 512\nrequest_disk = 1024"
            self.pool.submit(f"executable = /bin/sleep\n{requests}\nqueue arguments in ({times})", user)

    def _watch_pods(self) -> bool:
        """A pod's own times have whole seconds only. Returns whether any is alive."""
        alive = [pod for pod in self.namespace.pods() if pod["status"]["phase"] in ("Pending", "Running")]
        now = time.time()
        for pod in alive:
            cpus = int(pod["metadata"]["annotations"]["pilot-provisioner/shape"].split("-")[0])
            seen = self.pods.setdefault(pod["metadata"]["name"], SeenPod(cpus, now, now))
            seen.last_alive = now
            if not seen.running and pod["status"]["phase"] == "Running":
                seen.running = now
        return bool(alive)

    def figures(self) -> Figures:
        jobs, pods = self.pool.history(), self.pods.values()
        waits = sorted(job["JobCurrentStartDate"] - job["QDate"] for job in jobs)
        held = sum((pod.last_alive - pod.placed) * pod.cpus for pod in pods)
        used = sum(job["RemoteWallClockTime"] * job["RequestCpus"] for job in jobs)
        at_the_end = 0.0
        for name, pod in self.pods.items():
            if ends := [job["CompletionDate"] + 0.5 for job in jobs if name in job["LastRemoteHost"]]:
                at_the_end += (pod.last_alive - max(ends)) * pod.cpus
        return Figures(
            fmean(waits), waits[math.ceil(0.95 * len(waits)) - 1], held - used, at_the_end, len(pods)
        )

    def scenario(self) -> Scenario:
        """The model is told what an operator would tell it: the history, and the mean start-up time."""
        log, start_up, registration = self.pool.log("CollectorLog"), [], []
        for name, pod in self.pods.items():
            if pod.running and (line := re.search(rf"^(\S+ \S+) .*Inserting.*slot1@.*{name}", log, re.M)):
                joined = datetime.strptime(f"{line[1]} +0000", "%m/%d/%y %H:%M:%S.%f %z").timestamp()
                start_up.append(pod.running - pod.placed)
                registration.append(joined - pod.running)
        file = self.service.settings_file.with_name("history.json")
        file.write_text(self.pool.schedd.condor("condor_history", "-json"))
        site = Site(fmean(start_up), fmean(registration))
        return Scenario(read_history(file).jobs, site, {}, NEGOTIATION_PERIOD, NEGOTIATION_PERIOD)


class MeasuredWorld(World):
    idle_at_the_end = 0.0

    def end(self, startd: Startd, cause: Cause) -> None:
        if startd.jobs_run and not startd.pilot.ending:
            self.idle_at_the_end += (self.clock.now - startd.idle_since) * startd.pilot.group.shape.cpus
        super().end(startd, cause)


def simulate(scenario: Scenario, settings: Settings, seed: int, *, is_release: bool) -> Figures:
    """Today's engine stands in for the release's: it cannot drain pilots, and starts no cycle early."""
    world = MeasuredWorld(scenario, flavors_of(settings), seed)
    service = SimulatedService(world, settings)
    if is_release:
        world.timer.starts_early, world.clusters[BACKEND].cannot_drain = False, "the release cannot"
    found = world.run(service)
    idle = 3600 * found.wasted_core_hours
    return Figures(found.mean_wait_s, found.p95_wait_s, idle, world.idle_at_the_end, found.pilots_started)


def compare(run: Run, results: Results) -> Figures:
    lab, scenario, settings = run.figures(), run.scenario(), load(run.service.settings_file)
    seeds = [simulate(scenario, settings, seed, is_release=run.is_release) for seed in range(SEEDS)]
    columns: Sequence[Sequence[float]] = list(zip(*seeds, strict=True))
    model, site = Figures(*map(fmean, columns)), scenario.site
    print(
        f"\n{run.name}: {len(scenario.jobs)} jobs; a pod ran after {site.start_up:.1f} s,"
        f" and was in the collector {site.registration:.1f} s later"
    )
    print_table(
        ("", "Lab", "Model", "Standard deviation of seeds", "Error"),
        (
            (label, round(real, 1), round(mean, 1), round(stdev(column), 1), f"{mean / real - 1:+.0%}")
            for label, real, mean, column in zip(LABELS, lab, model, columns, strict=True)
        ),
    )
    results.target("error of the mean wait, %", 100 * abs(model.mean_wait / lab.mean_wait - 1), most=10)
    results.target("error of the idle core-seconds, %", 100 * abs(model.idle / lab.idle - 1), most=10)
    return lab


def main() -> int:
    results = Results()
    with closing(Sandbox()) as sandbox:
        try:
            runs = [Run(sandbox, is_release=each) for each in (True, False)]
            with ThreadPoolExecutor() as threads:
                list(threads.map(Run.play, runs, (0, SECOND_BEGINS)))
        except LabError as error:
            sys.exit(f"{error}\n{sandbox.report()}")
        old, new = (compare(run, results) for run in runs)
    print(
        f"\nIn the lab, the release had {old.idle / new.idle:.1f} times this version's idle core-seconds,"
        f" and {old.mean_wait / new.mean_wait:.2f} times its mean wait."
    )
    return bool(results.missed)


if __name__ == "__main__":
    sys.exit(main())
