"""What a user asks for, and the submit file for it. Only numbers and checked names enter that file."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationError

from provisioner import image_names
from provisioner.config.values import Duration, Size, Table
from provisioner.sessions.errors import SessionError

Kind = Literal["shell", "jupyter", "hub"]

SCRIPT = Path(__file__).with_name("job.sh")
MARGIN = 120
"""Seconds that the job may run after the session's time is over. It ends its programs and sends its files."""
UNATTENDED = 600
"""A job that waits is removed after this many seconds, or its idle timeout, with no client waiting for it."""


def _image(text: str) -> str:
    if not (name := image_names.parse(text.strip())):
        raise ValueError(f"{text!r} is not an image's name; write it as in registry.example.org/lab/tools:3")
    return str(name)


class Request(Table):
    cpus: Annotated[int, Field(ge=1, le=10_000, strict=True)] = 1
    memory: Annotated[Size, Field(gt=0, lt=2**31)] = 2048
    disk: Annotated[Size, Field(gt=0, lt=2**31)] = 4096
    gpus: Annotated[int, Field(ge=0, le=1000, strict=True)] = 0
    image: Annotated[str, AfterValidator(_image)] | None = None
    time: Annotated[Duration, Field(ge=1)] = 4 * 3600
    idle_timeout: Annotated[Duration, Field(ge=10)] = 3600
    """The session ends when nobody has been connected for this long."""

    @classmethod
    def of(cls, values: object) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = (
                f"{'.'.join(map(str, each['loc']))}: {each['msg'].removeprefix('Value error, ')}"
                for each in error.errors()
            )
            raise SessionError("; ".join(problems)) from None

    def submit_file(
        self,
        kind: Kind,
        kept_folder: str = "",
        extra: Mapping[str, str] | None = None,
        *,
        only_private: bool = False,
    ) -> str:
        """`kept_folder`, in the home, goes to the job and back. Without it, files come back to a new folder.

        `extra` has submit commands from the operator, never from a user.
        With `only_private`, the job ends at once if other users' jobs could run under its account.
        """
        if not re.fullmatch(r"([a-z][a-z0-9-]*)?", kept_folder):
            raise ValueError(f"{kept_folder!r} cannot be a session's folder")
        folder, seconds, idle = (
            kept_folder or "session-$(Cluster)",
            math.ceil(self.time),
            int(self.idle_timeout),
        )
        unattended = min(idle, UNATTENDED)
        script = f"/bin/sh $_CONDOR_SCRATCH_DIR/{SCRIPT.name}"  # an image's entrypoint may change directory
        arguments = f"{kind} {folder} {seconds} {idle} {unattended} {only_private:d}"
        commands = {name.lower(): value for name, value in (extra or {}).items()}
        commands |= {
            "executable": "/bin/sh",
            "transfer_executable": "false",
            "arguments": f"\"-c 'exec {script} run {arguments}'\"",
            "transfer_input_files": f"{SCRIPT}, {kept_folder}" if kept_folder else str(SCRIPT),
            "batch_name": f"session ({kind})",
            "request_cpus": str(self.cpus),
            "request_memory": f"{self.memory}MB",
            "request_disk": f"{self.disk}MB",
            "allowed_execute_duration": str(seconds + MARGIN),
            "job_machine_attrs": "GLIDEIN_ToDie",
            # A second start would have none of the first one's programs or files.
            "requirements": f"({commands.get('requirements', 'true')}) && (MY.NumJobStarts ?: 0) == 0",
            "periodic_remove": "JobStatus == 5 || JobStatus == 1"
            f" && (NumJobStarts > 0 || time() - (PilotSessionSeen ?: QDate) > {unattended})",
            "should_transfer_files": "yes",
            "transfer_output_files": "out/",
            # These three bring the files back after an eviction, a hold or a removal too.
            "when_to_transfer_output": "on_exit_or_evict",
            "want_graceful_removal": "true",
            "MY.SpoolOnEvict": "false",
            "MY.PilotSession": f'"{kind}"',
            "MY.PilotSessionFolder": f'"{folder}"',
            "MY.PilotSessionUnattended": str(unattended),
        }
        if self.gpus:
            commands["request_gpus"] = str(self.gpus)
        if self.image:
            commands["container_image"] = image_names.PREFIX + self.image
        return "".join(f"{name} = {value}\n" for name, value in commands.items()) + "queue\n"
