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
