"""Which demand counts, and when it is known to be all of it."""

from dataclasses import replace

import pytest

from provisioner.model import COLLECTOR_REFILL, JobClass, Queue
from provisioner.pool.known_demand import DEMAND_EXPIRES, LastReading, known_demand

QUEUE = Queue("ap", 0, (JobClass("a", 1),))


@pytest.mark.parametrize(("uptime", "complete"), [(None, False), (10, False), (COLLECTOR_REFILL, True)])
def test_no_schedd_means_no_demand_only_if_a_settled_collector_says_so(uptime, complete):
    assert known_demand([], uptime) == ((), complete)


@pytest.mark.parametrize("uptime", [None, 10, 1000])
@pytest.mark.parametrize(
    ("reading", "queues", "complete"),
    [
        (LastReading(QUEUE, DEMAND_EXPIRES + 1, True), (QUEUE,), True),
        (LastReading(QUEUE, DEMAND_EXPIRES - 1, False), (replace(QUEUE, ok=False),), True),
        (LastReading(QUEUE, DEMAND_EXPIRES + 1, False), (), True),
        (LastReading(None, DEMAND_EXPIRES - 1, False), (), False),
        (LastReading(None, DEMAND_EXPIRES + 1, False), (), True),
    ],
)
def test_an_unread_schedd_counts_until_its_demand_expires(reading, queues, complete, uptime):
    assert known_demand([LastReading(QUEUE, 0, True), reading], uptime) == ((QUEUE, *queues), complete)
