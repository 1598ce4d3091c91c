"""What /proc says of a process and its children."""

import os
from contextlib import suppress
from pathlib import Path


def children(pid: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        if _fields(int(stat.parent.name))[1:2] == [str(pid)]:
            found.append(int(stat.parent.name))
    return found


def _fields(pid: int) -> list[str]:
    """From the state on; nothing if the process is gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return []


def is_alive(pid: int) -> bool:
    return _fields(pid)[:1] not in ([], ["Z"])


def cpu_seconds(pid: int) -> float:
    """Its own, and that of its children that have ended."""
    return sum(map(int, _fields(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def memory_mib(pid: int, key: str = "VmRSS") -> float:
    """With the key VmHWM, the most that it has ever had."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(key):
                return int(line.split()[1]) / 1024
    return 0


def count(pid: int, folder: str) -> int:
    """Of its descriptors ("fd") or its threads ("task")."""
    with suppress(OSError):
        return len(list(Path(f"/proc/{pid}/{folder}").iterdir()))
    return 0
