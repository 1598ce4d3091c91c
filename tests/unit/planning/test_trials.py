"""Pilots for jobs that may not match."""

import pytest

from provisioner.model import (
    Cause,
    Purpose,
    Slot,
    Verdict,
)
from scenes import AD, SMALL, Scene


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
