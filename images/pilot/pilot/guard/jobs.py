"""The running jobs, and their processes. Each starter of the startd has one job."""

from __future__ import annotations

import os
import pwd
import signal
import time
from contextlib import suppress
from pathlib import Path

from guard import processes
from guard.processes import Process

MEMORY, DISK = "memory", "disk"


class Job:
    def __init__(self, starter: int, slot: str, sandbox: Path, uid: int) -> None:
        self.starter, self.slot, self.sandbox, self.uid = starter, slot, sandbox, uid
        self.processes: list[Process] = []
        self.hook = 0  # the pid of its hook, while that waits for the guard
        self.ended = False  # only its output is left to transfer
        # In bytes, for memory and for disk.
        self.slot_size: dict[str, int] = {}  # empty until the startd has answered
        self.used = {MEMORY: 0, DISK: 0}
        self.over_since: dict[str, float] = {}  # when it began to use more than its slot has
        self.stopped_for = ""
        self.stopped_at = 0.0
        self.killed = False

    def excess(self, resource: str) -> int:
        return self.used[resource] - self.slot_size.get(resource, 0)

    def record(self, resource: str, used: int) -> None:
        if self.stopped_for:  # the hold reason gives its peak usage
            used = max(used, self.used[resource])
        self.used[resource] = used
        if self.excess(resource) > 0:
            self.over_since.setdefault(resource, time.monotonic())
        else:
            self.over_since.pop(resource, None)


class Jobs:
    def __init__(self, startd: int, execute: Path) -> None:
        self._startd, self._execute = startd, execute
        self.running: list[Job] = []
        self._gone: list[Job] = []

    def refresh(self) -> None:
        table = processes.table()
        known = {job.starter: job for job in self.running}
        children = (process.pid for process in table.values() if process.parent == self._startd)
        jobs = {pid: job for pid in children if (job := known.get(pid) or self._new_job(pid))}
        self._gone += [job for pid, job in known.items() if pid not in jobs]
        members: dict[int, list[Process]] = {pid: [] for pid in jobs}
        for process in table.values():
            if starter := _starter_of(process, table, jobs):
                members[starter].append(process)
        for pid, job in jobs.items():
            job.processes = members[pid]
        self.running = list(jobs.values())

    def take_gone(self) -> list[Job]:
        """The jobs whose starter has ended since the last call."""
        gone, self._gone = self._gone, []
        return gone

    def _new_job(self, pid: int) -> Job | None:
        arguments = processes.read(f"/proc/{pid}/cmdline").split("\0")
        if "-slot-name" not in arguments:
            return None
        slot = arguments[arguments.index("-slot-name") + 1]
        uid = os.getuid() or processes.OWNER_UID or pwd.getpwnam(slot).pw_uid
        return Job(pid, slot, self._execute / f"dir_{pid}", uid)

    def send(self, job: Job, number: signal.Signals) -> None:
        """Signals every process of a job. They are stopped first, so that none can fork in between."""
        stopped = {job.hook}
        for _ in range(10):
            if not (new := {process.pid for process in job.processes} - stopped):
                break
            _kill(new, signal.SIGSTOP)
            stopped |= new
            self.refresh()
        _kill(stopped - {job.hook}, number)


def _kill(pids: set[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _starter_of(process: Process, table: dict[int, Process], jobs: dict[int, Job]) -> int | None:
    if process.pid in jobs:
        return None
    ancestor = process
    for _ in table:  # bounded, since the table is not read in one instant
        if ancestor.parent in jobs:
            return ancestor.parent
        if ancestor.parent not in table:
            break
        ancestor = table[ancestor.parent]
    # A process that outlives its parent still has the job's account, or the starter's variable.
    candidates = [pid for pid, job in jobs.items() if job.uid == process.uid]
    if not candidates or not (os.getuid() or processes.OWNER_UID):
        return next(iter(candidates), None)
    with processes.acting_as(process.uid):
        environment = processes.read(f"/proc/{process.pid}/environ")
    return next((pid for pid in candidates if f"_CONDOR_ANCESTOR_{pid}=" in environment), None)
