"""Follows the pilots' Slurm jobs, straight from the controller, and notes broken promises."""

import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lab.host import LabError
from lab.slurm import Slurm

EVERY = 0.4  # seconds. Slurm lists an ended job for five minutes, so none is missed in between
LOST = "LOST"  # not a state of Slurm's: the controller has forgotten a job that had not ended
_ENDED = ("COMPLETED", "CANCELLED", "FAILED", "PREEMPTED", "NODE_FAIL", "TIMEOUT", LOST)
_SQUEUE = ("squeue", "--me", "--all", "--noheader", "--states=all", "--format=%j|%i|%k|%T|%N|%C|%S|%e|%Z")


class Job(NamedTuple):
    pilot: str
    id: str
    flavor: str  # the stage puts it in the job's comment
    state: str
    node: str
    cpus: str
    start: str
    end: str
    folder: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def claim(self) -> str | None:
        with suppress(OSError):
            return Path(self.folder, "claim").read_text()
        return None

    @property
    def is_void(self) -> bool:
        """Whether it can start no container: its folder is gone, or it was withdrawn."""
        if (claim := self.claim) is not None:
            return claim == "withdrawn\n"
        return not Path(self.folder, "identity").exists()


class SlurmWatch:
    def __init__(self, slurm: Slurm) -> None:
        self.quotas: dict[str, int] = {}  # the most live jobs that a flavor may have
        self.peaks: Counter[str] = Counter()
        self.broken: list[str] = []
        self.seen: dict[str, Job] = {}  # by pilot: the last state of every job there has been
        self.started: set[str] = set()  # pilots whose job went on to start a container
        self.late: set[str] = set()  # pilots whose job came after the service had given up on it
        self.revived: set[str] = set()  # pilots that had ended, which a crashed controller has forgotten
        self._slurm, self._closed, self._lock = slurm, threading.Event(), threading.Lock()
        threading.Thread(target=self._follow, daemon=True).start()

    def live(self, name: str) -> list[Job]:
        jobs = (job for job in self.seen.values() if not (job.pilot in self.revived and job.node))
        return [job for job in jobs if job.flavor == name and not job.has_ended]

    def made(self, name: str) -> int:
        """Without the late jobs, and the queued ones that Slurm has lost: those must be made again."""
        jobs = (job for job in self.seen.values() if job.pilot not in self.late)
        return sum(job.flavor == name and (job.state != LOST or bool(job.node)) for job in jobs)

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        while not self._closed.wait(EVERY):
            with suppress(LabError):  # the controller may be down
                self.read()

    def read(self) -> None:
        with self._lock:
            lines = self._slurm.run("env", "SLURM_TIME_FORMAT=%s", *_SQUEUE).splitlines()
            jobs = [Job(*line.split("|")) for line in lines]
            for job in jobs:
                self._check(job)
            for flavor, live in Counter(j.flavor for j in jobs if not (j.has_ended or j.is_void)).items():
                self.peaks[flavor] = max(live, self.peaks[flavor])
                if live > (most := self.quotas.get(flavor, 0)):
                    self._note(f"there were {live} {flavor} pilots, where {most} is the most")
            now = str(int(time.time()))
            lost = (job._replace(state=LOST, end=now) for job in self.seen.values() if not job.has_ended)
            self.seen = self.seen | {job.pilot: job for job in (*lost, *jobs)}

    def _check(self, job: Job) -> None:
        if (job.claim or "").startswith("started"):
            self.started.add(job.pilot)
        if job.pilot not in self.seen and job.is_void:
            self.late.add(job.pilot)
        if self.seen.get(job.pilot, job).has_ended and not job.has_ended:
            self.revived.add(job.pilot)
        if self.seen.get(job.pilot, job).id != job.id:
            self._note(f"pilot {job.pilot} was submitted twice")
        if job.state == "CANCELLED" and job.node:
            self._note(f"pilot {job.pilot} was cancelled while it ran")

    def _note(self, problem: str) -> None:
        if problem not in self.broken:
            self.broken.append(problem)
