"""Which pilots are removed."""

import pytest

from provisioner.model import (
    Cause,
    Group,
    Pilot,
    Shape,
    Slot,
    State,
)
from scenes import AD, BIG, SMALL, Scene


def test_surplus_is_withdrawn_after_several_cycles_unless_demand_is_unknown():
    scene = Scene()
    [old], new = scene.add(1, age=50), scene.add(2)
    scene.running(1, slot=Slot(AD, SMALL, retires=0))
    scene.jobs(1)
    assert [scene.cycle(15).removed("surplus") for _ in range(4)] == [set(), set(), set(), set(new)]
    assert scene.cycle(unread=frozenset("b")).removed("surplus") == set()
    scene.jobs(3)
    assert scene.cycle(queue={"ok": False}).removed("surplus") == set()
    scene.classes.clear()
    assert all(not scene.cycle(complete=False).plan.removals for _ in range(5))
    assert [scene.cycle(15).removed("surplus") for _ in range(4)][-1] == {old, *new}


def test_a_cycle_with_unknown_demand_only_delays_a_withdrawal():
    scene = Scene()
    queued = scene.add(1)
    removed = [scene.cycle(15, complete=complete).removed("surplus") for complete in [True, False] * 4]
    assert removed == [set()] * 6 + [set(queued), set()]


def test_early_cycles_do_not_hasten_a_withdrawal():
    scene = Scene()
    queued = scene.add(1)
    removed = [scene.cycle(3).removed("surplus") for _ in range(13)]
    assert removed == [set()] * 12 + [set(queued)]


def test_only_an_unstarted_pilot_is_removed_as_stuck():
    scene = Scene(withdraw=False)
    stuck = scene.add(1, state=State.STARTING, placed=scene.now, stuck=True)
    scene.add(1, state=State.STARTING, placed=scene.now, started=scene.now)  # never registers
    scene.add(1)
    assert scene.cycle(after=899).plan.removals == ()
    assert {each.pilot.name for each in scene.cycle(after=2).plan.removals} == set(stuck)


def test_ended_pilots_are_cleared_at_a_bounded_rate_keeping_the_latest():
    scene = Scene(scaling={"removals_per_cycle": 10, "keep_failures": 2})
    scene.ended(30, Cause.FAILED, age=100)
    scene.ended(5, Cause.IDLE, age=100, jobs_run=1)
    kept = {*scene.ended(2, Cause.FAILED), *scene.ended(1, Cause.IDLE, jobs_run=1)}
    sizes = []
    while cleared := scene.cycle().removed("ended"):
        sizes.append(len(cleared))
        scene.pilots = {name: pilot for name, pilot in scene.pilots.items() if name not in cleared}
    assert (sizes, set(scene.pilots)) == ([10, 10, 10, 5], kept)
    assert scene.cycle(after=86400).removed("ended") == kept


@pytest.mark.parametrize("withdraw", [True, False])
def test_surplus_is_withdrawn_only_where_the_settings_allow(withdraw):
    scene = Scene(withdraw=withdraw)
    queued = scene.add(1)
    assert [scene.cycle(15).removed("surplus") for _ in range(4)][-1] == set(queued * withdraw)


def test_the_newest_queued_pilots_of_each_size_and_choice_of_gpus_are_the_surplus():
    scene = Scene()
    newest, middle, _ = (scene.add(1, age=age)[0] for age in (1, 2, 3))
    scene.add(1, gpu_models=("A",))
    scene.jobs(1, key="a", gpu_models=("A",))
    scene.jobs(1)
    assert list(scene.cycle().plan.surplus) == [newest, middle]


@pytest.mark.parametrize(
    "pilot", [{"terminating": True}, {"inherited": True}, {"state": State.STARTING}, {"started": 1}]
)
def test_only_our_own_queued_pilots_are_surplus(pilot):
    scene = Scene()
    scene.add(1, **pilot)
    assert scene.cycle().plan.surplus == {}


def test_a_stuck_pilot_is_withdrawn_early_only_if_its_settings_are_older():
    scene = Scene()
    scene.stuck(1)
    older = scene.stuck(1, revision="older")
    assert list(scene.cycle().plan.surplus) == older


def test_a_launch_that_is_not_listed_yet_is_not_removed():
    scene = Scene({"withdraw_after": 1})
    launching = Pilot("new", Group(*scene.flavor, SMALL), created=scene.now)
    assert (scene.cycle(launching=(launching,)).plan.surplus, scene.plan.removals) == ({"new": 1}, ())


def test_each_size_keeps_its_latest_pilot_that_worked_and_that_did_not():
    scene = Scene()
    removed = [
        *scene.ended(1, Cause.IDLE, age=20, jobs_run=0),
        *scene.ended(1, Cause.IDLE, age=20, jobs_run=1),
        *scene.ended(1, Cause.PREEMPTED),
    ]
    scene.ended(1, Cause.PREEMPTED, inherited=True)
    scene.ended(1, Cause.PREEMPTED, terminating=True)
    scene.ended(1, Cause.IDLE, age=10, jobs_run=0)
    scene.ended(1, Cause.LIFETIME, age=10, jobs_run=1)
    scene.ended(1, Cause.IDLE, age=30, jobs_run=1, shape=BIG)
    scene.ended(2, Cause.FAILED, age=30, revision="older")
    assert scene.cycle().removed("ended") == set(removed)


def test_pilots_that_caused_a_pause_are_kept():
    scene = Scene()
    scene.jobs(1)
    scene.ended(3, Cause.IDLE, lived=300, jobs_run=0)
    assert scene.cycle().plan.removals == ()


def test_each_paused_size_keeps_its_own_stuck_pilot():
    scene = Scene()
    scene.running(1, Shape(2, 1024, 1024), age=0)
    for shape in (SMALL, BIG):
        scene.jobs(5, shape)
    removed = [scene.stuck(3, age=age, shape=shape)[:2] for shape, age in ((SMALL, 950), (BIG, 940))]
    assert scene.cycle().removed("stuck") == {*removed[0], *removed[1]}
