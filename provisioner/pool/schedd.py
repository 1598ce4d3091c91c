"""What is asked of a schedd and what it tells of one job, and the query itself, which runs in a worker."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import classad2
import htcondor2

from provisioner.expressions import references
from provisioner.model import JobClass
from provisioner.pool import ads
from provisioner.pool.access import diagnosed
from provisioner.pool.classes import FACTORY, OVERWRITTEN
from provisioner.pool.collector import Schedd

SLOTLESS_UNIVERSES = {7: "scheduler", 9: "grid", 12: "local"}
HELD = 5

IDLE = "JobStatus == 1 && " + " && ".join(f"JobUniverse =!= {number}" for number in SLOTLESS_UNIVERSES)
_MATCHING = (
    *("JobStatus", "JobUniverse", "Requirements", "RequestCpus", "RequestMemory", "RequestDisk"),
    *("RequestGPUs", "RequireGPUs", "ConcurrencyLimits", "ConcurrencyLimitsExpr", "Owner", "AccountingGroup"),
    *("InteractiveJob", "PilotSession"),
)
_COUNTS = ["JobsSubmitted", "TotalHeldJobs"]
NAMES_OVERWRITTEN = re.compile(rf"\b({'|'.join(OVERWRITTEN)})\b", re.IGNORECASE)
IS_GROUPED = " && ".join(f"{name} isnt undefined" for name in OVERWRITTEN)


@dataclass(frozen=True)
class JobQuery:
    job_filter: str | None = None
    attributes: frozenset[str] = frozenset()  # what our pilots and filters read in a job
    waits: tuple[float, ...] = ()  # every `min_job_wait` in use

    @property
    def projection(self) -> list[str]:
        # The constraint is applied to the grouped ad too, so that ad must have the attributes in it.
        filtered = (name for _, name in references(self.job_filter or ""))
        names = (*self.attributes, *filtered, *_MATCHING, FACTORY)
        return sorted({name.lower(): name for name in names}.values())


@dataclass(frozen=True)
class Job:
    status: int
    universe: int
    note: str  # why it is held, or was last passed over by the negotiator
    job_class: JobClass | None  # if it counts as demand
    slot: str = ""  # where it runs, or last ran
    failed_starts: int = 0  # times that it was sent to a slot, and came back before it had completed
    last_failure: str = ""  # HTCondor's reason for the last of those; older schedds often record none
    user: str = ""
    global_id: str = ""


@dataclass(frozen=True)
class NotMaterialized:
    """A job that its cluster's factory has yet to make."""

    made: int  # jobs so far
    total: int
    paused: str = ""  # why the factory makes no jobs now, if it is paused
    max_idle: int | None = None
    max_materialize: int | None = None
    user: str = field(default="", compare=False)


class Counts(NamedTuple):
    """From a schedd's own ad."""

    submitted: int  # since it started; always up to date
    held: int  # as of its last count, which follows a release within seconds
    took: float


def read_counts(schedd: Schedd) -> Counts:
    """Unlike for a query of its jobs, the schedd starts no process for this, and does not read its queue."""
    daemon, began = htcondor2.Collector(classad2.ClassAd(schedd.ad)), time.monotonic()
    [ad] = daemon.query(htcondor2.AdType.Schedd, projection=_COUNTS)
    submitted, held = (int(ads.number(ads.lines(ad).get(name.lower()))) for name in _COUNTS)
    return Counts(submitted, held, time.monotonic() - began)


def one_of_jobs(jobs: Iterable[str]) -> str:
    """A constraint, from ids such as 12.3. Unlike a list, a record is searched in constant time."""
    record = "; ".join(f"j{job.replace('.', '_')} = true" for job in jobs)
    return f'[{record}][strcat("j", ClusterId, "_", ProcId)] =?= true'


def query(schedd: Schedd, constraint: str, projection: list[str], option: str, limit: int = -1) -> list[Any]:
    if option == "GroupBy" and NAMES_OVERWRITTEN.search(constraint):  # the grouped ads must pass it
        constraint = f"{IS_GROUPED} || ({constraint})"
    opts = getattr(htcondor2.QueryOpt, option)
    location = classad2.ClassAd(schedd.ad)
    try:
        return list(htcondor2.Schedd(location).query(constraint, projection, limit=limit, opts=opts))
    except htcondor2.HTCondorException as error:
        raise diagnosed(error, ads.string(location, "MyAddress")) from None
