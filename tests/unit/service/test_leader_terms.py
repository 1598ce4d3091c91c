"""When a replica believes that it leads, on a clock that the test moves."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from cycles import Script
from provisioner.backend import BackendError
from provisioner.model import Observation
from provisioner.service import leader
from provisioner.service.actor import Actor, NotLeading
from provisioner.service.cycle import Provisioner


class World:
    """A clock, a lease and a backend in one."""

    name = "fake"

    def __init__(self):
        self.now, self.calls, self.hold = 100.0, [], lambda: True

    def lease(self, holder, duration):
        return SimpleNamespace(hold=lambda: self.hold(), release=lambda: self.calls.append("release"))

    def close(self):
        pass


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(leader, "_now", lambda: world.now)
    world.election = leader.Election(world)
    world.renew = lambda: asyncio.run(world.election._renew()) or world.election.term()
    return world


def test_a_term_ends_before_the_lease_does_and_any_gap_begins_a_new_one(world):
    assert world.renew() == 1
    world.now += leader.RENEW_INTERVAL
    assert world.renew() == 1
    world.now += leader.LEASE_DURATION - 1
    assert world.election.term() is None
    assert world.renew() == 2
    world.hold = lambda: False
    assert world.renew() is None


def test_a_freeze_during_a_renewal_gives_no_term(world):
    def frozen():
        world.now += leader.LEASE_DURATION
        return True

    world.hold = frozen
    assert world.renew() is None


def test_a_short_outage_keeps_the_term_and_a_long_one_ends_it(world):
    def down():
        world.now += leader.LEASE_DURATION / 2
        raise BackendError("down")

    world.renew()
    world.hold = down
    assert (world.renew(), world.election.error) == (1, "down")
    assert world.renew() is None


def test_what_was_planned_in_one_term_is_not_sent_after_it(world):
    actor, term = Actor(world, world.election.term), world.renew()
    actor._as_leader(term, world.calls.append, "sent")
    world.now += leader.LEASE_DURATION
    for _ in ("with no term", "in the next"):
        with pytest.raises(NotLeading):
            actor._as_leader(term, world.calls.append, "late")
        world.renew()
    assert world.calls == ["sent"]


def test_the_lease_is_released_only_after_the_renewal_that_is_under_way(world, monkeypatch):
    monkeypatch.setattr(leader, "RESIGN_TIMEOUT", 60)
    asked, answered = threading.Event(), threading.Event()

    def slow():
        asked.set()
        answered.wait()
        world.calls.append("renewal")
        return True

    async def stop_in_mid_renewal():
        campaign = asyncio.create_task(world.election.campaign(asyncio.Event()))
        await asyncio.to_thread(asked.wait)
        campaign.cancel()
        asyncio.get_running_loop().call_soon(answered.set)
        await world.election.resign()

    world.hold = slow
    asyncio.run(stop_in_mid_renewal())
    assert (world.calls, world.election.term()) == (["renewal", "release"], None)


@pytest.mark.parametrize("elected_during", ["the backend's reading", "the pool's reading"])
def test_a_new_leader_first_acts_on_a_reading_of_its_own_term(elected_during):
    terms, read_in = [None], []

    def observe():
        read_in.append(terms[-1])
        if elected_during == "the backend's reading":
            terms.append(1)
        return Observation()

    async def read_pool(*_):
        terms.append(1)

    async def two_cycles():
        service = Provisioner(Script().settings, lambda: terms[-1])
        service.actors["k"].backend.observe, service.pool.read = observe, read_pool
        try:
            return [await service.cycle(None) for _ in range(2)]
        finally:
            await service.close()

    first, second = asyncio.run(two_cycles())
    assert (first.acted, second.acted, second.snapshot.unread) == (False, True, frozenset())
    assert read_in == ([None, 1, 1] if elected_during == "the backend's reading" else [None, 1])
