"""Makes job classes of the ads that a schedd has grouped. Runs in a worker."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from provisioner.model import JobClass, Place
from provisioner.pool import ads, claims, policy, timing, vanilla_start
from provisioner.pool.collector import Schedd
from provisioner.pool.policy import Policy
from provisioner.reasons import Reason, Why

LARGEST_CLASS = 256 * 1024  # characters
MOST_REMEMBERED = 20_000
# Only the jobs of a factory have this, so that only they are split by it.
FACTORY = "JobMaterializeDigestFile"
# The schedd writes these into a grouped ad, over any attribute of the same name that its jobs have.
OVERWRITTEN = ("id", "jobcount", "jobids")
# A submitter's jobs are offered to the negotiator in this order, the highest first, and then by their ids.
PRIORITIES = ("PreJobPrio1", "PreJobPrio2", "JobPrio", "PostJobPrio1", "PostJobPrio2")

_BOOKKEEPING = frozenset({*OVERWRITTEN, "autoclusterid", "servertime", "mytype", "targettype"})
# These differ from job to job and affect only the size, so they are not part of a class's key.
_USAGE = frozenset({"diskusage", "imagesize", "memoryusage", "residentsetsize", "transferinputsizemb"})
_SIZES = _USAGE | {"requestmemory", "requestdisk"}
_LARGEST_CLUSTER = 2**31 - 1

_Content = tuple[tuple[str, str], ...]


class GroupedAd(NamedTuple):
    """What a schedd returns for jobs that are equal in the attributes of a query."""

    ad: ads.ClassAd
    lines: dict[str, str]

    @property
    def jobs(self) -> int:
        return int(ads.number(self.lines.get("jobcount")))

    @property
    def last_cluster(self) -> int:
        return job_id(first_and_last(self.lines)[1])[0]


class Part(NamedTuple):
    """The jobs of a class that one factory makes, or that none does."""

    job_class: JobClass
    factory: str
    groups: int = 1  # how many grouped ads it took, or may take


_remembered: dict[object, tuple[JobClass, frozenset[str]]] = {}


def first_and_last(lines: dict[str, str]) -> tuple[str, str]:
    ids = lines.get("jobids", "").strip('"').split(" ")
    return ids[0], ids[-1]


def job_id(job: str) -> Place:
    cluster, _, proc = job.partition(".")
    return int(ads.number(cluster, _LARGEST_CLUSTER)), int(ads.number(proc))


def submitter_of(ad: ads.ClassAd, domain: str = "") -> str:
    name = ads.string(ad, "AccountingGroup") or ads.string(ad, "Owner")
    return f"{name}@{domain}" if name and domain else name


class ClassMaker:
    def __init__(self, schedd: Schedd, rules: Policy, needed: Iterable[str], now: float) -> None:
        """`needed` are the attributes that matching reads in every job."""
        self._schedd, self._rules, self._now = schedd, rules, now
        self._needed = frozenset(name.lower() for name in needed)
        if len(_remembered) > MOST_REMEMBERED:
            _remembered.clear()

    def part(self, ad: ads.ClassAd, lines: dict[str, str], own: _Content | None, *, ordered: bool) -> Part:
        """`own` is what the grouping overwrote; None if the job has left. `ordered`: priorities were read."""
        schedd, rules = self._schedd, self._rules
        count, factory = int(ads.number(lines.get("jobcount"))), lines.pop(FACTORY.lower(), "")
        first_job, last_job = first_and_last(lines)
        times, separated = timing.split(lines, count, self._now)
        places = None
        if ordered:
            separated |= {name: lines.pop(name) for name in map(str.lower, PRIORITIES) if name in lines}
            priority = tuple(-int(ads.number(separated.get(name.lower()))) for name in PRIORITIES)
            places = (priority + job_id(first_job), priority + job_id(last_job))
        user = ads.string(ad, "User") if "user" in lines else ""
        refusal, required = vanilla_start.for_owner(rules.config.start, rules.records.owners.get(user))
        content = tuple(item for item in lines.items() if item[0] not in _BOOKKEEPING) + (own or ())
        job_class, reads = _cached_class(ad, content, required)
        # A time or a priority stays in the ad if something else reads it.
        shown = timing.for_pilots(separated, times, self._now)
        kept = {name: text for name, text in shown.items() if name in self._needed}
        kept |= {name: text for name, text in separated.items() if name in reads}
        if kept:
            job_class, _ = _cached_class(ad, content + tuple(sorted(kept.items())), required)
        blocked = job_class.blocked
        if own is None:
            blocked = Why(Reason.NOT_EVALUATED, f"job {first_job} left the queue while it was being read")
        if refusal:
            blocked = Why(Reason.SCHEDD_POLICY, f"{refusal} is not true on {schedd.name}")
        if why := self._why_not_flocking(ad, submitter_of(ad)):
            blocked = Why(Reason.NOT_FLOCKING, why)
        limits: tuple[str, ...] = ()
        if rules.records.limits:
            names = (policy.user_limit(user), policy.project_limit(ads.string(ad, "ProjectName")))
            limits = tuple(name for name in names if name in rules.records.limits)
        job_class = replace(
            job_class,
            count=count,
            schedd=schedd.name,
            first_job=first_job,
            submitter=self.submitter(ad),
            blocked=blocked,
            timings=(times._replace(first_job=first_job),) if times else (),
            running_limits=limits,
            places=places,
        )
        return Part(job_class, factory)

    def submitter(self, ad: ads.ClassAd) -> str:
        return submitter_of(ad, self._rules.config.domains[1])

    def _why_not_flocking(self, ad: ads.ClassAd, submitter: str) -> str:
        schedd = self._schedd
        if schedd.submitters is None:
            return ""
        if (pool := schedd.submitters.get(submitter.lower())) is None:
            return f"{schedd.name} is not flocking {submitter}'s jobs here now"
        if not pool or self._rules.config.flock_by_default:
            return ""
        named = ads.string(ad, "FlockTo")
        is_expression = not named and ads.lines(ad).get("flockto", '""') not in ('""', "undefined")
        if is_expression or pool.lower() in re.split(r"[,\s]+", named.lower()):
            return ""
        return f"{schedd.name} has FLOCK_BY_DEFAULT = false, and the job's FlockTo does not name {pool}"


def _cached_class(ad: ads.ClassAd, content: _Content, required: str) -> tuple[JobClass, frozenset[str]]:
    if (content, required) not in _remembered:
        _remembered[content, required] = _job_class(ad, dict(content), required)
    return _remembered[content, required]


def _job_class(ad: ads.ClassAd, attributes: dict[str, str], required: str) -> tuple[JobClass, frozenset[str]]:
    """The class, and the names that its expressions read."""
    key = ads.digest(ads.ad_text({name: text for name, text in attributes.items() if name not in _SIZES}))
    if required:
        attributes = vanilla_start.with_requirement(attributes, required)
    if len(text := ads.ad_text(attributes)) > LARGEST_CLASS:
        blocked = Why(Reason.SET_ASIDE, f"its expressions are longer than {LARGEST_CLASS} characters")
        return JobClass(key, 0, blocked=blocked), frozenset()
    _, other = ads.reach(attributes.values(), attributes.get)
    asked = frozenset(name for name in other.keys() - _USAGE if name.isidentifier() and name.isascii())
    reads = {name.lower() for value in attributes.values() for _, name in ads.references(value)}
    limits = claims.concurrency_limits(ad)
    interactive = attributes.get("interactivejob") == "true" or attributes.get("pilotsession", "")[:1] == '"'
    job_class = JobClass(
        key, 0, ad=text, slot_attributes=_shared(asked), concurrency_limits=limits, interactive=interactive
    )
    return job_class, _shared(frozenset(reads - attributes.keys()))


@lru_cache(maxsize=256)
def _shared(names: frozenset[str]) -> frozenset[str]:
    """One object for equal sets, which would otherwise be most of a class's memory."""
    return names


def merged(parts: Iterable[Part]) -> list[Part]:
    """Joins those that differ only in their times or priorities."""
    alike = defaultdict(list)
    for part in parts:
        each = part.job_class
        if each.count > 0:
            alike[each.key, each.ad, each.blocked, part.factory].append(part)
    return [some[0] if len(some) == 1 else _sum(some) for some in alike.values()]


def _sum(parts: list[Part]) -> Part:
    job_class = joined([part.job_class for part in parts])
    return Part(job_class, parts[0].factory, sum(part.groups for part in parts))


def joined(classes: list[JobClass]) -> JobClass:
    """The first of several equal classes, with the jobs of all."""
    places = [place for each in classes for place in each.places or ()]
    return replace(
        classes[0],
        count=sum(each.count for each in classes),
        unmaterialized=sum(each.unmaterialized for each in classes),
        first_job=min((each.first_job for each in classes), key=job_id),
        timings=tuple(times for each in classes for times in each.timings),
        places=(min(places), max(places)) if all(each.places for each in classes) else None,
        waited={wait: sum(each.waited.get(wait, 0) for each in classes) for wait in classes[0].waited},
    )
