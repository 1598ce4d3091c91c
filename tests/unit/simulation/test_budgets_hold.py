"""Whole runs under a budget, with the cost counted by the simulated cluster."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from provisioner.config.loading import validate
from provisioner.model import Shape
from provisioner.simulation.scenario import Fault, FaultKind, Job, JobKind, Scenario, Site
from provisioner.simulation.service import SimulatedService, flavors_of
from provisioner.simulation.world import World
from provisioner.usage import HOUR

MIDNIGHT = 1767657600
KINDS = [JobKind("small", Shape(1, 1024, 1024)), JobKind("large", Shape(4, 4096, 1024), submitter="other")]
JOBS = [Job(number * 20, 600 + number % 5 * 300, KINDS[number % 4 == 0]) for number in range(80)]


def settings(cost):
    cloud = {"price": {"cpu_hour": 1, "pilot_hour": 0.5}, "budget": {"cost": cost, "per": "day"}}
    backends = {"cloud": cloud, "own": {"preference": 1, "quota": {"cpus": 12}}}
    document = {
        "service": {"poll_interval": "1m"},
        "pool": {"collectors": ["cm"]},
        "pilot": {"image": "pilot", "lifetime": "20m", "retirement": "30m"},
        "backends": {name: {"type": "kubernetes", **table} for name, table in backends.items()},
    }
    return validate(document, Path("x"))


def run(scenario, first, then=None):
    """The cost of the backend `cloud` on each day."""
    world = World(scenario, flavors_of(first), 1)
    service = SimulatedService(world, first)
    if then:
        world.clock.after(600, then, service)
    assert world.run(service).completed_jobs == len(JOBS)
    return [amounts.cost for _, amounts in sorted(service.costs.by_period.items())]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"start": MIDNIGHT - 900},
        {"start": MIDNIGHT - 900, "sites": {"cloud": Site(cpus=5)}},
        {"site": Site(preempted_after=HOUR), "faults": [Fault(FaultKind.LOST_REPLIES, 0, 400, "cloud")]},
        {"faults": [Fault(FaultKind.RESTART, 500, 2 * HOUR)]},
    ],
)
def test_no_period_costs_more_than_the_budget_and_other_backends_take_the_rest(changes):
    costs = run(Scenario(JOBS, **changes), settings(15))
    assert 0.75 * 15 < max(costs) <= 15


def test_after_a_budget_is_lowered_the_overshoot_is_at_most_what_was_reserved():
    balances = []

    def lower(service):
        balances.append(service.latest.plan.budgets["cloud"])
        service.reload(settings(1))

    [cost] = run(Scenario(JOBS), settings(15), lower)
    [balance] = balances
    assert 1 < balance.spent.cost < cost < balance.spent.cost + balance.reserved.cost


def test_the_command_reports_the_cost(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text(
        '[pool]\ncollectors = ["cm"]\n[pilot]\nimage = "pilot"\n'
        '[backends.k]\ntype = "kubernetes"\nprice = { cpu_hour = 0.5 }\n'
    )
    history = tmp_path / "jobs.swf"
    history.write_text("1 0 0 7200 2 -1 -1 2 -1 -1 1 7 -1 -1 -1 -1 -1 -1\n")
    command = [sys.executable, "-m", "provisioner", "simulate", "-c", path, "--history", history]
    [row] = json.loads(subprocess.check_output([*command, "--json"]))["results"]
    assert row["cost"] == pytest.approx(0.5 * (4 + row["wasted_core_hours"]), abs=0.02)
    heading, line, *_ = subprocess.check_output(command, text=True).splitlines()
    assert (heading.split()[-1], float(line.split()[-1])) == ("Cost", row["cost"])
