"""When a replica believes that it leads, on a clock that the test moves."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from engines import Process
from provisioner.backend import BackendError
from provisioner.runtime import Runtime
from provisioner.service import leader
from provisioner.service.open_backend import NotLeader, OpenBackend


class Replica:
    """An election, with the clock and the lease that it uses."""

    def __init__(self):
        self.now, self.calls, self.hold = 100.0, [], lambda: True
        self.backend = Process().backends.connections["a"].opened.backend
        lease = SimpleNamespace(hold=lambda: self.hold(), release=lambda: self.calls.append("release"))
        self.backend.lease = lambda holder, duration: lease
        self.backend.close = lambda: self.calls.append("close")
        self.election = leader.Election(self.backend, lambda: self.now)

    def renew(self):
        asyncio.run(self.election._renew())
        return self.election.term()


@pytest.fixture
def replica():
    return Replica()


def test_a_term_ends_before_the_lease_does_and_any_gap_begins_a_new_one(replica):
    assert replica.renew() == 1
    replica.now += leader.RENEW_INTERVAL
    assert replica.renew() == 1
    replica.now += leader.LEASE_DURATION - 1
    assert replica.election.term() is None
    assert replica.renew() == 2
    replica.hold = lambda: False
    assert replica.renew() is None


def test_a_freeze_during_a_renewal_gives_no_term(replica):
    def frozen():
        replica.now += leader.LEASE_DURATION
        return True

    replica.hold = frozen
    assert replica.renew() is None


def test_a_short_outage_keeps_the_term_and_a_long_one_ends_it(replica):
    def down():
        replica.now += leader.LEASE_DURATION / 2
        raise BackendError("down")

    replica.renew()
    replica.hold = down
    assert (replica.renew(), replica.election.error) == (1, "down")
    assert replica.renew() is None


def test_what_was_planned_in_one_term_is_not_sent_after_it(replica):
    opened = OpenBackend(replica.backend, Runtime(), replica.election.term, replica.renew())
    opened.as_leader(replica.calls.append, "sent")()
    replica.now += leader.LEASE_DURATION
    for _ in ("with no term", "in the next"):
        with pytest.raises(NotLeader):
            opened.as_leader(replica.calls.append, "late")()
        replica.renew()
    assert replica.calls == ["sent"]


def test_the_lease_is_released_only_after_the_renewal_that_is_under_way(replica, monkeypatch):
    monkeypatch.setattr(leader, "RESIGN_TIMEOUT", 60)
    monkeypatch.setattr(leader, "CLOSE_TIMEOUT", 60)
    asked, answered = threading.Event(), threading.Event()

    def slow():
        asked.set()
        answered.wait()
        replica.calls.append("renewal")
        return True

    async def stop_in_mid_renewal():
        running = asyncio.create_task(replica.election.run(asyncio.Event()))
        await asyncio.to_thread(asked.wait)
        running.cancel()
        asyncio.get_running_loop().call_soon(answered.set)
        await replica.election.resign()

    replica.hold = slow
    asyncio.run(stop_in_mid_renewal())
    assert (replica.calls, replica.election.term()) == (["renewal", "release", "close"], None)


@pytest.mark.parametrize("elected_during", ["the backend's reading", "the pool's reading"])
async def test_a_new_leader_first_acts_on_a_reading_of_its_own_term(elected_during):
    process = Process()
    process.term, process.waiting = None, {1: 1}
    read_in = []

    def intercept(method, _):
        if method == "observe":
            read_in.append(process.term)
            if elected_during == "the backend's reading":
                process.term = 2

    async def read_pool(*_):
        process.term = 2

    process.site.intercept, process.pool.read = intercept, read_pool
    standby = process.backends.connections["a"].opened.backend
    first = await process.cycle()
    assert (first.acted, len(first.plan.grants), process.site.pilots()) == (False, 1, [])
    second = await process.cycle()
    assert (second.acted, read_in, len(process.site.pilots())) == (True, [None, 2], 1)
    assert process.backends.connections["a"].opened.backend is not standby  # so no cache is used
