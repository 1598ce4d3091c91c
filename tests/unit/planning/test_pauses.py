"""Back-off after failed pilots and failed launches."""

from dataclasses import replace

import pytest

from provisioner.model import (
    Cause,
    Ending,
    Group,
    LaunchResult,
    Pilot,
    Purpose,
    Shape,
    Slot,
    State,
    Verdict,
)
from provisioner.reasons import Why
from scenes import AD, BIG, SMALL, Scene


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
    scene.ended(1, Cause.IDLE, age=60, lived=lived, jobs_run=0, first_job=first_job)
    assert scene.cycle(pool={"negotiation_period": 60}).granted == {SMALL: 2 + 1 if paused else 7}


@pytest.mark.parametrize("pilots", [3, 16, 17, 60])
@pytest.mark.parametrize("restarts", [False, True])
def test_stuck_pilots_do_not_renew_their_pause(pilots, restarts):
    scene = Scene()
    scene.jobs(500)
    scene.stuck(pilots, node="n")
    for after in (0, 30, 29):
        assert scene.cycle(after).reasons == {"pilots_failing": 500}
        if restarts:
            scene.restart()
    assert [grant.pilot.purpose for grant in scene.cycle(after=1).plan.grants] == ["probe"]


@pytest.mark.parametrize(("started", "limit"), [(False, 900), (True, 300 + 60)])
def test_a_late_pilot_fails_at_its_time_limit(started, limit):
    scene = Scene()
    scene.jobs(50)
    scene.add(3, age=500, state=State.STARTING, placed=scene.now, started=scene.now if started else None)
    assert scene.cycle(after=limit).plan.pauses == ()
    [pause] = scene.cycle(after=1).plan.pauses
    assert (pause.why.reason, pause.until) == ("pilots_failing", scene.now - 1 + 60)


def left_unclaimed(pilots):
    scene = Scene()
    scene.jobs(500)
    scene.cycle().now += 300
    scene.ended(pilots, Cause.IDLE, lived=300, jobs_run=0)
    assert scene.cycle().reasons == {"pilots_unclaimed": 500}
    return scene


@pytest.mark.parametrize(("pilots", "purposes"), [(2, ["demand"] * 20), (3, ["probe"])])
def test_a_pause_for_few_unclaimed_pilots_ends_when_jobs_of_the_class_start(pilots, purposes):
    scene = left_unclaimed(pilots)
    scene.jobs(499)
    assert [grant.pilot.purpose for grant in scene.cycle(after=60).plan.grants] == purposes


@pytest.mark.parametrize(("lasted", "pause"), [(100, 60), (1000, 500), (20_000, 3600)])
def test_a_pause_for_unclaimed_pilots_is_half_as_long_as_the_problem_has_lasted(lasted, pause):
    scene = left_unclaimed(3)
    scene.now += lasted
    scene.ended(1, Cause.IDLE, lived=300, jobs_run=0)
    [found] = scene.cycle().plan.pauses
    assert found.until - scene.now == pause


def test_only_a_probe_blocks_a_probe_and_its_job_ends_the_pause():
    scene = left_unclaimed(3)
    scene.jobs(1, key="another")
    scene.add(1, job_class="another")
    assert [grant.pilot.purpose for grant in scene.cycle(after=60).plan.grants] == ["probe"]
    [probe] = scene.add(1, purpose=Purpose.PROBE)
    assert scene.cycle(after=15).granted == {}
    scene.slots[probe] = Slot(AD, Shape(), 1, 1)
    scene.jobs(499)
    assert scene.cycle(after=15).plan.pauses == ()


def test_one_probe_at_a_time_while_no_collector_answers():
    scene = Scene(flavors={"f": {"spares": {"count": 3}}, "g": {}})
    scene.running(5)
    scene.cycle().jobs(50)
    scene.jobs(50, BIG)
    for _ in range(3):
        [probe] = scene.cycle(pool={"ok": False}).plan.grants
        assert (probe.pilot.purpose, scene.reasons) == ("probe", {"collector_unread": 100})
        [name] = scene.add(1, probe.pilot.group.shape, state=State.STARTING, started=scene.now)
        assert scene.cycle(after=300, pool={"ok": False}).granted == {}
        assert scene.reasons == {"collector_unread": 100}
        del scene.pilots[name]
        scene.ended(1, Cause.NO_COLLECTOR, lived=300, jobs_run=0, purpose=Purpose.PROBE)
    assert scene.cycle(after=15, pool={"steady_since": scene.now}).granted.total() == 40 + 20 + 3


def two_submitters():
    scene = Scene()
    scene.running(10, job_class="good")
    scene.jobs(3, key="killer", submitter="a")
    scene.jobs(100, key="good", submitter="b")
    return scene


@pytest.mark.parametrize("jobs_run", [1, None])
def test_a_job_that_kills_its_pilots_costs_other_submitters_nothing(jobs_run):
    scene = two_submitters()
    scene.ended(3, Cause.FAILED, lived=50, jobs_run=jobs_run, job_class="killer")
    for _ in range(2):
        assert (scene.cycle().granted_to, scene.reasons["pilots_failing"]) == ({"b": 60}, 3)
        scene.restart()
    assert scene.cycle(after=3000).granted_to == {"a": 1, "b": 60}


def test_a_pilot_that_was_seen_with_a_job_needs_no_exit_record():
    scene = Scene()
    names = scene.running(3, age=0, job_class="killer")
    scene.cycle().slots.clear()
    for name in names:
        scene.pilots[name] = replace(
            scene.pilots[name], ending=Ending(Cause.FAILED, scene.now + 15, "killed")
        )
    scene.jobs(3, key="killer")
    [pause] = scene.cycle(after=15).plan.pauses
    assert (pause.job_class, pause.why) == ("killer", ("pilots_failing", "pilot p002: killed"))


@pytest.mark.parametrize(
    "failures",
    [
        [{"job_class": "killer", "jobs_run": 0}] * 3,
        [{"job_class": "killer"}, {"job_class": "killer"}, {"job_class": "good"}],
        [
            {"job_class": "killer"},
            {"job_class": "killer"},
            {"job_class": "killer", "cause": Cause.NO_COLLECTOR},
        ],
    ],
)
def test_failures_that_no_job_explains_pause_every_submitter(failures):
    scene = two_submitters()
    for fields in failures:
        scene.ended(1, **{"cause": Cause.FAILED, **fields})
    assert scene.cycle().reasons == {"pilots_failing": 103}


def test_no_submitter_is_suspected_if_no_pilot_works():
    scene = two_submitters()
    scene.pilots.clear()
    scene.ended(3, Cause.FAILED, job_class="killer")
    assert scene.cycle().reasons == {"pilots_failing": 103}


@pytest.mark.parametrize(("lived", "paused"), [(1800, 3), (1801, 0)])
def test_pilots_that_fail_after_a_long_run_pause_nothing(lived, paused):
    scene = two_submitters()
    scene.ended(3, Cause.FAILED, lived=lived, jobs_run=1, job_class="killer")
    assert scene.cycle().reasons["pilots_failing"] == paused


def test_a_class_whose_jobs_never_started_is_not_blamed_for_its_pilots():
    scene = two_submitters().cycle()
    scene.now += 100
    scene.ended(3, Cause.FAILED, lived=50, jobs_run=1, job_class="good")
    assert scene.cycle().plan.pauses == ()


@pytest.mark.parametrize(("failed", "words"), [(1, "the last pilot"), (2, "the last 2 pilots")])
def test_a_job_is_told_of_its_failed_pilots_before_any_pause(failed, words):
    scene = Scene()
    scene.jobs(1)
    scene.jobs(1, key="another")
    scene.ended(failed - 1, Cause.FAILED, age=20)
    [last] = scene.ended(1, Cause.FAILED, age=10)
    assert scene.cycle().details("pilot_on_its_way") == [
        f"{words} for these jobs failed; pilot {last}: why",
        "",
    ]
    scene.running(1, age=0)
    assert scene.cycle().details("pilot_on_its_way") == ["", ""]


def test_a_stuck_pilot_is_not_kept_if_its_probe_needs_the_quota_or_no_job_waits():
    for quota, jobs, kept in ((1, 5, False), (9, 0, False), (9, 5, True)):
        scene = Scene(quota={"pilots": quota})
        scene.jobs(jobs)
        stuck = scene.stuck(1, age=901)
        assert scene.cycle().removed("stuck") == (set() if kept else set(stuck))


def test_one_stuck_pilot_that_was_seen_all_along_pauses_nothing():
    scene = Scene()
    scene.jobs(5)
    [name] = scene.add(1)
    scene.cycle()
    scene.pilots[name] = replace(scene.pilots[name], state=State.STARTING, placed=scene.now, stuck=True)
    assert (scene.cycle(after=901).granted, scene.removed("stuck")) == ({SMALL: 5}, {name})


@pytest.mark.parametrize("probe", [None, "on its way", "left unclaimed"])
def test_a_pause_for_unclaimed_pilots_survives_a_restart_after_the_first_cluster_has_gone(probe):
    scene = left_unclaimed(3)
    scene.classes[str(SMALL)] = replace(scene.classes[str(SMALL)], first_job="2.0")
    scene.now += 400 if probe else 59
    if probe == "on its way":
        scene.add(1, purpose=Purpose.PROBE)
    elif probe:
        scene.ended(1, Cause.IDLE, age=70, lived=250, jobs_run=0, purpose=Purpose.PROBE, first_job="1.0")
    scene.restart()
    assert (scene.cycle().granted, len(scene.plan.pauses)) == ({}, 1)


def test_a_restart_keeps_a_flavors_pause_with_one_stuck_pilot():
    scene = Scene()
    scene.jobs(50)
    scene.jobs(50, BIG)
    old, new = (
        scene.stuck(2, age=1000) + scene.stuck(1, age=990, shape=BIG),
        scene.stuck(1, age=950, shape=BIG),
    )
    assert scene.cycle().removed("stuck") == set(old)
    scene.remove()
    scene.restart()
    waiting, scene.classes = scene.classes, {}
    assert scene.cycle(complete=False).plan.removals == ()
    scene.classes = waiting
    assert [grant.pilot.purpose for grant in scene.cycle().plan.grants] == ["probe"]
    scene.launch()
    scene.classes = {}
    assert scene.cycle().removed("stuck") == set()
    scene.pilots = {name: scene.pilots[name] for name in new}
    assert scene.cycle().removed("stuck") == set(new)


@pytest.mark.parametrize(("submitter", "paused"), [("a", 2), ("b", 1), ("", 1)])
def test_after_a_restart_an_unclaimed_pilot_also_pauses_its_submitters_other_classes(submitter, paused):
    scene = Scene()
    scene.jobs(1, submitter=submitter and "a")
    scene.jobs(1, key="another", submitter=submitter)
    scene.ended(3, Cause.IDLE, lived=300, jobs_run=0)
    assert scene.cycle().reasons["pilots_unclaimed"] == paused
    scene.jobs(1, key="submitted later", submitter="a")
    assert scene.cycle(after=1).reasons["pilots_unclaimed"] == paused


@pytest.mark.parametrize(("steady_for", "paused"), [(300, True), (299, False)])
def test_a_pilot_that_left_unclaimed_during_a_collector_outage_pauses_nothing(steady_for, paused):
    scene = Scene()
    scene.jobs(5)
    scene.cycle().now += 300
    scene.ended(1, Cause.IDLE, lived=300, jobs_run=0)
    assert bool(scene.cycle(pool={"steady_since": scene.now - steady_for}).plan.pauses) is paused


def test_failures_pause_a_flavor_only_if_they_are_of_several_sizes():
    scene = Scene()
    medium = Shape(2, 1024, 1024)
    for shape in (SMALL, medium, BIG):
        scene.jobs(5, shape)
    scene.ended(3, Cause.FAILED)
    assert scene.cycle().granted == {medium: 5, BIG: 5}
    scene.ended(1, Cause.FAILED, shape=BIG)
    assert scene.cycle().reasons == {"pilots_failing": 15}
    assert len(scene.cycle(after=60).plan.grants) == 1


def test_jobs_on_a_saturated_schedd_do_not_count_as_waiting():
    scene = Scene()
    scene.jobs(5)
    scene.cycle(queue={"headroom": 0}).now += 300
    scene.ended(1, Cause.IDLE, lived=300, jobs_run=0, first_job="1.0")
    scene.cycle(queue={"headroom": 0})
    assert scene.cycle(after=15).granted == {SMALL: 5}


def refusal(scene, shape=SMALL, **fields):
    return LaunchResult(Group(*scene.flavor, shape), scene.now, Why("rejected", "no rights"), **fields)


def test_the_pause_after_a_refusal_doubles_to_a_minute_and_a_launch_ends_it():
    scene = Scene()
    scene.jobs(10)
    scene.jobs(1, BIG)
    for pause in (2, 4, 8, 16, 32, 60, 60):
        scene.cycle(launch_results=(refusal(scene),) * 3)  # these were sent together
        assert (scene.cycle(after=pause - 0.5).granted, scene.details("rejected")) == (
            {BIG: 1},
            ["no rights"],
        )
        assert scene.cycle(after=0.5).granted == {BIG: 1, SMALL: 1}
    trying = Pilot("trying", Group(*scene.flavor, SMALL), created=scene.now)
    assert scene.cycle(launching=(trying,)).granted == {BIG: 1}
    assert scene.cycle(launch_results=(LaunchResult(trying.group, scene.now),)).granted == {BIG: 1, SMALL: 10}


def test_an_error_of_the_whole_backend_pauses_every_size_and_the_one_that_failed_tries_last():
    scene = Scene()
    scene.jobs(10)
    scene.jobs(10, BIG)
    for failed, order in ((BIG, [SMALL, BIG]), (SMALL, [BIG, SMALL])):
        scene.cycle(launch_results=(refusal(scene, failed, whole_backend=True, retry_after=100),))
        assert scene.cycle(after=99).reasons == {"rejected": 20}
        assert [grant.pilot.group.shape for grant in scene.cycle(after=1).plan.grants] == order


def killed(scene, number, **fields):
    return scene.ended(number, Cause.FAILED, lived=50, jobs_run=1, **fields)


def test_each_pause_says_where_it_applies_until_when_and_what_ends_it():
    scene, medium = Scene(), Shape(2, 1024, 1024)
    scene.ended(3, Cause.FAILED, age=7, shape=BIG)
    killed(scene, 3, age=5, shape=medium)
    scene.ended(1, Cause.IDLE, age=3, lived=300, jobs_run=0)
    for shape in (BIG, medium, SMALL):
        scene.jobs(1, shape)
    big, of_medium, small = (Group(*scene.flavor, shape) for shape in (BIG, medium, SMALL))
    assert [(p.where, p.why.detail, p.until - scene.now, p.job_class) for p in scene.cycle().plan.pauses] == [
        (big, "pilot p002: why", 53, ""),
        (of_medium, "pilot p005: why", 60, str(medium)),
        (small, "pilot p006: it had no job in 300 s", 57, str(SMALL)),
    ]
    assert [pause.ends_when for pause in scene.plan.pauses] == [
        "a new pilot works, or the pilots' settings change",
        "a new pilot finishes one of these jobs, or runs twice as long as the failed ones",
        "a new pilot gets one of these jobs",
    ]


@pytest.mark.parametrize(("probes", "pause"), [(1, 120), (3, 480), (5, 1000)])
@pytest.mark.parametrize("fault", ["job", "unclaimed"])
def test_each_failed_probe_doubles_the_pause_of_a_class(fault, probes, pause):
    scene = Scene({"max_pause": "1000s"})
    scene.jobs(1)
    for number, purpose in ((9, Purpose.DEMAND), (probes, Purpose.PROBE)):
        if fault == "job":
            killed(scene, number, purpose=purpose)
        else:
            scene.ended(number, Cause.IDLE, lived=300, jobs_run=0, purpose=purpose)
    assert [each.until - scene.now for each in scene.cycle().plan.pauses] == [pause]


@pytest.mark.parametrize(("age", "left"), [(1000, 60), (2430, 30)])
def test_the_pause_for_a_job_begins_when_it_is_idle_again_or_its_lease_is_over(age, left):
    scene = Scene()
    scene.jobs(1)
    killed(scene, 3, age=age)
    assert [each.until - scene.now for each in scene.cycle().plan.pauses] == [left]


def test_classes_that_kill_pilots_have_a_probe_each_and_unclaimed_ones_share_one():
    scene = Scene()
    for key in "ab":
        scene.jobs(5, key=key)
        scene.jobs(5, BIG, key=key.upper())
        killed(scene, 3, age=3000, job_class=key)
        scene.ended(
            1, Cause.IDLE, age=99, lived=300, jobs_run=0, job_class=key.upper(), first_job="1.0", shape=BIG
        )
    assert scene.cycle().granted == {SMALL: 2, BIG: 1}
    scene.add(1, job_class="a", purpose=Purpose.PROBE)
    assert [g.pilot.job_class for g in scene.cycle().plan.grants if g.pilot.group.shape == SMALL] == ["b"]


@pytest.mark.parametrize(("age", "granted"), [(300, {}), (301, {BIG: 1})])
def test_a_probe_that_finds_no_room_lets_another_size_of_the_flavor_try(age, granted):
    scene = Scene()
    scene.ended(2, Cause.FAILED, age=999)
    scene.ended(1, Cause.FAILED, age=999, shape=BIG)
    scene.add(1, age=age, purpose=Purpose.PROBE)
    scene.jobs(5, BIG)
    assert scene.cycle().granted == granted


@pytest.mark.parametrize(
    ("other", "paused"),
    [
        ({}, True),
        ({"gpu_models": ("A",)}, False),
        ({"refused_by": frozenset("x")}, False),
        ({"verdict": Verdict.UNKNOWN}, False),
    ],
)
def test_an_unclaimed_pilot_pauses_another_class_only_if_that_fitted_it(other, paused):
    scene = Scene()
    scene.jobs(1)
    scene.jobs(1, key="other", **other)
    scene.cycle().now += 300
    scene.ended(1, Cause.IDLE, lived=300, jobs_run=0)
    assert len(scene.cycle().plan.pauses) == 1 + paused


@pytest.mark.parametrize(("failures", "avoided"), [(2, ()), (3, ("m", "n"))])
def test_it_takes_three_failures_on_a_node_and_a_good_pilot_there_clears_them(failures, avoided):
    scene = Scene()
    scene.jobs(1)
    for node in ("n", "m", "", "repaired"):
        scene.ended(failures, Cause.FAILED, age=100, node=node)
    scene.running(1, age=100, node="repaired")
    assert [(grant.avoid_nodes, grant.suspect_nodes) for grant in scene.cycle().plan.grants] == [
        (avoided, ())
    ]
    assert scene.cycle(after=3499).plan.avoided_nodes.get(scene.flavor, ()) == avoided
    assert scene.cycle(after=1).plan.avoided_nodes == {}


@pytest.mark.parametrize(
    ("scaling", "pause"),
    [({"max_failure_pause": "10s"}, 60), ({"max_failure_pause": "1h", "max_pause": "90s"}, 90)],
)
def test_the_pause_after_failures_lies_between_first_pause_and_max_pause(scaling, pause):
    scene = Scene(scaling)
    scene.jobs(1)
    scene.ended(3, Cause.FAILED, purpose=Purpose.PROBE)
    assert [each.until - scene.now for each in scene.cycle().plan.pauses] == [pause]


def test_one_failed_probe_restores_the_pause_of_its_own_size_after_a_restart():
    scene = Scene()
    scene.jobs(5)
    scene.jobs(5, BIG)
    scene.ended(1, Cause.FAILED, purpose=Purpose.PROBE)
    assert scene.cycle().granted == {BIG: 5}


def test_a_stuck_probe_is_replaced_only_after_start_timeout():
    scene = Scene()
    scene.jobs(5)
    scene.stuck(1, age=900, purpose=Purpose.PROBE)
    assert (scene.cycle().granted, scene.cycle(after=1).granted) == ({}, {SMALL: 1})


def test_a_probe_that_waits_for_a_scarce_gpu_lets_another_model_try():
    scene = Scene()
    scene.ended(3, Cause.FAILED, age=999)
    scene.add(1, age=301, purpose=Purpose.PROBE, gpu_models=("A100",))
    for model in ("A100", "T4"):
        scene.jobs(5, key=model, gpu_models=(model,))
    assert [grant.pilot.gpu_models for grant in scene.cycle().plan.grants] == [("T4",)]


@pytest.mark.parametrize("terminating", [False, True])
def test_a_probe_that_is_lost_with_its_node_does_not_block_the_next(terminating):
    scene = Scene()
    scene.jobs(5)
    killed(scene, 3, age=3000)
    [probe] = scene.running(1, age=0, purpose=Purpose.PROBE)
    assert scene.cycle().granted == {}
    scene.pilots[probe] = replace(scene.pilots[probe], terminating=terminating)
    if not terminating:
        del scene.slots[probe]
    assert scene.cycle(after=15).granted == {SMALL: 1}


def test_a_probe_for_a_job_that_leaves_unclaimed_is_not_replaced_at_once():
    scene = Scene()
    scene.jobs(5)
    killed(scene, 3, age=3000)
    scene.ended(1, Cause.IDLE, lived=300, jobs_run=0, purpose=Purpose.PROBE)
    assert (scene.cycle().reasons, scene.cycle(after=120).granted) == ({"pilots_unclaimed": 5}, {SMALL: 1})


def test_a_class_whose_older_pilots_work_is_not_blamed_for_pilots_that_crashed():
    scene = two_submitters()
    killed(scene, 3, job_class="good")
    assert scene.cycle().granted_to["b"] == 57


def test_a_pilot_is_not_late_while_its_backend_is_unread():
    scene = Scene()
    scene.add(3, state=State.STARTING, placed=scene.now)
    scene.cycle().cycle(after=2000, unread=frozenset("b"))
    assert scene.evidence.failures.by_pilot == {}
