"""The jobs of each class that still need a pilot, and the flavors that could serve them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from provisioner.config.settings import FlavorPolicy, Settings
from provisioner.model import Fit, Flavor, FlavorId, Group, JobClass, Queue, Snapshot, Verdict
from provisioner.planning.results import Waiting, Why

# Of several flavors' reasons for a no, the one that came closest to a match says the most.
_CLOSEST_FIRST = ("unsizable", "no_match", "too_long", "too_large", "filtered", "other_kind")
_SCHEDD_POLICY = "MY.START_VANILLA_UNIVERSE"  # how a schedd's own rule shows in a job's Requirements


class Option(NamedTuple):
    group: Group
    fit: Fit
    flavor: Flavor
    policy: FlavorPolicy


class Early(NamedTuple):
    """Deferred jobs that need a pilot now, although they cannot be matched yet."""

    jobs: int
    opens: float  # when the last of them can
    lead: float  # the time that is allowed for getting a pilot
    why: Why


@dataclass(eq=False)
class Demand:
    """A job class while it is planned for."""

    job_class: JobClass
    read_at: float
    options: list[Option]  # most preferred first
    left: int  # jobs with no pilot and no reason yet, unmaterialized ones included
    settled: list[tuple[int, Group | None, Why]] = field(default_factory=list)
    barred: list[tuple[int, Group | None, Why]] = field(
        default_factory=list
    )  # get no pilot, whatever is free
    slow: dict[FlavorId, tuple[int, Group, str]] = field(
        default_factory=dict
    )  # jobs with a long-queued pilot
    denied: tuple[Group, Why] | None = None  # the first option that turned jobs away
    early: Early | None = None
    examples: dict[Why, str] = field(default_factory=dict)  # for reasons that its first job may not have
    beyond: int = 0  # jobs that earn no pilot now, but that its pilots will run after their first ones

    @property
    def is_servable(self) -> bool:
        return any(not option.fit.learned for option in self.options)

    @cached_property
    def is_deferred(self) -> bool:
        return any(each.start is not None for each in self.job_class.timings)

    @property
    def group(self) -> Group | None:
        """The one that it would be offered to first."""
        return self.options[0].group if self.options else None

    @property
    def idle(self) -> int:
        """Its materialized jobs that are not barred."""
        return max(0, self.job_class.count - sum(jobs for jobs, _, _ in self.barred))

    def bar(self, jobs: int, group: Group | None, why: Why) -> None:
        self.barred.append((jobs, group, why))
        self.left -= jobs

    def cap(self, most: int, group: Group | None, why: Why) -> None:
        """Only so many of its jobs earn a pilot."""
        if most < self.left:
            self.barred.append((max(0, self.idle - most), group, why))
            self.beyond += self.left - most
            self.left = most

    def settle(self, jobs: int, group: Group | None, why: Why) -> None:
        if jobs := min(jobs, self.left):
            self.left -= jobs
            self.settled.append((jobs, group, why))

    def waiting(self) -> list[Waiting]:
        """Gives every job its reason. Unmaterialized jobs are last in line, and are left out."""
        for jobs, queued_in, detail in self.slow.values():
            self.settle(jobs, queued_in, Why("pilot_queued", detail))
        self.settle(self.left, *(self.denied or (None, why_unserved(self.job_class.fits))))
        totals: dict[tuple[Group | None, Why], int] = defaultdict(int)
        idle = self.job_class.count
        for jobs, group, why in (*self.barred, *self._settled_with_early()):
            totals[group, why] += min(jobs, idle)
            idle -= min(jobs, idle)
        return [Waiting(self._with_example(key[1]), jobs, *key) for key, jobs in totals.items() if jobs]

    def _with_example(self, why: Why) -> JobClass:
        example = self.examples.get(why)
        return replace(self.job_class, first_job=example) if example else self.job_class

    def _settled_with_early(self) -> Iterator[tuple[int, Group | None, Why]]:
        """A deferred job that has a pilot still waits for its time."""
        early = self.early.jobs if self.early else 0
        for jobs, group, why in reversed(self.settled) if early else self.settled:
            deferred = min(jobs, early) if why.reason in ("pilot_ready", "pilot_on_its_way") else 0
            if self.early and deferred:
                early -= deferred
                state = "ready" if why.reason == "pilot_ready" else "on its way"
                yield deferred, group, Why("deferred", f"{self.early.why.detail}; a pilot is {state}")
            yield jobs - deferred, group, why


def why_unserved(fits: Mapping[FlavorId, Fit]) -> Why:
    if not fits:
        return Why("no_flavor")
    reason = min((fit.reason for fit in fits.values()), key=(*_CLOSEST_FIRST, "trial", "").index)
    if reason == "no_match" and any(_SCHEDD_POLICY in fit.detail for fit in fits.values()):
        return Why("schedd_policy", "it is not true for this job and a pilot that fits it")
    by_detail = defaultdict(list)
    for flavor, fit in fits.items():
        if fit.reason == reason:
            by_detail[fit.detail].append(str(flavor))
    parts = [
        f"{detail} on {'every flavor' if len(flavors) == len(fits) else ', '.join(flavors[:3])}"
        for detail, flavors in by_detail.items()
    ]
    return Why(reason, next(iter(by_detail)) if reason == "unsizable" else "; ".join(parts[:3]))


def demands_of(snapshot: Snapshot, settings: Settings) -> Iterator[tuple[Queue, list[Demand]]]:
    order = {
        name: (backend.preference, index) for index, (name, backend) in enumerate(settings.backends.items())
    }
    flavors = {
        flavor.id: (flavor, settings.policy(flavor.id))
        for observation in snapshot.backends.values()
        for flavor in observation.flavors
    }

    def preference(option: Option) -> tuple[object, ...]:
        flavor, ids = option.flavor, option.fit.gpu_models
        gpus = [
            (m.memory_mib or float("inf"), m.capability or 0) for m in flavor.gpus if not ids or m.id in ids
        ]
        return order[flavor.backend], option.policy.flavor.preference, min(gpus, default=()), flavor.rank

    def options(job_class: JobClass) -> list[Option]:
        found = [
            Option(Group(*key, fit.shape), fit, *flavors[key])
            for key in flavors
            if (fit := job_class.fits.get(key))
            and fit.shape
            and (fit.verdict is not Verdict.NO or fit.learned)
        ]
        return sorted(found, key=preference)

    for queue in snapshot.queues:
        demands = [
            Demand(each, each.read_at or queue.read_at, options(each), each.count + each.unmaterialized)
            for each in queue.classes
        ]
        for demand in demands:
            if demand.job_class.blocked:
                demand.settle(demand.left, None, Why(*demand.job_class.blocked))
            elif not queue.ok:
                demand.barred.append((demand.left, None, Why("schedd_unread", queue.schedd)))
        yield queue, demands
