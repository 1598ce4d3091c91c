"""How many unclaimed pilots a flavor or a group may have."""

from collections import Counter

import pytest

from provisioner.model import (
    Cause,
    Shape,
)
from scenes import BIG, SMALL, Scene, one_of_many_started


def test_an_unproven_flavor_shares_its_first_burst_but_every_group_may_have_one():
    scene = Scene()
    scene.jobs(100)
    scene.jobs(100, BIG)
    assert scene.cycle().granted == {SMALL: 17, BIG: 3}  # about equal in CPUs
    scene.add(20)
    assert scene.cycle().granted == {BIG: 1}
    assert scene.reasons == {"pilot_on_its_way": 21, "first_burst": 179}


def test_each_busy_pilot_earns_four():
    scene = Scene()
    scene.running(5)
    scene.add(3)
    scene.jobs(1000)
    assert scene.cycle().granted == {SMALL: 20 + 4 * 5 - 3}


@pytest.mark.parametrize(("shape", "extra"), [(SMALL, 600), (BIG, 75), (Shape(2, 1024, 1024, 2), 37)])
def test_a_class_scales_up_fast_once_a_job_has_lasted_ten_seconds_and_no_other_with_it(shape, extra):
    scene = one_of_many_started(shape)
    assert scene.cycle(after=6).reasons == {"pilot_on_its_way": 20, "first_burst": 4980}
    scene.jobs(5000, shape, key="new")
    granted = Counter(grant.pilot.job_class for grant in scene.cycle(after=1).plan.grants)
    assert (granted.total(), granted["new"]) == (20 + 4 + extra, 20 + 4)


@pytest.mark.parametrize(("work_per_pilot", "extra"), [(0, 1200), (1, 1200), (8, 150)])
def test_asking_more_work_of_each_pilot_makes_a_fast_scale_up_smaller(work_per_pilot, extra):
    assert one_of_many_started(work_per_pilot=work_per_pilot).cycle(after=7).granted == {SMALL: 24 + extra}


def test_a_job_must_last_for_a_fast_scale_up_on_a_proven_flavor_too():
    scene = one_of_many_started()
    scene.running(1, BIG)
    assert scene.cycle(after=6).granted == {SMALL: 20 + 4}
    assert scene.cycle(after=1).granted == {SMALL: 20 + 4 + 600}


def test_no_fast_scale_up_for_jobs_that_have_not_moved_or_on_what_went_before_a_restart():
    scene = one_of_many_started()
    scene.jobs(5001)  # another class took the pilot
    assert scene.cycle(after=15).granted == {SMALL: 20 + 4}
    scene.jobs(5000)
    assert scene.cycle(after=15).granted == {SMALL: 20 + 4 + 600}
    scene.restart()
    scene.cycle().jobs(4999)
    assert scene.cycle(after=15).granted == {SMALL: 20 + 4}


def test_no_fast_scale_up_where_pilots_have_left_unclaimed_or_find_no_room():
    scene = one_of_many_started()
    [queued] = scene.add(1, age=301)
    assert scene.cycle(after=1000).granted == {SMALL: 20 + 4 - 1}
    del scene.pilots[queued]
    assert scene.cycle().granted == {SMALL: 20 + 4 + 600}
    scene.ended(1, Cause.IDLE, age=700, lived=300, jobs_run=0)
    scene.running(1)  # which ends the pause
    assert scene.cycle().granted == {SMALL: 20 + 4 * 2}


@pytest.mark.parametrize("proven", [False, True])
@pytest.mark.parametrize("models", [("T4",), ()])
def test_pilots_that_wait_for_a_scarce_gpu_hold_back_no_job_that_another_serves(models, proven):
    scene, shape = Scene(), Shape(1, 1024, 1024, 1)
    scene.ended(proven, Cause.IDLE, jobs_run=1, busy=9000)
    scene.add(20, shape, age=301, gpu_models=("A100",))
    scene.jobs(500, shape, key="scarce", gpu_models=("A100",))
    scene.jobs(10, shape, key="modest", gpu_models=models)
    assert Counter(grant.pilot.job_class for grant in scene.cycle().plan.grants) == {"modest": 10}


def many_sizes(scene, submitter="a", sizes=60):
    for index in range(sizes):
        scene.jobs(1, Shape(1, 1024, 1024 * (1 + index)), f"{submitter}{index}", submitter)


@pytest.mark.parametrize(("first_burst", "pilots"), [(20, 30), (3, 5), (1, 2)])
def test_first_burst_bounds_a_queue_of_many_sizes(first_burst, pilots):
    scene = Scene({"first_burst": first_burst})
    many_sizes(scene)
    for _ in range(3):
        scene.cycle(after=15).launch()
    assert (len(scene.pilots), scene.reasons) == (
        pilots,
        {"pilot_on_its_way": pilots, "first_burst": 60 - pilots},
    )


def test_each_new_submitter_gets_one_more_pilot_up_to_twice_first_burst():
    scene = Scene({"first_burst": 4})
    many_sizes(scene)
    scene.cycle().launch()
    scene.jobs(9, BIG, submitter="b")
    scene.jobs(9, Shape(2, 1024, 1024), submitter="b")
    assert scene.cycle().granted_to == {"b": 1}
    scene.launch()
    for cpus, submitter in enumerate("cde", 3):
        scene.jobs(9, Shape(cpus, 1024, 1024), submitter=submitter)
    scene.cycle().launch()
    assert (len(scene.pilots), scene.cycle().granted) == (8, {})


def test_sizes_that_find_no_room_make_way_for_one_that_has_had_no_pilot():
    scene = Scene({"first_burst": 2})
    many_sizes(scene, sizes=4)
    scene.cycle().launch()
    assert scene.cycle(after=300).plan.surplus == {}
    for _ in range(5):
        scene.cycle(after=15).remove()
    assert scene.granted == {SMALL: 1}
