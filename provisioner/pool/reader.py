"""Keeps the latest readings of the collectors, the schedds and the negotiator."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from provisioner.config.settings import PoolSettings
from provisioner.model import COLLECTOR_REFILL, PoolView, Queue
from provisioner.pool import collector, job_lookup, slots
from provisioner.pool.access import Access, PoolError
from provisioner.pool.accounting_reader import AccountingReader
from provisioner.pool.collector import Listing, Schedd
from provisioner.pool.job_listing import QueuePart
from provisioner.pool.known_demand import DEMAND_EXPIRES, KnownDemand, LastReading, known_demand
from provisioner.pool.policy_reader import PolicyReader
from provisioner.pool.query_limit import QueryLimit
from provisioner.pool.schedd import Job, JobQuery, NotMaterialized
from provisioner.pool.schedd_reader import ScheddReader
from provisioner.pool.slot_attributes import MOST_ASKED, read_by_jobs
from provisioner.pool.workers import Workers
from provisioner.sources import Source, SourceState, cancel, wait_for

COUNTS_A_SECOND = 20  # queries for new jobs, to all schedds together
LOOKUP_WORKERS = 2  # for `explain`, in addition to those that read queues
USAGE_WORKERS = 2  # likewise, for job runs

Answer = Job | NotMaterialized | QueuePart | BaseException | None  # None: the schedd has no such job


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
        self._no_ad_since: dict[str, float] = {}
        self._accounting = AccountingReader(partial(self.workers.call, settings.timeout))
        self._readers: dict[str, ScheddReader] = {}  # also of schedds that were listed until recently
        self._queries = QueryLimit(self.workers, settings.workers, settings.timeout)
        self._lookups = QueryLimit(self.workers, LOOKUP_WORKERS, settings.timeout)
        self.usage_queries = QueryLimit(self.workers, USAGE_WORKERS, settings.timeout)
        self._slots = PoolView(ok=False)
        self.schedds: dict[str, Schedd] = {}
        self.excluded: list[str] = []  # schedds that are listed, but not chosen
        self.slots_only = False  # if set, no reading waits for a schedd or the negotiator
        self.job_query = JobQuery()
        self.slot_attributes: frozenset[str] = frozenset()

    @property
    def policies(self) -> dict[str, PolicyReader]:
        return {name: reader.policy for name, reader in self._readers.items()}

    @property
    def _queues(self) -> list[Source[Queue]]:
        return [reader.source for reader in self._readers.values()]

    async def read(
        self, job_query: JobQuery, asked: frozenset[str], legacy: bool, wait_timeout: float | None
    ) -> None:
        """Slots before jobs: a job that starts in between is then missed, rather than counted twice.

        `asked` are the slot attributes that our pilots read. `legacy` adds the legacy provisioner's pilots.
        """
        self.job_query = job_query
        self.slot_attributes |= asked
        await self._read_collectors(legacy, wait_timeout)
        if self.slots_only:
            return
        self._choose_schedds()
        collectors = [each.collector for each in self._listings()]
        if collectors:
            self._accounting.refresh(collectors[0], slots.Request(self._service, legacy=legacy))
        for name, schedd in self.schedds.items():
            self._readers[name].refresh(schedd, job_query)
        await wait_for([*self._queues, self._accounting.source], wait_timeout)
        if collectors and any(each.concurrency_limits for queue in self.queues() for each in queue.classes):
            self._accounting.refresh_limits(collectors[0])
            await wait_for([self._accounting.limits_source], wait_timeout)
        wanted, old = asked | read_by_jobs(self.queues()), self.slot_attributes
        if not wanted <= old:
            # Keeping those of past jobs keeps the ads, and so the fits, the same from cycle to cycle.
            self.slot_attributes = wanted | old if len(old) < MOST_ASKED else wanted
            if self.view().slots:
                await self._read_collectors(legacy, wait_timeout)
        for reader in self._readers.values():
            reader.has_unused_reading = False

    async def wait_for_new_jobs(self) -> None:
        """Asks the schedds in turn for their counts, until one has new jobs. Call it between cycles."""
        readers = {name: self._readers[name] for name in self.schedds}
        while not any(reader.has_new_jobs() for reader in readers.values()):
            if due := [name for name, reader in readers.items() if reader.are_counts_due()]:
                first = min(due, key=lambda name: readers[name].counts_due)
                readers[first].refresh_counts(self.schedds[first])
            await asyncio.sleep(1 / COUNTS_A_SECOND)

    async def _read_collectors(self, legacy: bool, wait_timeout: float | None) -> None:
        for source in self._collectors:
            source.refresh(partial(self._read_collector, source, legacy))
        await wait_for(self._collectors, wait_timeout)
        for source in self._collectors:
            if source.error:
                self._failed_at[source.name] = time.monotonic()

    async def _read_collector(self, source: Source[Listing], legacy: bool) -> Listing:
        self.workers.refresh_token()
        request, last = slots.Request(self._service, self.slot_attributes, legacy), source.value
        before = last.changes if last and last.request == request else slots.Changes()
        arguments = (source.name, self.settings.collectors, request, before.heard)
        listing = await self.workers.call(self.settings.timeout, collector.read_pool, *arguments)
        started = listing.started
        if not started:  # it has just started, or it never advertises itself
            started = self._no_ad_since.setdefault(source.name, time.time())
        else:
            self._no_ad_since.pop(source.name, None)
        return replace(listing, started=started, changes=listing.changes.after(before))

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
            if name not in self._readers:
                self._readers[name] = ScheddReader(name, self._queries)
        for name, reader in list(self._readers.items()):
            if name not in chosen and not ((source := reader.source).busy or reader.counts.busy):
                source.error = "the collector no longer lists it"
                if source.age > DEMAND_EXPIRES or not (source.value and source.value.classes):
                    del self._readers[name]

    def _is_chosen(self, each: Schedd) -> bool:
        pool = self.settings
        tests = [
            (each.name, pool.schedds, pool.exclude_schedds),
            (each.identity, pool.schedd_identities, pool.exclude_schedd_identities),
        ]
        return all(re.fullmatch(yes, text) and not (no and re.fullmatch(no, text)) for text, yes, no in tests)

    def view(self) -> PoolView:
        if listings := self._listings():
            found = {name: slot for each in reversed(listings) for name, slot in each.changes.slots.items()}
            boot = time.time() - time.monotonic()
            failed = {name: boot + at for name, at in self._failed_at.items()}
            steady = min(max(each.started, failed.get(each.collector, 0)) for each in listings)
            domains = dict.fromkeys(self.excluded, "")
            domains |= {name: self._readers[name].policy.latest.config.domains[0] for name in self.schedds}
            accounting = self._accounting
            self._slots = PoolView(found, True, steady, accounting.period, accounting.latest(), domains)
            return self._slots
        return replace(self._slots, ok=False)

    def demand(self) -> KnownDemand:
        schedds = [LastReading(source.value, source.age, source.ok) for source in self._queues]
        return known_demand(schedds, self._collector_uptime())

    def queues(self) -> tuple[Queue, ...]:
        return self.demand().queues

    def is_complete(self) -> bool:
        return self.demand().complete

    def states(self) -> list[SourceState]:
        return [source.state() for source in self._collectors] + [s.state() for s in self._queues]

    async def find_job(self, name: str | None, cluster: int, proc: int) -> dict[str, Answer]:
        return await self.look_up(name, job_lookup.find_job, cluster, proc)

    async def look_up(
        self, name: str | None, find: Callable[..., Answer], *what: object
    ) -> dict[str, Answer]:
        """What `find` gets from the named schedd; or else from each readable one whose name begins so.

        Schedds that have stalled are asked only if no other has the job.
        """
        deadline = asyncio.get_running_loop().time() + 2 * self.settings.timeout  # with the wait for workers

        async def ask(schedd: Schedd, policy: PolicyReader) -> Answer:
            arguments = (schedd, self.job_query, policy.latest, *what)
            try:
                async with asyncio.timeout_at(deadline):
                    return await self._lookups.call(schedd.name, 0, find, *arguments)
            except (PoolError, OSError) as error:
                return PoolError("no answer in time") if isinstance(error, TimeoutError) else error

        names = [n for n in self.schedds if n.startswith(name or "") and self._readers[n].source.ok]
        chosen = {
            n: (self.schedds[n], self._readers[n].policy) for n in ([name] if name in self.schedds else names)
        }
        stalled = chosen.keys() & self._queries.stalled
        answers: dict[str, Answer] = {}
        for some in (sorted(chosen.keys() - stalled), sorted(stalled)):
            if not any(isinstance(each, Job | QueuePart) for each in answers.values()):
                answers |= zip(
                    some, await asyncio.gather(*(ask(*chosen[each]) for each in some)), strict=True
                )
        return answers

    async def close(self) -> None:
        await cancel(source.task for source in self._collectors)
        await cancel([self._accounting.source.task, self._accounting.limits_source.task])
        await cancel(s.task for each in self._readers.values() for s in (each.source, each.counts))
        await self.workers.close()
