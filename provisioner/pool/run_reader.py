"""Follows the runs of one schedd's jobs on our pilots, in its queue, its history and its epoch history."""

import json
import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from provisioner.pool import history, job_runs
from provisioner.pool.access import PoolError
from provisioner.pool.collector import Schedd
from provisioner.pool.history import Kind, Marks, Scan
from provisioner.pool.job_runs import Found, Restart
from provisioner.pool.kept_answer import Call
from provisioner.pool.workers import Overdue
from provisioner.usage import JobRun

SCHEDD_SHARE = 0.005  # of a schedd's time, for the query of its queue
OVERLAP = 30  # seconds for which a change in the queue is read again, since a run's size comes late
LIST_EVERY = 30  # readings. The others ask only for the jobs that have changed their status
LONGEST_SCAN = 300  # seconds. After an outage, a schedd may scan its history for minutes
MOST_OVERDUE = 2  # scans of a history in a row. Then it is too long to read, and its records are given up

NO_HISTORY = "it keeps no history that can be read, so short jobs are missing"
ROTATED = "its history does not reach back so far"
RESTARTED = "jobs ran more than once, and it has no epoch history of the earlier runs"
NO_END = "it has no record of when some runs ended"


class Missing(NamedTuple):
    start: float
    end: float
    why: str


class RunReader:
    def __init__(self, until: float, position: str = "", running: Iterable[JobRun] = ()) -> None:
        """Goes on from an earlier reader's `until`, `position` and `running`."""
        stored = json.loads(position or "{}")
        self.until = until  # the time of the last reading
        self.complete_until: float = stored.get("complete_until", until)  # of the last that had a history
        self.running = {run.job: run for run in running}
        self.problem = ""  # why the last reading had no history
        self._error = ""  # of a history, in the reading that is under way
        # None for a history that was turned off.
        self._marks: dict[Kind, Marks | None] = {kind: stored.get(kind, ()) for kind in ("history", "epochs")}
        self._overdue = dict.fromkeys(self._marks, 0)
        self._listed_at, self._readings = until, 0  # when all running jobs were last listed
        self._costs = deque([0.0], maxlen=3)

    @property
    def position(self) -> str:
        return json.dumps({"complete_until": self.complete_until} | dict(self._marks.items()))

    @property
    def least_interval(self) -> float:
        return min(self._costs) / SCHEDD_SHARE

    async def read(self, call: Call, schedd: Schedd, pilots: str) -> tuple[list[JobRun], list[Missing]]:
        """The runs that are new or have changed, and the times of which some are lost for good.

        The queue is read first, so a job that leaves it meanwhile is in the history.
        """
        now, lists_all = time.time(), self._readings % LIST_EVERY == 0
        seconds = max(0, now - (self._listed_at if lists_all else self.until)) + OVERLAP
        queue: Found = await call(job_runs.read_queue, schedd, pilots, seconds, lists_all)
        self._error, marks = "", dict(self._marks)
        scans = {kind: await self._scan(call, schedd, kind, pilots, marks) for kind in self._marks}

        lost_until = {kind: self._lost_until(kind, scan) for kind, scan in scans.items()}
        missing = []
        if any(scans.values()):
            if lost := min(now, *lost_until.values()):
                was_off = all(each is None for each in self._marks.values())
                missing.append(Missing(self.complete_until, lost, NO_HISTORY if was_off else ROTATED))
            self.complete_until = now
        self.problem = "" if any(scans.values()) else self._error or NO_HISTORY
        restarts = queue.restarts | (scans["history"].found.restarts if scans["history"] else {})
        if lost_until["epochs"]:
            missing += _one(self._unseen(restarts.values()), RESTARTED)
        runs = [run for scan in scans.values() if scan for run in scan.found.runs] + queue.runs
        changed, unended = self._follow(runs, restarts, lists_all, has_epochs=not lost_until["epochs"])
        missing += _one(((start, now) for start in unended), NO_END)

        self._costs.append(queue.took)
        self._marks, self._readings, self.until = marks, self._readings + 1, now
        self._listed_at = now if lists_all else self._listed_at
        return changed, missing

    async def _scan(
        self, call: Call, schedd: Schedd, kind: Kind, pilots: str, marks: dict[Kind, Marks | None]
    ) -> Scan | None:
        """Moves its marks, unless it fails. Then the next reading has these records too."""
        try:
            if self._overdue[kind] >= MOST_OVERDUE:
                newest = await call(history.newest, schedd, kind)
                scan = None if newest is None else Scan(Found(), newest, math.inf)
            else:
                old = tuple(marks[kind] or ())
                scan = await call(
                    history.read, schedd, kind, pilots, old, self.complete_until, timeout=LONGEST_SCAN
                )
        except PoolError as error:
            self._overdue[kind] += isinstance(error, Overdue)
            self._error = f"its history cannot be read: {error}"
            return None
        self._overdue[kind], marks[kind] = 0, scan.marks if scan else None
        return scan

    def _lost_until(self, kind: Kind, scan: Scan | None) -> float:
        return scan.lost_until if scan and self._marks[kind] is not None else math.inf

    def _unseen(self, restarts: Iterable[Restart]) -> Iterable[tuple[float, float]]:
        """When runs may have been that began after the last reading, on a host that is not known."""
        for each in restarts:
            if each.start > self.until and not each.is_all:
                yield max(self.until, each.first_start), each.end or each.latest_start

    def _ended(
        self, runs: Sequence[JobRun], restarts: Mapping[str, Restart], *, has_epochs: bool
    ) -> dict[tuple[str, float], JobRun]:
        """By job and start. Several records may describe one run, and the latest end is taken."""
        ended: dict[tuple[str, float], JobRun] = {}
        for run in runs:
            if run.end is not None:
                other = ended.get((run.job, run.start), run)
                ended[run.job, run.start] = other._replace(end=max(run.end, other.end or 0))
        for job, restart in restarts.items():
            if (known := self.running.get(job)) and known.start == restart.start and restart.end:
                ended.setdefault((job, restart.start), known._replace(end=restart.end))
            elif restart.run and restart.start > self.until and not has_epochs:
                ended.setdefault((job, restart.start), restart.run)
        return ended

    def _follow(
        self, runs: Sequence[JobRun], restarts: Mapping[str, Restart], lists_all: bool, *, has_epochs: bool
    ) -> tuple[list[JobRun], list[float]]:
        """The runs to record. And for each that is over but has no known end, when it was last seen."""
        ended = self._ended(runs, restarts, has_epochs=has_epochs)
        listed = {run.job: run for run in runs if run.end is None and (run.job, run.start) not in ended}
        latest = {run.job: run.start for run in sorted(runs, key=lambda run: run.start)}
        latest |= {job: max(each.latest_start, latest.get(job, 0)) for job, each in restarts.items()}
        unended = []
        for job in list(self.running) if lists_all else latest.keys() & self.running.keys():
            known, new = self.running[job], listed.get(job)
            key, has_later_run = (job, known.start), latest.get(job, 0) > known.start
            if new and new.start <= known.start:  # an owner who moves the start gets no second run
                listed[job] = new._replace(start=known.start, pilot=known.pilot)
            elif key in ended:
                ended[key] = ended[key]._replace(pilot=self.running.pop(job).pilot)
            elif has_later_run or lists_all:
                seen = min(self.until, latest[job]) if has_later_run else max(known.start, self._listed_at)
                ended[key] = self.running.pop(job)._replace(end=seen)
                unended.append(seen)
        changed = [run for job, run in listed.items() if run != self.running.get(job)]
        self.running |= listed
        return [*changed, *ended.values()], unended


def _one(times: Iterable[tuple[float, float]], why: str) -> list[Missing]:
    """One span that holds them all."""
    spans = list(times)
    return [Missing(min(start for start, _ in spans), max(end for _, end in spans), why)] if spans else []
