"""What /proc says about processes. A process may end at any moment, and then reads as empty."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

# The ids of all jobs, in a pilot that is made for one user. Otherwise 0.
OWNER_UID, OWNER_GID = (int(os.environ.get(name) or 0) for name in ("PILOT_UID", "PILOT_GID"))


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
    pids = (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal())
    return {pid: process for pid in pids if (process := _status(pid))}


def _status(pid: int) -> Process | None:
    if not (status := numbers(f"/proc/{pid}/status")):
        return None
    sizes = (status.get(name, 0) * 1024 for name in ("RssAnon", "RssShmem"))
    return Process(pid, status["PPid"], status["Uid"], *sizes)


def with_exact_memory(members: Sequence[Process]) -> list[Process]:
    """Counts each shared page once over all processes. It takes time in proportion to the memory."""
    pages = {}
    for process in members:
        with acting_as(process.uid):
            pages[process.pid] = numbers(f"/proc/{process.pid}/smaps_rollup")
    exact: list[Process] = []
    for process in members:
        sizes = pages[process.pid]
        if "Pss_Anon" not in sizes:  # it has ended, or does not let itself be read
            exact += filter(None, [_status(process.pid)])
        # Between vfork and exec, a child shows its parent's memory as its own.
        elif sizes != pages.get(process.parent) or sizes["Private_Dirty"] < 4096:
            exact.append(process._replace(private=sizes["Pss_Anon"] * 1024, shared=sizes["Pss_Shmem"] * 1024))
    return exact


def open_files(process: Process, directories: Sequence[Path]) -> list[os.stat_result]:
    """Only those in the directories, and deleted ones. Others may be on a network file system that hangs."""
    prefixes = tuple(f"{directory}/" for directory in directories)
    found = []
    with acting_as(process.uid), suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                target = str(Path(entry).readlink())
                if target.startswith(prefixes) or target.endswith(" (deleted)"):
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


def bytes_written(pid: int, counter: str) -> int:
    """The bytes written by the process, and by its children that have ended."""
    return numbers(f"/proc/{pid}/io").get(counter, 0)


@contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """Root switches to a job's uid: to read its processes, and to follow its links without root's rights."""
    if os.geteuid() != 0:
        yield
        return
    os.setegid(OWNER_GID if uid == OWNER_UID else uid)  # a slot's account has a group with its own number
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
