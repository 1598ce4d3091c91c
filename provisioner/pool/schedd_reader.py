"""Keeps the latest reading of one schedd, and notices when it has new jobs."""

import time
from functools import partial

from provisioner.backoff import SCHEDD_COUNTS
from provisioner.model import Queue
from provisioner.pool.collector import Schedd
from provisioner.pool.policy_reader import PolicyReader
from provisioner.pool.query_limit import QueryLimit
from provisioner.pool.queue_reading import MOST_CLASSES, QueueReading, read_queue
from provisioner.pool.read_schedule import ReadSchedule
from provisioner.pool.schedd import Counts, JobQuery, read_counts
from provisioner.sources import ARRIVALS_INTERVAL, Source


class ScheddReader:
    def __init__(self, name: str, limit: QueryLimit) -> None:
        self.source = Source[Queue]("schedd", name)
        self.policy = PolicyReader()
        self.counts = Source[Counts]("counts", name)
        self.counts_due, self._counts_failures = 0.0, 0
        self._limit, self._schedule = limit, ReadSchedule()
        self._submitted = self._released = False  # the counts show such jobs, and no reading has yet
        self.has_unused_reading = False  # of such jobs; the next cycle that uses it clears this

    @property
    def _is_available(self) -> bool:
        """Whether it answers, and none of our queries is under way."""
        return self.source.ok and not (self.source.busy or self.counts.busy)

    def has_new_jobs(self) -> bool:
        """Whether a cycle would now see jobs that the last one did not."""
        schedule = self._schedule
        of_new = self._submitted and schedule.are_new_jobs_due()
        of_all = (self._submitted or self._released) and schedule.is_full_reading_due()
        return self.has_unused_reading or (self._is_available and (of_new or of_all))

    def are_counts_due(self) -> bool:
        return time.monotonic() >= self.counts_due and self._is_available and self._schedule.are_counts_due()

    def refresh_counts(self, schedd: Schedd) -> None:
        self.counts.refresh(partial(self._read_counts, schedd))

    async def _read_counts(self, schedd: Schedd) -> Counts:
        began, old = time.monotonic(), self.counts.value
        self.counts_due = began + SCHEDD_COUNTS.pause(self._counts_failures)
        self._counts_failures += 1  # unless it answers
        new = await self._limit.call(schedd.name, 0, read_counts, schedd)
        self.counts_due, self._counts_failures = began + ARRIVALS_INTERVAL, 0
        self._schedule.note_counts(new.took)
        self._submitted |= not old or new.submitted != old.submitted
        self._released |= not old or new.held < old.held
        return new

    def refresh(self, schedd: Schedd, job_query: JobQuery) -> None:
        """Starts the reading that is due, if any."""
        full = not self.source.ok or self._schedule.is_full_reading_due(has_new_jobs=self._submitted)
        if full or self._schedule.are_new_jobs_due():
            self.source.refresh(partial(self._read_queue, schedd, job_query, full=full))

    async def _read_queue(self, schedd: Schedd, job_query: JobQuery, *, full: bool) -> Queue:
        schedule, has_new_jobs = self._schedule, self._submitted or (self._released and full)
        self._submitted = False
        if full:
            self._released = False
            await self.policy.refresh(partial(self._limit.call, schedd.name, 0), schedd)
            found = await self._read(schedd, job_query, 0, MOST_CLASSES, schedule.full.in_sections)
            self.source.late = False  # the next reading may be a quick one of new jobs
        else:
            after, most = schedule.full.last_cluster, schedule.room_for_new_classes()
            found = await self._read(schedd, job_query, after, most, False)
        self.has_unused_reading |= has_new_jobs
        return schedule.take_full(found) if full else schedule.take_new_jobs(found)

    async def _read(
        self, schedd: Schedd, job_query: JobQuery, after: int, most: int, in_sections: bool
    ) -> QueueReading:
        arguments = (schedd, job_query, self.policy.latest, after, most, in_sections)
        found = await self._limit.call(schedd.name, self._schedule.full.queue.took, read_queue, *arguments)
        return found or await self._read(schedd, job_query, after, most, True)
