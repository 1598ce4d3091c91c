"""Reads the idle jobs of one schedd, which groups them itself. Runs in a worker."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import classad2

from provisioner.expressions import all_of
from provisioner.model import JobClass, Queue
from provisioner.pool import ads, class_limit, timing, vanilla_start
from provisioner.pool.classes import (
    FACTORY,
    OVERWRITTEN,
    PRIORITIES,
    ClassMaker,
    GroupedAd,
    Part,
    first_and_last,
    merged,
)
from provisioner.pool.collector import Schedd
from provisioner.pool.policy import Policy
from provisioner.pool.schedd import IDLE, IS_GROUPED, NAMES_OVERWRITTEN, JobQuery, one_of_jobs, query
from provisioner.reasons import Reason, Why

MOST_CLASSES = 10_000  # grouped ads of one schedd; the other jobs are served once these have started
SOON = (
    3600  # in a queue with more, the deferred jobs that can be matched within this time are read separately
)
MOST_LATER = 1000  # grouped ads of those that cannot; the others are only counted
_LAST = (2**63,)  # in their submitter's queue, jobs that are only counted come after all others


@dataclass(frozen=True)
class QueueReading:
    queue: Queue
    last_cluster: int  # no job of a later cluster is in the queue
    in_sections: bool = False  # the next reading should be made in sections from the start


def read_queue(
    schedd: Schedd,
    job_query: JobQuery,
    policy: Policy,
    after: int = 0,
    most: int = MOST_CLASSES,
    in_sections: bool = False,
) -> QueueReading | None:
    """The jobs whose cluster is later than `after`. Skipping the others costs the schedd very little.

    None if the queue must be read `in_sections`, which then gets a deadline of its own.
    """
    reader, began = QueueQueries(schedd, job_query, policy), time.monotonic()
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
        domains=policy.config.domains,
    )
    return QueueReading(queue, max(after, reader.last_cluster), in_sections)


class QueueQueries:
    def __init__(self, schedd: Schedd, job_query: JobQuery, policy: Policy) -> None:
        self._schedd, self._job_query, self.now = schedd, job_query, time.time()
        self.last_cluster = 0  # of the jobs that were read or counted
        self._maker = ClassMaker(schedd, policy, job_query.projection, self.now)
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
        self._too_many = Why(
            Reason.NOT_EVALUATED,
            f"{schedd.name} has too many job classes, and the submitter's share is used up",
        )

    def at_once(self, constraint: str, most: int) -> list[Part] | None:
        """None if times or priorities split the classes into more than one reply holds."""
        details = (timing.COOL_DOWN, *self._priorities)
        parts, left_out = self._read(constraint, most, details, self._too_many)
        if sum(part.groups for part in parts) >= most > len(parts):
            return None
        return self._with_waits(parts, constraint, details) + left_out

    def in_sections(self, constraint: str, most: int) -> list[Part]:
        """Jobs that cannot start soon are read separately, so that they leave room for the others."""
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
            section = all_of(constraint, f"({others}) && ({test}) =?= true || {IS_GROUPED}")
            parts, left_out = self._read(section, limit, details, blocked)
            found += self._with_waits(parts, section, details) + left_out
            others = all_of(others, f"({test}) =!= true")
        return merged(found)

    def one_class(self, constraint: str) -> JobClass | None:
        details = (timing.COOL_DOWN,)
        parts = self._parts(self._grouped(constraint, self._attributes(details), 1), details)
        return parts[0].job_class if parts else None

    def some_classes(self, constraint: str, most: int) -> tuple[list[JobClass], bool]:
        """And whether those are all."""
        details = (timing.COOL_DOWN,)
        groups = self._grouped(constraint, self._attributes(details), most)
        return [part.job_class for part in self._parts(groups, details)], len(groups) < most

    def _read(
        self, constraint: str, limit: int, details: Sequence[str], blocked: Why
    ) -> tuple[list[Part], list[Part]]:
        """The classes within the limit, and a count of each submitter's other jobs, which are `blocked`."""
        reply = self._within_limit(constraint, limit, details)
        self.last_cluster = max(self.last_cluster, reply.last_cluster)
        left_out, places = [], (_LAST, _LAST) if self._priorities else None
        for jobs, total in reply.left_out:
            submitter = self._maker.submitter(total.ad)
            key = ads.digest(f"other jobs of {submitter}")
            job_class = JobClass(
                key, jobs, self._schedd.name, submitter=submitter, blocked=blocked, places=places
            )
            left_out.append(Part(job_class, "", groups=jobs))
        return self._parts(reply.groups, details), merged(left_out)

    def _within_limit(self, constraint: str, limit: int, details: Sequence[str]) -> class_limit.Reply:
        def classes(submitters: str) -> list[GroupedAd]:
            return self._grouped(all_of(submitters, constraint), self._attributes(details), limit)

        def totals(names: Sequence[str], most: int) -> list[GroupedAd]:
            return self._grouped(f"{IS_GROUPED} || ({constraint})", list(names), most)

        return class_limit.read(classes, totals, limit)

    def _attributes(self, details: Sequence[str]) -> list[str]:
        return list({name.lower(): name for name in (*self._projection, *details)}.values())

    def _grouped(self, constraint: str, attributes: list[str], limit: int) -> list[GroupedAd]:
        found = query(self._schedd, constraint, attributes, "GroupBy", limit)
        return [GroupedAd(ad, ads.lines(ad)) for ad in found]

    def _parts(self, groups: list[GroupedAd], details: Sequence[str]) -> list[Part]:
        own = _overwritten(self._schedd, self._attributes(details), [lines for _, lines in groups])
        ordered = all(name in details for name in PRIORITIES)
        return merged(
            self._maker.part(ad, lines, own.get(first_and_last(lines)[0], ()), ordered=ordered)
            for ad, lines in groups
        )

    def _with_waits(self, parts: list[Part], constraint: str, details: Sequence[str]) -> list[Part]:
        if not (parts and self._job_query.waits):
            return parts
        counts = {}
        for wait in self._job_query.waits:
            # Grouping by the time would split every class. The grouped ad lacks it, and so passes.
            aged = f"EnteredCurrentStatus is undefined || EnteredCurrentStatus <= time() - {wait:.0f}"
            found = self._parts(
                self._within_limit(all_of(constraint, aged), MOST_CLASSES, details).groups, details
            )
            counts[wait] = {(part.job_class.ad, part.factory): part.job_class.count for part in found}

        def counted(part: Part) -> JobClass:
            waited = {wait: jobs.get((part.job_class.ad, part.factory), 0) for wait, jobs in counts.items()}
            return replace(part.job_class, waited=waited)

        return [part._replace(job_class=counted(part)) for part in parts]


def _overwritten(
    schedd: Schedd, projection: list[str], groups: list[dict[str, str]]
) -> dict[str, tuple[tuple[str, str], ...] | None]:
    """The overwritten attributes that an expression may read, by each group's first job. None if it left."""
    ours = _overwritten_in(" ".join(projection))
    named: dict[str, frozenset[str]] = {}
    for lines in groups:
        names = ours.union(*map(_overwritten_in, lines.values()))
        if names and re.fullmatch(r"\d+\.\d+", job := first_and_last(lines)[0]):
            named[job] = names
    found: dict[str, tuple[tuple[str, str], ...] | None] = dict.fromkeys(named)
    if named:
        for ad in query(schedd, one_of_jobs(named), ["ClusterId", "ProcId", *OVERWRITTEN], "Default"):
            lines = ads.lines(ad)
            job = f"{lines['clusterid']}.{lines['procid']}"
            found[job] = tuple((name, lines[name]) for name in sorted(named[job] & lines.keys()))
    return found


@lru_cache(maxsize=1024)
def _overwritten_in(text: str) -> frozenset[str]:
    return frozenset(NAMES_OVERWRITTEN.findall(text.lower()))


def _with_unmaterialized(parts: list[Part], schedd: Schedd) -> list[Part]:
    names = [FACTORY, "TotalSubmitProcs", *(f"JobMaterialize{n}" for n in ("NextProcId", "Limit", "Paused"))]
    coming = {}
    for ad in query(schedd, f"ProcId is undefined && {FACTORY} isnt undefined", names, "IncludeClusterAd"):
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
