"""A slow schedd's share of time, on a made-up clock."""

from collections import Counter
from types import SimpleNamespace

import pytest

from provisioner.model import JobClass, Queue
from provisioner.pool import read_schedule
from provisioner.pool.queue_reading import MOST_CLASSES, QueueReading


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(read_schedule, "time", clock)
    return clock


def reading(*classes, took=0.0, read_at=0):
    return QueueReading(Queue("ap", read_at, classes, took=took), 7)


@pytest.mark.parametrize("poll", [2, 15])
@pytest.mark.parametrize(
    ("full", "new_jobs", "counts"), [(0.2, 0.2, 0.2), (2, 0.06, 0.002), (2, 2, 0.05), (19, 0.5, 0.002)]
)
def test_all_queries_come_out_of_the_same_share(clock, poll, full, new_jobs, counts):
    schedule, busy = read_schedule.ReadSchedule(), Counter()

    def query(kind, took):
        clock.now += took
        busy[kind] += took
        return took

    while clock.now < 36000:
        if schedule.is_full_reading_due():
            schedule.take_full(reading(took=query("full", full)))
        elif schedule.are_new_jobs_due():
            schedule.take_new_jobs(reading(took=query("new jobs", new_jobs)))
        for _ in range(poll):
            clock.now += 1
            if schedule.are_counts_due():
                schedule.note_counts(query("counts", counts))
    assert busy.total() / clock.now <= 0.05
    assert busy["full"] / clock.now > 0.01
    assert busy["counts"]


def test_new_jobs_join_their_class_and_replace_the_last_ones(clock):
    schedule = read_schedule.ReadSchedule()
    schedule.take_full(reading(JobClass("a", 5, first_job="1.0", waited={60: 4}), read_at=1))
    new = JobClass("a", 2, first_job="8.0", waited={60: 1}, unmaterialized=3), JobClass("b", 1)
    for _ in range(2):
        queue = schedule.take_new_jobs(reading(*new, read_at=2))
    joined = JobClass("a", 7, first_job="1.0", waited={60: 5}, unmaterialized=3)
    assert queue.classes == (joined, JobClass("b", 1, read_at=2))
    assert (queue.read_at, schedule.full.last_cluster, schedule.room_for_new_classes()) == (
        1,
        7,
        MOST_CLASSES - 1,
    )


def test_new_jobs_have_room_although_the_full_reading_reached_the_limit(clock):
    schedule = read_schedule.ReadSchedule()
    schedule.take_full(reading(*[JobClass("a", 1)] * MOST_CLASSES))
    assert schedule.are_new_jobs_due()
    assert schedule.room_for_new_classes() == read_schedule.LEAST_NEW_CLASSES


@pytest.mark.parametrize(
    ("seconds", "waits"),
    [([15], False), ([15, 0], False), ([0, 0, 15], False), ([0, 15, 15], False), ([15, 15], True)],
)
def test_a_slow_schedd_is_read_less_often_but_one_stall_makes_none_slow(clock, seconds, waits):
    schedule = read_schedule.ReadSchedule()
    for took in seconds:
        schedule.take_full(reading(took=took))
    assert schedule.is_full_reading_due() is not waits


@pytest.mark.parametrize("latest", [2, 15])
def test_a_schedd_that_grows_slower_gets_a_longer_interval_at_once_but_at_most_double(clock, latest):
    schedule = read_schedule.ReadSchedule()
    for took in (1, 1, latest):
        schedule.take_full(reading(took=took))
    clock.now += 44
    assert not schedule.is_full_reading_due()
    clock.now += 1
    assert schedule.is_full_reading_due()


@pytest.mark.parametrize("stalled", range(3))
def test_a_stall_during_a_reading_of_new_jobs_delays_no_later_reading(clock, stalled):
    schedule = read_schedule.ReadSchedule()
    for took in (0.3, 0.3):  # as on a busy machine
        schedule.take_full(reading(took=took))
    for turn in range(3):
        schedule.take_new_jobs(reading(took=9 if turn == stalled else 0.05))
        assert schedule.are_new_jobs_due()
    clock.now += 15
    assert schedule.is_full_reading_due()
