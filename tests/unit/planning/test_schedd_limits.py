"""The planner starts pilots only for the jobs that a schedd will start, and in time for them."""

from collections import Counter
from dataclasses import replace

import pytest

from provisioner.model import (
    Cause,
    RunningLimit,
    Shape,
    Slot,
    Timing,
    Verdict,
)
from provisioner.planning.timing import date
from scenes import AD, BIG, SMALL, Scene

LEAD = 15 + 300 + 60 + 60  # a poll, a wait for a node, a start-up and a negotiation cycle


def change(scene, key=str(SMALL), **fields):
    scene.classes[key] = replace(scene.classes[key], **fields)


def deferred(*starts, prep=0, **fit):
    """One job for each start, in seconds from now. It can be matched 5 s before its preparation."""
    scene = Scene()
    scene.jobs(len(starts), **fit)
    times = [scene.now + start for start in starts]
    change(scene, timings=tuple(Timing(1, at - prep - 5, at + 60, at, prep) for at in times))
    return scene


def details(scene):
    return {each.why.reason: each.why.detail for each in scene.plan.waiting}


def test_a_deferred_job_gets_its_pilot_in_time_however_old_the_reading():
    scene = deferred(5000, prep=100)
    start, old = scene.now + 5000, {"read_at": scene.now}
    assert not scene.cycle(4900 - LEAD - 1, queue=old).granted
    assert details(scene) == {"deferred": f"it starts at {date(start)}"}
    [grant] = scene.cycle(1, queue=old).plan.grants
    assert scene.now + grant.wait >= start + 2 * 60
    assert details(scene) == {"deferred": f"it starts at {date(start)}; a pilot is on its way"}
    scene.add()
    assert not scene.cycle(15).granted


def test_jobs_of_one_class_each_go_by_their_own_time():
    scene = deferred(-100, -10, 100, 5000, 1e18).cycle()
    assert scene.granted == {SMALL: 2}
    assert scene.reasons == {"deferral_missed": 1, "pilot_on_its_way": 1, "deferred": 3}


def test_a_job_is_not_said_to_have_missed_a_start_that_came_after_the_last_reading():
    scene = deferred(0)
    assert scene.cycle(100, queue={"read_at": scene.now}).reasons == {"deferred": 1}
    assert not scene.granted


def test_a_deferred_job_that_fits_no_flavor_says_so_at_once():
    scene = deferred(-100, 100, 5000, verdict=Verdict.NO, reason="too_large").cycle()
    assert scene.reasons == {"deferral_missed": 1, "too_large": 2}


@pytest.mark.parametrize(("idle_for", "granted"), [(0, 0), (200, 1)])
def test_another_pilot_counts_for_a_deferred_job_only_if_it_will_stay(idle_for, granted):
    scene = deferred(100)
    scene.running(slot=Slot(AD, SMALL, jobs_started=1, changed=scene.now - idle_for))
    assert scene.cycle().granted[SMALL] == granted


@pytest.mark.parametrize(("start", "paused"), [(300, False), (-10, False), (-200, True)])
def test_a_pilot_left_unclaimed_only_if_its_job_could_be_matched_for_two_cycles(start, paused):
    scene = deferred(start)
    change(scene, timings=(scene.classes[str(SMALL)].timings[0]._replace(closes=scene.now + 999),))
    scene.ended(1, Cause.IDLE, lived=600, jobs_run=0, first_job="1.0")
    assert ("pilots_unclaimed" in scene.cycle().reasons) is paused


def short_jobs(scene):
    """The group's jobs are known to take 10 s, and this class's have begun to run."""
    scene.ended(1, Cause.IDLE, lived=600, jobs_run=50, busy=500)
    change(scene, count=scene.classes[str(SMALL)].count + 1)
    scene.cycle()
    change(scene, count=scene.classes[str(SMALL)].count - 1)
    return scene


def test_short_deferred_jobs_do_not_take_turns():
    assert short_jobs(deferred(*[0] * 10)).cycle(1).granted == {SMALL: 10}


def test_a_job_in_a_cool_down_earns_a_pilot_when_that_is_over():
    scene = Scene()
    scene.jobs(3)
    change(scene, timings=(Timing(2, cool_down=scene.now + 30),))
    assert scene.cycle(29).reasons == {"cool_down": 2, "pilot_on_its_way": 1}
    assert scene.cycle(1).granted == {SMALL: 3}


def test_each_limit_on_running_jobs_is_shared_by_its_classes():
    scene = Scene({"first_burst": 1000})
    limits = {"user a": RunningLimit(30, 10), "project p": RunningLimit(3, 0), "user b": RunningLimit(5, 9)}
    for key, names in {"a": ["user a"], "ap": ["user a", "project p"], "b": ["user b"], "free": []}.items():
        scene.jobs(100, key=key)
        change(scene, key, running_limits=tuple(names))
    scene.cycle(queue={"running_limits": limits})
    pilots = [grant.pilot.job_class for grant in scene.plan.grants]
    assert [pilots.count(key) for key in ("a", "ap", "b", "free")] == [17, 3, 0, 100]
    assert scene.reasons == {"pilot_on_its_way": 120, "running_limit": 280}
    assert "b" not in scene.evidence.progress  # so no pilot is blamed for it
    assert len(scene.cycle(queue={"running_limits": limits, "headroom": 50}).plan.grants) == 50


def test_a_limit_does_not_make_a_long_queue_look_short():
    scene = Scene()
    scene.jobs(10_000)
    change(scene, running_limits=("user a",))
    short_jobs(scene).cycle(1, queue={"running_limits": {"user a": RunningLimit(15, 0)}})
    assert scene.granted == {SMALL: 15}


def limited(*classes, **backend):
    """Each class is its submitter, its jobs, and its fit. They are queued in this order."""
    scene = Scene({"first_burst": 1000}, **backend)
    for place, (submitter, jobs, fit) in enumerate(classes):
        scene.jobs(jobs, key=str(place), **fit)
        change(scene, str(place), submitter=submitter, places=((place, 0), (place, jobs)))
    return scene


def pilots_by_class(scene, **queue):
    pilots = [grant.pilot.job_class for grant in scene.cycle(queue={"match_limit": 20} | queue).plan.grants]
    return [pilots.count(key) for key in scene.classes]


def test_a_match_limit_gives_pilots_to_the_first_jobs_of_each_submitter():
    scene = limited(("a", 5, {"shape": BIG}), ("a", 500, {}), ("a", 500, {}), ("b", 500, {}))
    assert pilots_by_class(scene) == [5, 40, 0, 45]  # 20 for each of 2.25 cycles
    assert scene.reasons == {"pilot_on_its_way": 90, "match_limit": 1415}
    assert pilots_by_class(scene, read_at=scene.now - 60) == [5, 60, 0, 65]


def test_one_match_fills_a_large_pilot():
    scene = limited(("a", 1000, {"shape": Shape(8, 8192, 8192), "need": SMALL}))
    assert pilots_by_class(scene) == [45]
    assert scene.reasons == {"pilot_on_its_way": 360, "match_limit": 640}


@pytest.mark.parametrize(("unmatchable", "pilots"), [(16, 9), (20, 0)])
def test_jobs_that_never_match_use_up_a_match_limit_for_those_behind_them(unmatchable, pilots):
    scene = limited(
        ("a", 3, {}), ("a", unmatchable, {"verdict": Verdict.NO, "reason": "no_match"}), ("a", 99, {})
    )
    assert pilots_by_class(scene) == [3, 0, max(0, pilots - 3)]
    assert f"{unmatchable} jobs that get no pilot are ahead" in details(scene)["match_limit"]


def test_classes_together_get_no_more_pilots_than_their_schedd_will_start_jobs():
    scene = Scene()
    for key, jobs in {"a": 2, "b": 50, "c": 50}.items():
        scene.jobs(jobs, key=key)
    granted = Counter(grant.pilot.job_class for grant in scene.cycle(queue={"headroom": 11}).plan.grants)
    assert (granted, scene.details("schedd_saturated")) == ({"a": 2, "b": 5, "c": 4}, ["ap", "ap"])
