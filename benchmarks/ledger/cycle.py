"""The CPU time of the service's cycle in the lab, with as many pilots as the year's ledger has running."""

import asyncio
import json
import os
import sys
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from benchmarks import processes
from benchmarks.scale import load
from benchmarks.scale.cycles import CLASSES, HTCONDOR
from benchmarks.scale.results import Figures
from lab import host
from lab.host import CHECKOUT
from lab.sandbox import Sandbox
from provisioner.config.loading import load as load_settings
from provisioner.engine import Cycle
from provisioner.ledger.keeper import Keeper
from provisioner.pool import read_schedule
from provisioner.reporting import journal
from provisioner.service import http
from provisioner.service.daemon import Daemon
from provisioner.service.recorder import Recorder

JOBS, PILOTS, CYCLES = 10_000, 1000, 20


def measure() -> Figures:
    with closing(Sandbox()) as sandbox:
        pool = sandbox.pool(HTCONDOR)
        namespace = sandbox.namespace(pool)
        service = sandbox.service(pool, namespace)
        pilot = load.real_pilot(pool, namespace, service)
        pool.stop("negotiator", "TERM")
        service.configure({"backends": {"lab": {"quota": {"pilots": PILOTS}}}})
        load.submit(pool.schedd, JOBS, CLASSES)
        try:
            load.add_pilots(pool, namespace, pilot, PILOTS)
            command = (sys.executable, "-m", __name__, service.settings_file)
            return dict(json.loads(host.run(*command, env={**os.environ, "PYTHONPATH": str(CHECKOUT)})))
        finally:
            load.remove_pods(namespace)


async def _mean_cpu(daemon: Daemon, cycles: int) -> float:
    family = [os.getpid(), *processes.children(os.getpid())]
    began = sum(map(processes.cpu_seconds, family))
    for _ in range(cycles):
        daemon.publish(cycle := await daemon.provisioner.cycle(None))
        if len(cycle.evidence.pilots.active) != PILOTS or not all(source.ok for source in cycle.sources):
            raise RuntimeError(cycle.sources)
    return (sum(map(processes.cpu_seconds, family)) - began) / cycles


async def _main(path: Path) -> None:
    """First cycles with no recording. Then the time that a cycle takes to hand its changes to the ledger."""
    daemon, record, seconds = Daemon(path, load_settings(path), dry_run=False), Recorder.record, []
    daemon.observers.append(journal.Journal(dry_run=False))
    http.Routes(daemon)

    def timed(recorder: Recorder, cycle: Cycle) -> None:
        began = time.thread_time()
        record(recorder, cycle)
        seconds.append(time.thread_time() - began)

    try:
        with patch.object(read_schedule, "SCHEDD_SHARE", float("inf")):
            with patch.object(Recorder, "record"):
                await _mean_cpu(daemon, 3)
                cycle = await _mean_cpu(daemon, CYCLES)
            with patch.object(Recorder, "record", timed):
                await _mean_cpu(daemon, 3 + CYCLES)
        assert isinstance(daemon.ledger, Keeper)
        assert len(daemon.ledger.read(lambda ledger: ledger.unfinished()).pilots) == PILOTS
        print(json.dumps({"cycle": cycle, "feeding": sum(seconds[-CYCLES:]) / CYCLES}))
    finally:
        await daemon.close()


if __name__ == "__main__":
    asyncio.run(_main(Path(sys.argv[1])))
