"""How often new jobs may start a cycle."""

from types import SimpleNamespace

import pytest

from provisioner.model import JobClass, Queue
from provisioner.reasons import Reason, Why
from provisioner.service.early_cycles import EarlyCycles, is_unfinished
from provisioner.sources import Source


def starts(interval, took, until):
    """The times of the cycles, when jobs are submitted all the time."""
    early_cycles, times, early = EarlyCycles(), [0.0], False
    while (began := times[-1]) < until:
        allowed = early_cycles.allowed_at(began, began + took, interval, was_early=early)
        early = allowed < began + interval
        times.append(max(began + took, min(allowed, began + interval)))
    return times


def test_quick_cycles_are_two_seconds_apart_at_the_default_interval():
    assert starts(15, 0.1, 100) == list(range(0, 101, 2))


def test_slow_cycles_take_a_fifth_of_the_time():
    assert len(starts(15, 2, 10_000)) == pytest.approx(1000, rel=0.02)


def test_a_long_interval_allows_a_burst_and_then_at_most_two_cycles_in_each():
    times = starts(60, 0.1, 60_000)
    assert times[:9] == list(range(0, 17, 2))
    assert 1000 < len(times) <= 2000 + 15


@pytest.mark.parametrize(
    ("value", "error", "blocked", "unfinished"),
    [
        (1, None, None, False),
        (None, None, None, True),
        (None, "refused", None, False),
        (1, None, Why(Reason.NOT_EVALUATED), True),
        (1, None, Why(Reason.NOT_EVALUATED, "too many job classes"), False),
    ],
)
def test_only_work_that_is_under_way_leaves_a_cycle_unfinished(value, error, blocked, unfinished):
    source = Source("schedd", "ap")
    source.value, source.error = value, error
    snapshot = SimpleNamespace(queues=[Queue("ap", 0, (JobClass("a", 1, blocked=blocked),))])
    assert is_unfinished(SimpleNamespace(sources=[source.state()], snapshot=snapshot)) is unfinished
