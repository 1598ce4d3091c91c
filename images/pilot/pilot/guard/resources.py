"""Memory and disk. Each has a total level, which is fast to read, and a slow measurement of each job."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from guard import files, processes
from guard.jobs import DISK, MEMORY, Job

MIB = 2**20
SHARED_MEMORY = Path("/dev/shm")
_IN_USE = re.compile(rb"^(?:anon|rss|shmem) (\d+)", re.MULTILINE)  # cgroup v1 says rss for anon


class Resource:
    name: str
    fastest_growth: int  # bytes in a second, on one core
    write_counter: str  # of /proc/PID/io
    shortest_sleep: float  # between two readings of a level that is not rising

    def __init__(self, size: int, directories: Sequence[Path], between: Callable[[], object]) -> None:
        self.size = size  # the bytes that the pilot offers to jobs
        self.shared = files.SharedFiles(directories, self.write_counter, between)

    def level(self) -> int:
        """A number of bytes that rises when jobs use more. It counts more than the jobs."""
        raise NotImplementedError

    def measure(self, jobs: Sequence[Job], *, quick: bool) -> int:
        """Records what each job uses. Returns the total, with shared files that belong to no job."""
        opened = self.shared.scan(jobs)
        in_files = {job: self.shared.size(job) for job in jobs}
        unowned = self.shared.total() - sum(in_files.values())
        for job in jobs:
            deleted = {(f.st_dev, f.st_ino): files.space(f) for f in opened[job] if not f.st_nlink}
            in_files[job] += sum(size for (device, _), size in deleted.items() if self._is_on(device))
        used = self._used(in_files, quick=quick)
        for job in jobs:
            job.record(self.name, used[job])
        return unowned + sum(used.values())

    def free(self, job: Job) -> None:
        """Frees what a killed job still holds."""
        self.shared.remove(lambda file: file.owner is job)

    def _is_on(self, device: int) -> bool:
        raise NotImplementedError

    def _used(self, in_files: dict[Job, int], *, quick: bool) -> dict[Job, int]:
        raise NotImplementedError


class Memory(Resource):
    """The file cache does not count, because the kernel can free it."""

    name = MEMORY
    fastest_growth = 20480 * MIB  # with huge pages
    write_counter = "wchar"  # it includes pipes, but it is the only counter that includes /dev/shm
    shortest_sleep = 0.025

    def __init__(self, size: int, directories: Sequence[Path]) -> None:
        super().__init__(size, [path for path in directories if path == SHARED_MEMORY], lambda: None)
        self._cgroup = _memory_cgroup()
        # It is read many times a second, so it stays open. With no cgroup, the level is always 0.
        counters = self._cgroup / "memory.stat"
        self._counters = os.open(counters if os.access(counters, os.R_OK) else os.devnull, os.O_RDONLY)
        with os.fdopen(os.memfd_create("device")) as nameless:
            self._devices = {os.fstat(nameless.fileno()).st_dev}
        if SHARED_MEMORY.exists():
            self._devices.add(SHARED_MEMORY.stat().st_dev)

    def level(self) -> int:
        return sum(map(int, _IN_USE.findall(os.pread(self._counters, 8192, 0))))

    def kernel_kills(self) -> int:
        counters = (
            processes.numbers(self._cgroup / name) for name in ("memory.events", "memory.oom_control")
        )
        return sum(each.get("oom_kill", 0) for each in counters)

    def _is_on(self, device: int) -> bool:
        return device in self._devices

    def _in_own_mounts(self, job: Job) -> int:
        mounts: dict[int, int] = {}
        for process in job.processes:
            mounts |= processes.own_shared_memory(process, self._devices | mounts.keys())
        return sum(mounts.values())

    def _used(self, in_files: dict[Job, int], *, quick: bool) -> dict[Job, int]:
        def total(job: Job, members: Sequence[processes.Process]) -> int:
            # Shared memory that is mapped is mostly that of the job's files in /dev/shm.
            return sum(p.private for p in members) + max(sum(p.shared for p in members), in_files[job])

        in_files = {job: size + self._in_own_mounts(job) for job, size in in_files.items()}
        at_most = {job: total(job, job.processes) for job in in_files}
        full = sum(at_most.values()) > self.size
        return {
            job: total(job, processes.with_exact_memory(job.processes))
            if len(job.processes) > 1 and (full or used > job.slot_size.get(MEMORY, 0))
            else used
            for job, used in at_most.items()
        }


class Disk(Resource):
    name = DISK
    fastest_growth = 2048 * MIB
    write_counter = "write_bytes"
    shortest_sleep = 0.1

    def __init__(
        self, size: int, directories: Sequence[Path], execute: Path, between: Callable[[], object]
    ) -> None:
        directories = [path for path in directories if path != SHARED_MEMORY]
        super().__init__(size, directories, between)
        self._file_systems = {path.stat().st_dev: path for path in (execute, *directories)}
        self._between = between
        self._sandboxes: dict[Job, int] = {}

    def level(self) -> int:
        return sum(shutil.disk_usage(path).used for path in self._file_systems.values())

    def free(self, job: Job) -> None:
        super().free(job)
        for path, _ in reversed(list(files.walk(job.sandbox, self._between))):
            files.remove(path, job.uid)

    def _is_on(self, device: int) -> bool:
        return device in self._file_systems

    def _used(self, in_files: dict[Job, int], *, quick: bool) -> dict[Job, int]:
        if not quick:
            self._sandboxes = {
                job: sum(files.space(status) for _, status in files.walk(job.sandbox, self._between))
                for job in in_files
            }
        return {job: size + self._sandboxes.get(job, 0) for job, size in in_files.items()}


def _memory_cgroup() -> Path:
    """This process's cgroup, of version 1 or 2. A container may see it as the top of the hierarchy."""
    rows = [line.split(":", 2) for line in processes.read("/proc/self/cgroup").splitlines()]
    groups = {controller: path for _, names, path in rows for controller in names.split(",")}
    top = Path("/sys/fs/cgroup/memory" if "memory" in groups else "/sys/fs/cgroup")
    own = top / os.path.relpath(groups.get("memory", groups.get("", "/")), "/")
    return own if own.exists() else top
