"""Runs faults one after another, in an order that the seed decides."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TypeVar

from benchmarks.chaos import cluster_faults as cluster
from benchmarks.chaos import drain_faults as drain
from benchmarks.chaos import process_faults as process
from benchmarks.chaos import slurm_faults as slurm
from benchmarks.chaos.kubernetes_stage import KubernetesStage
from benchmarks.chaos.slurm_stage import SlurmStage
from benchmarks.chaos.stage import Stage
from lab.sandbox import Sandbox

S = TypeVar("S", bound=Stage)
Fault = Callable[[S], str | None]
"""Breaks something, checks the service meanwhile, and repairs it. It may return a figure."""

# These touch only their own sandbox, so they can run beside other tests.
SHORT: tuple[Fault[KubernetesStage], ...] = (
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
FULL: tuple[Fault[KubernetesStage], ...] = (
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
SLURM_SHORT: tuple[Fault[SlurmStage], ...] = (
    slurm.kill_service_in_sbatch,
    slurm.replies_are_slow,
    slurm.scancel_is_lost,
    slurm.freeze_controller,
)
SLURM_FULL: tuple[Fault[SlurmStage], ...] = (
    *SLURM_SHORT,
    slurm.restart_controller,
    slurm.kill_controller,
    slurm.controller_loses_state,
    slurm.squeue_replies_are_lost,
    slurm.sbatch_replies_are_lost,
    slurm.sbatch_is_late,
    slurm.scancel_replies_are_lost,
    slurm.restart_slurmd,
    slurm.set_node_down,
    slurm.crash_node,
    slurm.preempt_cancel_at_once,
    slurm.preempt_cancel_with_grace,
    slurm.preempt_requeue_at_once,
    slurm.preempt_requeue_with_grace,
)


def play(sandbox: Sandbox, kind: type[S], faults: Sequence[Fault[S]], seed: int) -> None:
    """Raises at the first broken promise."""
    with closing(kind(sandbox, seed)) as stage:
        stage.open()
        for fault in stage.random.sample(faults, len(faults)):
            print(f"{fault.__name__.replace('_', ' '):28}", end="", flush=True)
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
            f"All {stage.submitted} jobs completed, on {stage.watch.made('real')} pilots, at most"
            f" {stage.watch.peaks['real']} at once. Each of {stage.parked} parked jobs had exactly one pilot."
        )
        print(
            f"{len(stage.drains.asked)} pilots were asked to drain at random moments. Causes of all endings:"
            f" {dict(stage.causes())}. No job was evicted or started twice, except"
            f" {len(stage.disturbed())} of the {len(stage.excused)} whose schedd or node had a fault."
        )
