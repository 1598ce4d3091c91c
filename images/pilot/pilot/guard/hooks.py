"""A starter runs `job-hook` before its job and after it, and waits until the guard lets the hook end.

So the guard knows each job before it starts, and a job that was killed is held, not reported as completed.
"""

from __future__ import annotations

import select
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from guard import processes
from guard.jobs import Job


class Call(NamedTuple):
    connection: socket.socket
    pid: int
    event: str  # "start", or how the job ended: "exit", "killed" (by SIGKILL), "hold", "evict" or "remove"


class Hooks:
    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        path.chmod(0o666)  # a hook runs as its job's user
        self._listener.listen(1024)

    def next_call(self, timeout: float) -> Call | None:
        if not select.select([self._listener], [], [], timeout)[0]:
            return None
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        pid = struct.unpack("3i", credentials)[0]
        # Read the hook's arguments, because waiting for a message from it could block the guard.
        last = processes.read(f"/proc/{pid}/cmdline").rstrip("\0").rpartition("\0")[2]
        return Call(connection, pid, "start" if last.endswith("/job-hook") else last)


def caller(call: Call, jobs: Sequence[Job]) -> Job | None:
    """The job whose starter runs this hook."""
    return next((j for j in jobs for p in j.processes if (p.pid, p.parent) == (call.pid, j.starter)), None)
