"""The simulator: its bookkeeping, its models of the peers, and the command."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest

from provisioner.config.loading import validate
from provisioner.model import Shape
from provisioner.simulation import runs
from provisioner.simulation.peers import PEERS
from provisioner.simulation.scenario import Asks, Fault, FaultKind, Job, JobKind, Scenario, Site
from provisioner.simulation.service import SimulatedService, flavors_of
from provisioner.simulation.workloads import WORKLOADS
from provisioner.simulation.world import World

SETTINGS = runs.default_settings()
SMALL_BURST = SETTINGS.model_copy(update={"scaling": SETTINGS.scaling.model_copy(update={"first_burst": 20})})
SMALL = JobKind("small", Shape(1, 1024, 1024))


def outcome(scenario, peer=None, idle_timeout=1200, settings=SETTINGS):
    [found] = runs.simulate(settings, [scenario], peer and partial(PEERS[peer], idle_timeout=idle_timeout))
    return found


def provisioner(*arguments):
    command = [sys.executable, "-m", "provisioner", "simulate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_one_job_wastes_its_pilots_start_up_and_a_short_idle_time():
    found = outcome(Scenario([Job(0, 3600, JobKind("gpu", Shape(4, 1024, 1024, 1)))], Site(100, 20)))
    assert (found.pilots_started, found.useless_pilots, found.used_core_hours) == (1, 0, pytest.approx(4))
    assert 50 + 20 <= found.mean_wait_s <= 15 + 150 + 20 + 60
    # The pilot was launched at once, and asked to leave in the first cycle after 10 idle seconds.
    assert 10 - 3 <= found.wasted_gpu_hours * 3600 - found.mean_wait_s <= 10 + 15 + 5
    assert found.wasted_core_hours == pytest.approx(4 * found.wasted_gpu_hours)


def test_a_claim_is_reused_without_the_negotiator_until_its_work_life_is_over():
    def last_wait(seconds):
        scenario = Scenario([Job(0, seconds, SMALL)] * 2, Site(10, 0, cpus=1), {}, 500, 500)
        found = outcome(scenario, "original")
        return 2 * (found.p95_wait_s - found.mean_wait_s)  # the second job's wait less the first's

    assert (last_wait(1100), last_wait(1300)) == pytest.approx((1100, 1500))


def test_preempted_jobs_start_again():
    found = outcome(Scenario([Job(0, 600, SMALL)] * 30, Site(preempted_after=600)))
    assert found.completed_jobs == 30
    assert (found.used_core_hours, found.overlong_jobs) == (pytest.approx(5), 0)
    assert 1 < found.lost_core_hours < found.wasted_core_hours


def test_a_job_that_outlives_a_pilot_is_all_waste(tmp_path):
    (tmp_path / "history").write_text('{"QDate": 1700000000, "RemoteWallClockTime": 259200}')
    done = provisioner("--history", tmp_path / "history")
    *_, wasted, _, pilots, useless, unserved = done.stdout.splitlines()[1].split()
    assert (wasted, pilots, useless, unserved) == ("96", "2", "0", "1")
    assert "96 core-hours of evicted jobs" in done.stdout
    assert "longer than a pilot's lifetime" in done.stdout and "match no pilot" not in done.stdout


@pytest.mark.parametrize(("peer", "soonest", "latest"), [(None, 0, 2), ("keda", 2, 30)])
def test_only_our_service_starts_a_cycle_early_for_a_new_job(peer, soonest, latest):
    def delay(seed):
        world = World(Scenario([Job(1000, 60, SMALL)]), flavors_of(SETTINGS), seed)
        world.run(PEERS[peer](world, 60) if peer else SimulatedService(world, SETTINGS))
        pilots = (each.pilot for each in world.clusters["cluster"].stored.values())
        return min(pilot.created for pilot in pilots) - world.scenario.start - 1000

    assert soonest < max(map(delay, range(10))) <= latest


@pytest.mark.parametrize(
    ("peer", "pilots"),
    [
        ("original", {1: 1, 3: 1, 4: 2, 10: 3, 40: 11, 75: 19, 76: 20, 1000: 20}),
        ("successor", {1: 1, 1000: 2}),
        ("glideinwms", {1: 1, 30: 10, 1000: 100}),
        ("keda", {1: 1, 1000: 1000}),
    ],
)
def test_what_the_peers_start_from_nothing(peer, pilots):
    for idle, expected in pilots.items():
        world = World(Scenario([Job(0, 60, SMALL)] * idle), flavors_of(SETTINGS), 1)
        for number, job in enumerate(world.scenario.jobs):
            world.pool.submit(number, job)
        policy = PEERS[peer](world, 1200)
        policy.cycle()
        policy.cycle()
        assert len(world.live) == expected


def test_the_successor_pauses_for_one_two_and_four_hours():
    jobs = [Job(0, 60, replace(SMALL, asks=Asks.EXHAUSTED_LIMIT))] * 100
    # A third pilot may replace the first before the second has left.
    assert 4 * 2 <= outcome(Scenario(jobs, lasts=12 * 3600), "successor").useless_pilots <= 4 * 3


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario([Job(0, 600, replace(SMALL, asks=Asks.EXHAUSTED_LIMIT))] * 100, lasts=6 * 3600),
        Scenario([Job(0, 600, SMALL)] * 100, faults=[Fault(FaultKind.CRASHING_IMAGE, 0, 7200)]),
    ],
    ids=["jobs that never start", "a broken image"],
)
def test_far_fewer_useless_pilots_than_the_original(scenario):
    ours, original = outcome(scenario), outcome(scenario, "original")
    assert 0 < 6 * ours.wasted_core_hours <= original.wasted_core_hours
    assert ours.completed_jobs == original.completed_jobs
    # The larger first burst may be lost once. Without it, the pilots are also ten times fewer.
    careful = outcome(scenario, settings=SMALL_BURST)
    assert 0 < 10 * careful.useless_pilots <= original.useless_pilots
    assert ours.useless_pilots <= careful.useless_pilots + len(scenario.jobs)


def test_a_shape_that_finds_no_node_does_not_keep_the_quota_from_others():
    document = SETTINGS.model_dump(exclude_unset=True)
    document["backends"] = {"cluster": {"type": "kubernetes", "quota": {"pilots": 3}}}
    settings = validate(document, Path("test"))
    jobs = [Job(0, 60, JobKind("huge", Shape(16, 1024, 1024)))] * 3 + [Job(60, 60, SMALL)]
    world = World(Scenario(jobs, Site(cpus=8)), flavors_of(settings), 1)
    world.give_up_after = 1800
    world.run(SimulatedService(world, settings))
    assert world.pool.completed == {SMALL: 1}


def test_a_seed_decides_the_outcome():
    def run(seed):
        world = World(WORKLOADS["class"].scenario(seed), flavors_of(SETTINGS), seed)
        return world.run(SimulatedService(world, SETTINGS))

    assert run(1) == run(1) != run(2)


def test_the_command_compares_and_plots(tmp_path):
    done = provisioner("-w", "class", "--seeds", 1, "--json", "--plot", tmp_path / "plot.svg")
    document = json.loads(done.stdout)
    rows = {(row["policy"], row["idle_timeout_s"]): row for row in document["results"]}
    assert set(rows) == {("ours", 300)} | {(peer, limit) for peer in PEERS for limit in (300, 1200)}
    assert {(row["workload"], row["completed_jobs"]) for row in rows.values()} == {("class", 100)}
    assert rows["ours", 300]["mean_wait_s"] < rows["original", 1200]["mean_wait_s"] / 2
    assert rows["ours", 300]["wasted_core_hours"] < rows["original", 1200]["wasted_core_hours"] / 2
    assert rows["ours", 300] in document["curve"]
    assert "simulating 1 of" in done.stderr
    assert "keda (model)" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


def test_the_command_uses_the_operators_settings_and_history(tmp_path):
    (tmp_path / "history").write_text(
        "QDate = 1700000000\nRemoteWallClockTime = 1000.0\n\n" * 9 + "QDate = 5"
    )
    (tmp_path / "settings.toml").write_text(
        '[pool]\ncollectors = ["cm"]\njob_filter = "ProjectName isnt undefined"\n'
        '[pilot]\nimage = "x"\nidle_timeout = "7m"\n[backends.a]\ntype = "kubernetes"\nquota = { pilots = 2 }'
    )
    done = provisioner("-c", tmp_path / "settings.toml", "--history", tmp_path / "history")
    workload, policy, limit, wait, *_, pilots, useless, unserved = done.stdout.splitlines()[1].split()
    assert (workload, policy, limit, pilots, useless, unserved) == ("history", "ours", "420", "2", "0", "0")
    assert 16_000 / 9 < int(wait) < 16_000 / 9 + 300
    assert "never ran: 1" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-w", "brust"], "one of burst"),
        (["--history", "/nowhere"], "cannot be read"),
        (["--plot", "x.png"], "ends in .svg"),
        (["--start-up", "5"], "with a unit"),
    ],
)
def test_bad_usage(arguments, message):
    done = provisioner(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_short_jobs_of_an_hour_ago_do_not_hold_back_long_ones():
    short = [Job(0, 5, SMALL)] * 200
    long = [Job(3600, 4 * 3600, replace(SMALL, name="another submitter's"))] * 20
    assert outcome(Scenario(short + long)).p95_wait_s < 300


@pytest.mark.parametrize("seconds", [1, 10])
def test_a_burst_of_jobs_that_end_at_once_gets_few_pilots(seconds):
    scenario = Scenario([Job(0, seconds, SMALL)] * 1000)
    assert outcome(scenario, settings=SMALL_BURST).pilots_started <= 3 * 20
    assert outcome(scenario).pilots_started <= 350


def test_a_burst_of_long_jobs_starts_within_four_negotiation_cycles():
    assert outcome(Scenario([Job(0, 3600, SMALL)] * 500)).p95_wait_s <= 4 * 60


def test_a_match_limit_paces_claims_and_the_planner_starts_no_pilot_in_vain():
    scenario = Scenario([Job(0, 4 * 3600, SMALL)] * 300, match_limit=20)
    world = World(scenario, flavors_of(SETTINGS), 1)
    unaware = SimulatedService(world, SETTINGS)
    unaware.pool.match_limit = None
    before, after = world.run(unaware), outcome(scenario)
    assert after.p95_wait_s >= 14 * 60  # 20 jobs start in each minute
    assert after.mean_wait_s <= before.mean_wait_s
    assert (after.useless_pilots, before.useless_pilots > 100) == (0, True)


def test_jobs_that_never_match_hide_those_behind_them_from_a_match_limit():
    jobs = [Job(0, 60, replace(SMALL, name="arm", asks=Asks.OTHER_ARCH))] * 20 + [Job(1, 600, SMALL)] * 5
    found = outcome(Scenario(jobs, lasts=3600, match_limit=20))
    assert (found.completed_jobs, found.useless_pilots, found.mean_wait_s > 3600) == (5, 0, True)
