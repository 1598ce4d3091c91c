"""Many fast cycles, with job classes, pods and slot ads coming and going: nothing may grow."""

import statistics
import time
from contextlib import closing
from typing import NamedTuple

from benchmarks import processes
from benchmarks.chaos.kubernetes_stage import KubernetesStage
from benchmarks.chaos.stage import require
from lab.host import wait_for
from lab.sandbox import Sandbox

SLACK_MIB = 5
SLACK_COUNT = 2
CLASSES = 5  # new ones in each round


class Sample(NamedTuple):
    """Of the service and its workers."""

    memory_mib: float
    descriptors: float
    threads: float
    children: float


def _sample(stage: KubernetesStage) -> Sample:
    family = [stage.pid, *stage.workers()]
    counts = (sum(processes.count(each, folder) for each in family) for folder in ("fd", "task"))
    return Sample(sum(map(processes.memory_mib, family)), next(counts), next(counts), len(family) - 1)


def _cycles(stage: KubernetesStage) -> int:
    """A lower bound, since a cycle lists the quotas once at most."""
    return sum("/resourcequotas" in request.target for request in stage.proxy.requests)


def _churn(stage: KubernetesStage, number: int) -> None:
    """Classes, pods and a slot ad that the service has never seen."""
    new = f"+Parked = {number} * {CLASSES} + $(Process)\nqueue {CLASSES}"
    cluster = stage.pool.submit(f"executable = /bin/true\n{new}")
    wait_for(lambda: len(stage.watch.live("parked")) == CLASSES, "the pods")
    slot = {"Name": "slot1@made-up", "PilotService": "default", "PilotName": f"gone-{number}"}
    stage.pool.advertise(slot | {"Start": f"/Expr(TARGET.Parked =?= -{number + 1})/"})
    stage.pool.condor("condor_rm", str(cluster))
    wait_for(lambda: not stage.watch.live("parked"), "the pods to be withdrawn")


def soak(sandbox: Sandbox, cycles: int, seed: int) -> None:
    samples: list[tuple[int, Sample]] = []
    with closing(KubernetesStage(sandbox, seed)) as stage:
        stage.service.configure({"service": {"poll_interval": "1ms"}})
        stage.start_service()
        deadline = time.monotonic() + 60 + cycles / 2
        while (done := _cycles(stage)) < cycles:
            require(time.monotonic() < deadline, f"only {done} cycles were done in time")
            _churn(stage, len(samples))
            samples.append((done, _sample(stage)))
            time.sleep(1)

    def typical(start: float, end: float) -> Sample:
        some = [sample for done, sample in samples if start * cycles <= done <= end * cycles]
        require(some, f"{cycles} cycles are too few to compare")
        return Sample(*map(statistics.median, zip(*some, strict=True)))

    rows = list(zip(Sample._fields, typical(0.1, 0.3), typical(0.8, 1), strict=True))
    print(f"Soak: {done} cycles, {len(samples) * CLASSES} job classes and pods. Medians, early and late:")
    for name, early, late in rows:
        print(f"  {name:12} {early:6.1f} {late:6.1f}")
    for name, early, late in rows:
        slack = SLACK_MIB if name == "memory_mib" else SLACK_COUNT
        require(late <= early + slack, f"{name} grew from {early:.0f} to {late:.0f}")
