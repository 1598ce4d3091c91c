"""The jobs of each class that still need a pilot, and the flavors that could serve them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from provisioner.config.settings import FlavorPolicy, Settings
from provisioner.model import Fit, Flavor, FlavorId, Group, JobClass, Queue, Snapshot, Verdict
from provisioner.planning.results import Waiting, Why

# Of several flavors' reasons for a no, the one that came closest to a match says the most.
_CLOSEST_FIRST = ("unsizable", "no_match", "too_long", "too_large", "filtered", "other_kind")


class Option(NamedTuple):
    group: Group
    fit: Fit
    flavor: Flavor
    policy: FlavorPolicy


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
        for jobs, group, why in self.barred + self.settled:
            totals[group, why] += min(jobs, idle)
            idle -= min(jobs, idle)
        return [Waiting(self.job_class, jobs, *key) for key, jobs in totals.items() if jobs]


def why_unserved(fits: Mapping[FlavorId, Fit]) -> Why:
    if not fits:
        return Why("no_flavor")
    reason = min((fit.reason for fit in fits.values()), key=(*_CLOSEST_FIRST, "trial", "").index)
    by_detail = defaultdict(list)
    for flavor, fit in fits.items():
        if fit.reason == reason:
            by_detail[fit.detail].append(str(flavor))
    parts = [
        f"{detail} on {'every flavor' if len(flavors) == len(fits) else ', '.join(flavors[:3])}"
        for detail, flavors in by_detail.items()
    ]
    return Why(reason, next(iter(by_detail)) if reason == "unsizable" else "; ".join(parts[:3]))


def gather(snapshot: Snapshot, settings: Settings) -> tuple[list[Demand], list[Demand]]:
    """The demand that earns pilots, and that of unread schedds, which only keeps queued ones."""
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

    read: list[Demand] = []
    unread: list[Demand] = []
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
        if queue.ok:
            _apply_headroom(queue, demands)
        (read if queue.ok else unread).extend(demands)
    return read, unread


def _apply_headroom(queue: Queue, demands: list[Demand]) -> None:
    """Shares the jobs that a schedd will still start among its classes. Small classes are served whole."""
    if (room := queue.headroom) is None:
        return
    servable = [demand for demand in demands if any(not option.fit.learned for option in demand.options)]
    for index, demand in enumerate(sorted(servable, key=lambda demand: demand.left)):
        share = min(demand.left, -(-room // (len(servable) - index)))
        room -= share
        demand.barred.append(
            (max(0, demand.job_class.count - share), None, Why("schedd_saturated", queue.schedd))
        )
        demand.left = min(demand.left, share)
