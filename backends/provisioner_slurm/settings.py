"""The settings of a Slurm backend."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from provisioner.backend import (
    BackendSettings,
    Duration,
    FilePath,
    FlavorSettings,
    PilotSettings,
    Size,
    Table,
    Text,
)

EARLY_SIGNAL = 60  # Slurm may send --signal this many seconds sooner than it was asked to

# With these a job would be several jobs, run elsewhere, or lose its folder.
_OUR_OPTIONS = (
    "array chdir clusters error job-name nodes ntasks output quiet requeue signal test-only time wait wrap"
)
# With these a pilot would offer more than Slurm has given it.
_SIZE_OPTIONS = "cpus-per-task mem"


def _cluster_path(text: str) -> str:
    # Slurm expands "%" in a path, and Apptainer splits one at "," and ":".
    if not re.fullmatch(r"(/+[\w.+@=-]+)+/*", text, re.ASCII):
        raise ValueError(
            f"{text!r} must be an absolute path on the cluster, of letters, digits and . _ - + @ ="
        )
    return re.sub("/+", "/", text).rstrip("/")


def _option(text: str) -> str:
    if not (match := re.fullmatch(r"--([a-z-]+)(=.*)?", text)):
        raise ValueError(f'{text!r} is not one long option; write it as in "--constraint=avx512"')
    # sbatch takes abbreviations.
    if any(ours.startswith(match[1]) for ours in _OUR_OPTIONS.split()):
        raise ValueError(f"--{match[1]} would break the tracking of pilots; remove it")
    if any(ours.startswith(match[1]) for ours in _SIZE_OPTIONS.split()):
        raise ValueError(
            f"--{match[1]} follows the pilot's shape; use `shapes`, `memory_overhead` or `exclusive`"
        )
    return text


ClusterPath = Annotated[Text, AfterValidator(_cluster_path)]


class JobOptions(Table):
    """Keys that both the backend and a flavor have. A flavor's value overrides the backend's."""

    partition: Text | None = None
    account: Text | None = None
    qos: Text | None = None
    time_limit: Annotated[Duration, Field(ge=60)] | None = None
    """The job's --time. Default: the pilot's lifetime and retirement, and a few minutes."""
    exclusive: bool = False
    """Take a whole node, with all its memory. List the node's size in `shapes`."""
    memory_overhead: Size = 256
    """Added to the shape's memory, for the pilot's own daemons."""
    sbatch_options: list[Annotated[Text, AfterValidator(_option)]] = []
    """More options, such as "--constraint=avx512"."""
    apptainer_options: list[Text] = []
    """More arguments for `apptainer exec`, such as "--bind=/cvmfs"."""
    setup: str = ""
    """Bash lines to run first on the node, such as "module load apptainer"."""
    scratch_dir: ClusterPath | None = None
    """Where on the node a pilot makes its working directory. Default: $TMPDIR, or else /tmp."""


class SlurmFlavor(FlavorSettings, JobOptions):
    def gres(self) -> str:
        """The flavor's GPU as --gres names it."""
        return "gpu" if self.gpu[0].resource == "nvidia.com/gpu" else self.gpu[0].resource

    @model_validator(mode="after")
    def _slurm_gpus(self) -> Self:
        if self.gpu and not re.fullmatch(r"gpu(:(?!\d+$)[\w.-]+)?", self.gres()):
            raise ValueError('name the GPU as --gres does, without a count: gpu = "gpu" or "gpu:a100"')
        if len(self.gpu) > 1:
            raise ValueError("Slurm cannot choose among the models of one GPU type; make a flavor for each")
        return self


class SlurmSettings(BackendSettings[SlurmFlavor], JobOptions):
    state_dir: ClusterPath
    """A folder that the login node and the compute nodes share. It holds each pilot's token and output."""
    token_file: FilePath
    """The pilots' token, on this host."""
    command_prefix: list[Text] = []
    """Reaches the host with sbatch, such as ["ssh", "login.example.org"]. It must pass standard input on."""
    apptainer: Text = "apptainer"
    """The program, on the compute nodes."""

    planning_keys = BackendSettings.planning_keys | {"command_prefix"}

    @property
    def can_use_other_images(self) -> bool:
        return True

    def options(self, flavor: str) -> JobOptions:
        table = self.flavors.get(flavor) or SlurmFlavor()
        return JobOptions.model_construct(
            **{
                key: getattr(table if key in table.model_fields_set else self, key)
                for key in JobOptions.model_fields
            }
        )

    def problems(self, flavor: str, pilot: PilotSettings) -> list[str]:
        options, found = self.options(flavor), []
        if pilot.profile != "native":
            found.append(f'flavor {flavor}: the image is read-only in Apptainer; use profile = "native"')
        needed = pilot.lifetime + pilot.retirement + pilot.grace_period + EARLY_SIGNAL
        if options.time_limit and options.time_limit < needed:
            found.append(
                f"flavor {flavor}: Slurm would end the pilot {needed - options.time_limit:g} s early;"
                " shorten its `lifetime` or `retirement`, or raise `time_limit`"
            )
        if options.exclusive and not self.flavors.get(flavor, SlurmFlavor()).shapes:
            found.append(f"flavor {flavor}: `exclusive` takes a whole node; give the node's size in `shapes`")
        return found
