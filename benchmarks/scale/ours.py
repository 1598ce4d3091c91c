"""The service's own cycles, with all that watches them, timed in a process of their own."""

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
from lab import host
from provisioner.config.loading import load
from provisioner.pool.workers import Workers
from provisioner.service import http, journal, pool_reader
from provisioner.service.cycle import Cycle
from provisioner.service.daemon import Daemon

Figures = dict[str, float]
SLOW = 15  # seconds; such cycles are repeated less often


def _family() -> list[int]:
    return [os.getpid(), *processes.children(os.getpid())]


async def _cycle(daemon: Daemon) -> Cycle:
    cycle = daemon.latest = await daemon.provisioner.cycle(None)
    for observer in daemon.observers:
        observer(cycle)
    await daemon.provisioner.finish()
    if failed := [source for source in cycle.sources if not source.ok] or daemon.provisioner.errors():
        raise RuntimeError(failed)
    return cycle


async def _timed(daemon: Daemon, share: float = math.inf) -> tuple[float, float]:
    """Wall and CPU time. Unless it is given a share, the schedd is read even if it is due a rest."""
    host.run(*sys.argv[3:])  # the slot updates that would have come since the last cycle
    cpu, began = sum(map(processes.cpu_seconds, _family())), time.monotonic()
    with patch.object(pool_reader, "SCHEDD_SHARE", share):
        await _cycle(daemon)
    return time.monotonic() - began, sum(map(processes.cpu_seconds, _family())) - cpu


async def steady(daemon: Daemon) -> Figures:
    first, _ = await _timed(daemon)
    if first < SLOW:
        await _timed(daemon)
    walls, cpus = zip(*[await _timed(daemon) for _ in range(5 if first < SLOW else 3)], strict=True)
    assert daemon.latest
    waiting, live = daemon.latest.plan.waiting, daemon.latest.evidence.live.values()
    return {
        "first": first,
        "wall": statistics.median(walls),
        "cpu": statistics.median(cpus),
        "memory": sum(processes.memory_mib(pid, "VmHWM") for pid in _family()),
        "jobs": sum(each.jobs for each in waiting),
        "evaluated": sum(each.jobs for each in waiting if each.why.reason != "not_evaluated"),
        "pilots": sum(each.slot is not None for each in live),
    }


async def compared(daemon: Daemon) -> Figures:
    """Adds the bare queries, in turns with our cycles, and our share of the schedd's time."""
    figures, pool = await steady(daemon), daemon.provisioner.pool
    workers = Workers(pool_reader.access_of(pool.settings))
    workers.refresh_token()
    [location] = pool._schedds.values()
    arguments = (pool.settings.collectors[0], location, pool.question, pool._asked)
    pairs = [(await workers.call(60, bare.queries, *arguments), (await _timed(daemon))[0]) for _ in range(7)]
    await workers.close()
    [last] = pool.queues()
    walls = []
    while (queue := pool.queues()[0]).read_at == last.read_at:
        await asyncio.sleep(1)
        walls.append((await _timed(daemon, pool_reader.SCHEDD_SHARE))[0])
    return figures | {
        "bare": statistics.median(floor for floor, _ in pairs),
        "over_bare": statistics.median(ours / floor for floor, ours in pairs),
        "resting": statistics.median(walls),  # a cycle that leaves the schedd alone
        "share": last.took / (queue.read_at - last.read_at),
    }


async def launching(daemon: Daemon) -> Figures:
    """The time from a plan to the last reply."""
    cycle = await _cycle(daemon)
    [actor] = daemon.provisioner.actors.values()
    return {"wall": time.time() - cycle.snapshot.now, "pilots": actor.launches}


async def main(what: str, path: Path) -> None:
    daemon = Daemon(path, load(path), dry_run=False)
    daemon.observers.append(journal.Journal(dry_run=False))
    http.Routes(daemon)
    try:
        if what == "launching":  # without launching, so that the workers have started and the fits are made
            with patch.object(daemon.provisioner, "_act"):
                await _cycle(daemon)
        measure = {"compared": compared, "launching": launching}.get(what, steady)
        print(json.dumps(await measure(daemon)))
    finally:
        await daemon.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
