"""Runs a script where Slurm's commands are."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from provisioner.backend import BackendError, time_left

_BEGIN = "=== pilot-provisioner ==="
# A user's defaults for these commands could hide a pilot from us.
_PREAMBLE = f"""\
echo; echo '{_BEGIN}'
unset $(env | sed -n -e 's/^\\(SQUEUE_[A-Z_]*\\)=.*/\\1/p' -e 's/^\\(SCANCEL_[A-Z_]*\\)=.*/\\1/p') IFS
export LC_ALL=C SLURM_TIME_FORMAT=%s
umask 077
set -e
"""


def run(prefix: Sequence[str], script: str, secret: str = "") -> str:
    """The script's output. Call it inside a `Deadline`.

    The script is sent on standard input. So ssh and sudo need no extra quoting, and no secret is on a
    command line. The braces stop the shell from running a script that arrives incomplete.
    """
    where = " ".join(prefix) or "this host"
    try:
        process = subprocess.Popen(
            [*prefix, "sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise BackendError(f"cannot run {error.filename}: {error.strerror}; check `command_prefix`") from None
    try:
        streams = process.communicate(f"{{\n{_PREAMBLE}{script}\n}} </dev/null\n".encode(), time_left())
    except subprocess.TimeoutExpired:
        with suppress(OSError, subprocess.TimeoutExpired):  # under sudo, we may not have the right to kill it
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate(timeout=1)
        raise BackendError(f"Slurm through {where}: no answer in time") from None
    output, errors = (stream.decode(errors="replace") for stream in streams)
    if process.returncode:
        said = " ".join((errors.replace(secret, "[secret]") if secret else errors).split())[-400:]
        raise BackendError(f"Slurm through {where}: exit code {process.returncode}: {said}")
    _banner, began, output = output.partition(f"\n{_BEGIN}\n")
    if not began:
        raise BackendError(f"{where} ran nothing; `command_prefix` must pass standard input to a command")
    return output
