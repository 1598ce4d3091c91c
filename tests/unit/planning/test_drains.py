"""Which pilots are asked to drain."""

from dataclasses import replace

import pytest

from provisioner.model import Cause, FlavorId, Purpose, Shape, Slot, State, Timing, Verdict
from provisioner.sources import SourceState
from scenes import AD, BIG, SMALL, Scene, one_of_many_started

IDLE = Slot(AD, SMALL, jobs_started=1, can_drain=True)
BUSY = Slot(AD, Shape(), running=1, jobs_started=1, can_drain=True)
NEVER_READ = [SourceState("schedd", "another", False, "denied", 9000, False)]


def can_drain(scaling=None, **settings):
    scene = Scene(scaling, **settings)
    scene.cannot_drain = ""
    return scene


def asked(names, reason):
    return dict.fromkeys(names, reason)


def test_an_idle_pilot_stays_only_while_a_waiting_job_fits_it():
    scene = can_drain()
    first, second = scene.running(2, slot=IDLE)
    scene.running(1, slot=BUSY)
    scene.jobs(1)
    scene.jobs(5, BIG)
    assert scene.cycle().drain() == {second: "unneeded"}
    assert scene.cycle().drain() == {}  # it is asked once
    del scene.classes[str(SMALL)]
    assert scene.cycle().drain() == {}  # the collector may not show its claim yet
    assert scene.cycle(after=9).drain() == {}
    assert scene.cycle(after=1).drain() == {first: "unneeded"}


@pytest.mark.parametrize(
    ("learned", "jobs_started", "stays"), [(False, 0, True), (True, 0, True), (False, 1, False)]
)
def test_a_pilot_that_its_own_jobs_refuse_stays_so_that_it_is_not_replaced_for_ever(
    learned, jobs_started, stays
):
    scene = can_drain()
    scene.running(1, slot=replace(IDLE, jobs_started=jobs_started))
    no = {"verdict": Verdict.NO, "reason": "no_match", "learned": True} if learned else {}
    scene.jobs(1, refused_by=frozenset([AD.id]), **no)
    assert len(scene.cycle().drain()) == (not stays)


def test_an_idle_pilot_stays_while_it_is_unknown_whether_a_new_claim_is_for_the_waiting_job():
    scene = can_drain()
    scene.running(1, slot=replace(BUSY, claims=((scene.now, SMALL),)))
    _, second = scene.running(2, slot=IDLE)
    scene.jobs(1)
    assert scene.cycle(after=1).drain() == {}
    assert scene.cycle(after=15).cycle(after=15).drain() == {second: "unneeded"}


def test_a_pilot_waits_ten_seconds_for_the_next_job_of_a_workflow():
    scene = can_drain()
    used = scene.running(1, slot=replace(IDLE, changed=scene.now))
    unused = scene.running(1, age=0, slot=replace(IDLE, jobs_started=0))
    assert scene.cycle(after=9).drain() == asked(unused, "unneeded")
    assert scene.cycle(after=1).drain() == asked(used, "unneeded")


def test_an_idle_limit_that_the_operator_gave_is_kept_exactly():
    scene = can_drain(flavors={"a": {"pilot": {"idle_timeout": "5m"}}, "c": {}})
    scene.running(1, slot=IDLE)
    auto = scene.running(1, slot=IDLE, flavor=FlavorId("b", "c"))
    assert scene.cycle().drain() == asked(auto, "unneeded")


@pytest.mark.parametrize(
    "unread",
    [
        {"pool": {"ok": False}},
        {"queue": {"ok": False}},
        {"complete": False},
        {"sources": NEVER_READ},
        {"unread": frozenset("b")},
    ],
)
def test_no_pilot_is_asked_to_leave_while_a_source_is_unread(unread):
    scene = can_drain()
    idle = scene.running(1, slot=IDLE)
    scene.running(1, slot=BUSY, revision="old")
    assert scene.cycle(**unread).drain() == {}
    assert scene.cycle().drain().items() >= asked(idle, "unneeded").items()


def test_spares_stay():
    scene = can_drain(flavors={"a": {"spares": {"count": 2}}})
    *_, last = scene.running(3, slot=IDLE)
    assert (scene.cycle().drain(), scene.granted) == ({last: "unneeded"}, {})


def test_a_new_spare_is_kept_rather_than_a_pilot_that_will_reach_its_idle_limit():
    scene = can_drain(flavors={"a": {"spares": {"count": 1}}})
    used = scene.running(1, age=900, slot=IDLE, purpose=Purpose.SPARE)
    scene.running(1, slot=replace(IDLE, jobs_started=0), purpose=Purpose.SPARE)
    assert scene.cycle().drain() == asked(used, "unneeded")


def test_a_pilot_stays_for_a_deferred_job_that_is_due_and_for_a_job_beyond_a_schedds_limit():
    scene = can_drain()
    _, second = scene.running(2, age=0, slot=replace(IDLE, jobs_started=0), job_class="other")
    scene.jobs(1)
    assert scene.cycle(queue={"headroom": 0}).drain() == {second: "unneeded"}
    scene.change(timings=(Timing(1, scene.now + 100, start=scene.now + 100),))
    assert scene.cycle().drain() == {}
    scene.change(timings=(Timing(1, scene.now + 9000, start=scene.now + 9000),))
    assert len(scene.cycle().cycle(after=15).drain()) == 1
    scene.running(1, age=0, slot=replace(IDLE, jobs_started=0))  # it was started for this very job
    assert scene.cycle().drain() == {}


def after_arrivals(jobs_in_each_period):
    """Each job has started at once, on one of the busy pilots. Five pilots then become idle."""
    scene = can_drain()
    [busy] = scene.running(1, slot=BUSY)
    scene.cycle()
    for jobs in jobs_in_each_period:
        scene.slots[busy] = replace(BUSY, jobs_started=scene.slots[busy].jobs_started + jobs)
        scene.cycle(after=25).cycle(after=50)
    return scene, [scene.running(1, age=age, slot=IDLE)[0] for age in (50, 40, 30, 20, 10)]


@pytest.mark.parametrize(
    ("arrivals", "stay"),
    [([], 0), ([500], 0), ([9, 9, 0, 0], 0), ([2, 2, 2], 2), ([1, 0, 4, 3, 0, 9], 3), ([4] * 8 + [0] * 6, 0)],
)
def test_as_many_pilots_stay_as_jobs_often_arrive_during_a_start_up(arrivals, stay):
    scene, idle = after_arrivals(arrivals)
    assert scene.cycle().drain() == asked(idle[: 5 - stay], "unneeded")


def test_a_new_pilot_stays_rather_than_one_that_has_had_a_job():
    scene, idle = after_arrivals([1] * 3)
    scene.running(1, age=60, slot=replace(IDLE, jobs_started=0))
    assert scene.cycle().drain() == asked(idle, "unneeded")


@pytest.mark.parametrize(
    ("shape", "settings", "idle_for", "stays"),
    [
        (BIG, {}, 97, True),
        (BIG, {}, 98, False),
        (SMALL, {}, 200, True),
        (
            BIG,
            {"flavors": {"a": {"shapes": [{"cpus": BIG.cpus, "memory": f"{BIG.memory_mib}Mi"}]}}},
            200,
            True,
        ),
    ],
)
def test_a_large_pilot_leaves_before_it_would_take_a_small_job(shape, settings, idle_for, stays):
    scene = can_drain(**settings)
    [busy] = scene.running(1, shape, slot=BUSY)
    scene.cycle()
    for jobs in (2, 3, 4):
        scene.slots[busy] = replace(BUSY, jobs_started=jobs)
        scene.cycle(after=75)
    scene.running(1, shape, age=1000, slot=replace(IDLE, free=shape, changed=scene.now))
    assert len(scene.cycle(after=idle_for).drain()) == (not stays)


def test_arrivals_are_remembered_while_a_group_has_no_pilot_and_then_forgotten():
    scene = can_drain()
    for _ in range(3):
        scene.jobs(1)
        scene.add(1)
        scene.cycle(after=75)
        scene.classes.clear()
        scene.slots |= dict.fromkeys(scene.pilots, BUSY)
        scene.cycle()
        scene.pilots.clear()
        scene.cycle(after=75)
    scene.running(1, slot=IDLE)
    assert scene.cycle().drain() == {}
    scene.pilots.clear()
    assert scene.cycle(after=9 * 75).cycle().plan.arrivals == {}


def test_a_long_time_without_a_cycle_counts_as_many_periods():
    scene, idle = after_arrivals([4] * 8)
    assert scene.cycle(after=6 * 75).drain() == asked(idle, "unneeded")


def test_starts_that_shorten_the_queue_are_no_arrivals_and_a_growing_queue_is():
    scene = can_drain({"first_burst": 1}, quota={"pilots": 1})
    [busy] = scene.running(1, slot=BUSY)
    for waiting, started in [(30, 1), (20, 11), (10, 21), (12, 21), (12, 24)]:
        scene.jobs(waiting)
        scene.slots[busy] = replace(BUSY, jobs_started=started)
        scene.cycle(after=25).cycle(after=25).cycle(after=25)
    [arrivals] = scene.cycle(after=25).plan.arrivals.values()
    assert arrivals.past == (30, 0, 0, 2, 3)


def test_a_draining_pilot_is_no_supply_but_holds_its_quota():
    scene = can_drain(quota={"pilots": 4})
    scene.running(1, slot=IDLE, drain="operator")
    scene.add(1, state=State.STARTING, placed=scene.now, drain="operator")
    queued = scene.add(1, drain="operator")
    scene.jobs(3)
    assert scene.cycle().reasons == {"pilot_on_its_way": 1, "quota.pilots": 2}
    assert list(scene.plan.surplus) == queued


def test_an_old_image_that_ignores_the_request_is_still_supply():
    scene = can_drain()
    scene.running(1, slot=replace(IDLE, can_drain=False), drain="operator")
    scene.jobs(1)
    assert scene.cycle().reasons == {"pilot_ready": 1}


def test_only_pilots_that_can_hear_it_are_asked():
    scene = can_drain(drain=True)
    scene.running(1, slot=replace(IDLE, can_drain=False))
    for fields in ({"drainable": False}, {"inherited": True}, {"terminating": True}):
        scene.running(1, slot=IDLE, **fields)
    assert scene.cycle().drain() == {}
    scene.running(1, slot=IDLE)
    scene.cannot_drain = "no right"
    assert scene.cycle().drain() == {}


def test_the_setting_drains_every_pilot_of_its_flavor_and_starts_none_even_if_the_pool_is_unread():
    scene = can_drain(flavors={"a": {"drain": True}, "c": {}})
    names = scene.running(1, slot=BUSY) + scene.running(1, slot=IDLE) + scene.add(1)
    scene.running(1, slot=BUSY, flavor=FlavorId("b", "c"))
    scene.jobs(5)
    assert scene.cycle(complete=False).drain() == asked(names, "setting")
    assert scene.cycle().granted_on == {"c": 5}


def test_pilots_on_a_cordoned_node_drain():
    scene = can_drain()
    names = scene.running(1, slot=BUSY, cordoned=True) + scene.running(1, slot=IDLE, cordoned=True)
    scene.running(1, slot=BUSY)
    assert scene.cycle().drain() == asked(names, "cordoned")


def test_a_drained_pilot_that_had_no_job_causes_no_pause():
    scene = can_drain()
    scene.jobs(9)
    scene.cycle().now += 400
    scene.ended(3, Cause.DRAINED, lived=300, jobs_run=0)
    assert scene.cycle().granted == {SMALL: 9}


def test_outdated_pilots_are_replaced_two_at_a_time_once_a_new_one_has_run_a_job():
    scene = can_drain(pilot={"idle_timeout": "5m"})
    oldest, second, _ = (scene.running(1, age=age, slot=BUSY, revision="old")[0] for age in (900, 800, 700))
    [idle] = scene.running(1, slot=IDLE, revision="old")
    scene.running(1, slot=BUSY, revision="")  # not known to be outdated
    [new] = scene.running(1, slot=replace(IDLE, jobs_started=0))
    assert scene.cycle().drain() == {}
    scene.slots[new] = IDLE
    assert scene.cycle().drain() == asked([idle, oldest], "outdated")
    assert scene.cycle().drain() == {}
    del scene.pilots[idle]
    assert scene.cycle().drain() == {second: "outdated"}


def test_a_tenth_of_a_large_flavor_is_replaced_at_a_time():
    scene = can_drain()
    scene.running(40, slot=BUSY, revision="old")
    scene.running(19, slot=BUSY)
    assert len(scene.cycle().drain()) == 5


def test_replacing_stops_while_new_pilots_fail_or_cannot_be_started():
    for settings, failures in ({}, 3), ({"paused": True}, 0):
        scene = can_drain(**settings)
        scene.running(3, slot=BUSY, revision="old")
        scene.running(1, slot=BUSY)
        scene.ended(failures, Cause.FAILED)
        assert scene.cycle().drain() == {}


def test_under_a_full_quota_only_one_old_pilot_makes_room_for_the_first_new_one():
    scene = can_drain(quota={"pilots": 3})
    first, *_ = scene.running(3, slot=BUSY, revision="old")
    assert scene.cycle().drain() == {}
    scene.jobs(9)
    assert scene.cycle().drain() == {first: "outdated"}
    assert scene.cycle().drain() == {}
    del scene.pilots[first]
    assert (scene.cycle().drain(), scene.granted) == ({}, {SMALL: 1})
    [new] = scene.add(1)
    assert scene.cycle().drain() == {}
    del scene.pilots[new]
    scene.ended(1, Cause.FAILED)
    scene.running(1, slot=BUSY, revision="old")
    assert scene.cycle().drain() == {}


@pytest.mark.parametrize(("large_old_pilots", "drained"), [(0, 0), (1, 1)])
def test_an_old_pilot_makes_room_only_if_that_is_enough_for_the_new_one(large_old_pilots, drained):
    scene = can_drain(quota={"cpus": 10 + 8 * large_old_pilots})
    scene.running(10, age=900, slot=BUSY, revision="old")
    large = scene.running(large_old_pilots, BIG, slot=BUSY, revision="old")
    scene.jobs(1, BIG)
    assert scene.cycle().drain() == asked(large[:drained], "outdated")


def test_the_pilots_of_a_renamed_flavor_are_not_outdated_and_those_of_a_removed_one_are():
    scene = can_drain()
    gone, revision = FlavorId("b", "gone"), scene.settings.policy(scene.flavor).revision
    names = [scene.running(1, slot=BUSY, flavor=gone, revision=each)[0] for each in (revision, "other")]
    pilots = scene.cycle().evidence.pilots
    assert [pilots.is_outdated(scene.pilots[name]) for name in names] == [False, True]


@pytest.mark.parametrize(
    ("scaling", "settings", "cannot_drain", "pilots"),
    [
        ({}, {}, "", 350),
        ({"first_burst": "auto"}, {}, "", 350),
        ({"first_burst": 20}, {}, "", 20),
        ({}, {"pilot": {"idle_timeout": "5m"}}, "", 20),
        ({}, {}, "no right", 20),
    ],
)
def test_the_first_burst_is_larger_where_unneeded_pilots_leave(scaling, settings, cannot_drain, pilots):
    scene = Scene(scaling, **settings)
    scene.cannot_drain = cannot_drain
    scene.jobs(1000)
    assert scene.cycle().granted == {SMALL: pilots}


@pytest.mark.parametrize(("cpus", "pilots"), [(2, 350), (4, 250), (8, 125), (64, 20)])
def test_the_larger_burst_has_at_most_a_thousand_cpus(cpus, pilots):
    scene = can_drain()
    scene.jobs(1000, SMALL._replace(cpus=cpus))
    assert sum(scene.cycle().granted.values()) == pilots


@pytest.mark.parametrize(("others", "burst"), [(0, 125), (1, 62), (3, 31), (9, 31)])
def test_groups_with_unclaimed_pilots_share_the_cpus_of_the_larger_burst(others, burst):
    scene = can_drain()
    scene.running(1, slot=BUSY)
    for number in range(others):
        scene.add(1, SMALL._replace(disk_mib=number))
    scene.jobs(1000, BIG)
    assert scene.cycle().granted == {BIG: burst}


def test_the_larger_burst_takes_the_place_of_the_fast_scale_up():
    scene = one_of_many_started()
    scene.cannot_drain = ""
    scene.slots = {name: replace(slot, can_drain=True) for name, slot in scene.slots.items()}
    assert scene.cycle(after=7).granted == {SMALL: 350 + 4}


@pytest.mark.parametrize(("image_can_drain", "burst"), [(True, 350), (False, 20)])
def test_the_burst_is_small_again_once_an_old_image_is_seen(image_can_drain, burst):
    scene = can_drain()
    scene.running(1, slot=replace(BUSY, can_drain=image_can_drain))
    scene.jobs(1000)
    assert scene.cycle().granted == {SMALL: burst + 4}
    scene.pilots.clear()
    assert scene.cycle().cycle().granted == {SMALL: burst}
    scene.running(1, age=60, slot=BUSY)  # the image was built again under the same tag
    assert scene.cycle().granted == {SMALL: 350 + 4}


def test_the_burst_is_small_while_no_pilot_may_be_asked_to_leave():
    scene = can_drain()
    scene.jobs(1000)
    assert scene.cycle(sources=NEVER_READ).granted == {SMALL: 20}


@pytest.mark.parametrize(("jobs", "seconds", "burst"), [(5, 29, 20), (5, 30, 350), (4, 1, 350)])
def test_the_burst_is_small_where_jobs_have_just_ended_at_once(jobs, seconds, burst):
    scene = can_drain()
    scene.ended(1, Cause.DRAINED, lived=300, jobs_run=jobs, busy=jobs * seconds)
    scene.jobs(1000)
    assert scene.cycle().granted == {SMALL: burst}


@pytest.mark.parametrize("proven", [False, True])
def test_the_larger_burst_is_renewed_only_when_its_jobs_have_lasted(proven):
    scene = can_drain()
    scene.running(proven, BIG, slot=BUSY)
    names = scene.add(350)
    scene.jobs(5000)
    scene.cycle()
    scene.slots |= dict.fromkeys(names[:100], replace(BUSY, claims=((scene.now, SMALL),)))
    assert scene.cycle(after=3).granted == {}
    assert scene.cycle(after=10).granted == {SMALL: 100 + 4 * 100}


@pytest.mark.parametrize(
    ("setting", "detail"), [("drain", "b/default has `drain = true`"), ("paused", "b/default")]
)
def test_the_reason_names_the_setting_and_queued_pilots_are_withdrawn(setting, detail):
    scene = can_drain(**{setting: True})
    queued = scene.add(1)
    scene.jobs(1)
    assert (scene.cycle().details("paused"), list(scene.plan.surplus)) == ([detail], queued)
