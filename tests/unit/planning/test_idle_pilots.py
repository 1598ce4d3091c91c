"""Jobs that do not start on an idle pilot get no further pilots."""

from dataclasses import replace

import pytest

from provisioner.model import Cause, Slot, Verdict
from scenes import AD, BIG, SMALL, Scene


def beside_an_idle_pilot(slot=None, **fit):
    scene = Scene()
    scene.running(1, slot=Slot(AD, SMALL, jobs_started=1, **(slot or {})))
    scene.jobs(3, **fit)
    return scene.cycle()


@pytest.mark.parametrize(("period", "time"), [(5, 120), (60, 120), (100, 200)])
def test_they_get_two_negotiation_cycles_and_at_least_two_minutes(period, time):
    scene, pool = beside_an_idle_pilot(), {"negotiation_period": period}
    assert scene.cycle(after=time, pool=pool).granted == {SMALL: 2}
    assert scene.cycle(after=1, pool=pool).granted == {}
    assert scene.reasons == {"pilot_ready": 1, "pilots_unclaimed": 2}


def test_the_time_starts_again_when_a_job_starts_or_the_pilot_has_had_one():
    scene = beside_an_idle_pilot()
    scene.jobs(2)
    scene.cycle(after=100)
    assert scene.cycle(after=100).granted == {SMALL: 1}
    scene.slots = {name: replace(slot, changed=scene.now) for name, slot in scene.slots.items()}
    assert scene.cycle(after=120).granted == {SMALL: 1}
    assert scene.cycle(after=1).granted == {}


def test_other_jobs_are_served():
    scene = beside_an_idle_pilot().cycle(after=121)
    scene.jobs(2, key="new")
    scene.jobs(2, BIG)
    assert {grant.pilot.job_class for grant in scene.cycle().plan.grants} == {"new", str(BIG)}


@pytest.mark.parametrize(
    ("slot", "fit"),
    [
        ({}, {"refused_by": frozenset([AD.id])}),
        ({"names": ("host",)}, {"avoids": frozenset(["host"])}),
        ({"dies": Scene().now + 1000}, {"duration": 900}),
        ({}, {"verdict": Verdict.UNKNOWN}),
    ],
)
def test_a_pilot_that_does_not_fit_shows_nothing(slot, fit):
    assert "pilots_unclaimed" not in beside_an_idle_pilot(slot, **fit).cycle(after=121).reasons


def test_an_old_reading_of_the_queue_shows_nothing():
    scene = beside_an_idle_pilot()
    assert scene.cycle(after=121, queue={"read_at": scene.now + 120}).granted == {SMALL: 2}


def test_the_idle_pilot_takes_the_place_of_a_probe():
    scene = beside_an_idle_pilot().cycle(after=600)
    scene.ended(3, Cause.IDLE, lived=300, jobs_run=0)
    assert scene.cycle().cycle(after=61).granted == {}
    scene.pilots = {name: pilot for name, pilot in scene.pilots.items() if pilot.ending}
    assert scene.cycle().granted == {SMALL: 1}


def test_the_reason_names_the_pilot_and_needs_a_collector_that_answers():
    scene = beside_an_idle_pilot().cycle(after=121)
    assert scene.details("pilots_unclaimed") == ["pilot p000 is idle"]
    assert "pilots_unclaimed" not in scene.cycle(pool={"ok": False}).reasons
