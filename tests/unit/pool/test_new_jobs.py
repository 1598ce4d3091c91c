"""Noticing new jobs between cycles, on a made-up clock."""

import asyncio
from types import SimpleNamespace

import pytest

from provisioner.model import Queue
from provisioner.pool import policy, read_schedule, schedd_reader
from provisioner.pool.access import PoolError
from provisioner.pool.collector import Schedd
from provisioner.pool.queue_reading import QueueReading, read_queue
from provisioner.pool.schedd import Counts, JobQuery, read_counts

SCHEDD = Schedd("ap", "", "[]", None, (23, 9, 6))


class Scene:
    """A schedd, its reader and their clock."""

    def __init__(self, runner):
        self.runner, self.now = runner, 0.0
        self.counts, self.took = Counts(5, 2, 0.002), 0.01
        self.reader = schedd_reader.ScheddReader("ap", self)

    async def call(self, _schedd, _expected, function, *arguments):
        if function is read_queue:
            self.was_full = not arguments[3]  # no cluster is skipped
            return QueueReading(Queue("ap", self.now, took=self.took), 1)
        if function is read_counts:
            if not self.counts:
                raise PoolError("refused")
            return self.counts
        return policy.Config() if function is policy.read_config else policy.Records()

    def _finish(self, start, source):
        async def run():
            start()
            await source.task

        self.runner.run(run())

    def read(self):
        self._finish(lambda: self.reader.refresh(SCHEDD, JobQuery()), self.reader.source)

    def cycle(self):
        self.read()
        self.reader.has_unused_reading = False

    def ask(self):
        """A second later. Whether the schedd was asked."""
        self.now += 1
        if due := self.reader.are_counts_due():
            self._finish(lambda: self.reader.refresh_counts(SCHEDD), self.reader.counts)
        return due


@pytest.fixture
def scene(monkeypatch):
    with asyncio.Runner() as runner:
        scene = Scene(runner)
        for module in (read_schedule, schedd_reader):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: scene.now))
        scene.cycle()
        scene.ask()
        assert scene.reader.has_new_jobs()  # they may have come before the first counts
        scene.cycle()
        yield scene


@pytest.mark.parametrize(
    ("submitted", "held", "new"),
    [(5, 2, False), (6, 2, True), (5, 1, True), (5, 3, False), (0, 2, True)],
    ids=["nothing", "submission", "release", "hold", "restart"],
)
def test_what_calls_for_one_early_cycle(scene, submitted, held, new):
    scene.counts = Counts(submitted, held, 0.002)
    assert scene.ask()
    assert scene.reader.has_new_jobs() is new
    scene.cycle()
    assert scene.ask()
    assert not scene.reader.has_new_jobs()


def test_a_reading_that_was_too_late_for_its_cycle_calls_for_another(scene):
    scene.counts = scene.counts._replace(submitted=6)
    scene.ask()
    scene.reader.has_unused_reading = False
    scene.read()
    assert scene.reader.has_new_jobs()
    scene.reader.has_unused_reading = False
    assert not scene.reader.has_new_jobs()


def test_new_jobs_call_for_no_cycle_until_the_schedds_share_allows_a_reading(scene):
    scene.took = 3
    for _ in range(5):
        scene.cycle()
    scene.counts = scene.counts._replace(submitted=6)
    assert scene.ask()
    assert not scene.reader.has_new_jobs()
    scene.now += 150
    assert scene.reader.has_new_jobs()


def test_a_schedd_that_refuses_its_counts_is_still_read_and_is_asked_less_and_less(scene):
    counts, scene.counts = scene.counts, None
    assert [second for second in range(40) if scene.ask()] == [0, 2, 6, 14, 30]
    assert scene.reader.source.ok and not scene.reader.has_new_jobs()
    scene.counts, scene.now = counts, scene.now + 30
    assert scene.ask() and scene.ask()


@pytest.fixture
def long_queue(scene):
    """Its next full reading is due in 44 s."""
    scene.took = 2
    for _ in range(3):
        scene.now += 100
        scene.cycle()
    scene.took = 0.05
    return scene


@pytest.mark.parametrize(("seconds", "full"), [(10, False), (50, False), (65, True)])
def test_new_jobs_put_off_a_slow_full_reading_but_not_for_long(long_queue, seconds, full):
    long_queue.now += seconds
    long_queue.counts = long_queue.counts._replace(submitted=6)
    long_queue.ask()
    long_queue.cycle()
    assert long_queue.was_full is full


def test_a_release_in_a_long_queue_calls_for_a_cycle_once_a_full_reading_is_due(long_queue):
    long_queue.counts = long_queue.counts._replace(held=0)
    long_queue.ask()
    long_queue.cycle()
    assert not long_queue.was_full and not long_queue.reader.has_new_jobs()
    long_queue.now += 50
    assert long_queue.reader.has_new_jobs()
