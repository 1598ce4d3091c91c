"""The planner starts pilots only for the jobs that a schedd will start, and in time for them."""

from collections import Counter

import pytest

from provisioner.model import (
    Cause,
    Fit,
    FlavorId,
    RunningLimit,
    Shape,
    Slot,
    Timing,
    Verdict,
)
from provisioner.planning.timing import date, why
from provisioner.reasons import Why
from scenes import AD, BIG, SMALL, Scene

LEAD = 15 + 300 + 60 + 60  # a poll, a wait for a node, a start-up and a negotiation cycle


def deferred(*starts, prep=0, **fit):
    """One job for each start, in seconds from now. It can be matched 5 s before its preparation."""
    scene = Scene()
    scene.jobs(len(starts), **fit)
    times = [scene.now + start for start in starts]
    scene.change(timings=tuple(Timing(1, at - prep - 5, at + 60, at, prep) for at in times))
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
    scene.change(timings=(scene.classes[str(SMALL)].timings[0]._replace(closes=scene.now + 999),))
    scene.ended(1, Cause.IDLE, lived=600, jobs_run=0, first_job="1.0")
    assert ("pilots_unclaimed" in scene.cycle().reasons) is paused


def short_jobs(scene):
    """The group's jobs are known to take 10 s, and this class's have begun to run."""
    scene.ended(1, Cause.IDLE, lived=600, jobs_run=50, busy=500)
    scene.change(count=scene.classes[str(SMALL)].count + 1)
    scene.cycle()
    scene.change(count=scene.classes[str(SMALL)].count - 1)
    return scene


def test_short_deferred_jobs_do_not_take_turns():
    assert short_jobs(deferred(*[0] * 10)).cycle(1).granted == {SMALL: 10}


def test_a_job_in_a_cool_down_earns_a_pilot_when_that_is_over():
    scene = Scene()
    scene.jobs(3)
    scene.change(timings=(Timing(2, cool_down=scene.now + 30),))
    assert scene.cycle(29).reasons == {"cool_down": 2, "pilot_on_its_way": 1}
    assert scene.cycle(1).granted == {SMALL: 3}


def test_each_limit_on_running_jobs_is_shared_by_its_classes():
    scene = Scene({"first_burst": 1000})
    limits = {"user a": RunningLimit(30, 10), "project p": RunningLimit(3, 0), "user b": RunningLimit(5, 9)}
    for key, names in {"a": ["user a"], "ap": ["user a", "project p"], "b": ["user b"], "free": []}.items():
        scene.jobs(100, key=key)
        scene.change(key, running_limits=tuple(names))
    scene.cycle(queue={"running_limits": limits})
    pilots = [grant.pilot.job_class for grant in scene.plan.grants]
    assert [pilots.count(key) for key in ("a", "ap", "b", "free")] == [17, 3, 0, 100]
    assert scene.reasons == {"pilot_on_its_way": 120, "running_limit": 280}
    assert "b" not in scene.evidence.progress  # so no pilot is blamed for it
    assert len(scene.cycle(queue={"running_limits": limits, "headroom": 50}).plan.grants) == 50


def test_a_limit_does_not_make_a_long_queue_look_short():
    scene = Scene()
    scene.jobs(10_000)
    scene.change(running_limits=("user a",))
    short_jobs(scene).cycle(1, queue={"running_limits": {"user a": RunningLimit(15, 0)}})
    assert scene.granted == {SMALL: 15}


def limited(*classes, **backend):
    """Each class is its submitter, its jobs, and its fit. They are queued in this order."""
    scene = Scene({"first_burst": 1000}, **backend)
    for place, (submitter, jobs, fit) in enumerate(classes):
        scene.jobs(jobs, key=str(place), **fit)
        scene.change(str(place), submitter=submitter, places=((place, 0), (place, jobs)))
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


def test_each_kind_of_waiting_names_its_first_job_and_time():
    scene, now = Scene(), Scene().now
    scene.jobs(9)
    timings = [
        Timing(1, now - 900, now - 800, now - 850, first_job="2.0"),
        Timing(1, now - 90, now - 10, now - 50, first_job="3.0"),
        Timing(1, cool_down=now + 50, first_job="4.1"),
        Timing(2, cool_down=now + 40, first_job="4.0"),
        Timing(1, now + 6000, start=now + 6005, first_job="5.1"),
        Timing(1, now + 5000, start=now + 5005, first_job="5.0"),
    ]
    scene.change(timings=tuple(timings), unmaterialized=7)
    assert scene.cycle(queue={"read_at": now - 20}).rows == [
        (1, None, "deferral_missed", f"it had to start by {date(now - 800)}"),
        (1, "default", "deferred", f"it was to start at {date(now - 50)}, after the queue was last read"),
        (3, "default", "cool_down", f"for the first, until {date(now + 40)}"),
        (2, "default", "deferred", f"for the first, it starts at {date(now + 5005)}"),
        (2, "default", "pilot_on_its_way", ""),
    ]
    assert [each.job_class.first_job for each in scene.plan.waiting] == ["2.0", "3.0", "4.0", "5.0", "1.0"]
    assert scene.granted == {SMALL: 2}


@pytest.mark.parametrize(
    ("time", "text"),
    [
        (86461.9, "1970-01-02 00:01:01 UTC"),
        (-5, "1970-01-01 00:00:00 UTC"),
        (1e18, "9999-12-31 23:59:59 UTC"),
    ],
)
def test_any_time_has_a_date(time, text):
    assert date(time) == text


def test_a_cron_job_without_a_start_gets_no_pilot():
    scene = Scene()
    scene.jobs(1)
    scene.change(timings=(Timing(1, float("inf"), start=float("inf")),))
    assert scene.cycle().rows == [
        (1, "default", "deferred", "the schedd has not worked out its next start yet")
    ]


@pytest.mark.parametrize(
    ("after", "reason"),
    [(94, "deferred"), (95, "pilot_on_its_way"), (159, "pilot_on_its_way"), (160, "deferral_missed")],
)
def test_a_deferred_job_is_an_ordinary_one_during_its_window(after, reason):
    scene = deferred(100).cycle(after)
    assert scene.reasons == {reason: 1}
    [timing] = scene.classes[str(SMALL)].timings
    own = why(timing, scene.now, scene.now)
    assert (own.reason if own else "pilot_on_its_way") == reason


def test_a_pilot_waits_for_the_last_deferred_job_that_is_due_and_an_ordinary_pilot_for_none():
    scene = deferred(105, 205)
    scene.jobs(1, BIG)
    waits = {grant.pilot.group.shape: grant.wait for grant in scene.cycle().plan.grants}
    assert waits == {SMALL: 200 + LEAD, BIG: 0}


def test_a_long_spill_after_counts_for_ten_minutes_and_a_long_idle_limit_whole():
    scene = Scene({"spill_after": "1h"}, pilot={"idle_timeout": "2h"})
    scene.jobs(1)
    start = scene.now + LEAD + 300 + 1
    scene.change(timings=(Timing(1, start, start=start),))
    assert scene.cycle().granted == {}
    assert [grant.wait for grant in scene.cycle(1).plan.grants] == [LEAD + 300 + 7200]


def test_deferred_jobs_with_pilots_still_wait_for_their_time_and_others_of_the_class_do_not():
    scene = deferred(100, 100, -10, -10)
    scene.running(3, age=0, slot=Slot(AD, SMALL))
    detail = f"for the first, it starts at {date(scene.now + 100)}; a pilot is "
    assert [(jobs, *rest) for jobs, _, *rest in scene.cycle().rows] == [
        (1, "deferred", detail + "on its way"),
        (1, "deferred", detail + "ready"),
        (2, "pilot_ready", ""),
    ]
    assert {flavor for _, flavor, *_ in scene.rows} == {"default"}


def test_a_deferred_job_that_a_quota_stops_is_told_so():
    scene = Scene(quota={"pilots": 0})
    scene.jobs(1)
    scene.change(timings=(Timing(1, scene.now + 95, start=scene.now + 100),))
    assert scene.cycle().reasons == {"quota.pilots": 1}


@pytest.mark.parametrize(
    ("start", "age", "slot", "counts"),
    [
        (245, 0, None, True),  # on its way: it stays for the idle limit, and a negotiation cycle is needed
        (246, 0, None, False),
        (145, 100, {}, True),
        (146, 100, {}, False),
        (245, 900, {"running": 1, "jobs_started": 1}, True),
        (145, 0, {"retires": 200}, True),
        (145, 0, {"retires": 199}, False),
    ],
)
def test_a_pilot_for_other_jobs_counts_only_if_it_stays_for_a_negotiation_cycle(start, age, slot, counts):
    scene = deferred(start)
    if slot is None:
        scene.add(job_class="another")
    else:
        slot = {**slot, "retires": scene.now + slot.get("retires", 9999)}
        scene.running(age=age, slot=Slot(AD, SMALL, **slot), job_class="another")
    assert (not scene.cycle().granted) is counts


def test_a_deferred_job_has_the_first_choice_of_pilots():
    scene = deferred(400)
    scene.add()
    scene.jobs(1, key="!")
    assert [grant.pilot.job_class for grant in scene.cycle().plan.grants] == ["!"]


def test_the_limit_that_is_reached_is_named():
    scene = Scene()
    scene.jobs(9)
    scene.change(running_limits=("user a", "project p", "unknown"))
    limits = {"user a": RunningLimit(30, 10), "project p": RunningLimit(3, 1)}
    scene.cycle(queue={"running_limits": limits, "headroom": 5})
    assert scene.rows[0] == (7, "default", "running_limit", "ap runs at most 3 jobs of project p")
    assert scene.cycle(queue={"running_limits": limits, "headroom": 0}).rows == [
        (9, None, "schedd_saturated", "ap")
    ]


def test_what_one_class_cannot_take_goes_to_another_and_none_to_a_class_that_cannot_run():
    scene = Scene()
    for key, jobs in {"first": 10, "limited": 20}.items():
        scene.jobs(jobs, key=key)
    scene.jobs(5, key="no", verdict=Verdict.NO, reason="no_match")
    scene.change("limited", running_limits=("user a",))
    scene.cycle(queue={"running_limits": {"user a": RunningLimit(1, 0)}, "headroom": 8})
    assert Counter(grant.pilot.job_class for grant in scene.plan.grants) == {"first": 7, "limited": 1}
    assert scene.reasons["no_match"] == 5


def test_a_limit_applies_to_the_jobs_that_are_not_in_a_cool_down():
    scene = Scene()
    scene.jobs(9)
    scene.change(timings=(Timing(4, cool_down=scene.now + 9),))
    assert scene.cycle(queue={"headroom": 2}).reasons == {
        "cool_down": 4,
        "schedd_saturated": 3,
        "pilot_on_its_way": 2,
    }


def test_the_match_limit_is_named_with_the_jobs_that_use_it_up():
    no = {"verdict": Verdict.NO, "reason": "no_match"}
    scene = limited(("a", 4, no), ("a", 6, no), ("a", 99, {}), ("b", 99, {}), ("", 99, {}))
    scene.change("0", first_job="7.0")
    assert pilots_by_class(scene) == [0, 0, 23, 45, 99]
    assert [row for row in scene.rows if row[2] == "match_limit"] == [
        (
            76,
            "default",
            "match_limit",
            "ap asks for 20 matches for a in a negotiation cycle,"
            " and 10 jobs that get no pilot are ahead, such as 7.0",
        ),
        (54, "default", "match_limit", "ap asks for 20 matches for b in a negotiation cycle"),
    ]


@pytest.mark.parametrize(
    ("ahead", "pilots"),
    [
        ({"blocked": Why("set_aside")}, 0),
        ({"blocked": Why("not_evaluated")}, 45),
        ({"blocked": Why("not_flocking")}, 45),
        ({"fits": {FlavorId("b", "default"): Fit(Verdict.NO, "no_match", "MY.START_VANILLA_UNIVERSE")}}, 45),
        ({"timings": (Timing(20, 9e9, start=9e9),)}, 0),
        ({"timings": (Timing(20, cool_down=9e9),)}, 45),
    ],
)
def test_only_jobs_that_the_schedd_offers_use_up_a_match_limit(ahead, pilots):
    scene = limited(("a", 20, {}), ("a", 99, {}))
    scene.change("0", **ahead)
    assert pilots_by_class(scene) == [0, pilots]


@pytest.mark.parametrize(
    ("places", "pilots"),
    [
        ([(0, 9), (1, 2), (9, 10)], [15, 15, 15]),
        ([(3, 4), (1, 2), (5, 6)], [0, 45, 0]),
        ([(0, 1), None, (5, 6)], [15, 15, 15]),
    ],
)
def test_classes_whose_jobs_are_mixed_in_the_queue_share_a_match_limit(places, pilots):
    scene = limited(*[("a", 100, {})] * 3)
    for key, place in enumerate(places):
        scene.change(str(key), places=place and ((place[0],), (place[1],)))
    assert pilots_by_class(scene) == pilots


@pytest.mark.parametrize(("idle_timeout", "pilots"), [("150s", 30), ("60s", 20)])
def test_a_short_idle_limit_lowers_what_a_match_limit_allows(idle_timeout, pilots):
    scene = limited(("a", 500, {}), pilot={"idle_timeout": idle_timeout})
    assert pilots_by_class(scene, read_at=scene.now - 59) == [pilots]
