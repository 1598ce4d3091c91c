"""Pilots as rootless Apptainer jobs in Slurm. See docs/backends/slurm.md."""

from provisioner_slurm.backend import SlurmBackend

__all__ = ["SlurmBackend"]
