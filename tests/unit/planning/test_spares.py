"""Pilots that are kept ready."""

import pytest

from provisioner.config.backends import DAYS
from provisioner.model import (
    Cause,
    Purpose,
    Slot,
)
from scenes import AD, BIG, SMALL, Scene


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


def spares(entry, **flavor):
    return Scene(flavors={"f": {"spares": entry, **flavor}})


@pytest.mark.parametrize(("after", "hours"), [(-1, None), (0, 2), (7199, 1 / 3600), (7200, None)])
def test_spares_are_kept_from_their_start_until_their_end(after, hours):
    scene = spares({"count": 1, "start": "12:00", "end": "14:00"})
    assert [grant.wait / 3600 for grant in scene.cycle(after).plan.grants] == [hours] * bool(hours)


def test_spares_that_began_yesterday_go_by_yesterdays_weekday():
    scene = spares({"count": 1, "days": ["Mon"], "start": "22:00", "end": "13:00"})
    assert [grant.wait for grant in scene.cycle().plan.grants] == [3600]


def test_of_overlapping_entries_the_largest_applies():
    assert spares([{"count": 2}, {"count": 5}, {"count": 3}]).cycle().granted == {SMALL: 5}


@pytest.mark.parametrize(
    ("shape", "flavor", "cpus", "gpus"),
    [
        ({"cpus": 7}, {}, 8, 0),
        ({"cpus": 7}, {"max": {"cpus": 3}}, 3, 0),
        ({"cpus": 3}, {"shapes": [{"cpus": 2}, {"cpus": 4}, {"cpus": 8}]}, 4, 0),
        ({"cpus": 9}, {"shapes": [{"cpus": 2}, {"cpus": 4}]}, 2, 0),
        ({"cpus": 2}, {"gpu": "nvidia.com/gpu"}, 2, 1),
        (None, {"gpu": "nvidia.com/gpu", "max": {"gpus": 4}}, 1, 1),
    ],
)
def test_a_spare_has_a_shape_that_jobs_get_too(shape, flavor, cpus, gpus):
    [granted] = spares({"count": 1} | ({"shape": shape} if shape else {}), **flavor).cycle().granted
    assert (granted.cpus, granted.gpus) == (cpus, gpus)


def test_busy_pilots_and_those_of_another_size_are_no_spares():
    scene = spares({"count": 3})
    scene.running(1, slot=Slot(AD, SMALL, 1, 1))
    scene.running(1, BIG, slot=Slot(AD, BIG))
    scene.add(1, purpose=Purpose.SPARE)
    assert (scene.cycle().granted, scene.wanted, scene.plan.surplus) == ({SMALL: 2}, 2, {})


def test_spares_obey_quotas_and_pauses():
    scene = spares({"count": 3}, quota={"pilots": 2})
    assert (scene.cycle().granted, scene.wanted) == ({SMALL: 2}, 3)
    scene.ended(3, Cause.FAILED)
    assert scene.cycle().granted == {}
    assert [grant.pilot.purpose for grant in scene.cycle(after=60).plan.grants] == ["probe"]


def test_the_day_is_that_of_the_time_zone():
    entry = {"count": 1, "days": ["Wed"], "start": "00:30", "end": "02:00", "timezone": "Pacific/Auckland"}
    assert [grant.wait for grant in spares(entry).cycle().plan.grants] == [3600]
