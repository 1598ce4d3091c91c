"""Each planning rule, at and on either side of its threshold."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import pytest

from provisioner.backend import make_backend
from provisioner.config.backends import DAYS
from provisioner.config.loading import validate
from provisioner.model import (
    Cause,
    Ceiling,
    Ending,
    Fit,
    FlavorId,
    Group,
    JobClass,
    LaunchResult,
    Observation,
    Pilot,
    PoolView,
    Purpose,
    Queue,
    Shape,
    Slot,
    SlotAd,
    Snapshot,
    State,
    Verdict,
)
from provisioner.planning import Plan, plan
from provisioner.reasons import Why
from provisioner.state import Evidence, learn

SMALL, BIG = Shape(1, 1024, 1024), Shape(8, 8192, 8192)
AD = SlotAd("ad", {}, frozenset())


class Scene:
    """One backend with one flavor, whose pilots and jobs a test sets by hand."""

    def __init__(self, scaling=None, **backend):
        document = {"pool": {"collectors": ["cm"]}, "pilot": {"image": "x"}, "scaling": scaling or {}}
        self.settings = validate(document | {"backends": {"b": {"type": "kubernetes", **backend}}}, Path("x"))
        self.flavors = make_backend(self.settings, "b").flavors()
        self.flavor = self.flavors[0].id
        self.now = datetime(2027, 1, 5, 12, tzinfo=UTC).timestamp()  # a Tuesday
        self.pilots, self.slots, self.classes, self.ceilings = {}, {}, {}, ()
        self._names = count()
        self.restart()

    def restart(self):
        self.evidence, self.plan = Evidence(), Plan()

    def jobs(self, number, shape=SMALL, key=None, **fit):
        key = key or str(shape)
        fits = {self.flavor: Fit(**{"verdict": Verdict.YES, "need": shape, "shape": shape, **fit})}
        self.classes[key] = JobClass(key, number, "ap", first_job="1.0", fits=fits)

    def add(self, number=1, shape=SMALL, age=0, flavor=None, **fields):
        fields = {"revision": self.settings.policy(self.flavor).revision, "job_class": str(shape), **fields}
        group = Group(*(flavor or self.flavor), shape)
        added = [
            Pilot(f"p{next(self._names):03}", group, created=self.now - age, **fields) for _ in range(number)
        ]
        self.pilots |= {pilot.name: pilot for pilot in added}
        return [pilot.name for pilot in added]

    def running(self, number=1, shape=SMALL, age=600, slot=None, **fields):
        names = self.add(number, shape, age, state=State.STARTING, started=self.now - age, **fields)
        self.slots |= dict.fromkeys(names, slot or Slot(AD, Shape(), running=1, jobs_started=1))
        return names

    def ended(self, number, cause, age=0, lived=0, jobs_run=None, busy=0, **fields):
        ending = Ending(cause, self.now - age, "why", jobs_run, busy)
        started = self.now - age - lived
        return self.add(number, age=age + lived, state=State.ENDED, started=started, ending=ending, **fields)

    def cycle(self, after=0, pool=None, queue=None, **fields):
        self.now += after
        queues = (replace(Queue("ap", self.now, tuple(self.classes.values())), **(queue or {})),)
        backends = {"b": Observation(self.flavors, tuple(self.pilots.values()), self.ceilings)}
        snapshot = Snapshot(self.now, queues, PoolView(dict(self.slots), **(pool or {})), backends, **fields)
        self.evidence = learn(snapshot, self.settings, self.evidence)
        self.plan = plan(snapshot, self.settings, self.evidence, self.plan)
        assert self.reasons.total() == sum(each.count for each in self.classes.values())
        return self

    @property
    def granted(self):
        return Counter(grant.pilot.group.shape for grant in self.plan.grants)

    @property
    def reasons(self):
        return sum((Counter({each.why.reason: each.jobs}) for each in self.plan.waiting), Counter())

    def removed(self, reason):
        return {each.pilot.name for each in self.plan.removals if each.reason == reason}


def test_an_unproven_flavor_shares_its_first_burst_but_every_group_may_have_one():
    scene = Scene()
    scene.jobs(100)
    scene.jobs(100, BIG)
    assert scene.cycle().granted == {SMALL: 17, BIG: 3}  # about equal in CPUs
    scene.add(20)
    assert scene.cycle().granted == {BIG: 1}
    assert scene.reasons == {"pilot_on_its_way": 21, "first_burst": 179}


def test_each_busy_pilot_earns_four_unless_the_collector_is_unread():
    scene = Scene()
    scene.running(5)
    scene.add(3)
    scene.jobs(1000)
    assert scene.cycle().granted == {SMALL: 20 + 4 * 5 - 3}
    assert scene.cycle(pool={"ok": False}).granted == {SMALL: 20 - 3}


def one_of_many_started(shape=SMALL, **scaling):
    """The first of 5,001 jobs has just started, on a pilot that was launched for it a minute ago."""
    scene = Scene(scaling)
    scene.jobs(5001, shape)
    [name] = scene.running(1, shape, age=0, slot=Slot(AD, shape))
    scene.cycle().now += 60
    scene.slots[name] = Slot(AD, Shape(), 1, 1, claims=((scene.now - 3, shape),))
    scene.jobs(5000, shape)
    return scene


@pytest.mark.parametrize(("shape", "leap"), [(SMALL, 600), (BIG, 75), (Shape(2, 1024, 1024, 2), 37)])
def test_a_class_leaps_once_a_job_has_lasted_ten_seconds_and_no_other_with_it(shape, leap):
    scene = one_of_many_started(shape)
    assert scene.cycle(after=6).reasons == {"pilot_on_its_way": 20, "first_burst": 4980}
    scene.jobs(5000, shape, key="new")
    granted = Counter(grant.pilot.job_class for grant in scene.cycle(after=1).plan.grants)
    assert (granted.total(), granted["new"]) == (20 + 4 + leap, 20 + 4)
    assert scene.cycle(pool={"ok": False}).granted == {shape: 20}


@pytest.mark.parametrize(("work_per_pilot", "leap"), [(0, 1200), (1, 1200), (8, 150)])
def test_asking_more_work_of_each_pilot_makes_the_leap_smaller(work_per_pilot, leap):
    assert one_of_many_started(work_per_pilot=work_per_pilot).cycle(after=7).granted == {SMALL: 24 + leap}


def test_a_job_must_last_for_a_leap_on_a_proven_flavor_too():
    scene = one_of_many_started()
    scene.running(1, BIG)
    assert scene.cycle(after=6).granted == {SMALL: 20 + 4}
    assert scene.cycle(after=1).granted == {SMALL: 20 + 4 + 600}


def test_no_leap_for_jobs_that_have_not_moved_or_on_what_went_before_a_restart():
    scene = one_of_many_started()
    scene.jobs(5001)  # another class took the pilot
    assert scene.cycle(after=15).granted == {SMALL: 20 + 4}
    scene.jobs(5000)
    assert scene.cycle(after=15).granted == {SMALL: 20 + 4 + 600}
    scene.restart()
    scene.cycle().jobs(4999)
    assert scene.cycle(after=15).granted == {SMALL: 20 + 4}


def test_no_leap_where_pilots_have_left_unclaimed_or_find_no_room():
    scene = one_of_many_started()
    [queued] = scene.add(1, age=301)
    assert scene.cycle(after=1000).granted == {SMALL: 20 + 4 - 1}
    del scene.pilots[queued]
    assert scene.cycle().granted == {SMALL: 20 + 4 + 600}
    scene.ended(1, Cause.IDLE, age=700, lived=300, jobs_run=0)
    scene.running(1)  # which ends the pause
    assert scene.cycle().granted == {SMALL: 20 + 4 * 2}


@pytest.mark.parametrize("proven", [False, True])
@pytest.mark.parametrize("models", [("T4",), ()])
def test_pilots_that_wait_for_a_scarce_gpu_hold_back_no_job_that_another_serves(models, proven):
    scene, shape = Scene(), Shape(1, 1024, 1024, 1)
    scene.ended(proven, Cause.IDLE, jobs_run=1, busy=9000)
    scene.add(20, shape, age=301, gpu_models=("A100",))
    scene.jobs(500, shape, key="scarce", gpu_models=("A100",))
    scene.jobs(10, shape, key="modest", gpu_models=models)
    assert Counter(grant.pilot.job_class for grant in scene.cycle().plan.grants) == {"modest": 10}


def test_a_trial_whose_ad_is_yet_to_be_fitted_earns_no_other():
    scene = Scene()
    scene.running(2, age=1, slot=Slot(AD, SMALL), purpose=Purpose.TRIAL)
    scene.jobs(10, verdict=Verdict.UNKNOWN, reason="trial")
    assert scene.cycle().granted == {}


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


def test_jobs_that_have_just_begun_do_not_hide_a_short_one_until_they_have_lasted():
    scene = one_of_many_started()
    [first] = scene.cycle().slots
    scene.slots[first] = Slot(AD, Shape(), 1, 2)
    assert scene.cycle(after=1).granted == {SMALL: 28 - 1}  # for 5,001 jobs of 4 s
    names = scene.running(600, age=0, slot=Slot(AD, SMALL))
    scene.cycle().slots |= dict.fromkeys(names, Slot(AD, Shape(), 1, 1))
    scene.cycle()
    assert scene.cycle(after=59).granted == {SMALL: 20}  # one job could be a fluke
    assert scene.cycle(after=1).granted == {SMALL: 20 + 4 * 601 + 600}


def test_a_job_that_is_counted_later_than_its_claim_has_not_ended():
    scene = Scene()
    [name] = scene.running(1, slot=Slot(AD, SMALL))
    for started in (0, 0, 1):
        scene.cycle(after=1).slots[name] = Slot(AD, Shape(), 1, started)
    assert [work.jobs for work in scene.cycle(after=1).evidence.run_times.by_group.values()] == [0]


def test_short_jobs_get_fewer_pilots_until_they_turn_out_long():
    scene = Scene(scaling={"work_per_pilot": 2, "first_burst": 1000})
    scene.ended(1, Cause.IDLE, jobs_run=50, busy=50 * 35)
    scene.jobs(201)
    assert scene.cycle().granted == {SMALL: 201}  # those run times may be another workload's
    scene.jobs(200)
    assert scene.cycle(after=1).granted == {SMALL: 10}  # 200 jobs of 35 s, for twice an overhead of 360 s
    scene.running(11)
    assert scene.cycle().reasons == {"short_jobs": 200}
    scene.jobs(1, key="somebody else's")
    assert scene.cycle().reasons == {"short_jobs": 200, "pilot_on_its_way": 1}
    assert scene.cycle(after=3600).granted == {SMALL: 201}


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


def test_surplus_is_withdrawn_after_several_cycles_unless_demand_is_unknown():
    scene = Scene()
    [old], new = scene.add(1, age=50), scene.add(2)
    scene.running(1, slot=Slot(AD, SMALL, retires=0))
    scene.jobs(1)
    assert [scene.cycle().removed("surplus") for _ in range(4)] == [set(), set(), set(), set(new)]
    assert scene.cycle(unread=frozenset("b")).removed("surplus") == set()
    scene.jobs(3)
    assert scene.cycle(queue={"ok": False}).removed("surplus") == set()
    scene.classes.clear()
    assert all(not scene.cycle(complete=False).plan.removals for _ in range(5))
    assert [scene.cycle().removed("surplus") for _ in range(4)][-1] == {old, *new}


def test_only_an_unstarted_pilot_is_removed_as_stuck():
    scene = Scene(withdraw=False)
    stuck = scene.add(1, state=State.STARTING, placed=scene.now, stuck=True)
    scene.add(1, state=State.STARTING, placed=scene.now, started=scene.now)  # never registers
    scene.add(1)
    assert scene.cycle(after=899).plan.removals == ()
    assert {each.pilot.name for each in scene.cycle(after=2).plan.removals} == set(stuck)


def test_ended_pilots_are_cleared_at_a_bounded_rate_keeping_the_latest():
    scene = Scene(scaling={"removals_per_cycle": 10, "keep_failures": 2})
    scene.ended(30, Cause.FAILED, age=100)
    scene.ended(5, Cause.IDLE, age=100, jobs_run=1)
    kept = {*scene.ended(2, Cause.FAILED), *scene.ended(1, Cause.IDLE, jobs_run=1)}
    sizes = []
    while cleared := scene.cycle().removed("ended"):
        sizes.append(len(cleared))
        scene.pilots = {name: pilot for name, pilot in scene.pilots.items() if name not in cleared}
    assert (sizes, set(scene.pilots)) == ([10, 10, 10, 5], kept)
    assert scene.cycle(after=86400).removed("ended") == kept


def test_pauses_double_to_a_cap_with_one_probe_at_a_time_and_end_with_a_success():
    scene = Scene(scaling={"first_pause": "60s", "max_failure_pause": "200s"})
    scene.jobs(50)
    scene.ended(2, Cause.FAILED)
    assert scene.cycle().granted == {SMALL: 20}
    scene.ended(1, Cause.FAILED)
    for pause in (60, 120, 200, 200):
        scene.restart()
        assert scene.cycle(after=pause - 1).reasons == {"pilots_failing": 50}
        assert [grant.pilot.purpose for grant in scene.cycle(after=1).plan.grants] == ["probe"]
        [probe] = scene.add(1, purpose=Purpose.PROBE)
        assert scene.cycle().granted == {}
        del scene.pilots[probe]
        scene.ended(1, Cause.FAILED, purpose=Purpose.PROBE)
    scene.now += 300
    scene.running(1, age=10, purpose=Purpose.PROBE)
    assert scene.cycle().granted == {SMALL: 24}


@pytest.mark.parametrize("cause", [Cause.PREEMPTED, Cause.SIGTERM, Cause.VANISHED, Cause.WITHDRAWN])
def test_what_is_never_a_failure(cause):
    scene = Scene()
    scene.jobs(50)
    scene.ended(30, cause, jobs_run=0, lived=600, first_job="1.0")
    assert scene.cycle().granted == {SMALL: 20}


def test_a_collector_that_was_away_proves_nothing_against_pilots():
    scene = Scene()
    scene.jobs(5)
    scene.ended(3, Cause.NO_COLLECTOR, age=5, lived=300)
    scene.add(3, age=1000, state=State.STARTING, started=scene.now - 1000)
    assert scene.cycle(pool={"steady_since": scene.now - 10}).granted == {SMALL: 2}
    assert "pilots_failing" in scene.cycle(after=300, pool={"steady_since": scene.now - 10}).reasons


def test_a_node_where_pilots_die_is_avoided_for_a_while_and_the_flavor_goes_on():
    scene = Scene()
    scene.jobs(50)
    scene.ended(5, Cause.FAILED, age=100, node="bad")
    [probe] = scene.cycle().plan.grants
    assert (probe.suspect_nodes, probe.avoid_nodes) == (("bad",), ())
    scene.running(1, age=100, node="good")
    scene.ended(5, Cause.FAILED, node="bad")
    assert scene.cycle().granted == {SMALL: 24}
    assert {grant.avoid_nodes for grant in scene.plan.grants} == {("bad",)}
    assert {grant.avoid_nodes for grant in scene.cycle(after=3601).plan.grants} == {()}


@pytest.mark.parametrize(
    ("lived", "first_job", "paused"),
    [(120, "1.0", True), (120, "1.7", True), (119, "1.0", False), (120, "11.0", False), (120, "", False)],
)
def test_an_unclaimed_pilot_pauses_only_a_class_that_waited_through_two_cycles(lived, first_job, paused):
    scene = Scene()
    scene.jobs(5)
    scene.jobs(2, key="another")
    scene.ended(1, Cause.IDLE, lived=lived, jobs_run=0, first_job=first_job)
    assert scene.cycle(pool={"negotiation_period": 60}).granted == {SMALL: 2 if paused else 7}


def test_a_learned_no_is_tried_again_once_the_flavor_has_long_had_no_new_pilot():
    scene = Scene()
    scene.ended(1, Cause.IDLE, jobs_run=0)
    scene.jobs(9, verdict=Verdict.NO, reason="no_match", learned=True)
    assert scene.cycle(after=3599).reasons == {"no_match": 9}
    assert scene.cycle(after=1).reasons == {"trial": 1, "no_match": 8}


def test_spares_follow_their_weekly_schedule():
    spares = {"count": 30, "days": ["Tue"], "start": "08:00", "end": "01:00", "timezone": "America/New_York"}
    scene = Scene(flavors={"f": {"spares": spares}})
    assert scene.cycle().granted == {}  # 07:00 there
    assert scene.cycle(after=3600).granted == {SMALL: 30}
    assert scene.plan.grants[0].wait == 17 * 3600
    scene.running(30, slot=Slot(AD, SMALL), purpose=Purpose.SPARE)
    scene.jobs(4)
    assert scene.cycle(after=17 * 3600 - 1).reasons == {"pilot_ready": 4}
    assert [grant.pilot.purpose for grant in scene.plan.grants] == ["spare"] * 4
    assert scene.cycle(after=1).granted == {}


@pytest.mark.parametrize(("days", "hours"), [(["Tue"], 12), (["Tue", "Wed", "Fri"], 36), (DAYS, 12 + 7 * 24)])
def test_spares_stay_through_midnight_between_whole_days(days, hours):
    scene = Scene(flavors={"f": {"spares": {"count": 1, "days": list(days)}}})
    assert scene.cycle().plan.grants[0].wait == hours * 3600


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


def test_many_classes_that_never_start_cost_no_more_than_one_and_recover_each_by_itself():
    scene = Scene()
    for index in range(200):
        scene.jobs(5, key=f"class {index}")
    launches = 0
    for _ in range(180):
        for name, pilot in list(scene.pilots.items()):
            if not pilot.ending and scene.now - pilot.started >= 300:
                ending = Ending(Cause.IDLE, scene.now, "", 0)
                scene.pilots[name] = replace(pilot, state=State.ENDED, ending=ending)
        for grant in scene.cycle(after=60).plan.grants:
            scene.running(
                1, age=0, slot=Slot(AD, SMALL), job_class=grant.pilot.job_class, purpose=grant.pilot.purpose
            )
            launches += 1
    assert 20 < launches <= 30

    scene.pilots = {name: pilot for name, pilot in scene.pilots.items() if pilot.ending}
    struck = {strike.pilot.job_class for strike in scene.evidence.failures.by_pilot.values()}
    probed, mended = sorted(struck)[:2]
    scene.running(1, age=-1, job_class=probed, purpose=Purpose.PROBE)
    scene.jobs(4, key=mended)
    granted = Counter(
        grant.pilot.job_class for grant in scene.cycle(after=2).plan.grants if grant.pilot.purpose == "demand"
    )
    assert granted == {mended: 4}


def test_claims_from_before_a_class_was_read_are_no_supply_for_it():
    scene = Scene()
    scene.running(1, slot=Slot(AD, Shape(), 1, 1, claims=((scene.now - 30, SMALL),)))
    scene.jobs(1)
    assert scene.cycle(queue={"read_at": scene.now - 60}).granted == {}
    scene.classes[str(SMALL)] = replace(scene.classes[str(SMALL)], read_at=scene.now)
    assert scene.cycle(queue={"read_at": scene.now - 60}).granted == {SMALL: 1}
