#!/usr/bin/python3 -EBSs
"""A starter's hook, which pulls a job's image into Apptainer's cache in the sandbox.

If that fails, the job is held. The starter itself would start it again every few seconds, for ever.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from job_command import Job, RefusedError, hold

PREFIX = "docker://"


def image_of(job: Job) -> str:
    """As SINGULARITY_IMAGE_EXPR chooses it."""
    if named := job.text("SingularityImage") or job.text("ContainerImage"):
        return named
    return PREFIX + job.text("DockerImage").removeprefix(PREFIX) if job.is_set("WantDockerImage") else ""


def answer(job: Job) -> str:
    try:
        image, variables = image_of(job), job.variables()
    except RefusedError:
        return ""  # only the starter can evaluate an expression
    if not image.startswith(PREFIX):
        return ""
    sandbox = Path(os.environ["_CONDOR_SCRATCH_DIR"])
    copy = sandbox / ".pulled.sif"
    pull = subprocess.run(
        [Path(__file__).with_name("apptainer"), "--silent", "--nocolor", "pull", copy, image],
        # The job's variables may have a proxy or a password.
        env={**os.environ, **variables, "APPTAINER_CACHEDIR": str(sandbox)},
        capture_output=True,
        errors="replace",
        check=False,
    )
    copy.unlink(missing_ok=True)
    said = re.sub(rf"(?s).*{re.escape(image)}: |FATAL: ", "", pull.stderr)[-400:]
    return hold(f"Apptainer cannot pull {image}: {said}") if pull.returncode else ""


if __name__ == "__main__":
    sys.stdout.write(answer(Job(os.fsdecode(sys.stdin.buffer.read()))))
