"""Fits job classes to flavors in a worker, and remembers the results."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from provisioner.model import Fit, FlavorId, JobClass, Queue
from provisioner.pool.access import PoolError
from provisioner.pool.fitting import FlavorDescription, fit_all
from provisioner.pool.workers import Overdue, Workers
from provisioner.reasons import Reason, Why

EVALUATION_TIMEOUT = 5  # for one class on all flavors
# At first the fault may be the worker's, or a freeze of the whole machine, so the class is soon tried again.
SET_ASIDE_FOR = (1, 60, 3600)
REFIT_AFTER = 300  # expressions may read the clock
BATCH = 200


@dataclass
class _Entry:
    fits: dict[FlavorId, Fit] = field(default_factory=dict)
    versions: Mapping[FlavorId, int] = field(default_factory=dict)  # of the offers that they were made for
    made: float = 0
    problem: str = ""
    failures: int = 0  # in a row

    def is_due_again(self, now: float) -> bool:
        return now - self.made > SET_ASIDE_FOR[min(self.failures, len(SET_ASIDE_FOR)) - 1]


class MatchCache:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._entries: dict[str, _Entry] = {}  # by the class's ad
        self._classes: dict[str, JobClass] = {}
        self._offers: dict[FlavorId, FlavorDescription] = {}
        self._versions: dict[FlavorId, int] = {}
        self._attached = 0.0  # a class is tried once a cycle at most, so that `plan` ends
        self.task: asyncio.Task[None] | None = None

    async def attach(
        self, queues: Sequence[Queue], offers: Iterable[FlavorDescription], wait_timeout: float | None
    ) -> tuple[Queue, ...]:
        """The queues with their fits. Until it is made again, a fit to an older offer stands."""
        self._take_offers({offer.flavor.id: offer for offer in offers})
        self._classes = {each.ad: each for queue in queues for each in queue.classes if not each.blocked}
        now = self._attached = time.monotonic()
        self._entries = {
            ad: entry
            for ad, entry in self._entries.items()
            if ad in self._classes or (entry.problem and not entry.is_due_again(now))
        }
        if (not self.task or self.task.done()) and self._due():
            self.task = asyncio.create_task(self._work())
            await asyncio.wait([self.task], timeout=wait_timeout)
        return tuple(replace(queue, classes=tuple(map(self.fitted, queue.classes))) for queue in queues)

    def _take_offers(self, offers: dict[FlavorId, FlavorDescription]) -> None:
        def without_ads(offer: FlavorDescription | None) -> FlavorDescription | None:
            return offer and replace(offer, ads=(), outdated_ads=())

        for flavor, old in self._offers.items():
            if without_ads(offers.get(flavor)) != without_ads(
                old
            ):  # its fits may name shapes that it has lost
                for entry in self._entries.values():
                    entry.fits = {key: fit for key, fit in entry.fits.items() if key != flavor}
        self._offers = offers
        self._versions = {
            flavor: hash(
                (repr(without_ads(o)), *(frozenset(ad.id for ad in ads) for ads in (o.ads, o.outdated_ads)))
            )
            for flavor, o in offers.items()
        }

    def fitted(self, job_class: JobClass) -> JobClass:
        if job_class.blocked:
            return job_class
        entry = self._entries.get(job_class.ad)
        if entry and entry.problem:
            return replace(job_class, blocked=Why(Reason.SET_ASIDE, entry.problem))
        if not entry or entry.fits.keys() != self._offers.keys():
            return replace(job_class, blocked=Why(Reason.NOT_EVALUATED, ""))
        return replace(job_class, fits=entry.fits)

    def _due(self) -> list[tuple[str, list[FlavorId]]]:
        """New classes first, and last of all those of submitters whose other classes have held us up."""
        now, due = time.monotonic(), []
        suspects = {
            c.submitter for ad, c in self._classes.items() if (e := self._entries.get(ad)) and e.problem
        }
        for ad, job_class in self._classes.items():
            entry = self._entries.get(ad)
            if not entry or entry.problem or now - entry.made > REFIT_AFTER:
                flavors = list(self._offers)
            else:
                flavors = [
                    f for f, v in self._versions.items() if entry.versions.get(f) != v or f not in entry.fits
                ]
            if not entry or (entry.is_due_again(self._attached) if entry.problem else flavors):
                due.append(((job_class.submitter in suspects, bool(entry), -job_class.count), ad, flavors))
        return [(ad, flavors) for _, ad, flavors in sorted(due, key=lambda item: item[0])]

    async def _work(self) -> None:
        while due := self._due():
            # Finding what is due takes time too, so a long backlog goes in larger batches.
            await self._fit(due[: max(BATCH, len(due) // 10)])

    async def _fit(self, batch: list[tuple[str, list[FlavorId]]]) -> None:
        offers, versions, waiting = self._offers, self._versions, iter(batch)

        def store(fits: dict[FlavorId, Fit]) -> None:
            ad, flavors = next(waiting)
            old = self._entries.get(ad, _Entry())
            made = time.monotonic() if len(flavors) == len(offers) or not old.made else old.made
            current = {
                flavor: fit
                for flavor, fit in (old.fits | fits).items()
                if flavor in self._offers and self._offers[flavor].flavor == offers[flavor].flavor
            }
            self._entries[ad] = _Entry(current, versions, made)

        try:
            await self._workers.stream(EVALUATION_TIMEOUT, store, fit_all, batch, list(offers.values()))
        except PoolError as error:
            problem = f"evaluating it {'was cut short' if isinstance(error, Overdue) else 'failed'}: {error}"
            ad, _ = next(waiting, batch[-1])
            failures = self._entries.get(ad, _Entry()).failures + 1
            self._entries[ad] = _Entry(made=time.monotonic(), problem=problem, failures=failures)
