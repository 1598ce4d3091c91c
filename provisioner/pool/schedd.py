"""Queries to one schedd, which groups its jobs itself. Runs in a worker."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import classad2
import htcondor2

from provisioner.expressions import all_of, references
from provisioner.model import JobClass, Queue
from provisioner.pool import ads
from provisioner.pool.access import diagnosed
from provisioner.pool.collector import Schedd

MOST_CLASSES = 10_000  # of one schedd; its other jobs are served once these have started
LARGEST_CLASS = 256 * 1024  # characters
SLOTLESS_UNIVERSES = {7: "scheduler", 9: "grid", 12: "local"}

IDLE = "JobStatus == 1 && " + " && ".join(f"JobUniverse =!= {number}" for number in SLOTLESS_UNIVERSES)
_MATCHING = (
    *("JobStatus", "JobUniverse", "Requirements", "RequestCpus", "RequestMemory", "RequestDisk"),
    *("RequestGPUs", "RequireGPUs", "ConcurrencyLimits", "ConcurrencyLimitsExpr", "Owner", "AccountingGroup"),
)
# Only the jobs of a factory have the first, so that only they are split by it.
_FACTORY = "JobMaterializeDigestFile"
_BOOKKEEPING = frozenset({"jobcount", "jobids", "autoclusterid", "servertime", "mytype", "targettype", "id"})
# These differ from job to job, and matter only through the size, which back-off looks at anyway.
_USAGE = frozenset({"diskusage", "imagesize", "memoryusage", "residentsetsize", "transferinputsizemb"})
_SIZES = _USAGE | {"requestmemory", "requestdisk"}


@dataclass(frozen=True)
class Question:
    job_filter: str | None = None
    attributes: frozenset[str] = frozenset()  # what our pilots and filters read in a job
    waits: tuple[float, ...] = ()  # every `min_job_wait` in use

    @property
    def projection(self) -> list[str]:
        # The constraint is applied to the grouped ad too, which must hold all that it names.
        filtered = (name for _, name in references(self.job_filter or ""))
        names = (*self.attributes, *filtered, *_MATCHING, _FACTORY)
        return sorted({name.lower(): name for name in names}.values())


def _query(schedd: Schedd, constraint: str, projection: list[str], option: str, limit: int = -1) -> list[Any]:
    opts = getattr(htcondor2.QueryOpt, option)
    location = classad2.ClassAd(schedd.ad)
    try:
        return list(htcondor2.Schedd(location).query(constraint, projection, limit=limit, opts=opts))
    except htcondor2.HTCondorException as error:
        raise diagnosed(error, ads.string(location, "MyAddress")) from None


def read_queue(schedd: Schedd, question: Question) -> Queue:
    read_at, began = time.time(), time.monotonic()
    constraint = all_of(IDLE, question.job_filter)
    groups = _groups(schedd, constraint, question, MOST_CLASSES)
    if question.waits and groups:
        groups = _with_waits(groups, schedd, constraint, question)
    if any(factory for _, factory in groups):
        groups = _with_unmaterialized(groups, schedd)
    classes = [job_class for job_class, _ in groups]
    if len(classes) >= MOST_CLASSES:
        classes += _the_rest(schedd, constraint, question, sum(job_class.count for job_class in classes))
    return Queue(
        schedd.name, read_at, tuple(classes), headroom=_headroom(schedd), took=time.monotonic() - began
    )


_Groups = list[tuple[JobClass, str]]  # each with its factory, if it has one
_seen: dict[object, JobClass] = {}


def _groups(schedd: Schedd, constraint: str, question: Question, limit: int) -> _Groups:
    if len(_seen) > 2 * MOST_CLASSES:
        _seen.clear()
    groups = []
    for ad in _query(schedd, constraint, question.projection, "GroupBy", limit):
        lines = ads.lines(ad)
        count, factory = int(ads.number(lines.get("jobcount"))), lines.pop(_FACTORY.lower(), "")
        content = tuple(item for item in lines.items() if item[0] not in _BOOKKEEPING)
        if content not in _seen:
            _seen[content] = _job_class(ad, dict(content))
        job_class = _seen[content]
        first_job = lines.get("jobids", "").strip('"').partition(" ")[0]
        blocked = job_class.blocked
        if schedd.submitters is not None and job_class.submitter.lower() not in schedd.submitters:
            blocked = ("not_flocking", f"{schedd.name} is not flocking {job_class.submitter}'s jobs here now")
        if count > 0:
            found = replace(job_class, count=count, schedd=schedd.name, first_job=first_job, blocked=blocked)
            groups.append((found, factory))
    return groups


def _job_class(ad: ads.ClassAd, attributes: dict[str, str]) -> JobClass:
    key = ads.digest(ads.ad_text({name: text for name, text in attributes.items() if name not in _SIZES}))
    submitter = (ads.string(ad, "AccountingGroup") or ads.string(ad, "Owner")).rsplit("@", 1)[0]
    if len(text := ads.ad_text(attributes)) > LARGEST_CLASS:
        blocked = ("set_aside", f"its expressions are longer than {LARGEST_CLASS} characters")
        return JobClass(key, 0, submitter=submitter, blocked=blocked)
    _, other = ads.reach(attributes.values(), attributes.get)
    asked = frozenset(name for name in other.keys() - _USAGE if name.isidentifier() and name.isascii())
    return JobClass(key, 0, ad=text, submitter=submitter, slot_attributes=asked)


def _with_waits(groups: _Groups, schedd: Schedd, constraint: str, question: Question) -> _Groups:
    counts = {}
    for wait in question.waits:
        # Grouping by the time would split every class. The grouped ad lacks it, and so passes.
        aged = f"EnteredCurrentStatus is undefined || EnteredCurrentStatus <= time() - {wait:.0f}"
        found = _groups(schedd, all_of(constraint, aged), question, MOST_CLASSES)
        counts[wait] = {(job_class.ad, factory): job_class.count for job_class, factory in found}
    return [
        (replace(each, waited={wait: counts[wait].get((each.ad, factory), 0) for wait in counts}), factory)
        for each, factory in groups
    ]


def _with_unmaterialized(groups: _Groups, schedd: Schedd) -> _Groups:
    names = [_FACTORY, "TotalSubmitProcs", *(f"JobMaterialize{n}" for n in ("NextProcId", "Limit", "Paused"))]
    coming = {}
    for ad in _query(schedd, f"ProcId is undefined && {_FACTORY} isnt undefined", names, "IncludeClusterAd"):
        lines = ads.lines(ad)
        total, made, limit, paused = (ads.number(lines.get(name.lower())) for name in names[1:])
        # With `max_materialize`, a new job comes when one ends, and takes its slot.
        if not paused and not 0 < limit < total:
            coming[lines.get(_FACTORY.lower())] = max(0, int(total - made))
    idle: Counter[str] = Counter()
    for each, factory in groups:
        idle[factory] += each.count
    return [
        (replace(each, unmaterialized=coming.get(factory, 0) * each.count // idle[factory]), factory)
        for each, factory in groups
    ]


def _the_rest(schedd: Schedd, constraint: str, question: Question, read: int) -> list[JobClass]:
    names = ["JobStatus", "JobUniverse", *(name for _, name in references(question.job_filter or ""))]
    totals = _query(schedd, constraint, names, "GroupBy", MOST_CLASSES)
    rest = sum(int(ads.number(ads.lines(ad).get("jobcount"))) for ad in totals) - read
    blocked = ("not_evaluated", f"{schedd.name} has more than {MOST_CLASSES} job classes")
    return [JobClass("", rest, schedd.name, blocked=blocked)] if rest > 0 else []


def _headroom(schedd: Schedd) -> int | None:
    ad = classad2.ClassAd(schedd.ad)
    if "CurbMatchmaking" in ad and ad.eval("CurbMatchmaking") is True:
        return 0
    lines = ads.lines(ad)
    if (most := ads.number(lines.get("maxjobsrunning"), -1)) < 0:
        return None
    return max(0, int(most - ads.number(lines.get("totalrunningjobs"))))


@dataclass(frozen=True)
class Job:
    status: int
    universe: int
    note: str  # why it is held, or was last passed over by the negotiator
    job_class: JobClass | None  # if it counts as demand


def find_job(schedd: Schedd, question: Question, cluster: int, proc: int) -> Job | None:
    this = f"ClusterId == {cluster} && ProcId == {proc}"
    names = ["JobStatus", "JobUniverse", "HoldReason", "LastRejMatchReason"]
    found = _query(schedd, this, names, "Default", 1)
    if not found:
        return None
    status, universe = (int(ads.number(ads.lines(found[0]).get(name.lower()))) for name in names[:2])
    only = f"ClusterId is undefined || ProcId is undefined || ({this})"
    groups = _groups(schedd, all_of(IDLE, question.job_filter, only), question, 1)
    note = ads.string(found[0], names[2] if status == 5 else names[3]).strip()
    return Job(status, universe, note, groups[0][0] if groups else None)
