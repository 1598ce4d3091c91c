"""Run times, and the limit on pilots for short jobs."""

from dataclasses import replace

import pytest

from provisioner.model import (
    Cause,
    Fit,
    Shape,
    Slot,
    SlotAd,
    Verdict,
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


def short(jobs=720, ended=50, seconds=10, **fields):
    """So many jobs have ended after so many seconds, and 720 s of work are worth a pilot."""
    scene = Scene(**fields)
    scene.ended(1, Cause.IDLE, jobs_run=ended, busy=ended * seconds, job_class="")
    scene.jobs(jobs + 1)
    scene.now -= 0.001
    scene.cycle().jobs(jobs)
    scene.now += 0.001
    return scene


@pytest.mark.parametrize(("jobs", "pilots"), [(1, 1), (71, 1), (73, 2), (719, 10)])
def test_short_jobs_get_a_pilot_for_each_twelve_minutes_of_work(jobs, pilots):
    scene = short(jobs, flavors={"f": {}, "g": {}}).cycle()
    waiting = [(jobs - pilots, "f", "short_jobs", "jobs take about 10 s")] * (jobs > pilots)
    assert scene.rows == [(pilots, "f", "pilot_on_its_way", ""), *waiting]


@pytest.mark.parametrize(("ended", "pilots"), [(4, 20 - 3), (6, 10 - 3)])
def test_a_few_short_jobs_do_not_lower_the_first_burst(ended, pilots):
    scene = short(719, ended)
    scene.add(3)
    assert scene.cycle().granted == {SMALL: pilots}


@pytest.mark.parametrize(
    ("slot", "pilots"),
    [
        ({}, 6),
        ({"ad": SlotAd("refuses", {}, frozenset())}, 10),
        ({"dies": 600}, 10),
        ({"dies": 601}, 6),
        ({"retires": 0}, 10),
    ],
)
def test_running_jobs_count_if_their_pilots_can_take_the_short_jobs_next(slot, pilots):
    scene = short(700)
    scene.jobs(700, duration=600, refused_by=frozenset({"refuses"}))
    slot = {key: scene.now + value if key != "ad" else value for key, value in slot.items()}
    scene.running(2, slot=replace(Slot(AD, Shape(), 2, 2), **slot))
    assert scene.cycle().granted == {SMALL: pilots}


def test_jobs_that_have_a_pilot_count_as_work():
    scene = short(217)
    scene.add(1)
    scene.running(1, slot=Slot(AD, SMALL))
    assert scene.cycle().granted == {SMALL: 4 - 2}


def test_short_jobs_in_large_pilots_get_fewer_pilots():
    scene = short(1150)
    scene.change(fits={scene.flavor: Fit(Verdict.YES, need=Shape(0, 256, 256), shape=SMALL)})
    assert scene.cycle().granted == {SMALL: 5}  # for 16 jobs at once, 4 in each


def test_short_jobs_ask_the_next_flavor_if_their_pilots_find_no_room():
    scene = short(71, flavors={"f": {}, "g": {}})
    scene.add(1, age=301)
    assert scene.cycle().granted_on == {"f": 1, "g": 20}
