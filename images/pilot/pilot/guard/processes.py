"""What /proc says about processes. A process may end at any moment, and then reads as empty."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    uid: int
    private: int  # bytes; pages that it shares with its parent after a fork count in full
    shared: int  # bytes of shared memory that it has mapped and used


def read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def numbers(path: str | Path) -> dict[str, int]:
    """The lines of a kernel file that have a name and then a number."""
    rows = (line.split(None, 2) for line in read(path).split("\n"))
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def table() -> dict[int, Process]:
    found = {}
    for pid in (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal()):
        if status := numbers(f"/proc/{pid}/status"):
            sizes = (status.get(name, 0) * 1024 for name in ("RssAnon", "RssShmem"))
            found[pid] = Process(pid, status["PPid"], status["Uid"], *sizes)
    return found


def with_exact_memory(process: Process) -> Process:
    """Counts each shared page once over all processes. It takes time in proportion to the memory."""
    with acting_as(process.uid):
        sizes = numbers(f"/proc/{process.pid}/smaps_rollup")
    if "Pss_Anon" not in sizes:
        return process
    return process._replace(private=sizes["Pss_Anon"] * 1024, shared=sizes["Pss_Shmem"] * 1024)


def open_files(process: Process) -> list[os.stat_result]:
    found = []
    with acting_as(process.uid), suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                found.append(entry.stat())
    return [file for file in found if stat.S_ISREG(file.st_mode)]


def own_shared_memory(process: Process, known: set[int]) -> dict[int, int]:
    """The device and the bytes in use, if it sees another /dev/shm than the pilot, as in a container."""
    path = Path(f"/proc/{process.pid}/root/dev/shm")
    with acting_as(process.uid), suppress(OSError):
        device = path.stat().st_dev
        if device not in known and " /dev/shm tmpfs " in read(f"/proc/{process.pid}/mounts"):
            return {device: shutil.disk_usage(path).used}
    return {}


def bytes_written(pid: int) -> int:
    """By the process, and by its children that have ended."""
    return numbers(f"/proc/{pid}/io").get("wchar", 0)


@contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """Root takes a job's identity to read its processes, and so that a job's symbolic link gains nothing."""
    if os.geteuid() != 0:
        yield
        return
    os.setegid(uid)  # each account has a group with its own number
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
