"""Submitters of equal priority get equal shares, and one cannot crowd out another."""

import pytest

from provisioner.model import (
    Cause,
    FlavorId,
    Shape,
    State,
)
from scenes import BIG, SMALL, Scene, one_of_many_started, proven


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("sizes", [1, 40])
def test_many_classes_or_sizes_get_no_more_than_one_class(names, sizes):
    scene, (many, one) = proven(quota={"pilots": 50}), names
    for index in range(120):
        scene.jobs(1, Shape(1, 1024, 1024 * (1 + index % sizes)), f"{many}{index}", many)
    scene.jobs(100, key=one, submitter=one)
    assert scene.cycle().granted_to == {many: 25, one: 25}


def test_what_a_small_submitter_does_not_need_goes_to_the_others():
    scene = proven(quota={"pilots": 21})
    for name, jobs in {"a": 100, "b": 1, "c": 100}.items():
        scene.jobs(jobs, key=name, submitter=name)
    assert scene.cycle().granted_to == {"a": 10, "b": 1, "c": 10}


@pytest.mark.parametrize(("quota", "small", "big"), [({"cpus": 64}, 32, 4), ({"pilots": 18}, 16, 2)])
def test_shares_are_of_cpus_whatever_the_quota_limits(quota, small, big):
    scene = proven(quota=quota)
    scene.jobs(100, SMALL, submitter="a")
    scene.jobs(100, BIG, submitter="b")
    assert scene.cycle().granted_to == {"a": small, "b": big}


def test_pilots_count_for_their_submitter_after_their_class_has_left_the_queue():
    scene = proven(quota={"pilots": 30})
    scene.jobs(10, key="first", submitter="a")
    scene.cycle().running(10, job_class="first")
    scene.classes.clear()
    scene.jobs(100, key="second", submitter="a")
    scene.jobs(100, key="other", submitter="b")
    assert scene.cycle().granted_to == {"a": 5, "b": 15}


def test_pilots_under_another_quota_count_against_a_share():
    scene = proven(flavors={"f": {"quota": {"pilots": 10}}, "g": {"paused": True}})
    scene.running(4, flavor=FlavorId("b", "g"), job_class="a")
    for name in "ab":
        scene.jobs(100, key=name, submitter=name)
    assert scene.cycle().granted_to == {"a": 3, "b": 7}


def test_without_a_quota_submitters_share_the_first_burst_by_size():
    scene = Scene({"first_burst": 18})
    scene.jobs(100, SMALL, submitter="a")
    scene.jobs(100, BIG, submitter="b")
    assert scene.cycle().granted_to == {"a": 16, "b": 2}


@pytest.mark.parametrize("key", ["!", "~"])
def test_a_single_job_gets_one_of_the_pilots_that_a_large_submitter_has_queued(key):
    scene = Scene()
    scene.running(64)
    scene.add(276)
    scene.jobs(5000, submitter="a")
    scene.jobs(1, key=key, submitter="b")
    waiting = {each.job_class.submitter: each.why.reason for each in scene.cycle().plan.waiting}
    assert waiting == {"a": "ramp", "b": "pilot_on_its_way"}


@pytest.mark.parametrize(("owner", "pilots"), [("a", 24), ("b", 624)])
def test_unclaimed_pilots_of_another_submitter_do_not_prevent_a_fast_scale_up(owner, pilots):
    scene = one_of_many_started()
    scene.jobs(5000, submitter="a")
    scene.jobs(1, key="hopeless", submitter=owner)
    scene.cycle(after=15)
    scene.jobs(4999, submitter="a")
    scene.ended(1, Cause.IDLE, lived=300, jobs_run=0, job_class="hopeless", first_job="1.0")
    assert scene.cycle(after=15).granted == {SMALL: pilots}


def full_cluster(age=301, **backend):
    """Submitter a has filled it, and has queued all the pilots that the ramp allows."""
    scene = Scene(**backend)
    scene.running(64)
    queued = scene.add(276, age=age)
    scene.jobs(5000, submitter="a")
    return scene, queued


def test_a_long_queue_of_pilots_is_cut_to_a_share_when_another_submitter_waits_behind_it():
    scene, queued = full_cluster()
    assert scene.cycle().plan.surplus == {}
    scene.jobs(1, BIG, submitter="b")
    for _ in range(8):
        scene.cycle(after=15).launch()
        scene.remove()
    left = [name for name, pilot in scene.pilots.items() if pilot.state is State.QUEUED]
    assert (left[:-1], scene.pilots[left[-1]].group.shape) == (queued[:10], BIG)
    assert scene.cycle().reasons == {"pilot_queued": 10, "no_capacity": 4990, "pilot_on_its_way": 1}
    assert scene.details("no_capacity") == ["others wait too, so a may have 1 queued pilots"]
    for name in queued[:8]:
        del scene.pilots[name]
    assert scene.cycle().granted == {}
    del scene.pilots[left[-1]], scene.classes[str(BIG)]
    assert scene.cycle().granted == {SMALL: 276 - 2}


def test_pilots_that_may_still_get_a_node_in_time_are_not_cut():
    scene, _ = full_cluster(age=300)
    scene.jobs(1, BIG, submitter="b")
    scene.add(1, BIG)
    assert scene.cycle().plan.surplus == {}


def test_the_share_of_queued_pilots_is_split_among_a_submitters_sizes_that_find_no_room():
    scene, _ = full_cluster()
    medium, other = Shape(2, 1024, 1024), Shape(3, 1024, 1024)
    scene.add(20, medium, age=301)
    scene.add(1, BIG)
    for shape, submitter in ((medium, "a"), (other, "a"), (BIG, "b")):
        scene.jobs(1 if submitter == "b" else 50, shape, submitter=submitter)
    assert (len(scene.cycle().plan.surplus), scene.granted) == (276 - 5 + 20 - 5, {other: 20})


def test_no_queued_pilot_makes_way_while_a_schedd_with_jobs_is_unread():
    scene, _ = full_cluster()
    scene.jobs(1, BIG, submitter="b")
    scene.add(1, BIG)
    assert (len(scene.cycle().plan.surplus), scene.cycle(queue={"ok": False}).plan.surplus) == (266, {})


@pytest.mark.parametrize(
    ("flavor", "long_queued", "withdrawn"), [("f", 100, 90), ("f", 99, 0), ("g", 200, 0)]
)
def test_queued_pilots_are_cut_only_if_most_are_old_and_another_waits_for_the_same_flavor(
    flavor, long_queued, withdrawn
):
    scene = Scene(flavors={"f": {}, "g": {}})
    scene.running(1)
    scene.add(long_queued, age=900)
    scene.add(200 - long_queued)
    scene.jobs(5000, submitter="a")
    scene.jobs(1, BIG, submitter="b")
    scene.add(1, BIG, age=900, flavor=FlavorId("b", flavor))
    assert len(scene.cycle().plan.surplus) == withdrawn


def test_of_several_quotas_the_largest_share_counts_not_the_largest_number():
    scene = proven(quota={"pilots": 12, "memory": "1000Gi"})
    scene.jobs(99, key="a", submitter="a")
    scene.jobs(99, Shape(1, 5120, 1024), "b", "b")
    assert scene.cycle().granted_to == {"a": 6, "b": 6}
    scene.jobs(99, Shape(1, 5120, 1024), "b", "a")
    assert scene.cycle().granted == {SMALL: 6, Shape(1, 5120, 1024): 6}
