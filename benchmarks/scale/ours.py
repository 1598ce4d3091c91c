"""The service's own cycles, with their reports and metrics, timed in a process of their own."""

import asyncio
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks import processes
from benchmarks.scale import bare
from benchmarks.scale.load import submit
from lab import host
from lab.pool import Schedd
from provisioner.config.loading import load
from provisioner.engine import Cycle
from provisioner.pool import read_schedule
from provisioner.pool import reader as pool_reader
from provisioner.pool.workers import Workers
from provisioner.reporting import journal
from provisioner.service import http
from provisioner.service.daemon import Daemon

Figures = dict[str, float]
SLOW = 15  # seconds; such cycles are repeated less often
POLL = 15  # the default interval
ARRIVALS = 200  # new jobs before each cycle of `_polled`


def _family() -> list[int]:
    return [os.getpid(), *processes.children(os.getpid())]


async def _cycle(daemon: Daemon) -> Cycle:
    cycle = await daemon.provisioner.cycle(None)
    daemon.publish(cycle)
    await daemon.provisioner.backends.finish()
    if (
        failed := [source for source in cycle.sources if not source.ok]
        or daemon.provisioner.backends.view().errors
    ):
        raise RuntimeError(failed)
    return cycle


async def _timed(daemon: Daemon, share: float = math.inf) -> tuple[float, float]:
    """Wall and CPU time. Unless it is given a share, the whole queue is read in every cycle."""
    host.run(*sys.argv[4:])  # the slot updates that would have come since the last cycle
    cpu, began = sum(map(processes.cpu_seconds, _family())), time.monotonic()
    with patch.object(read_schedule, "SCHEDD_SHARE", share):
        await _cycle(daemon)
    return time.monotonic() - began, sum(map(processes.cpu_seconds, _family())) - cpu


async def steady(daemon: Daemon) -> Figures:
    first, _ = await _timed(daemon)
    if first < SLOW:
        await _timed(daemon)
    walls, cpus = zip(*[await _timed(daemon) for _ in range(5 if first < SLOW else 3)], strict=True)
    assert daemon.latest
    waiting, live = daemon.latest.plan.waiting, daemon.latest.evidence.pilots.active.values()
    return {
        "first": first,
        "wall": statistics.median(walls),
        "cpu": statistics.median(cpus),
        "memory": sum(processes.memory_mib(pid, "VmHWM") for pid in _family()),
        "jobs": sum(each.jobs for each in waiting),
        "evaluated": sum(each.jobs for each in waiting if each.why.reason != "not_evaluated"),
        "submitters": len(daemon.latest.plan.demand),
        "pilots": sum(each.slot is not None for each in live),
    }


async def compared(daemon: Daemon) -> Figures:
    """Adds the bare queries, in turns with our cycles, and our share of the schedd's time."""
    figures, pool = await steady(daemon), daemon.provisioner.pool
    workers = Workers(pool_reader.access_of(pool.settings))
    workers.refresh_token()
    [location] = pool.schedds.values()
    arguments = (pool.settings.collectors[0], location, pool.job_query, pool.slot_attributes)
    pairs = [(await workers.call(60, bare.queries, *arguments), (await _timed(daemon))[0]) for _ in range(7)]
    await workers.close()
    figures |= {
        "bare": statistics.median(floor for floor, _ in pairs),
        "over_bare": statistics.median(ours / floor for floor, ours in pairs),
        "share": await _share(daemon),
    }
    return figures | await _polled(daemon)


async def _share(daemon: Daemon) -> float:
    """Our share of the schedd's time from one whole reading to the next, with a very short poll interval."""
    pool = daemon.provisioner.pool
    await _timed(daemon, read_schedule.SCHEDD_SHARE)  # a reading sets the time of the next
    [first] = readings = list(pool.queues())
    while (last := pool.queues()[0]).read_at == first.read_at:
        if last is not readings[-1]:
            readings.append(last)
        await asyncio.sleep(1)
        await _timed(daemon, read_schedule.SCHEDD_SHARE)
    return sum(each.took for each in readings) / (last.read_at - first.read_at)


async def _polled(daemon: Daemon) -> Figures:
    """Cycles as the service runs them, until two whole readings. New jobs arrive before each cycle."""
    pool, schedd = daemon.provisioner.pool, Schedd(Path(sys.argv[3]))
    new_jobs_only: list[float] = []
    whole: list[float] = []
    unseen, jobs = 0, sum(each.count for each in pool.queues()[0].classes)
    while len(whole) < 2:
        due, [before] = time.monotonic() + POLL, pool.queues()
        submit(schedd, ARRIVALS, ARRIVALS)
        jobs += ARRIVALS
        await asyncio.sleep(due - time.monotonic())
        wall, _ = await _timed(daemon, read_schedule.SCHEDD_SHARE)
        [queue] = pool.queues()
        (new_jobs_only if queue.read_at == before.read_at else whole).append(wall)
        unseen += sum(each.count for each in queue.classes) != jobs
    return {
        "new_jobs_only": statistics.median(new_jobs_only or whole),  # a short queue is always read whole
        "mean": statistics.mean(new_jobs_only + whole),
        "cycles": len(new_jobs_only + whole),
        "unseen": unseen,
    }


async def launching(daemon: Daemon) -> Figures:
    """The time from a plan to the last reply."""
    cpu = time.process_time()
    cycle = await _cycle(daemon)
    [launches] = daemon.provisioner.backends.view().launches.values()
    wall, cpu = time.time() - cycle.snapshot.now, time.process_time() - cpu
    return {"wall": wall, "cpu": cpu, "pilots": launches}


async def main(what: str, path: Path) -> None:
    daemon = Daemon(path, load(path), dry_run=False)
    daemon.observers.append(journal.Journal(dry_run=False))
    http.Routes(daemon)
    try:
        if what == "launching":  # without launching, so that the workers have started and the fits are made
            with patch.object(daemon.provisioner.backends, "act"):
                await _cycle(daemon)
        measure = {"compared": compared, "launching": launching}.get(what, steady)
        print(json.dumps(await measure(daemon)))
    finally:
        await daemon.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
