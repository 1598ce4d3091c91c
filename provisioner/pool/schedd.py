"""Queries to one schedd, which groups its jobs itself. Runs in a worker."""

import re
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
# The schedd writes these into a grouped ad, over any attribute of the same name that its jobs have.
_OVERWRITTEN = ("id", "jobcount", "jobids")
_NAMES_OVERWRITTEN = re.compile(rf"\b({'|'.join(_OVERWRITTEN)})\b", re.IGNORECASE)
_BOOKKEEPING = frozenset({*_OVERWRITTEN, "autoclusterid", "servertime", "mytype", "targettype"})
# These differ from job to job, and matter only through the size, which back-off looks at anyway.
_USAGE = frozenset({"diskusage", "imagesize", "memoryusage", "residentsetsize", "transferinputsizemb"})
_NO_LATER = 2**31 - 1  # the last cluster there can be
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


@dataclass(frozen=True)
class Reading:
    queue: Queue
    last_cluster: int  # no job of a later cluster is in the queue


def _query(schedd: Schedd, constraint: str, projection: list[str], option: str, limit: int = -1) -> list[Any]:
    if option == "GroupBy" and _NAMES_OVERWRITTEN.search(constraint):  # it must not judge the grouped ads
        constraint = f"{' && '.join(f'{name} isnt undefined' for name in _OVERWRITTEN)} || ({constraint})"
    opts = getattr(htcondor2.QueryOpt, option)
    location = classad2.ClassAd(schedd.ad)
    try:
        return list(htcondor2.Schedd(location).query(constraint, projection, limit=limit, opts=opts))
    except htcondor2.HTCondorException as error:
        raise diagnosed(error, ads.string(location, "MyAddress")) from None


def read_queue(schedd: Schedd, question: Question, after: int = 0, most: int = MOST_CLASSES) -> Reading:
    """The jobs of the clusters `after` one. Passing over the others costs the schedd very little."""
    read_at, began = time.time(), time.monotonic()
    later = f"ClusterId is undefined || ClusterId > {after}" if after else None  # a grouped ad has none
    constraint = all_of(later, IDLE, question.job_filter)
    groups = _groups(schedd, constraint, question, most)
    if question.waits and groups:
        groups = _with_waits(groups, schedd, constraint, question)
    if any(group.factory for group in groups):
        groups = _with_unmaterialized(groups, schedd)
    classes = [group.job_class for group in groups]
    if len(classes) >= most:
        classes += _the_rest(schedd, constraint, question, sum(job_class.count for job_class in classes))
    queue = Queue(
        schedd.name, read_at, tuple(classes), headroom=_headroom(schedd), took=time.monotonic() - began
    )
    return Reading(queue, max((group.last_cluster for group in groups), default=after))


class _Group(NamedTuple):
    job_class: JobClass
    factory: str  # if it has one
    last_cluster: int


_seen: dict[object, JobClass] = {}


def _groups(schedd: Schedd, constraint: str, question: Question, limit: int) -> list[_Group]:
    if len(_seen) > 2 * MOST_CLASSES:
        _seen.clear()
    projection = question.projection
    found = [(ad, ads.lines(ad)) for ad in _query(schedd, constraint, projection, "GroupBy", limit)]
    own = _overwritten(schedd, projection, [lines for _, lines in found])
    groups = []
    for ad, lines in found:
        count, factory = int(ads.number(lines.get("jobcount"))), lines.pop(_FACTORY.lower(), "")
        first_job, last_job = _first_and_last(lines)
        content = tuple(item for item in lines.items() if item[0] not in _BOOKKEEPING)
        content += own.get(first_job) or ()
        if content not in _seen:
            _seen[content] = _job_class(ad, dict(content))
        job_class = _seen[content]
        blocked = job_class.blocked
        if own.get(first_job, ()) is None:
            blocked = ("not_evaluated", f"job {first_job} left the queue while it was being read")
        if schedd.submitters is not None and job_class.submitter.lower() not in schedd.submitters:
            blocked = ("not_flocking", f"{schedd.name} is not flocking {job_class.submitter}'s jobs here now")
        if count > 0:
            each = replace(job_class, count=count, schedd=schedd.name, first_job=first_job, blocked=blocked)
            groups.append(_Group(each, factory, int(ads.number(last_job.partition(".")[0], _NO_LATER))))
    return groups


def _first_and_last(lines: dict[str, str]) -> tuple[str, str]:
    ids = lines.get("jobids", "").strip('"').split(" ")
    return ids[0], ids[-1]


def _overwritten(
    schedd: Schedd, projection: list[str], groups: list[dict[str, str]]
) -> dict[str, tuple[tuple[str, str], ...] | None]:
    """What the grouping hid and an expression may read, from each group's first job. None if that is gone."""
    ours = " ".join(projection)
    named: dict[str, set[str]] = {}
    for lines in groups:
        names = _NAMES_OVERWRITTEN.findall(" ".join([ours, *lines.values()]).lower())
        if names and re.fullmatch(r"\d+\.\d+", job := _first_and_last(lines)[0]):
            named[job] = set(names)
    found: dict[str, tuple[tuple[str, str], ...] | None] = dict.fromkeys(named)
    if named:
        # Unlike a list, a record takes no longer to search as it grows.
        record = "; ".join(f"j{job.replace('.', '_')} = true" for job in named)
        firsts = f'[{record}][strcat("j", ClusterId, "_", ProcId)] =?= true'
        for ad in _query(schedd, firsts, ["ClusterId", "ProcId", *_OVERWRITTEN], "Default"):
            lines = ads.lines(ad)
            job = f"{lines['clusterid']}.{lines['procid']}"
            found[job] = tuple((name, lines[name]) for name in sorted(named[job] & lines.keys()))
    return found


def _job_class(ad: ads.ClassAd, attributes: dict[str, str]) -> JobClass:
    key = ads.digest(ads.ad_text({name: text for name, text in attributes.items() if name not in _SIZES}))
    submitter = (ads.string(ad, "AccountingGroup") or ads.string(ad, "Owner")).rsplit("@", 1)[0]
    if len(text := ads.ad_text(attributes)) > LARGEST_CLASS:
        blocked = ("set_aside", f"its expressions are longer than {LARGEST_CLASS} characters")
        return JobClass(key, 0, submitter=submitter, blocked=blocked)
    _, other = ads.reach(attributes.values(), attributes.get)
    asked = frozenset(name for name in other.keys() - _USAGE if name.isidentifier() and name.isascii())
    return JobClass(key, 0, ad=text, submitter=submitter, slot_attributes=asked)


def _with_waits(groups: list[_Group], schedd: Schedd, constraint: str, question: Question) -> list[_Group]:
    counts = {}
    for wait in question.waits:
        # Grouping by the time would split every class. The grouped ad lacks it, and so passes.
        aged = f"EnteredCurrentStatus is undefined || EnteredCurrentStatus <= time() - {wait:.0f}"
        found = _groups(schedd, all_of(constraint, aged), question, MOST_CLASSES)
        counts[wait] = {(job_class.ad, factory): job_class.count for job_class, factory, _ in found}
    return [
        _Group(replace(each, waited={w: counts[w].get((each.ad, factory), 0) for w in counts}), factory, last)
        for each, factory, last in groups
    ]


def _with_unmaterialized(groups: list[_Group], schedd: Schedd) -> list[_Group]:
    names = [_FACTORY, "TotalSubmitProcs", *(f"JobMaterialize{n}" for n in ("NextProcId", "Limit", "Paused"))]
    coming = {}
    for ad in _query(schedd, f"ProcId is undefined && {_FACTORY} isnt undefined", names, "IncludeClusterAd"):
        lines = ads.lines(ad)
        total, made, limit, paused = (ads.number(lines.get(name.lower())) for name in names[1:])
        # With `max_materialize`, a new job comes when one ends, and takes its slot.
        if not paused and not 0 < limit < total:
            coming[lines.get(_FACTORY.lower())] = max(0, int(total - made))
    idle: Counter[str] = Counter()
    for each, factory, _ in groups:
        idle[factory] += each.count
    return [
        _Group(
            replace(each, unmaterialized=coming.get(factory, 0) * each.count // idle[factory]), factory, last
        )
        for each, factory, last in groups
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
    return Job(status, universe, note, groups[0].job_class if groups else None)
