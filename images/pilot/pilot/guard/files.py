"""The files of jobs: in their sandboxes, and in the directories that they share, such as /tmp."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guard import processes
from guard.jobs import Job


class File(NamedTuple):
    size: int
    uid: int
    owner: Job | None = None


def walk(top: Path, between: Callable[[], object]) -> Iterator[tuple[str, os.stat_result]]:
    """Everything below `top`, each directory before its content. `between` runs after each entry."""
    waiting = [str(top)]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        waiting.append(entry.path)
                    yield entry.path, status
                between()


def space(status: os.stat_result) -> int:
    """The bytes that one name of a file takes. Hard links share them."""
    return status.st_blocks * 512 // (1 if stat.S_ISDIR(status.st_mode) else max(1, status.st_nlink))


def remove(path: str, uid: int) -> None:
    """Removes a file, or an empty directory."""
    with processes.acting_as(uid), suppress(OSError):
        target = Path(path)
        if not os.access(target.parent, os.W_OK, effective_ids=True):
            target.parent.chmod(0o700)
        if stat.S_ISDIR(target.lstat().st_mode):
            target.rmdir()
        else:
            target.unlink()


class SharedFiles:
    """The files in directories that all of this pilot's jobs share, and which job wrote each."""

    def __init__(self, directories: Sequence[Path], between: Callable[[], object]) -> None:
        self._directories, self._between = directories, between
        self._files: dict[str, File] = {}
        self._written: dict[Job, int] = {}

    def scan(self, jobs: Sequence[Job], opened: dict[Job, list[os.stat_result]]) -> None:
        before = self._written
        self._written = {job: _bytes_written(job) for job in jobs}
        written = {job: total - before.get(job, 0) for job, total in self._written.items()}
        inodes = {job: {(file.st_dev, file.st_ino) for file in opened[job]} for job in jobs}
        found = {}
        for path, status in (entry for top in self._directories for entry in walk(top, self._between)):
            known = self._files.get(path)
            owner, growth = (known.owner, space(status) - known.size) if known else (None, space(status))
            if not known or (growth > 0 and owner not in jobs):
                owner = _writer(status, min(growth, status.st_size), written, inodes)
            found[path] = File(space(status), status.st_uid, owner)
        self._files = found

    def size(self, job: Job) -> int:
        return sum(file.size for file in self._files.values() if file.owner is job)

    def total(self) -> int:
        return sum(file.size for file in self._files.values())

    def remove(self, unwanted: Callable[[File], bool]) -> None:
        for path, file in reversed(list(self._files.items())):
            if file.uid != 0 and unwanted(file):
                remove(path, file.uid)
                del self._files[path]
                self._between()


def _bytes_written(job: Job) -> int:
    return sum(map(processes.bytes_written, [job.starter, *(process.pid for process in job.processes)]))


def _writer(
    status: os.stat_result, growth: int, written: dict[Job, int], inodes: dict[Job, set[tuple[int, int]]]
) -> Job | None:
    """The one job that can have made a file grow. If several can, none is blamed."""
    candidates = [job for job in written if job.uid == status.st_uid]
    if len(candidates) > 1:
        have_it_open = [job for job in candidates if (status.st_dev, status.st_ino) in inodes[job]]
        candidates = have_it_open or [job for job in candidates if written[job] >= growth]
    return candidates[0] if len(candidates) == 1 else None
