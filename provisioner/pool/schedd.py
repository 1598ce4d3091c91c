"""Queries to one schedd, which groups its jobs itself. Runs in a worker."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import classad2
import htcondor2

from provisioner.expressions import all_of, references
from provisioner.model import JobClass, Queue
from provisioner.pool import ads, timing, vanilla_start
from provisioner.pool.access import diagnosed
from provisioner.pool.classes import (
    FACTORY,
    OVERWRITTEN,
    PRIORITIES,
    Maker,
    Part,
    first_and_last,
    job_id,
    merged,
)
from provisioner.pool.collector import Schedd
from provisioner.pool.policy import Policy
from provisioner.reasons import Reason, Why

MOST_CLASSES = 10_000  # grouped ads in one reply; the other jobs are served once these have started
SOON = 3600  # in a queue with more, the deferred jobs that can be matched within this time are read apart
MOST_LATER = 1000  # grouped ads of those that cannot; the others are only counted
SLOTLESS_UNIVERSES = {7: "scheduler", 9: "grid", 12: "local"}

IDLE = "JobStatus == 1 && " + " && ".join(f"JobUniverse =!= {number}" for number in SLOTLESS_UNIVERSES)
_MATCHING = (
    *("JobStatus", "JobUniverse", "Requirements", "RequestCpus", "RequestMemory", "RequestDisk"),
    *("RequestGPUs", "RequireGPUs", "ConcurrencyLimits", "ConcurrencyLimitsExpr", "Owner", "AccountingGroup"),
)
_NAMES_OVERWRITTEN = re.compile(rf"\b({'|'.join(OVERWRITTEN)})\b", re.IGNORECASE)
_IS_GROUPED = " && ".join(f"{name} isnt undefined" for name in OVERWRITTEN)


@dataclass(frozen=True)
class JobQuery:
    job_filter: str | None = None
    attributes: frozenset[str] = frozenset()  # what our pilots and filters read in a job
    waits: tuple[float, ...] = ()  # every `min_job_wait` in use

    @property
    def projection(self) -> list[str]:
        # The constraint is applied to the grouped ad too, which must hold all that it names.
        filtered = (name for _, name in references(self.job_filter or ""))
        names = (*self.attributes, *filtered, *_MATCHING, FACTORY)
        return sorted({name.lower(): name for name in names}.values())


@dataclass(frozen=True)
class QueueReading:
    queue: Queue
    last_cluster: int  # no job of a later cluster is in the queue
    in_sections: bool = False  # the next reading had better be made in sections at once


def _query(schedd: Schedd, constraint: str, projection: list[str], option: str, limit: int = -1) -> list[Any]:
    if option == "GroupBy" and _NAMES_OVERWRITTEN.search(constraint):  # it must not judge the grouped ads
        constraint = f"{_IS_GROUPED} || ({constraint})"
    opts = getattr(htcondor2.QueryOpt, option)
    location = classad2.ClassAd(schedd.ad)
    try:
        return list(htcondor2.Schedd(location).query(constraint, projection, limit=limit, opts=opts))
    except htcondor2.HTCondorException as error:
        raise diagnosed(error, ads.string(location, "MyAddress")) from None


def read_queue(
    schedd: Schedd,
    job_query: JobQuery,
    policy: Policy,
    after: int = 0,
    most: int = MOST_CLASSES,
    in_sections: bool = False,
) -> QueueReading | None:
    """The jobs of the clusters `after` one. Passing over the others costs the schedd very little.

    None if the queue must be read `in_sections`, which then gets a deadline of its own.
    """
    reader, began = _Reader(schedd, job_query, policy), time.monotonic()
    later = f"ClusterId is undefined || ClusterId > {after}" if after else None  # a grouped ad has none
    constraint = all_of(later, IDLE, job_query.job_filter)
    parts = reader.in_sections(constraint, most) if in_sections else reader.at_once(constraint, most)
    if parts is None:
        return None
    in_sections = in_sections and sum(part.groups for part in parts) >= most
    if any(part.factory for part in parts):
        parts = _with_unmaterialized(parts, schedd)
    queue = Queue(
        schedd.name,
        reader.now,
        tuple(part.job_class for part in parts),
        headroom=_headroom(schedd),
        took=time.monotonic() - began,
        running_limits=policy.records.limits,
        match_limit=policy.config.match_limit,
    )
    return QueueReading(queue, max((part.last_cluster for part in parts), default=after), in_sections)


class _Reader:
    def __init__(self, schedd: Schedd, job_query: JobQuery, policy: Policy) -> None:
        self._schedd, self._job_query, self.now = schedd, job_query, time.time()
        self._maker = Maker(schedd, policy, job_query.projection, self.now)
        # Each attribute makes the grouping slower, so those for a rule are asked only where it applies.
        config, records = policy.config, policy.records
        self._projection = [
            *job_query.projection,
            *vanilla_start.job_attributes(config.start),
            *["User"] * bool(records.limits or records.owners),
            *["ProjectName"] * bool(records.limits),
            *["FlockTo"] * (schedd.submitters is not None and not config.flock_by_default),
        ]
        self._priorities = PRIORITIES if config.match_limit else ()
        self._too_many = Why(Reason.NOT_EVALUATED, f"{schedd.name} has more than {MOST_CLASSES} job classes")

    def at_once(self, constraint: str, most: int) -> list[Part] | None:
        """None if times or priorities split the classes into more than one reply holds."""
        details = (timing.COOL_DOWN, *self._priorities)
        parts = self.parts(constraint, most, details)
        if sum(part.groups for part in parts) >= most > len(parts):
            return None
        return self._completed(parts, constraint, details, most, self._too_many)

    def in_sections(self, constraint: str, most: int) -> list[Part]:
        """Jobs that cannot start soon are read apart, so that they crowd out no others."""
        few, times = min(most, MOST_LATER), (timing.COOL_DOWN,)
        sections = (
            (timing.closed_by(self.now), times, few, Why(Reason.DEFERRAL_MISSED, "their times have passed")),
            (
                timing.opens_after(self.now + SOON),
                times,
                few,
                Why(Reason.DEFERRED, "they start in over an hour"),
            ),
            (f"{timing.COOL_DOWN} >= {self.now:.0f}", times, few, Why(Reason.COOL_DOWN, "")),
            ("DeferralTime isnt undefined", times, most, self._too_many),
            ("true", (), most, self._too_many),
        )
        found, others = [], "true"
        for test, details, limit, blocked in sections:  # each job is in the first whose test it passes
            # A grouped ad may lack the times, and must pass all the same.
            section = all_of(constraint, f"({others}) && ({test}) =?= true || {_IS_GROUPED}")
            found += self._completed(self.parts(section, limit, details), section, details, limit, blocked)
            others = all_of(others, f"({test}) =!= true")
        return merged(found)

    def _completed(
        self, parts: list[Part], constraint: str, details: Sequence[str], limit: int, blocked: Why
    ) -> list[Part]:
        """With their waits, and a count of the jobs that the reply had no room for, which are `blocked`."""
        rest = self._rest(constraint, parts, blocked) if sum(part.groups for part in parts) >= limit else []
        return self._with_waits(parts, constraint, details) + rest

    def parts(self, constraint: str, limit: int, details: Sequence[str]) -> list[Part]:
        projection = list({name.lower(): name for name in (*self._projection, *details)}.values())
        grouped = _query(self._schedd, constraint, projection, "GroupBy", limit)
        found = [(ad, ads.lines(ad)) for ad in grouped]
        own = _overwritten(self._schedd, projection, [lines for _, lines in found])
        ordered = all(name in details for name in PRIORITIES)
        return merged(
            self._maker.part(ad, lines, own.get(first_and_last(lines)[0], ()), ordered=ordered)
            for ad, lines in found
        )

    def _with_waits(self, parts: list[Part], constraint: str, details: Sequence[str]) -> list[Part]:
        if not (parts and self._job_query.waits):
            return parts
        counts = {}
        for wait in self._job_query.waits:
            # Grouping by the time would split every class. The grouped ad lacks it, and so passes.
            aged = f"EnteredCurrentStatus is undefined || EnteredCurrentStatus <= time() - {wait:.0f}"
            found = self.parts(all_of(constraint, aged), MOST_CLASSES, details)
            counts[wait] = {(part.job_class.ad, part.factory): part.job_class.count for part in found}

        def counted(part: Part) -> JobClass:
            waited = {wait: jobs.get((part.job_class.ad, part.factory), 0) for wait, jobs in counts.items()}
            return replace(part.job_class, waited=waited)

        return [part._replace(job_class=counted(part)) for part in parts]

    def _rest(self, constraint: str, read: list[Part], blocked: Why) -> list[Part]:
        filtered = (name for _, name in references(self._job_query.job_filter or ""))
        names = ["JobStatus", "JobUniverse", *filtered]
        totals = [ads.lines(ad) for ad in _query(self._schedd, constraint, names, "GroupBy", MOST_CLASSES)]
        jobs = sum(int(ads.number(lines.get("jobcount"))) for lines in totals)
        if (jobs := jobs - sum(part.job_class.count for part in read)) <= 0:
            return []
        last_cluster = max((job_id(first_and_last(lines)[1])[0] for lines in totals), default=0)
        return [Part(JobClass("", jobs, self._schedd.name, blocked=blocked), "", last_cluster, groups=jobs)]


def _overwritten(
    schedd: Schedd, projection: list[str], groups: list[dict[str, str]]
) -> dict[str, tuple[tuple[str, str], ...] | None]:
    """What the grouping hid and an expression may read, from each group's first job. None if that is gone."""
    ours = " ".join(projection)
    named: dict[str, set[str]] = {}
    for lines in groups:
        names = _NAMES_OVERWRITTEN.findall(" ".join([ours, *lines.values()]).lower())
        if names and re.fullmatch(r"\d+\.\d+", job := first_and_last(lines)[0]):
            named[job] = set(names)
    found: dict[str, tuple[tuple[str, str], ...] | None] = dict.fromkeys(named)
    if named:
        # Unlike a list, a record takes no longer to search as it grows.
        record = "; ".join(f"j{job.replace('.', '_')} = true" for job in named)
        firsts = f'[{record}][strcat("j", ClusterId, "_", ProcId)] =?= true'
        for ad in _query(schedd, firsts, ["ClusterId", "ProcId", *OVERWRITTEN], "Default"):
            lines = ads.lines(ad)
            job = f"{lines['clusterid']}.{lines['procid']}"
            found[job] = tuple((name, lines[name]) for name in sorted(named[job] & lines.keys()))
    return found


def _with_unmaterialized(parts: list[Part], schedd: Schedd) -> list[Part]:
    names = [FACTORY, "TotalSubmitProcs", *(f"JobMaterialize{n}" for n in ("NextProcId", "Limit", "Paused"))]
    coming = {}
    for ad in _query(schedd, f"ProcId is undefined && {FACTORY} isnt undefined", names, "IncludeClusterAd"):
        lines = ads.lines(ad)
        total, made, limit, paused = (ads.number(lines.get(name.lower())) for name in names[1:])
        # With `max_materialize`, a new job comes when one ends, and takes its slot.
        if not paused and not 0 < limit < total:
            coming[lines.get(FACTORY.lower())] = max(0, int(total - made))
    idle: Counter[str] = Counter()
    for part in parts:
        idle[part.factory] += part.job_class.count

    def with_share(part: Part) -> JobClass:
        share = coming.get(part.factory, 0) * part.job_class.count // idle[part.factory]
        return replace(part.job_class, unmaterialized=share)

    return [part._replace(job_class=with_share(part)) for part in parts]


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
    slot: str = ""  # where it runs, or last ran
    failed_starts: int = 0  # times that it was sent to a slot, and came back before it had completed
    last_failure: str = ""  # HTCondor's reason for the last of those; older schedds often record none


@dataclass(frozen=True)
class NotMaterialized:
    """A job that its cluster's factory has yet to make."""

    made: int  # jobs so far
    total: int
    paused: str = ""  # why the factory makes no jobs now, if it is paused
    max_idle: int | None = None
    max_materialize: int | None = None


_RUNNING = (2, 6, 7)  # also while it transfers its output, or is suspended
_HELD = 5
_ABOUT_JOB = [
    *("JobStatus", "JobUniverse", "HoldReason", "LastRejMatchReason", "RemoteHost", "LastRemoteHost"),
    *("NumShadowStarts", "NumJobCompletions", "VacateReason", "LastShadowException"),
]


def find_job(
    schedd: Schedd, job_query: JobQuery, policy: Policy, cluster: int, proc: int
) -> Job | NotMaterialized | None:
    this = f"ClusterId == {cluster} && ProcId == {proc}"
    found = _query(schedd, this, _ABOUT_JOB, "Default", 1)
    if not found:
        return _not_materialized(schedd, cluster, proc)
    ad, lines = found[0], ads.lines(found[0])
    status, universe, starts, completions = (
        int(ads.number(lines.get(name)))
        for name in ("jobstatus", "jobuniverse", "numshadowstarts", "numjobcompletions")
    )
    only = all_of(IDLE, job_query.job_filter, f"ClusterId is undefined || ProcId is undefined || ({this})")
    parts = _Reader(schedd, job_query, policy).parts(only, 1, [timing.COOL_DOWN])
    note = ads.string(ad, "HoldReason" if status == _HELD else "LastRejMatchReason").strip()
    slot = ads.string(ad, "RemoteHost") or ads.string(ad, "LastRemoteHost")
    failed = max(0, starts - completions - (status in _RUNNING))
    why = ads.string(ad, "VacateReason")
    if why in ("", "Shadow Exception"):
        why = ads.string(ad, "LastShadowException") or why
    job_class = parts[0].job_class if parts else None
    return Job(status, universe, note, job_class, slot, failed, why.strip() if failed else "")


def _not_materialized(schedd: Schedd, cluster: int, proc: int) -> NotMaterialized | None:
    names = [f"JobMaterialize{name}" for name in ("NextProcId", "MaxIdle", "Limit", "Paused")]
    constraint = f"ClusterId == {cluster} && ProcId is undefined && {FACTORY} isnt undefined"
    projection = ["TotalSubmitProcs", *names, "JobMaterializePauseReason"]
    for ad in _query(schedd, constraint, projection, "IncludeClusterAd", 1):
        lines = ads.lines(ad)
        total, made, max_idle, limit, paused = (int(ads.number(lines.get(n.lower()))) for n in projection[:5])
        if made <= proc < total:
            why = (ads.string(ad, projection[5]).strip() or "no reason is given") if paused else ""
            return NotMaterialized(made, total, why, max_idle or None, limit if 0 < limit < total else None)
    return None
