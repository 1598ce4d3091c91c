"""Schedds that answer are read although others are frozen."""

import asyncio
import os
import time
from collections import Counter

from provisioner.config.settings import PoolSettings
from provisioner.model import Queue
from provisioner.pool import collector, job_lookup, policy, slots
from provisioner.pool.access import Access, PoolError
from provisioner.pool.query_limit import QueryLimit
from provisioner.pool.queue_reading import QueueReading
from provisioner.pool.reader import PoolReader
from provisioner.pool.schedd import Job, JobQuery
from provisioner.pool.workers import Overdue, Workers
from provisioner.sources import cancel

JOB = Job(1, 5, "", None)
FROZEN = [f"frozen{number}" for number in range(12)]


class Pool:
    """Replaces the workers. A query takes `seconds[name]` on a clock that only `until` advances."""

    def __init__(self, monkeypatch, names):
        self.names, self.seconds = names, {}
        self.now = self.running = self.most_running = 0
        self.full_readings, self._tick = Counter(), asyncio.Event()
        monkeypatch.setattr(Workers, "run", self.run)
        self.reader = PoolReader(PoolSettings(collectors=["cm"]), "default")

    async def run(self, function, arguments, timeout, on_silence=None):
        if function is collector.read_pool:
            schedds = tuple(collector.Schedd(name, "", "[]", None) for name in self.names)
            return collector.Listing("cm", 1, schedds, arguments[2], slots.Changes())
        if not isinstance(arguments[0], collector.Schedd):
            raise PoolError("this pool has no negotiator")
        name, began = arguments[0].name, self.now
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            while self.now - began < self.seconds.get(name, 0):
                await self._tick.wait()
                on_silence(self.now - began)
                if self.now - began >= timeout:
                    raise Overdue("no answer")
        finally:
            self.running -= 1
        if function is job_lookup.find_job:
            return JOB if name == "sound" else None
        if function is policy.read_config:
            return policy.Config()
        self.full_readings[name] += 1
        return QueueReading(Queue(name, self.now), 0)

    async def until(self, condition):
        """The seconds that it takes."""
        began = self.now
        while True:
            for _ in range(200):
                await asyncio.sleep(0)
            if condition():
                return self.now - began
            assert self.now - began < 1000
            self.now += 1
            self._tick.set()
            self._tick = asyncio.Event()

    def cycle(self):
        return asyncio.create_task(self.reader.read(JobQuery(), frozenset(), False, None))


def with_frozen_schedds(monkeypatch, test):
    async def run():
        pool = Pool(monkeypatch, [*FROZEN, "sound"])
        await pool.until(pool.cycle().done)
        pool.seconds = dict.fromkeys(FROZEN, 10**6)
        reading = pool.cycle()
        try:
            await test(pool, reading)
        finally:
            reading.cancel()
            await pool.reader.close()

    asyncio.run(run())


def test_a_schedd_that_answers_is_read_soon_after_twelve_others_freeze(monkeypatch):
    async def test(pool, reading):
        assert await pool.until(lambda: pool.full_readings["sound"] == 2) <= 3
        await pool.until(reading.done)
        assert [each.name for each in pool.reader.states() if not each.ok] == sorted(FROZEN)
        pool.cycle()
        assert await pool.until(lambda: pool.full_readings["sound"] == 3) == 0
        assert pool.most_running == pool.reader.settings.workers

    with_frozen_schedds(monkeypatch, test)


def test_explain_does_not_wait_for_frozen_schedds(monkeypatch):
    async def test(pool, reading):
        await pool.until(lambda: pool.full_readings["sound"] == 2)
        await pool.until(lambda: pool.now > 5)
        for name in ("sound", None):
            lookup = asyncio.create_task(pool.reader.find_job(name, 1, 0))
            assert await pool.until(lookup.done) == 0
            assert lookup.result() == {"sound": JOB}

    with_frozen_schedds(monkeypatch, test)


def test_slow_schedds_are_all_read_in_the_end(monkeypatch):
    async def test(pool, reading):
        pool.seconds = dict.fromkeys(FROZEN, 10)
        await pool.until(reading.done)
        assert pool.full_readings == dict.fromkeys(pool.names, 2)
        assert all(each.ok for each in pool.reader.states())

    with_frozen_schedds(monkeypatch, test)


def test_a_real_worker_that_has_stalled_gives_way():
    async def test():
        workers = Workers(Access())
        limit = QueryLimit(workers, 2, 600)
        frozen = [asyncio.create_task(limit.call(name, 0, time.sleep, 600)) for name in FROZEN[:2]]
        await asyncio.sleep(0)
        try:
            assert await limit.call("sound", 0, os.getppid) == os.getpid()
            assert not any(task.done() for task in frozen)
        finally:
            await cancel(frozen)
            await workers.close()

    asyncio.run(test())
