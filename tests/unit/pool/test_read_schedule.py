"""A slow schedd's share of time, on a made-up clock."""

from types import SimpleNamespace

import pytest

from provisioner.model import JobClass, Queue
from provisioner.pool import read_schedule
from provisioner.pool.schedd import MOST_CLASSES, QueueReading


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(read_schedule, "time", clock)
    return clock


def reading(*classes, took=0.0, read_at=0):
    return QueueReading(Queue("ap", read_at, classes, took=took), 7)


@pytest.mark.parametrize("poll", [1, 15])
@pytest.mark.parametrize("arrivals", [0.06, 0.5, 2])
def test_looking_for_new_jobs_comes_out_of_the_same_share(clock, poll, arrivals):
    pace, busy, whole = read_schedule.ReadSchedule(), 0, 0
    while clock.now < 36000:
        took = 0
        if not pace.is_resting():
            clock.now += (took := 2)
            whole += 1
            pace.take_whole(reading(took=took))
        elif pace.arrivals():
            clock.now += (took := arrivals)
            pace.take_arrivals(reading(took=took))
        busy += took
        clock.now += poll
    assert 0.03 < busy / clock.now <= 0.05
    assert busy > 2 * whole
    assert clock.now / whole < 100


def test_arrivals_join_their_class_and_replace_the_last_ones(clock):
    pace = read_schedule.ReadSchedule()
    pace.take_whole(reading(JobClass("a", 5, first_job="1.0", waited={60: 4}), read_at=1))
    new = JobClass("a", 2, first_job="8.0", waited={60: 1}, unmaterialized=3), JobClass("b", 1)
    for _ in range(2):
        queue = pace.take_arrivals(reading(*new, read_at=2))
    joined = JobClass("a", 7, first_job="1.0", waited={60: 5}, unmaterialized=3)
    assert queue.classes == (joined, JobClass("b", 1, read_at=2))
    assert (queue.read_at, pace.arrivals()) == (1, (7, MOST_CLASSES - 1))


def test_nothing_is_added_to_a_reading_that_was_cut_short(clock):
    pace = read_schedule.ReadSchedule()
    pace.take_whole(reading(*[JobClass("a", 1)] * MOST_CLASSES))
    assert pace.arrivals() is None


@pytest.mark.parametrize(
    ("seconds", "resting"),
    [([15], False), ([15, 0], False), ([0, 0, 15], False), ([0, 15, 15], False), ([15, 15], True)],
)
def test_a_slow_schedd_rests_but_one_stall_makes_none_slow(clock, seconds, resting):
    pace = read_schedule.ReadSchedule()
    for took in seconds:
        pace.take_whole(reading(took=took))
    assert pace.is_resting() is resting


@pytest.mark.parametrize("latest", [2, 15])
def test_a_schedd_that_grows_slower_rests_longer_at_once_but_at_most_twice_as_long(clock, latest):
    pace = read_schedule.ReadSchedule()
    for took in (1, 1, latest):
        pace.take_whole(reading(took=took))
    clock.now += 39
    assert pace.is_resting()
    clock.now += 1
    assert not pace.is_resting()
