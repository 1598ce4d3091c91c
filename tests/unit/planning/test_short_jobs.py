"""Run times, and the limit on pilots for short jobs."""

from provisioner.model import (
    Cause,
    Shape,
    Slot,
)
from scenes import AD, SMALL, Scene, one_of_many_started


def test_jobs_that_have_just_begun_do_not_hide_a_short_one_until_they_have_lasted():
    scene = one_of_many_started()
    [first] = scene.cycle().slots
    scene.slots[first] = Slot(AD, Shape(), 1, 2)
    assert scene.cycle(after=1).granted == {SMALL: 28 - 1}  # for 5,001 jobs of 4 s
    names = scene.running(600, age=0, slot=Slot(AD, SMALL))
    scene.cycle().slots |= dict.fromkeys(names, Slot(AD, Shape(), 1, 1))
    scene.cycle()
    assert scene.cycle(after=59).granted == {SMALL: 20}  # one job could be a fluke
    assert scene.cycle(after=1).granted == {SMALL: 20 + 4 * 601 + 600}


def test_a_job_that_is_counted_later_than_its_claim_has_not_ended():
    scene = Scene()
    [name] = scene.running(1, slot=Slot(AD, SMALL))
    for started in (0, 0, 1):
        scene.cycle(after=1).slots[name] = Slot(AD, Shape(), 1, started)
    assert [work.jobs for work in scene.cycle(after=1).evidence.run_times.by_group.values()] == [0]


def test_short_jobs_get_fewer_pilots_until_they_turn_out_long():
    scene = Scene(scaling={"work_per_pilot": 2, "first_burst": 1000})
    scene.ended(1, Cause.IDLE, jobs_run=50, busy=50 * 35)
    scene.jobs(201)
    assert scene.cycle().granted == {SMALL: 201}  # those run times may be another workload's
    scene.jobs(200)
    assert scene.cycle(after=1).granted == {SMALL: 10}  # 200 jobs of 35 s, for twice an overhead of 360 s
    scene.running(11)
    assert scene.cycle().reasons == {"short_jobs": 200}
    scene.jobs(1, key="somebody else's")
    assert scene.cycle().reasons == {"short_jobs": 200, "pilot_on_its_way": 1}
    assert scene.cycle(after=3600).granted == {SMALL: 201}
