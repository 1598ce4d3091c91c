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
    path: str
    inode: tuple[int, int]
    size: int
    modified: int
    uid: int
    owner: Job | None
    has_data: bool  # it is not a directory or an empty file, such as a lock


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

    def __init__(self, directories: Sequence[Path], counter: str, between: Callable[[], object]) -> None:
        self._directories, self._counter, self._between = directories, counter, between
        self._files: list[File] = []
        self._written: dict[Job, int] = {}

    def scan(self, jobs: Sequence[Job]) -> dict[Job, list[os.stat_result]]:
        """Returns the files that each job has open here, and those that it has open but deleted."""
        opened = {
            job: [file for each in job.processes for file in processes.open_files(each, self._directories)]
            for job in jobs
        }
        entries = [entry for top in self._directories for entry in walk(top, self._between)]
        before, self._written = self._written, {job: self._bytes_written(job) for job in jobs}
        written = {job: total - before.get(job, 0) for job, total in self._written.items()}
        inodes = {job: {(file.st_dev, file.st_ino) for file in opened[job]} for job in jobs}
        known, self._files = {file.inode: file for file in self._files}, []
        for path, status in entries:
            inode, size = (status.st_dev, status.st_ino), space(status)
            old = known.get(inode)
            if old and size < old.size and path != old.path:  # a new file has got a deleted one's inode
                old = None
            owner, growth = (old.owner, size - old.size) if old else (None, size)
            # A file also grows a little with no writer, when the kernel puts it on disk.
            if not old or (growth > 0 and status.st_mtime_ns != old.modified):
                writers = [job for job in jobs if job.uid == status.st_uid]
                if len(writers) > 1:
                    enough = [job for job in writers if written[job] >= min(growth, status.st_size)]
                    writers = [job for job in writers if inode in inodes[job]] or enough
                # If several jobs can have written it, it keeps its owner or has none.
                owner = writers[0] if len(writers) == 1 else owner if owner in writers else None
            has_data = size > 0 and stat.S_ISREG(status.st_mode)
            self._files.append(File(path, inode, size, status.st_mtime_ns, status.st_uid, owner, has_data))
        return opened

    def size(self, job: Job) -> int:
        return sum(file.size for file in self._files if file.owner is job)

    def total(self) -> int:
        return sum(file.size for file in self._files)

    def make_room(self, allowed: int, keep: Sequence[Job]) -> None:
        """Deletes files that the jobs in `keep` do not own, until `allowed` bytes of them are left.

        Files of ended jobs go first, then the largest files with no owner.
        """
        spare = [file for file in self._files if file.has_data and file.owner not in keep]
        needed, chosen = sum(file.size for file in spare) - allowed, set()
        for file in sorted(spare, key=lambda file: (file.owner is None, -file.size)):
            if needed > 0:
                chosen.add(file)
                needed -= file.size
        self.remove(chosen.__contains__)

    def remove(self, unwanted: Callable[[File], bool]) -> None:
        chosen = [file for file in self._files if unwanted(file)]
        self._files = [file for file in self._files if not unwanted(file)]
        for file in reversed(chosen):
            remove(file.path, file.uid)
            self._between()

    def _bytes_written(self, job: Job) -> int:
        pids = [job.starter, *(process.pid for process in job.processes)]
        return sum(processes.bytes_written(pid, self._counter) for pid in pids)
