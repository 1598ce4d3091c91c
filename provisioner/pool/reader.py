"""Keeps the latest readings of the collectors, the schedds and the negotiator."""

import asyncio
import contextlib
import re
import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

from provisioner.config.settings import PoolSettings
from provisioner.model import COLLECTOR_REFILL, PoolView, Queue
from provisioner.pool import collector, schedd, slots
from provisioner.pool.access import Access
from provisioner.pool.collector import Listing, Schedd
from provisioner.pool.known_demand import DEMAND_EXPIRES, KnownDemand, LastReading, known_demand
from provisioner.pool.policy_reader import PolicyReader
from provisioner.pool.read_schedule import ReadSchedule
from provisioner.pool.schedd import MOST_CLASSES, Job, JobQuery, NotMaterialized, QueueReading
from provisioner.pool.workers import Workers
from provisioner.sources import Source, SourceState, cancel, wait_for

NEGOTIATOR_INTERVAL = 60
MOST_ASKED = 300  # slot attributes


def access_of(pool: PoolSettings) -> Access:
    return Access(
        pool.authentication == "optional", pool.timeout, tuple(pool.htcondor_config.items()), pool.token_file
    )


class PoolReader:
    def __init__(self, settings: PoolSettings, service: str) -> None:
        self.settings, self._service = settings, service
        self.workers = Workers(access_of(settings))
        self._collectors = [Source[Listing]("collector", name) for name in dict.fromkeys(settings.collectors)]
        self._failed_at: dict[str, float] = {}
        self._adless_since: dict[str, float] = {}
        self._paces: dict[str, ReadSchedule] = defaultdict(ReadSchedule)
        self.policies: dict[str, PolicyReader] = defaultdict(PolicyReader)
        self._negotiator = Source[tuple[float | None]]("negotiator", "")
        self._negotiator_due = 0.0
        self.schedds: dict[str, Schedd] = {}
        self._queues: dict[str, Source[Queue]] = {}
        self.slot_attributes: frozenset[str] = frozenset()
        self._slots = PoolView(ok=False)
        self.job_query = JobQuery()
        self.excluded: list[str] = []  # schedds that are listed, but not chosen
        self._lanes = asyncio.Semaphore(settings.workers)
        self._failing_lanes = asyncio.Semaphore(settings.workers // 2)  # the rest are kept for sound schedds

    async def read(
        self, job_query: JobQuery, asked: frozenset[str], legacy: bool, wait_timeout: float | None
    ) -> None:
        """Slots before jobs: a job that starts in between is then missed, rather than counted twice."""
        self.job_query = job_query
        self.slot_attributes |= asked
        await self._read_collectors(legacy, wait_timeout)
        self._choose_schedds()
        for name, source in self._queues.items():
            if name not in self.schedds:
                continue
            if not (source.ok and self._paces[name].is_resting()):
                source.refresh(partial(self._read_queue, self.schedds[name], source.error is not None))
            elif arrivals := self._paces[name].arrivals():
                source.refresh(partial(self._read_arrivals, self.schedds[name], *arrivals))
        await wait_for([*self._queues.values(), self._negotiator], wait_timeout)
        popular = Counter(name for q in self.queues() for each in q.classes for name in each.slot_attributes)
        wanted = asked | {name for name, _ in popular.most_common(MOST_ASKED)}
        if not wanted <= self.slot_attributes:
            # Keeping those of past jobs keeps the ads, and so the fits, the same from cycle to cycle.
            self.slot_attributes = wanted | (
                self.slot_attributes if len(self.slot_attributes) < MOST_ASKED else frozenset()
            )
            if self.view().slots:
                await self._read_collectors(legacy, wait_timeout)

    async def _read_collectors(self, legacy: bool, wait_timeout: float | None) -> None:
        for source in self._collectors:
            source.refresh(partial(self._read_collector, source, legacy))
        await wait_for(self._collectors, wait_timeout)
        for source in self._collectors:
            if source.error:
                self._failed_at[source.name] = time.monotonic()
        if (listings := self._listings()) and time.monotonic() >= self._negotiator_due:
            self._negotiator.refresh(partial(self._read_negotiator, listings[0].collector))

    async def _read_collector(self, source: Source[Listing], legacy: bool) -> Listing:
        self.workers.refresh_token()
        request, last = slots.Request(self._service, self.slot_attributes, legacy), source.value
        before = last.changes if last and last.request == request else slots.Changes()
        arguments = (source.name, self.settings.collectors, request, before.heard)
        listing = await self.workers.call(self.settings.timeout, collector.read_pool, *arguments)
        started = listing.started
        if not started:  # it has only just started, unless it never has an ad
            started = self._adless_since.setdefault(source.name, time.time())
        else:
            self._adless_since.pop(source.name, None)
        return replace(listing, started=started, changes=listing.changes.after(before))

    async def _read_negotiator(self, name: str) -> tuple[float | None]:
        self._negotiator_due = time.monotonic() + NEGOTIATOR_INTERVAL
        period = await self.workers.call(self.settings.timeout, collector.negotiation_period, name)
        if period is None:  # it may be just starting
            self._negotiator_due -= NEGOTIATOR_INTERVAL * 0.9
        return (period,)

    async def _read_queue(self, location: Schedd, failing: bool) -> Queue:
        async with self._failing_lanes if failing else contextlib.nullcontext(), self._lanes:
            await self.policies[location.name].refresh(self.workers, self.settings.timeout, location)
            found = await self._read_jobs(location, 0, MOST_CLASSES, self._paces[location.name].in_sections)
        return self._paces[location.name].take_whole(found)

    async def _read_arrivals(self, location: Schedd, after: int, most: int) -> Queue:
        async with self._lanes:
            found = await self._read_jobs(location, after, most, False)
        return self._paces[location.name].take_arrivals(found)

    async def _read_jobs(self, location: Schedd, after: int, most: int, in_sections: bool) -> QueueReading:
        arguments = (location, self.job_query, self.policies[location.name].latest, after, most, in_sections)
        found = await self.workers.call(self.settings.timeout, schedd.read_queue, *arguments)
        return found or await self._read_jobs(location, after, most, True)

    def _listings(self) -> list[Listing]:
        return [source.value for source in self._collectors if source.ok and source.value]

    def _collector_uptime(self) -> float | None:
        return max((time.time() - listing.started for listing in self._listings()), default=None)

    def _choose_schedds(self) -> None:
        listings = self._listings()
        listed = {each.name: each for listing in reversed(listings) for each in listing.schedds}
        chosen = {name: each for name, each in sorted(listed.items()) if self._is_chosen(each)}
        self.excluded = sorted(listed.keys() - chosen.keys())
        # A collector that is unread, or has just restarted, does not show that a schedd is gone.
        if (self._collector_uptime() or 0) < COLLECTOR_REFILL:
            chosen = {name: each for name, each in self.schedds.items() if name not in listed} | chosen
        self.schedds = chosen
        for name in chosen:
            self._queues.setdefault(name, Source("schedd", name))
        for name, source in list(self._queues.items()):
            if name not in chosen and not source.busy:
                source.error = "the collector no longer lists it"
                if source.age > DEMAND_EXPIRES or not (source.value and source.value.classes):
                    del self._queues[name]
                    self._paces.pop(name, None)
                    self.policies.pop(name, None)

    def _is_chosen(self, each: Schedd) -> bool:
        pool = self.settings
        tests = [
            (each.name, pool.schedds, pool.exclude_schedds),
            (each.identity, pool.schedd_identities, pool.exclude_schedd_identities),
        ]
        return all(re.fullmatch(yes, text) and not (no and re.fullmatch(no, text)) for text, yes, no in tests)

    def view(self) -> PoolView:
        period = self._negotiator.value[0] if self._negotiator.value else None
        if listings := self._listings():
            found = {name: slot for each in reversed(listings) for name, slot in each.changes.slots.items()}
            boot = time.time() - time.monotonic()
            failed = {name: boot + at for name, at in self._failed_at.items()}
            steady = min(max(each.started, failed.get(each.collector, 0)) for each in listings)
            self._slots = PoolView(found, True, steady, period)
            return self._slots
        return replace(self._slots, ok=False)

    def demand(self) -> KnownDemand:
        schedds = [LastReading(source.value, source.age, source.ok) for source in self._queues.values()]
        return known_demand(schedds, self._collector_uptime())

    def queues(self) -> tuple[Queue, ...]:
        return self.demand().queues

    def is_complete(self) -> bool:
        return self.demand().complete

    def states(self) -> list[SourceState]:
        return [source.state() for source in self._collectors] + [s.state() for s in self._queues.values()]

    async def find_job(
        self, name: str | None, cluster: int, proc: int
    ) -> dict[str, Job | NotMaterialized | BaseException | None]:
        """What each schedd, or each whose name begins so, has under a job id."""

        async def ask(location: Schedd) -> Job | NotMaterialized | None:
            async with self._failing_lanes, self._lanes:
                arguments = (location, self.job_query, self.policies[location.name].latest, cluster, proc)
                return await self.workers.call(self.settings.timeout, schedd.find_job, *arguments)

        if name in self.schedds:
            names = [name]
        else:
            names = [each for each in self.schedds if each.startswith(name or "") and self._queues[each].ok]
        answers = await asyncio.gather(*(ask(self.schedds[each]) for each in names), return_exceptions=True)
        return dict(zip(names, answers, strict=True))

    async def close(self) -> None:
        await cancel([source.task for source in self._collectors] + [self._negotiator.task])
        await cancel(source.task for source in self._queues.values())
        await self.workers.close()
