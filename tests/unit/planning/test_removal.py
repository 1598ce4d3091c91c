"""Which pilots are removed."""

import pytest

from provisioner.model import (
    Cause,
    Slot,
    State,
)
from scenes import AD, SMALL, Scene


def test_surplus_is_withdrawn_after_several_cycles_unless_demand_is_unknown():
    scene = Scene()
    [old], new = scene.add(1, age=50), scene.add(2)
    scene.running(1, slot=Slot(AD, SMALL, retires=0))
    scene.jobs(1)
    assert [scene.cycle().removed("surplus") for _ in range(4)] == [set(), set(), set(), set(new)]
    assert scene.cycle(unread=frozenset("b")).removed("surplus") == set()
    scene.jobs(3)
    assert scene.cycle(queue={"ok": False}).removed("surplus") == set()
    scene.classes.clear()
    assert all(not scene.cycle(complete=False).plan.removals for _ in range(5))
    assert [scene.cycle().removed("surplus") for _ in range(4)][-1] == {old, *new}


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
    assert [scene.cycle().removed("surplus") for _ in range(4)][-1] == set(queued * withdraw)
