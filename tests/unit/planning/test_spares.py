"""Pilots that are kept ready."""

import pytest

from provisioner.config.backends import DAYS
from provisioner.model import (
    Purpose,
    Slot,
)
from scenes import AD, SMALL, Scene


def test_spares_follow_their_weekly_schedule():
    spares = {"count": 30, "days": ["Tue"], "start": "08:00", "end": "01:00", "timezone": "America/New_York"}
    scene = Scene(flavors={"f": {"spares": spares}})
    assert scene.cycle().granted == {}  # 07:00 there
    assert scene.cycle(after=3600).granted == {SMALL: 30}
    assert scene.plan.grants[0].wait == 17 * 3600
    scene.running(30, slot=Slot(AD, SMALL), purpose=Purpose.SPARE)
    scene.jobs(4)
    assert scene.cycle(after=17 * 3600 - 1).reasons == {"pilot_ready": 4}
    assert [grant.pilot.purpose for grant in scene.plan.grants] == ["spare"] * 4
    assert scene.cycle(after=1).granted == {}


@pytest.mark.parametrize(("days", "hours"), [(["Tue"], 12), (["Tue", "Wed", "Fri"], 36), (DAYS, 12 + 7 * 24)])
def test_spares_stay_through_midnight_between_whole_days(days, hours):
    scene = Scene(flavors={"f": {"spares": {"count": 1, "days": list(days)}}})
    assert scene.cycle().plan.grants[0].wait == hours * 3600


def test_an_idle_pilot_is_kept_as_a_spare_before_an_older_queued_one():
    scene = Scene(flavors={"f": {"spares": {"count": 1}}})
    queued = scene.add(1, age=200, purpose=Purpose.SPARE)
    scene.running(1, age=100, slot=Slot(AD, SMALL), purpose=Purpose.SPARE)
    assert (scene.cycle().granted, list(scene.plan.surplus)) == ({}, queued)
