"""Which pilots count as supply for a job."""

from dataclasses import replace

import pytest

from provisioner.model import (
    Cause,
    FlavorId,
    Purpose,
    Shape,
    Slot,
    State,
    Verdict,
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


def waiting_keys(scene):
    """The classes that get a new pilot."""
    return [grant.pilot.job_class for grant in scene.cycle().plan.grants]


@pytest.mark.parametrize(
    "second",
    [
        {"verdict": Verdict.UNKNOWN, "reason": "trial"},
        {"need": Shape(1, 512, 512)},
    ],
)
def test_a_job_that_is_sure_to_start_or_larger_has_the_first_choice(second):
    scene = Scene()
    scene.add(1)
    scene.jobs(1, key="a", **second)
    scene.jobs(1, key="b")
    assert waiting_keys(scene) == ["a"]


def test_a_paused_class_has_the_last_choice():
    scene = Scene()
    scene.ended(1, Cause.IDLE, age=100, lived=300, jobs_run=0, job_class="a", first_job="1.0")
    scene.add(1)
    scene.jobs(1, key="a")
    scene.jobs(1, key="b")
    assert waiting_keys(scene) == ["a"]


def test_a_job_with_fewer_flavors_has_the_first_choice():
    scene = Scene(flavors={"f": {}, "g": {}})
    scene.add(1)
    scene.jobs(1, key="a")
    scene.jobs(1, key="b")
    scene.change("b", fits={scene.flavor: scene.classes["b"].fits[scene.flavor]})
    assert waiting_keys(scene) == ["a"]


def test_a_job_with_fewer_gpu_models_has_the_first_choice():
    scene = Scene(flavors={"f": {"gpu": [{"name": "T4"}, {"name": "A100"}]}})
    scene.add(1, gpu_models=("A100",))
    scene.jobs(1, key="a")
    scene.jobs(1, key="b", gpu_models=("A100",))
    assert waiting_keys(scene) == ["a"]


@pytest.mark.parametrize(
    ("pilot", "job", "counts"),
    [(("A",), ("A",), True), (("A",), ("A", "B"), True), (("A", "B"), ("A",), False), ((), ("A",), False)],
)
def test_a_pilot_on_its_way_counts_only_if_each_gpu_that_it_may_get_serves(pilot, job, counts):
    scene = Scene()
    scene.add(1, gpu_models=pilot)
    scene.jobs(1, gpu_models=job)
    assert (not scene.cycle().granted) is counts


def test_jobs_take_pilots_of_their_own_shape_before_larger_ones():
    scene, medium = Scene(), Shape(2, 2048, 2048)
    scene.running(1, BIG, slot=Slot(AD, medium, 1, 1))
    scene.running(1, SMALL, slot=Slot(AD, SMALL))
    scene.jobs(2)
    assert [(each.jobs, each.group.shape) for each in scene.cycle().plan.waiting] == [(1, SMALL), (1, BIG)]


def test_several_classes_share_the_free_resources_of_a_pilot():
    scene = Scene()
    scene.running(1, BIG, slot=Slot(AD, Shape(1, 512, 512), 1, 1))
    scene.running(1, BIG, slot=Slot(AD, Shape(5, 8192, 8192), 1, 1))
    scene.jobs(3, Shape(2, 1024, 1024))
    scene.jobs(3, Shape(1, 1024, 1024))
    scene.jobs(3, Shape(1, 512, 512))
    assert scene.cycle().granted == {Shape(2, 1024, 1024): 1, SMALL: 2, Shape(1, 512, 512): 2}


def test_a_pilot_that_one_class_cannot_use_stays_free_for_the_next():
    scene = Scene()
    scene.running(1, slot=Slot(AD, SMALL, dies=scene.now + 60))
    scene.jobs(1, key="a", duration=3600)
    scene.jobs(1, key="b")
    assert waiting_keys(scene) == ["a"]


@pytest.mark.parametrize(
    ("pilot", "counts"), [({}, False), ({"purpose": Purpose.SPARE}, True), ({"inherited": True}, True)]
)
def test_a_large_pilot_on_its_way_is_reserved_for_its_own_shape_if_it_was_told_so(pilot, counts):
    scene = Scene()
    scene.add(1, BIG, **pilot)
    scene.jobs(2)
    assert (not scene.cycle().granted) is counts


def test_a_pilot_of_a_fixed_shape_is_never_reserved():
    scene = Scene(flavors={"f": {"shapes": [{"cpus": 1}, {"cpus": 8}]}})
    scene.add(1, BIG)
    scene.jobs(8)
    assert scene.cycle().granted == {}


@pytest.mark.parametrize(
    ("pilot", "slot"),
    [
        ({"terminating": True}, {}),
        ({}, {"free": Shape(0, 9999, 9999)}),
        ({"flavor": FlavorId("b", "gone")}, {}),
    ],
)
def test_a_pilot_that_is_leaving_full_or_of_a_removed_flavor_is_no_supply(pilot, slot):
    scene = Scene()
    scene.running(1, age=700, slot=replace(Slot(AD, SMALL), **slot), **pilot)
    scene.running(1, slot=Slot(AD, SMALL))
    scene.jobs(2)
    assert scene.cycle().reasons == {"pilot_ready": 1, "pilot_on_its_way": 1}


@pytest.mark.parametrize(("retires_in", "counts"), [(1, True), (0, False)])
def test_a_pilot_counts_until_it_retires(retires_in, counts):
    scene = Scene()
    scene.running(1, slot=Slot(AD, SMALL, retires=scene.now + retires_in))
    scene.jobs(1)
    assert (not scene.cycle().granted) is counts


@pytest.mark.parametrize(
    ("ages", "started", "covered"),
    [([1], 1, 1), ([2], 1, 0), ([-59], 1, 1), ([-60], 1, 0), ([20, 5], 1, 1), ([5, 5], 1, 1), ([5, 5], 0, 2)],
)
def test_only_new_claims_cover_jobs_that_still_show_as_idle(ages, started, covered):
    scene = Scene()
    claims = tuple((scene.now - age, SMALL) for age in ages)
    scene.running(1, slot=Slot(AD, Shape(), len(ages), started, claims=claims))
    scene.jobs(5)
    assert scene.cycle().granted == {SMALL: 5 - covered}


def test_free_pilots_are_used_before_placed_ones_and_those_before_queued_ones():
    scene = Scene()
    queued = scene.add(1, age=30)
    scene.add(1, age=20, state=State.STARTING)
    scene.running(1, age=10, slot=Slot(AD, SMALL))
    scene.jobs(2)
    assert (scene.cycle().reasons, list(scene.plan.surplus)) == (
        {"pilot_ready": 1, "pilot_on_its_way": 1},
        queued,
    )


def test_the_largest_jobs_are_packed_first_and_gpu_models_are_kept_apart():
    block = Shape(4, 8192, 4096)
    scene = Scene(flavors={"f": {"shapes": [{"cpus": 4, "memory": "8Gi"}]}})
    scene.jobs(2, block, "narrow", need=Shape(1, 1, 1))
    scene.jobs(2, block, "wide", need=Shape(3, 1, 1))
    assert waiting_keys(scene) == ["wide", "wide"]
    scene.jobs(2, block, "narrow", need=Shape(1, 1, 1), gpu_models=("A",))
    assert sorted(waiting_keys(scene)) == ["narrow", "wide", "wide"]


def test_a_pilot_of_a_fixed_shape_counts_once_for_all_the_jobs_in_it():
    block, shapes = Shape(4, 8192, 4096), [{"cpus": 4, "memory": "8Gi"}]
    scene = Scene(
        flavors={"f": {"shapes": shapes, "paused": True}, "g": {"shapes": shapes, "quota": {"pilots": 1}}}
    )
    scene.jobs(14, block, need=Shape(1, 1, 1))
    wanted = {group.flavor: row.wanted for group, row in scene.cycle().plan.groups.items()}
    assert (wanted, scene.reasons) == ({"f": 3, "g": 1}, {"pilot_on_its_way": 4, "paused": 10})


def test_jobs_spread_over_pilots_of_several_sizes_are_counted_once():
    scene = Scene()
    for cpus in (2, 3, 4):
        scene.running(1, Shape(cpus, 4096, 4096), slot=Slot(AD, Shape(2, 4096, 4096), 1, 1))
    scene.jobs(5, key="a")
    scene.jobs(2, key="b")
    assert (waiting_keys(scene), scene.reasons["pilot_ready"]) == (["b"], 6)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"need": Shape(2, 2048, 1)}, {"need": Shape(2, 512, 1)}),
        ({"need": Shape(2, 2048, 1)}, {"need": Shape(1, 2048, 1)}),
        ({"duration": 601}, {"duration": 600}),
    ],
)
def test_a_search_that_found_nothing_does_not_hide_a_pilot_from_a_class_that_fits_it(first, second):
    scene = Scene()
    for free, left in ((Shape(2, 512, 9999), 60), (Shape(1, 2048, 9999), 600)):
        scene.running(1, slot=Slot(AD, free, 1, 1, dies=scene.now + left))
    scene.jobs(1, BIG, key="a", **{"need": SMALL} | first)
    scene.jobs(1, BIG, key="b", **{"need": SMALL} | second)
    assert waiting_keys(scene) == ["a"]


@pytest.mark.parametrize("reserve", [False, True])
def test_a_pilot_waits_for_a_job_of_its_own_shape_if_the_fit_says_so(reserve):
    scene = Scene()
    scene.jobs(1, BIG, reserve=reserve)
    assert [grant.reserve for grant in scene.cycle().plan.grants] == [reserve]


@pytest.mark.parametrize(("period", "new_pilots"), [(60, 0), (600, 1)])
def test_a_slow_negotiator_keeps_a_new_pilot_reserved_for_longer(period, new_pilots):
    scene = Scene()
    scene.running(1, BIG, age=200, slot=Slot(AD, BIG))
    scene.jobs(1)
    assert scene.cycle(pool={"negotiation_period": period}).granted.total() == new_pilots


def test_small_jobs_of_two_classes_do_not_share_a_pilot_that_is_sized_for_one_job():
    scene = Scene()
    for key in "ab":
        scene.jobs(1, BIG, key, need=SMALL)
    assert scene.cycle().granted == {BIG: 2}
