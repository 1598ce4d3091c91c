"""The runs that job ads describe. Runs in a worker.

A job's owner can write every attribute here but `User` and the job's id. So nothing is evaluated.
"""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from provisioner.expressions import literal
from provisioner.pool import ads
from provisioner.pool.collector import Schedd
from provisioner.pool.schedd import query
from provisioner.usage import JobRun

LONGEST_TEXT = 200
LARGEST_NUMBER = 1e10
ATTRIBUTES = [
    *("ClusterId", "ProcId", "User", "ProjectName", "AcctGroup", "AccountingGroup"),
    *(
        "CpusProvisioned",
        "MemoryProvisioned",
        "GPUsProvisioned",
        "RequestCpus",
        "RequestMemory",
        "RequestGPUs",
    ),
    *("RemoteHost", "LastRemoteHost", "JobStartDate", "JobLastStartDate", "JobCurrentStartDate"),
    *(
        "RemoteWallClockTime",
        "LastRemoteWallClockTime",
        "CompletionDate",
        "LastVacateTime",
        "NumShadowStarts",
    ),
]


class Restart(NamedTuple):
    """What a job's ad still tells of the runs before its latest. Zero is not known."""

    first_start: float
    latest_start: float
    start: float  # of the run before the latest
    end: float
    run: JobRun | None  # that run, if it is known to have been on one of our pilots
    is_all: bool  # the ad tells where each run was


@dataclass
class Found:
    runs: list[JobRun] = field(default_factory=list)
    restarts: dict[str, Restart] = field(default_factory=dict)  # by job
    took: float = 0


def on_pilot(attribute: str, pilots: str) -> str:
    """A constraint. `pilots` is a pattern for the names of our pilots, which their slots' names contain."""
    return f"regexp({literal(pilots)}, {attribute}) =?= true"


def read_queue(schedd: Schedd, pilots: str, seconds: float, all_running: bool) -> Found:
    """The jobs that have changed their status within so many seconds, and perhaps all that run."""
    running, changed = on_pilot("RemoteHost", pilots), f"time() - EnteredCurrentStatus <= {seconds:.0f}"
    constraint = f"{changed} && ({running} || {on_pilot('LastRemoteHost', pilots)} || NumShadowStarts > 1)"
    began = time.monotonic()
    jobs = query(schedd, f"{running} || {constraint}" if all_running else constraint, ATTRIBUTES, "Default")
    took = time.monotonic() - began
    found = describe(schedd.name, pilots, jobs)
    found.took = took
    return found


def describe(schedd: str, pilots: str, jobs: Iterable[ads.ClassAd], written: str = "") -> Found:
    """For records of a history, `written` is the attribute that tells when each was made."""
    found, pattern = Found(), re.compile(pilots)
    for ad in jobs:
        job = _Job(ad, ads.lines(ad))
        start, host = job.number("jobcurrentstartdate"), job.text("remotehost")
        if not start:
            continue
        if pilot := pattern.search(host or job.text("lastremotehost")):
            end = max(start, job.number(written.lower())) if written else None
            found.runs.append(job.run(schedd, pilot[0], start, end if host else job.end_of_last_run(start)))
        if 0 < job.number("joblaststartdate") < start:
            found.restarts[job.id] = _restart(schedd, pattern, job, start, is_running=bool(host))
    return found


def _restart(schedd: str, pattern: re.Pattern[str], job: "_Job", latest: float, is_running: bool) -> Restart:
    start, starts = job.number("joblaststartdate"), job.number("numshadowstarts")
    end, run = 0.0, None
    if is_running:  # the attributes of the last run still describe the one before
        end = min(latest, job.end_of_last_run(start))
        if pilot := pattern.search(job.text("lastremotehost")):
            run = job.run(schedd, pilot[0], start, end)
    elif starts == 2:
        end = min(latest, start + max(0, job.number("remotewallclocktime") - job.last_wall_time))
    return Restart(job.number("jobstartdate") or start, latest, start, end, run, is_running and starts == 2)


class _Job(NamedTuple):
    ad: ads.ClassAd
    lines: Mapping[str, str]

    @property
    def id(self) -> str:
        return f"{self.number('clusterid'):.0f}.{self.number('procid'):.0f}"

    @property
    def last_wall_time(self) -> float:
        return self.number("lastremotewallclocktime")

    def number(self, name: str) -> float:
        value = ads.number(self.lines.get(name))
        return value if 0 <= value <= LARGEST_NUMBER else 0

    def text(self, name: str) -> str:
        source = self.lines.get(name, "")
        if len(source) > 10 * LONGEST_TEXT or not _STRING.fullmatch(source):
            return ""
        return (ads.string(self.ad, name) if "\\" in source else source[1:-1])[:LONGEST_TEXT]

    def end_of_last_run(self, start: float) -> float:
        """After a restart of the schedd, the wall time counts only from its reconnection to the job."""
        return max(start + self.last_wall_time, self.number("completiondate"), self.number("lastvacatetime"))

    def run(self, schedd: str, pilot: str, start: float, end: float | None) -> JobRun:
        submitter = self.text("accountinggroup")
        group = self.text("acctgroup") or submitter.rpartition(".")[0]
        cpus, memory, gpus = (
            self.number(f"{name}provisioned") or self.number(f"request{name}")
            for name in ("cpus", "memory", "gpus")
        )
        owner = self.text("user"), self.text("projectname"), group
        return JobRun(schedd, self.id, start, end, pilot, *owner, max(1, cpus), memory, gpus)


_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
