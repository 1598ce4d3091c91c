"""Reads slot sizes from the startd, and reports to it which jobs exceed them."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from guard import processes
from guard.jobs import DISK, MEMORY, Job

# A starter reports MemoryUsage and DiskUsage every 5 s. A job is held only after that, since retry
# recipes compute the next request from them.
REPORT_DELAY = 8
_NO_OVERRUN = (0, 0, "")


class Startd:
    def __init__(self, directory: Path) -> None:
        self._logs = directory / "log"
        # The startd reads the other end as the output of a STARTD_CRON job.
        self._pipe = os.open(directory / "guard.pipe", os.O_RDWR | os.O_NONBLOCK)
        self._reported: dict[str, tuple[int, int, str]] = {}
        self._query: subprocess.Popen[str] | None = None
        self._asked_for: list[Job] = []
        self._asked_at = 0.0

    def read_slot_sizes(self, jobs: Sequence[Job]) -> None:
        """Never waits. A later call reads the answer."""
        if self._query and self._query.poll() is not None:
            rows = [line.split() for line in self._query.communicate()[0].splitlines()]
            sizes = {row[0].partition("@")[0]: row[1:] for row in rows if len(row) == 3}
            for job in self._asked_for:
                with suppress(KeyError, ValueError):
                    memory, disk = map(int, sizes[job.slot])
                    job.slot_size = {MEMORY: memory * 2**20, DISK: disk * 2**10}
            self._query = None
        if self._query or all(job.slot_size for job in jobs) or time.monotonic() < self._asked_at + 0.5:
            return
        self._asked_for, self._asked_at = list(jobs), time.monotonic()
        address = processes.read(self._logs / ".startd_address").partition("\n")[0]
        self._query = subprocess.Popen(
            ["timeout", "20", "condor_status", "-direct", address, "-af", "Name", "Memory", "Disk"],
            env={**os.environ, "_CONDOR_SEC_CLIENT_AUTHENTICATION_METHODS": "FS"},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def has_open_query(self) -> bool:
        return self._query is not None

    def report_overruns(self, jobs: Sequence[Job]) -> None:
        """Sets the attributes that the hold policy reads, in each job's slot."""
        now = dict.fromkeys(self._reported, _NO_OVERRUN) | {job.slot: _overrun(job) for job in jobs}
        for slot, overrun in now.items():
            if overrun != self._reported.get(slot):
                memory, disk, stopped_for = overrun
                ad = (
                    f'SlotName = "{slot}@"\nPilotJobMemory = {memory}\nPilotJobDisk = {disk}\n'
                    f'PilotJobStoppedFor = "{stopped_for}"\n- {slot}\n'
                )
                with suppress(BlockingIOError):
                    os.write(self._pipe, ad.encode())
                    self._reported[slot] = overrun

    def has_held(self, job: Job) -> bool:
        """Whether the starter has passed a hold on to the schedd, since it started the exit hook."""
        log = processes.read(self._logs / f"StarterLog.{job.slot}")
        return "ShutdownFast" in log.rpartition("HOOK_JOB_EXIT (")[2]


def _overrun(job: Job) -> tuple[int, int, str]:
    """MiB of memory and KiB of disk, each 0 unless the job has used too much of it for some time."""
    if job.ended:
        return _NO_OVERRUN
    early = time.monotonic() - (0 if job.killed else REPORT_DELAY)
    memory, disk = (
        job.used[resource] if job.over_since.get(resource, early + 1) <= early else 0
        for resource in (MEMORY, DISK)
    )
    return -(-memory // 2**20), -(-disk // 2**10), job.stopped_for if job.stopped_at <= early else ""
