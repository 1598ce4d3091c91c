"""A host whose clock is wrong must not take new pods for old ones."""

import time
from email.utils import formatdate

import pytest

from provisioner.model import Cause, Ending, Group, Pilot, Shape
from provisioner_kubernetes.clock import ClockSkew

PILOT = Pilot("p", Group("b", "f", Shape()), created=10, placed=20, ending=Ending(Cause.STUCK, 30))


def dated(ahead):
    return formatdate(time.time() - ahead, usegmt=True)


@pytest.mark.parametrize("ahead", [3600, -3600])
def test_times_are_moved_to_our_clock_until_it_is_right_again(ahead):
    skew = ClockSkew()
    skew.note(dated(ahead), took=0)
    [pilot] = skew.corrected([PILOT])
    times = (pilot.created, pilot.placed, pilot.ending.at)
    assert times == pytest.approx((10 + ahead, 20 + ahead, 30 + ahead), abs=20)
    assert pilot.started is None
    assert ("ahead of" if ahead > 0 else "behind") in skew.warnings()[0]
    for date, took in [(dated(ahead + 5), 0), (dated(0), 60), ("", 0), ("Mon, 99 Jan 9999999999999 0:0", 0)]:
        skew.note(date, took)
    assert skew.corrected([PILOT]) == [pilot]
    skew.note(dated(2), took=0)
    assert (skew.corrected([PILOT]), skew.warnings()) == ([PILOT], [])
