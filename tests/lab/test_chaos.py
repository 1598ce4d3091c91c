"""The short form of `make chaos`."""

import pytest

from benchmarks.chaos.kubernetes_stage import KubernetesStage
from benchmarks.chaos.play import SHORT, SLURM_SHORT, play
from benchmarks.chaos.slurm_stage import SlurmStage


@pytest.mark.timeout(1200)  # each fault has waits of its own
def test_the_promises_hold_under_faults(sandbox):
    play(sandbox, KubernetesStage, SHORT, seed=1)


@pytest.mark.timeout(1200)
def test_the_promises_hold_under_slurms_faults(sandbox):
    play(sandbox, SlurmStage, SLURM_SHORT, seed=1)
