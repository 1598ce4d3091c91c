"""Skipping the cycles that would do nothing changes no result."""

import os
from pathlib import Path
from random import Random

import pytest

from provisioner.config.loading import validate
from provisioner.model import Shape
from provisioner.simulation import runs
from provisioner.simulation.scenario import Asks, Fault, FaultKind, Job, JobKind, Scenario, Site
from provisioner.simulation.service import SimulatedService, flavors_of
from provisioner.simulation.world import World

SMALL = JobKind("small", Shape(1, 1024, 1024))


class CountingService(SimulatedService):
    cycles = 0

    def cycle(self):
        self.cycles += 1
        return super().cycle()


def run(scenario, settings, *, skip):
    world = World(scenario, flavors_of(settings), seed=1)
    world.give_up_after = 1800
    service = CountingService(world, settings, skip_quiet_cycles=skip)
    return world.run(service), service.cycles


def random_settings(random):
    def rarely(**options):
        return {key: value for key, value in options.items() if random.random() < 0.2}

    def backend():
        blocks = {"blocks": {"shapes": [{"cpus": 4, "memory": "8Gi", "disk": "64Gi"}]}}
        quota = random.choice([{}, {}, {"pilots": 3}, {"cpus": 9}, {"pilots_per_group": 2}])
        return {"type": "kubernetes", "quota": quota, **rarely(min_job_wait="2m", flavors=blocks)}

    document = {
        "service": {"poll_interval": random.choice(["15s", "30s", "90s"])},
        "pool": {"collectors": ["cm"]},
        "pilot": {"image": "pilot", **rarely(idle_timeout="4m", lifetime="12m", retirement="10m")},
        "scaling": {"max_pause": "15m", **rarely(first_burst=2)},
        "backends": {name: backend() for name in "ab"[: random.randint(1, 2)]},
    }
    return validate(document, Path("test"))


def random_scenario(random):
    pick, jobs = random.choice, []
    for number in range(random.randint(2, 5)):
        need = Shape(pick([1, 1, 2, 4, 9999]), pick([1024, 2048]), 1024)
        kind = JobKind(str(number), need, pick([Asks.NOTHING] * 8 + list(Asks)), submitter=pick("ab"))
        first, spread, longest = random.uniform(0, 1500), pick([0, 60, 1500]), pick([30, 400, 1500])
        times = (first + random.uniform(0, spread) for _ in range(pick([1, 5, 20])))
        jobs += [Job(time, random.uniform(5, longest), kind) for time in times]
    site = Site(pick([10, 45, 400]), cpus=pick([None, None, 8]), preempted_after=pick([None, None, 3000]))
    fault = Fault(pick([FaultKind.CRASHING_IMAGE, FaultKind.MISSING_IMAGE, FaultKind.BLACK_HOLE]), 300, 1400)
    return Scenario(jobs, site, faults=pick([[], [], [fault]]), match_limit=pick([None] * 4 + [3]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_EXAMPLES", 20))))
def test_the_outcome_is_the_same(seed):
    random = Random(seed)
    settings, scenario = random_settings(random), random_scenario(random)
    assert run(scenario, settings, skip=True)[0] == run(scenario, settings, skip=False)[0]


@pytest.mark.parametrize("waiting", [[], [Job(0, 60, JobKind("huge", Shape(9999, 1024, 1024)))]])
def test_a_day_in_which_nothing_changes_takes_few_cycles(waiting):
    outcome, cycles = run(Scenario([Job(0, 80_000, SMALL), *waiting]), runs.default_settings(), skip=True)
    assert outcome.completed_jobs == 1
    assert cycles < 25
