"""Keeps the latest reading of one schedd."""

from functools import partial

from provisioner.model import Queue
from provisioner.pool.collector import Schedd
from provisioner.pool.policy_reader import PolicyReader
from provisioner.pool.query_limit import QueryLimit
from provisioner.pool.queue_reading import MOST_CLASSES, QueueReading, read_queue
from provisioner.pool.read_schedule import ReadSchedule
from provisioner.pool.schedd import JobQuery
from provisioner.sources import Source


class ScheddReader:
    def __init__(self, name: str, limit: QueryLimit) -> None:
        self.source = Source[Queue]("schedd", name)
        self.policy = PolicyReader()
        self._limit, self._schedule = limit, ReadSchedule()

    def refresh(self, schedd: Schedd, job_query: JobQuery) -> None:
        """Starts the reading that is due, if any."""
        if not self.source.ok or self._schedule.is_full_reading_due():
            self.source.refresh(partial(self._read_all, schedd, job_query))
        elif self._schedule.are_new_jobs_due():
            self.source.refresh(partial(self._read_new_jobs, schedd, job_query))

    async def _read_all(self, schedd: Schedd, job_query: JobQuery) -> Queue:
        await self.policy.refresh(partial(self._limit.call, schedd.name, 0), schedd)
        found = await self._read(schedd, job_query, 0, MOST_CLASSES, self._schedule.full.in_sections)
        return self._schedule.take_full(found)

    async def _read_new_jobs(self, schedd: Schedd, job_query: JobQuery) -> Queue:
        after, most = self._schedule.full.last_cluster, self._schedule.room_for_new_classes()
        return self._schedule.take_new_jobs(await self._read(schedd, job_query, after, most, False))

    async def _read(
        self, schedd: Schedd, job_query: JobQuery, after: int, most: int, in_sections: bool
    ) -> QueueReading:
        arguments = (schedd, job_query, self.policy.latest, after, most, in_sections)
        found = await self._limit.call(schedd.name, self._schedule.full.queue.took, read_queue, *arguments)
        return found or await self._read(schedd, job_query, after, most, True)
