"""Which pilots count as supply for a job."""

from dataclasses import replace

import pytest

from provisioner.model import (
    Shape,
    Slot,
    State,
)
from scenes import AD, BIG, SMALL, Scene


def test_a_pilot_that_the_job_avoids_by_name_is_supply_only_for_other_jobs():
    scene = Scene()
    scene.running(1, slot=Slot(AD, SMALL, jobs_started=1, names=("p1", "p1.org")))
    scene.jobs(1, avoids=frozenset({"p1.org"}))
    assert scene.cycle().granted == {SMALL: 1}
    scene.jobs(1, avoids=frozenset({"p2.org"}))
    assert scene.cycle().reasons == {"pilot_ready": 1}


def test_a_larger_pilot_is_no_supply_for_a_job_with_an_upper_bound():
    scene = Scene()
    scene.running(1, BIG, slot=Slot(AD, BIG.minus(SMALL), 1, 1))
    scene.jobs(1)
    assert scene.cycle().reasons == {"pilot_ready": 1}
    scene.jobs(1, exact=True)
    assert scene.cycle().granted == {SMALL: 1}
    scene.running(1, slot=Slot(AD, SMALL))
    assert scene.cycle().reasons == {"pilot_ready": 1}


def test_a_pilot_that_falls_empty_waits_a_little_for_its_own_shape():
    scene = Scene()
    [name] = scene.running(1, BIG, slot=Slot(AD, BIG, jobs_started=1, changed=scene.now - 119))
    scene.jobs(7)
    assert scene.cycle().granted == {SMALL: 7}
    assert scene.cycle(after=2).reasons == {"pilot_ready": 7}
    scene.slots[name] = Slot(AD, BIG.minus(SMALL), 1, 2, changed=scene.now)
    assert scene.cycle().reasons == {"pilot_ready": 7}


def test_a_new_pilot_waits_for_its_own_shape_for_half_its_idle_limit():
    scene = Scene()
    scene.running(1, BIG, age=149, slot=Slot(AD, BIG))
    scene.jobs(10)
    assert scene.cycle().granted == {SMALL: 10}
    assert scene.cycle(after=2).reasons == {"pilot_ready": 8, "pilot_on_its_way": 2}


def test_a_slot_ad_without_a_pilot_or_that_refuses_the_job_is_no_supply():
    scene = Scene()
    scene.slots["gone"] = Slot(AD, SMALL)
    scene.running(1, slot=Slot(AD, SMALL))
    scene.jobs(2, refused_by=frozenset({AD.id}))
    assert scene.cycle().granted == {SMALL: 2}


def test_a_job_that_started_after_its_schedd_was_read_gets_no_second_pilot():
    scene = Scene()
    scene.running(1, slot=Slot(AD, Shape(), 1, 1, claims=((scene.now, SMALL),)))
    scene.jobs(1)
    assert scene.cycle().granted == {}
    assert scene.cycle(after=15).granted == {SMALL: 1}


def test_nor_does_a_job_that_is_slow_to_start_on_its_claim():
    scene = Scene()
    scene.running(1, slot=Slot(AD, Shape(), 1, 0, claims=((scene.now, SMALL),)))
    scene.jobs(1)
    assert scene.cycle(after=14).granted == {}
    assert scene.cycle(after=1).granted == {SMALL: 1}


def test_classes_share_fixed_shapes():
    block = Shape(16, 32768, 4096)
    scene = Scene(flavors={"f": {"shapes": [{"cpus": 16, "memory": "32Gi"}]}})
    scene.jobs(3, block, "wide", need=Shape(10, 1024, 1))
    scene.jobs(20, block, "narrow", need=Shape(1, 1024, 1))
    assert scene.cycle().granted == {block: 4}
    scene.classes["narrow"] = replace(scene.classes["narrow"], count=18)
    assert scene.cycle().granted == {block: 3}


def test_a_pilot_that_left_unclaimed_is_not_replaced_before_its_record_is_due():
    scene = Scene()
    scene.running(1, slot=Slot(AD, SMALL))
    scene.jobs(1)
    scene.cycle().slots.clear()
    assert scene.cycle(after=15).granted == {}
    assert scene.cycle(after=30).granted == {SMALL: 1}


def test_claims_from_before_a_class_was_read_are_no_supply_for_it():
    scene = Scene()
    scene.running(1, slot=Slot(AD, Shape(), 1, 1, claims=((scene.now - 30, SMALL),)))
    scene.jobs(1)
    assert scene.cycle(queue={"read_at": scene.now - 60}).granted == {}
    scene.classes[str(SMALL)] = replace(scene.classes[str(SMALL)], read_at=scene.now)
    assert scene.cycle(queue={"read_at": scene.now - 60}).granted == {SMALL: 1}


@pytest.mark.parametrize(("time_left", "granted"), [(3600, {}), (3599, {SMALL: 1})])
def test_a_pilot_counts_only_for_a_job_that_ends_in_its_time(time_left, granted):
    scene = Scene()
    scene.running(1, slot=Slot(AD, SMALL, dies=scene.now + time_left))
    scene.jobs(1, duration=3600)
    assert scene.cycle().granted == granted


@pytest.mark.parametrize(
    ("backend", "pilot", "replaced"),
    [
        ({}, {"revision": "older"}, True),
        ({}, {"revision": ""}, False),
        ({}, {"revision": "older", "inherited": True}, False),
        ({}, {"revision": "older", "state": State.STARTING}, False),
        ({"withdraw": False}, {"revision": "older"}, False),
    ],
)
def test_a_queued_pilot_with_older_settings_is_replaced_if_it_may_be_withdrawn(backend, pilot, replaced):
    scene = Scene(**backend)
    scene.add(1, **pilot)
    scene.jobs(1)
    assert (len(scene.cycle().plan.grants), len(scene.plan.surplus)) == (replaced, replaced)
