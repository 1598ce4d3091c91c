"""Runs faults one after another, in an order that the seed decides."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing

from benchmarks.chaos import cluster_faults as cluster
from benchmarks.chaos import drain_faults as drain
from benchmarks.chaos import process_faults as process
from benchmarks.chaos.stage import Stage
from lab.sandbox import Sandbox

Fault = Callable[[Stage], str | None]
"""Breaks something, checks the service meanwhile, and repairs it. It may return a figure."""

# These touch only their own sandbox, so they can run beside other tests.
SHORT: tuple[Fault, ...] = (
    process.kill_service,
    process.freeze_workers,
    process.freeze_schedd,
    process.kill_collector,
    process.slow_job,
    process.step_clock,
    cluster.creates_get_429,
    cluster.creates_get_500,
    cluster.watch_and_list_get_410,
    cluster.replies_trickle,
    cluster.create_replies_are_lost,
    cluster.fill_resource_quota,
    cluster.rotate_cluster_token,
)
FULL: tuple[Fault, ...] = (
    *SHORT,
    process.freeze_service,
    process.kill_workers,
    process.kill_schedd,
    process.freeze_collector,
    process.rotate_pool_tokens,
    cluster.reads_get_500,
    cluster.create_is_late,
    cluster.connections_are_cut,
    cluster.freeze_api_server,
    cluster.kill_api_server,
    drain.drain_as_jobs_start,
    drain.drain_by_command,
    drain.roll_out_settings,
)


def play(sandbox: Sandbox, faults: Sequence[Fault], seed: int) -> None:
    """Raises at the first broken promise."""
    with closing(Stage(sandbox, seed)) as stage:
        stage.open()
        for fault in stage.random.sample(faults, len(faults)):
            print(f"{fault.__name__.replace('_', ' '):26}", end="", flush=True)
            stage.feed()
            began = time.monotonic()
            figure = fault(stage) or ""
            repaired = time.monotonic()
            stage.settle()
            after = time.monotonic() - repaired
            print(
                f"lasted {repaired - began:4.1f} s, served again after {after:4.1f} s  {figure}", flush=True
            )
        stage.finish()
        print(
            f"All {stage.submitted} jobs completed, on {stage.ledger.made('real')} pilots, at most"
            f" {stage.ledger.peaks['real']} at once. Each of {stage.parked} parked jobs had exactly one pod."
        )
        print(
            f"{len(stage.drains.asked)} pilots were asked to drain at random moments. Causes of all endings:"
            f" {dict(stage.ledger.causes())}. No job was evicted or started twice, except"
            f" {len(stage.disturbed())} of the {len(stage.excused)} whose schedd crashed or hung."
        )
