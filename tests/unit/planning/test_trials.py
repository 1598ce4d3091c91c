"""Pilots for jobs that may not match."""

from collections import Counter

import pytest

from provisioner.model import (
    Cause,
    Purpose,
    Shape,
    Slot,
    Verdict,
)
from scenes import AD, BIG, SMALL, Scene


def test_a_trial_whose_ad_is_yet_to_be_fitted_earns_no_other():
    scene = Scene()
    scene.running(2, age=1, slot=Slot(AD, SMALL), purpose=Purpose.TRIAL)
    scene.jobs(10, verdict=Verdict.UNKNOWN, reason="trial")
    assert scene.cycle().granted == {}


def test_a_learned_no_is_tried_again_once_the_flavor_has_long_had_no_new_pilot():
    scene = Scene()
    scene.ended(1, Cause.IDLE, jobs_run=0)
    scene.jobs(9, verdict=Verdict.NO, reason="no_match", learned=True)
    assert scene.cycle(after=3599).reasons == {"no_match": 9}
    assert scene.cycle(after=1).reasons == {"trial": 1, "no_match": 8}


@pytest.mark.parametrize("quota", [0, 50])
def test_only_the_trial_is_wanted_for_a_learned_no(quota):
    scene = Scene(quota={"pilots": quota})
    for key in "abc":
        scene.jobs(1000, key=key, verdict=Verdict.NO, reason="no_match", learned=True)
    assert (scene.cycle().wanted, len(scene.plan.grants)) == (1, min(1, quota))


UNKNOWN = {"verdict": Verdict.UNKNOWN, "reason": "trial"}
LEARNED = {"verdict": Verdict.NO, "reason": "no_match", "detail": "HasX", "learned": True}


def test_an_unknown_verdict_gets_two_trials_and_each_class_is_told_its_own_clause():
    scene = Scene(flavors={"f": {}, "g": {}})
    for key in "XY":
        scene.jobs(5, key=key, detail=f"Has{key}", **UNKNOWN)
    for purposes in (["trial"] * 2, []):
        assert [grant.pilot.purpose for grant in scene.cycle().plan.grants] == purposes
        assert scene.rows == [(5, "f", "trial", "HasX"), (5, "f", "trial", "HasY")]
        assert [row.why for row in scene.plan.groups.values()] == [("trial", "HasX")]
        scene.launch()


def test_trials_are_counted_for_each_size_and_choice_of_gpus():
    scene = Scene()
    scene.add(1, gpu_models=("A",))
    scene.running(1, age=0, slot=Slot(AD, SMALL), gpu_models=("B",))  # it was not started as a trial
    scene.jobs(9, key="a", gpu_models=("A",), **UNKNOWN)
    scene.jobs(9, key="b", gpu_models=("B",), **UNKNOWN)
    scene.jobs(9, BIG, key="big", gpu_models=("B",), **UNKNOWN)
    scene.jobs(3, key="sure", gpu_models=("C",), refused_by=frozenset({AD.id}))
    granted = Counter(grant.pilot.job_class for grant in scene.cycle().plan.grants)
    assert granted == {"a": 1, "b": 2, "big": 2, "sure": 3}


def test_jobs_try_the_next_flavor_when_their_trials_find_no_room():
    scene = Scene(flavors={"f": {}, "g": {}})
    scene.add(2, age=301, purpose=Purpose.TRIAL)
    scene.jobs(9, **UNKNOWN)
    assert scene.cycle().granted_on == {"g": 2}


def test_one_trial_on_each_flavor_tests_all_learned_verdicts_and_other_jobs_go_on():
    scene = Scene(flavors={"f": {}, "g": {}})
    for key, shape in {"a": SMALL, "b": SMALL, "c": BIG}.items():
        scene.jobs(3, shape, key, **LEARNED)
    scene.jobs(3, Shape(1, 512, 512), "sure")
    grants = Counter((grant.pilot.group.flavor, grant.pilot.purpose) for grant in scene.cycle().plan.grants)
    assert (grants, scene.wanted) == ({("f", "trial"): 1, ("g", "trial"): 1, ("f", "demand"): 3}, 5)
    assert set(scene.details("trial")) == {"HasX"}


@pytest.mark.parametrize(
    ("pilot", "rows", "trials"),
    [
        ({"purpose": Purpose.TRIAL}, [(1, "default", "trial", "HasX")], 0),
        ({}, [], 0),
        ({"slot": Slot(AD, SMALL)}, [(1, "default", "trial", "HasX")], 1),
    ],
)
def test_a_learned_no_is_not_tried_again_while_a_pilot_is_on_its_way(pilot, rows, trials):
    scene = Scene({"spill_after": "9h"})
    (scene.running if "slot" in pilot else scene.add)(1, age=3600, **pilot)
    scene.jobs(3, **LEARNED)
    assert scene.cycle().rows == [*rows, (3 - len(rows), None, "no_match", "HasX on every flavor")]
    assert len(scene.plan.grants) == trials
