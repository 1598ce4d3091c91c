"""Pauses over hours of cycles."""

from collections import Counter
from dataclasses import replace

import pytest

from provisioner.model import (
    Cause,
    Ending,
    Purpose,
    Slot,
    State,
)
from scenes import AD, SMALL, Scene


def test_many_classes_that_never_start_cost_no_more_than_one_and_recover_each_by_itself():
    scene = Scene()
    for index in range(40):
        scene.jobs(5, key=f"class {index}")
    launches = 0
    for _ in range(180):
        for name, pilot in list(scene.pilots.items()):
            if not pilot.ending and scene.now - pilot.started >= 300:
                ending = Ending(Cause.IDLE, scene.now, "", 0)
                scene.pilots[name] = replace(pilot, state=State.ENDED, ending=ending)
        for grant in scene.cycle(after=60).plan.grants:
            scene.running(
                1, age=0, slot=Slot(AD, SMALL), job_class=grant.pilot.job_class, purpose=grant.pilot.purpose
            )
            launches += 1
    assert 20 < launches <= 30

    scene.pilots = {name: pilot for name, pilot in scene.pilots.items() if pilot.ending}
    failed = {failure.pilot.job_class for failure in scene.evidence.failures.by_pilot.values()}
    probed, repaired = sorted(failed)[:2]
    scene.running(1, age=-1, job_class=probed, purpose=Purpose.PROBE)
    scene.jobs(4, key=repaired)
    granted = Counter(
        grant.pilot.job_class for grant in scene.cycle(after=2).plan.grants if grant.pilot.purpose == "demand"
    )
    assert granted == {repaired: 4}


@pytest.mark.parametrize("quota", [2, 3, 100])
@pytest.mark.parametrize("restart_every", [1, 7])
@pytest.mark.parametrize("start_timeout", ["20s", "15m"])
def test_a_pause_for_stuck_pilots_survives_restarts(quota, restart_every, start_timeout):
    scene = Scene(quota={"pilots": quota}, start_timeout=start_timeout)
    scene.jobs(500)
    scene.stuck(3)
    purposes = []
    for cycle in range(1, 130):
        purposes += [grant.pilot.purpose for grant in scene.cycle(after=15).plan.grants]
        assert scene.reasons.keys() <= {"pilots_failing", "pilot_on_its_way"}
        scene.remove()
        scene.launch(state=State.STARTING, placed=scene.now, stuck=True)
        if cycle % restart_every == 0:
            scene.restart()
    assert set(purposes) == {"probe"} and 2 <= len(purposes) <= 130 * 15 / 120 + 1
