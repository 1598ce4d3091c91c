"""The CPU time that recording usage adds to a cycle, with a running job on each pilot.

The lab cannot run so many jobs. They are held jobs of a real schedd, with the attributes of running ones.
"""

import asyncio
import json
import os
import statistics
import sys
import time
from collections.abc import Awaitable
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from benchmarks import processes
from benchmarks.scale import load
from benchmarks.scale.cycles import CLASSES, HTCONDOR, JOBS, PILOTS
from benchmarks.scale.results import Figures, Results, measure
from lab import host
from lab.host import LabError, wait_for
from lab.pool import Schedd
from lab.sandbox import Sandbox
from provisioner.config.loading import load as load_settings
from provisioner.pool import run_reader
from provisioner.reporting import journal
from provisioner.service import http, run_records
from provisioner.service.daemon import Daemon

JOB_MINUTES = 60
ROUNDS = 4


def usage(sandbox: Sandbox, results: Results, size: float) -> None:
    pool = sandbox.pool(HTCONDOR | {"JOB_IS_FINISHED_COUNT": 1000})
    namespace, count = sandbox.namespace(pool), round(PILOTS * size)
    service = sandbox.service(pool, namespace)
    pilot = load.real_pilot(pool, namespace, service)
    pool.stop("negotiator", "TERM")
    backend = {"quota": {"pilots": count}, "budget": {"cpu_hours": 1e9}}
    service.configure(
        {"service": {"database": "ledger.db", "poll_interval": "15s"}, "backends": {"lab": backend}}
    )
    pool.submit(_running(range(count)))
    load.submit(pool.schedd, round(JOBS * size), CLASSES)
    try:
        advertise = load.add_pilots(pool, namespace, pilot, count)
        figures = measure("usage", service.settings_file, pool.schedd.folder, str(count), *advertise)
    finally:
        load.remove_pods(namespace)
    results.show("recording usage", figures)
    if figures["running"] != count:
        raise LabError(f"the ledger should have {count} running jobs")
    between = run_records.CYCLES_BETWEEN
    readings = figures["changes"] + figures["all_running"] / run_reader.LIST_EVERY
    added = figures["pilots"] + readings / between
    results.target("per cent added to a cycle's CPU", 100 * added / figures["cycle"], most=10)


def _running(numbers: range) -> str:
    return "\n".join(
        [
            "executable = /bin/true\nhold = true\n+CpusProvisioned = 1\n+MemoryProvisioned = 1024",
            f'+JobCurrentStartDate = {time.time():.0f}\n+RemoteHost = "slot1_1@$(pilot)"',
            "queue pilot from (",
            *map(load.pilot_name, numbers),
            ")",
        ]
    )


async def _cpu(work: Awaitable[object]) -> float:
    def of_workers() -> float:  # this takes CPU time itself
        return sum(map(processes.cpu_seconds, processes.children(os.getpid())))

    workers, own = of_workers(), time.process_time()
    await work
    return time.process_time() - own + of_workers() - workers


async def _measure(daemon: Daemon, schedd: Schedd, count: int, clock: SimpleNamespace) -> Figures:
    recorder = daemon.provisioner.recorder
    assert recorder

    async def cycle() -> None:
        daemon.publish(await daemon.provisioner.engine.step(None))

    async def record(*, with_reading: bool) -> None:
        assert daemon.latest
        clock.now += 3600 * with_reading
        recorder.record(daemon.latest)
        await recorder.finish()

    await daemon.provisioner.complete_cycle()
    found: dict[str, list[float]] = {"cycle": [], "pilots": [], "changes": [], "all_running": []}
    ending = max(1, count // JOB_MINUTES)
    for done in range(0, ROUNDS * ending, ending):
        # A minute's share of the jobs end, and as many start.
        ended = f"ClusterId == 2 && ProcId >= {done} && ProcId < {done + ending}"
        schedd.condor("condor_rm", "-constraint", ended)
        schedd.submit(_running(range(done, done + ending)))
        wait_for(lambda: not schedd.jobs(ended), "the jobs to leave the queue")  # noqa: B023
        host.run(*sys.argv[4:])  # the slot updates that would have come since the last cycle
        with patch("provisioner.pool.read_schedule.SCHEDD_SHARE", float("inf")):
            found["cycle"].append(await _cpu(cycle()))
        found["pilots"].append(await _cpu(record(with_reading=False)))
        found["changes"].append(await _cpu(record(with_reading=True)) - found["pilots"][-1])
        with patch.object(run_reader, "LIST_EVERY", 1):
            found["all_running"].append(await _cpu(record(with_reading=True)))
    running = len(daemon.ledger.read(lambda ledger: ledger.unfinished(), 60).runs)
    return {name: statistics.median(values) for name, values in found.items()} | {"running": running}


async def main(path: Path) -> None:
    daemon, clock = Daemon(path, load_settings(path), dry_run=False), SimpleNamespace(now=0)
    daemon.observers.append(journal.Journal(dry_run=False))
    http.Routes(daemon)
    # The rounds are seconds apart, not a minute, so each would also read the jobs of several before it.
    try:
        with (
            patch.object(run_records, "time", SimpleNamespace(monotonic=lambda: clock.now)),
            patch.object(run_reader, "OVERLAP", 2),
        ):
            print(json.dumps(await _measure(daemon, Schedd(Path(sys.argv[2])), int(sys.argv[3]), clock)))
    finally:
        await daemon.close()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
