"""Whom the service blames for a fault, where the lab cannot be made to show it every time."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest

from cycles import FLAVOR, Script, jobs
from provisioner.backend import Backend, BackendError, NoCapacity, Rejected
from provisioner.model import Group, Launch, Observation, Pilot, Queue, Shape
from provisioner.pool.access import Access
from provisioner.service.actor import Actor
from provisioner.service.cycle import Provisioner


@pytest.mark.parametrize("timeout", [3, 20, 21, 120])
def test_htcondor_waits_for_a_schedd_as_long_as_the_settings_say(timeout, tmp_path):
    assert 20 * int(Access(timeout=timeout).htcondor_config(tmp_path)["TIMEOUT_MULTIPLIER"]) >= timeout


class Failing:
    """A backend that fails the launches of some sizes."""

    name, concurrency, settings, maintain = "b", 2, SimpleNamespace(timeout=60), Backend.maintain
    observe, pilot_token = Observation, str

    def __init__(self, error, sizes):
        self.error, self.sizes, self.tried = error, sizes, []

    def launch(self, launch):
        self.tried.append(cpus := launch.pilot.group.shape.cpus)
        if cpus in self.sizes:
            raise self.error


def cycles(backend, count):
    """What is tried in each, if ten groups always want a pilot."""

    async def run():
        actor, tried = Actor(backend, lambda: 1), []
        actor.refresh()
        await actor.source.task
        for number in range(count):
            pilots = [Pilot(f"{number}-{cpus}", Group("b", "f", Shape(cpus))) for cpus in range(10)]
            backend.tried = []
            actor.act([Launch(pilot, None) for pilot in pilots], [])
            await actor.finish()
            tried.append(sorted(backend.tried))
        return tried, sum(bool(result.error) for result in actor.take_results())

    return asyncio.run(run())


@pytest.mark.parametrize("error", [BackendError("500"), NoCapacity("429", retry_after=1)])
def test_an_error_of_the_whole_backend_stops_the_launches_of_all_groups(error):
    assert cycles(Failing(error, range(10)), 1) == ([[0, 1]], 2)


def test_a_refusal_holds_only_its_own_group():
    assert cycles(Failing(Rejected("too large"), [0, 1]), 1) == ([list(range(10))], 2)


class Held(Failing):
    """A backend whose launches wait until they are let go."""

    concurrency = 1

    def __init__(self):
        super().__init__(None, ())
        self.go = threading.Semaphore(0)

    def launch(self, launch):
        self.thread = threading.current_thread()
        super().launch(launch)
        assert self.go.acquire(timeout=60)

    def close(self):
        pass


@pytest.mark.parametrize("interruption", ["overdue", "dropped", "deposed", "closed"])
def test_a_run_of_launches_stops_with_the_one_under_way(interruption):
    backend, term = Held(), [1]
    backend.settings = SimpleNamespace(timeout=60)

    async def run():
        actor = Actor(backend, lambda: term[0])
        actor.refresh()
        await actor.source.task
        if interruption == "overdue":
            backend.settings.timeout = -1  # the actor allows two seconds more
        actor.act([Launch(Pilot(str(n), Group("b", "f", Shape(n))), None) for n in range(5)], [])
        backend.go.release(2)
        while actor.launches < 2 or len(backend.tried) < 3:
            await asyncio.sleep(0.01)
        if interruption == "overdue":
            await actor.finish()
        elif interruption == "dropped":
            actor.drop_unsent()
        elif interruption == "deposed":
            term[0] = None
        else:
            await actor.close()
        backend.go.release(3)
        await asyncio.to_thread(backend.thread.join)
        if interruption != "closed":
            await actor.finish()
            assert [pilot.name for pilot in actor.launching()] == ["0", "1", "2"]

    asyncio.run(run())
    assert backend.tried == [0, 1, 2]


@pytest.mark.parametrize("change", ["the jobs are removed", "a new term begins"])
def test_launches_that_wait_to_be_sent_are_called_back(change):
    backend, term, waiting = Held(), [1], [jobs(5)]
    backend.name, backend.observe = "k", lambda: Observation((FLAVOR,))

    async def as_it_is(queues, *_):
        return queues

    async def run():
        service = Provisioner(Script().settings, lambda: term[0])
        actor = service.actors["k"] = Actor(backend, lambda: term[0])
        service.pool.read = service.fits.attach = as_it_is
        service.pool.is_complete = lambda: True
        service.pool.queues = lambda: (Queue("ap1", time.time(), tuple(waiting)),)
        await service.cycle(None)
        while not backend.tried:
            await asyncio.sleep(0.01)
        assert len(actor.launching()) == 5
        if change == "a new term begins":
            term[0] = 2
            actor.refresh()
            await actor.source.task
        else:
            waiting.clear()
            await service.cycle(None)
        backend.go.release(5)
        await service.finish()
        await service.close()

    asyncio.run(run())
    assert len(backend.tried) == 1
