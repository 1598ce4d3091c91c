"""Quotas, and the order in which they are shared."""

import pytest

from provisioner.model import (
    Cause,
    Ceiling,
    FlavorId,
    Group,
    LaunchResult,
    Pilot,
    Shape,
)
from provisioner.reasons import Why
from scenes import BIG, SMALL, Scene


def test_quotas_count_terminating_unanswered_and_orphaned_pilots():
    scene = Scene(quota={"pilots": 5})
    scene.add(1, terminating=True)
    scene.add(1, flavor=FlavorId("b", "since-removed"))
    scene.ended(3, Cause.IDLE, jobs_run=1)
    scene.jobs(50)
    unanswered = Pilot("unanswered", Group(*scene.flavor, BIG), created=scene.now)
    assert scene.cycle(launching=(unanswered,)).granted == {SMALL: 2}


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"quota": {"cpus": 31}}, "quota.cpus"),
        ({"quota": {"memory": "24Gi"}}, "quota.memory"),
        ({"quota": {"pilots_per_group": 3, "gpus": 0}}, "quota.pilots_per_group"),
        ({"flavors": {"f": {"quota": {"pilots": 3}}}, "quota": {"pilots": 4}}, "quota.pilots"),
    ],
)
def test_each_quota_has_its_reason(limits, reason):
    scene = Scene(**limits)
    scene.jobs(10, BIG)
    assert scene.cycle().reasons == {"pilot_on_its_way": 3, reason: 7}


def test_a_backends_ceiling_and_refusal_are_reasons():
    scene = Scene()
    scene.jobs(10)
    scene.ceilings = (Ceiling("no_addresses", pilots=4),)
    assert scene.cycle().reasons == {"pilot_on_its_way": 4, "no_addresses": 6}
    refusal = LaunchResult(Group(*scene.flavor, SMALL), scene.now, Why("no_capacity"), retry_after=10)
    assert scene.cycle(launch_results=(refusal,)).reasons == {"no_capacity": 10}
    assert scene.cycle(after=10).granted == {SMALL: 1}


def test_freed_quota_is_held_for_a_large_shape_unless_it_can_never_fit():
    scene = Scene(quota={"cpus": 10})
    running = scene.running(7)
    scene.jobs(100)
    scene.jobs(1, BIG)
    assert scene.cycle().granted == {}
    for name in running[:5]:
        del scene.pilots[name]
    assert scene.cycle().granted == {BIG: 1}
    del scene.classes[str(BIG)]
    scene.jobs(1, Shape(12, 1024, 1024))
    assert scene.cycle().granted == {SMALL: 8}


def test_a_job_that_several_flavors_refuse_is_wanted_once():
    scene = Scene(flavors={"f": {}, "g": {}, "h": {}}, quota={"pilots": 4})
    scene.jobs(100)
    assert (scene.cycle().wanted, len(scene.plan.grants)) == (100, 4)


def test_a_job_that_the_next_flavor_takes_is_wanted_there():
    scene = Scene(
        flavors={"f": {"quota": {"pilots": 3}}, "g": {"quota": {"pilots": 2}}, "h": {"paused": True}}
    )
    scene.jobs(7)
    rows = {group.flavor: row for group, row in scene.cycle().plan.groups.items()}
    assert rows == {"f": (5, 3, ("quota.pilots", "flavor b/f may have 3")), "g": (2, 2, None)}


@pytest.mark.parametrize(("busy", "stuck"), [(0, 10), (0, 2), (0, 1), (1, 1), (50, 3)])
@pytest.mark.parametrize("quota", ["pilots", "cpus", "pilots_per_group"])
def test_a_broken_image_is_named_when_its_pilots_hold_the_quota(quota, busy, stuck):
    scene = Scene(quota={quota: busy + stuck})
    scene.running(busy)
    newest = scene.stuck(stuck - 1, age=10), scene.stuck(1)
    scene.jobs(30)
    for after in (0, 61, 300):
        assert scene.cycle(after).reasons == {"pilots_failing": 30}
        assert scene.details("pilots_failing")[0].startswith(f"pilot {newest[1][0]}: ErrImagePull")


def test_a_few_stuck_pilots_among_many_are_named_beside_the_quota():
    scene = Scene(quota={"pilots": 5})
    scene.running(3)
    scene.stuck(2)
    scene.jobs(30)
    detail = "backend b may have 5; a part is held by pilot p004: ErrImagePull"
    assert scene.cycle().details("quota.pilots") == [detail]


def test_stuck_pilots_outside_a_quota_are_not_blamed_for_it():
    scene = Scene(flavors={"f": {"quota": {"pilots": 0}}, "g": {"paused": True}})
    scene.stuck(2, flavor=FlavorId("b", "g"))
    scene.jobs(30)
    assert scene.cycle().details("quota.pilots") == ["flavor b/f may have 0"]


@pytest.mark.parametrize(
    ("limits", "detail"),
    [
        ({"quota": {"memory": "2Gi"}}, "backend b may have 2048 MiB"),
        ({"quota": {"pilots_per_group": 2}}, "at most 2 pilots of one size"),
        (
            {"quota": {"pilots_per_group": 9}, "flavors": {"f": {"quota": {"pilots_per_group": 2}}}},
            "at most 2 pilots of one size",
        ),
        ({"quota": {"cpus": 2}, "flavors": {"f": {"quota": {"cpus": 2}}}}, "flavor b/f may have 2"),
    ],
)
def test_the_narrowest_quota_that_is_full_is_named(limits, detail):
    scene = Scene(**limits)
    scene.add(1)
    scene.jobs(5)
    assert [(jobs, why) for jobs, _, _, why in scene.cycle().rows] == [(2, ""), (3, detail)]


def test_each_ceiling_counts_the_flavors_that_share_it():
    scene = Scene(flavors={"f": {}, "g": {}, "h": {}}, others={"c": {"paused": True}})
    scene.ceilings = (
        Ceiling("addresses", "subnet", frozenset("fg"), cpus=5),
        Ceiling("all", "", cpus=9),
        Ceiling("more", "", cpus=99),
    )
    scene.running(2, flavor=FlavorId("b", "g"))
    scene.running(1, flavor=FlavorId("b", "h"))
    scene.running(7, flavor=FlavorId("c", "default"))
    scene.jobs(20)
    assert (scene.cycle().granted_on, scene.rows[-1]) == ({"f": 3, "h": 3}, (14, "f", "addresses", "subnet"))


def test_a_quota_of_gpus_does_not_stop_a_pilot_without_one():
    scene = Scene(quota={"gpus": 1})
    scene.running(2, Shape(1, 1024, 1024, 1))
    scene.jobs(2)
    assert scene.cycle().granted == {SMALL: 2}


def test_a_quota_is_not_kept_for_a_pilot_that_the_ramp_stops_too():
    scene = Scene({"first_burst": 1}, quota={"cpus": 30})
    scene.running(4, Shape(5, 1024, 1024))
    scene.add(1, BIG)
    scene.jobs(2, BIG)
    scene.jobs(9, Shape(5, 1024, 1024), need=SMALL)
    scene.running(1)
    scene.jobs(1)
    assert scene.cycle().granted == {SMALL: 1}


@pytest.mark.parametrize(
    ("quota", "order"), [({"cpus": 999}, [1, 1, 1, 2, 1]), ({"pilots": 99}, [8, 8, 1, 2, 8])]
)
def test_sizes_take_turns_by_their_share_of_the_quota(quota, order):
    scene = Scene(quota=quota)
    scene.running(3)
    scene.running(3, Shape(2, 1024, 1024))
    scene.running(1, BIG)
    for shape in (SMALL, Shape(2, 1024, 1024), BIG):
        scene.jobs(9, shape)
    cpus = [grant.pilot.group.shape.cpus for grant in scene.cycle().plan.grants]
    assert cpus[:5] == order


def test_of_sizes_with_no_pilot_the_one_that_has_waited_longest_and_then_the_largest_goes_first():
    scene, medium = Scene(), Shape(2, 1024, 1024)
    scene.ended(1, Cause.PREEMPTED, shape=BIG)
    for shape in (BIG, SMALL, medium):
        scene.jobs(1, shape)
    assert [grant.pilot.group.shape for grant in scene.cycle().plan.grants] == [medium, SMALL, BIG]


@pytest.mark.parametrize(("running", "age", "withdrawn"), [(0, 301, 3), (0, 300, 0), (1, 301, 0)])
def test_the_newest_long_queued_pilots_make_room_for_a_size_that_has_none(running, age, withdrawn):
    scene = Scene(quota={"cpus": 11 + 8 * running}, others={"c": {"paused": True, "withdraw": False}})
    scene.running(running, BIG)
    queued = (
        [scene.add(1, age=age + 5 - index)[0] for index in range(6)] if age > 300 else scene.add(6, age=age)
    )
    scene.add(1, age=301, flavor=FlavorId("c", "default"))
    scene.jobs(6)
    scene.jobs(1, BIG)
    assert sorted(scene.cycle().plan.surplus) == queued[6 - withdrawn :]


def test_the_reason_of_stuck_pilots_names_the_quota_that_they_hold():
    scene = Scene(quota={"cpus": 16})
    scene.running(7)
    scene.stuck(1, age=5, shape=BIG)
    scene.stuck(1)
    scene.jobs(1)
    assert scene.cycle().details("pilots_failing") == [
        "pilot p008: ErrImagePull; such pilots use up quota.cpus"
    ]


@pytest.mark.parametrize(("revision", "pilots"), [({}, 2), ({"revision": "of another flavor"}, 5)])
def test_a_renamed_flavor_keeps_its_pilots(revision, pilots):
    scene = Scene(flavors={"new": {"quota": {"pilots": 5}}})
    scene.running(3, flavor=FlavorId("b", "old"), **revision)
    scene.jobs(10)
    assert scene.cycle().granted == {SMALL: pilots}


def test_a_quota_is_kept_for_a_pilot_that_needs_all_of_it():
    scene = Scene(quota={"cpus": BIG.cpus})
    scene.running(1)
    scene.jobs(1, BIG)
    scene.jobs(9)
    assert scene.cycle().granted == {}
