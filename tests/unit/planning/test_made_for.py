"""Pilots that are made for one image or one user serve only their jobs, and their faults stay theirs."""

from collections import Counter
from dataclasses import replace

import pytest

from provisioner.accounting import Holding
from provisioner.model import (
    ANY_JOB,
    Account,
    Cause,
    Group,
    LaunchResult,
    MadeFor,
    Purpose,
    Shape,
    Slot,
    Verdict,
)
from provisioner.reasons import Why
from scenes import AD, BIG, SMALL, Scene, proven

A, B = MadeFor("docker.io/library/a:1"), MadeFor("docker.io/library/b:1")
ALICE, BOB = MadeFor(user="alice@lab"), MadeFor(user="bob@lab")
IDLE = Slot(AD, SMALL, can_drain=True)
HOME = {"flavors": {"home": {"as_user": True}}}


def jobs(scene, number, made_for, shape=SMALL, **more):
    account = Account(made_for.user.partition("@")[0], 2001, 2001) if made_for.user else None
    more = {"key": str(made_for) or "plain", "made_for": made_for, "account": account} | more
    scene.jobs(number, shape, **more)


def of(made_for):
    return {"made_for": made_for, "job_class": str(made_for) or "plain"}


def granted(scene):
    return Counter(grant.pilot.made_for for grant in scene.plan.grants)


@pytest.mark.parametrize("pilots", ["queued", "idle"])
def test_a_pilot_is_supply_only_for_its_own_jobs(pilots):
    scene = proven()
    for made_for, number in ((A, 3), (ANY_JOB, 1)):
        scene.add(number, **of(made_for)) if pilots == "queued" else scene.running(
            number, age=5, slot=IDLE, **of(made_for)
        )
    for made_for in (A, B, ANY_JOB):
        jobs(scene, 2, made_for)
    assert granted(scene.cycle()) == {B: 2, ANY_JOB: 1}


def test_jobs_for_different_images_are_not_packed_together():
    scene = proven(flavors={"f": {"shapes": [{"cpus": 8, "memory": "8Gi", "disk": "8Gi"}]}})
    for key, made_for in enumerate((A, A, B, ANY_JOB)):
        jobs(scene, 2, made_for, BIG, need=SMALL, key=str(key))
    assert granted(scene.cycle()) == {A: 1, B: 1, ANY_JOB: 1}


def test_the_surplus_pilots_of_one_image_are_withdrawn_and_those_of_another_stay():
    scene = proven()
    surplus = scene.add(2, age=50, **of(A))
    scene.add(2, age=10, **of(B))
    jobs(scene, 2, B)
    assert set(scene.cycle().plan.surplus) == set(surplus)


def test_a_spare_is_an_ordinary_pilot():
    scene = proven(flavors={"f": {"spares": {"count": 1}}})
    scene.running(1, age=5, slot=IDLE, **of(A))
    assert granted(scene.cycle()) == {ANY_JOB: 1}


def test_an_idle_pilot_of_another_image_stops_nothing():
    scene = proven()
    scene.running(1, slot=IDLE, **of(A))
    jobs(scene, 1, B)
    assert granted(scene.cycle().cycle(after=200)) == {B: 1}


def test_an_unclaimed_pilot_pauses_only_its_own_image():
    scene = proven()
    jobs(scene, 1, A)
    jobs(scene, 1, B)
    scene.cycle().now += 400
    scene.ended(1, Cause.IDLE, lived=300, jobs_run=0, **of(A))
    assert scene.cycle().reasons == {"pilots_unclaimed": 1, "pilot_on_its_way": 1}
    assert granted(scene) == {B: 1}


def test_a_stream_of_other_jobs_keeps_no_pilot_for_an_image():
    scene = proven()
    scene.cannot_drain = ""
    [busy] = scene.running(1, **of(ANY_JOB))
    for started in range(1, 7):
        scene.slots[busy] = Slot(AD, Shape(), 1, 5 * started, can_drain=True)
        scene.cycle(after=75)
    used = replace(IDLE, jobs_started=1, changed=scene.now - 20)
    [other], _ = scene.running(1, slot=used, **of(A)), scene.running(1, slot=used, **of(ANY_JOB))
    assert scene.cycle().drain() == {other: "unneeded"}


def test_short_jobs_of_one_image_do_not_wait_for_the_pilots_of_another():
    scene = proven()
    scene.pilots.clear()
    scene.ended(1, Cause.IDLE, jobs_run=50, busy=250, **of(A))
    scene.running(5, **of(A))
    jobs(scene, 9, A)
    jobs(scene, 9, B)
    scene.cycle()
    jobs(scene, 8, A)
    jobs(scene, 8, B)
    assert granted(scene.cycle(after=1)) == {B: 1}
    assert scene.reasons == {"short_jobs": 15, "pilot_on_its_way": 1}


def test_a_thousand_images_share_one_first_burst():
    scene = Scene({"first_burst": 20})
    for number in range(1000):
        jobs(scene, 3, MadeFor(f"docker.io/library/i:{number}"))
    assert len(scene.cycle().plan.grants) == 20
    assert len(scene.plan.groups) == 1
    scene.launch()
    assert not scene.cycle(after=15).plan.grants


def test_an_image_gets_few_pilots_until_one_has_joined_the_pool():
    scene = Scene()
    scene.cannot_drain = ""
    jobs(scene, 100, A)
    jobs(scene, 100, ANY_JOB)
    assert granted(scene.cycle()) == {A: 20, ANY_JOB: 100}
    assert scene.details("first_burst") == [
        "no pilot for image docker.io/library/a:1 has joined the pool yet"
    ]
    scene.launch()
    assert granted(scene.cycle(after=15)) == {}
    scene.running(1, age=1, slot=IDLE, **of(A))
    assert granted(scene.cycle(after=15)) == {A: 79}


def test_an_image_that_has_worked_before_is_not_limited_again():
    scene = Scene()
    scene.cannot_drain = ""
    scene.ended(1, Cause.IDLE, jobs_run=1, busy=9000, **of(A))
    jobs(scene, 100, A)
    jobs(scene, 100, B)
    jobs(scene, 100, ALICE)
    assert granted(scene.cycle()) == {A: 100, B: 20, ALICE: 20}


def test_an_image_that_cannot_be_pulled_pauses_only_its_jobs_until_a_probe_works():
    scene = proven()
    stuck = scene.stuck(5, age=10, **of(A))
    for made_for in (A, B, ANY_JOB):
        jobs(scene, 5, made_for)
    assert granted(scene.cycle()) == {B: 5, ANY_JOB: 5}
    assert scene.details("image_failing") == [f"pilot {stuck[-1]}: ErrImagePull"]
    assert [(pause.made_for, pause.until - scene.now) for pause in scene.plan.pauses] == [(A, 50)]
    assert not scene.removed("stuck")
    scene.classes = {str(A): scene.classes[str(A)]}

    assert scene.cycle(after=21).removed("stuck") == set(stuck)
    scene.remove()
    assert granted(scene.cycle(after=28)) == {}
    assert [grant.pilot.purpose for grant in scene.cycle(after=1).plan.grants] == [Purpose.PROBE]
    [probe] = scene.stuck(1, purpose=Purpose.PROBE, **of(A))
    assert scene.cycle(after=31).removed("stuck") == {probe}
    scene.remove()
    assert granted(scene.cycle(after=88)) == {}
    assert granted(scene.cycle(after=1)) == {A: 1}
    scene.launch()
    assert granted(scene.cycle(after=15)) == {}

    scene.running(1, age=5, purpose=Purpose.PROBE, **of(A))
    assert granted(scene.cycle(after=15)) == {A: 4}


@pytest.mark.parametrize(
    ("fields", "cause", "reason"),
    [
        (of(A), Cause.FAILED, "image_failing"),
        (of(A) | {"pilot_image_failed": True}, Cause.FAILED, "pilots_failing"),
        (of(A), Cause.NO_COLLECTOR, "pilots_failing"),
        (of(ALICE), Cause.FAILED, "pilots_failing"),
    ],
)
def test_three_failed_pilots_pause_what_they_were_made_for(fields, cause, reason):
    scene = proven()
    scene.now += 100
    jobs(scene, 1, fields["made_for"])
    jobs(scene, 1, ANY_JOB)
    scene.ended(2, cause, jobs_run=0, node="n1", **fields)
    assert scene.cycle().reasons == {"pilot_on_its_way": 2}
    assert "the last 2 pilots for these jobs failed" in "".join(scene.details("pilot_on_its_way"))
    scene.ended(1, cause, jobs_run=0, node="n1", **fields)
    assert scene.cycle().reasons == {reason: 1, "pilot_on_its_way": 1}
    assert [(grant.avoid_nodes, grant.suspect_nodes) for grant in scene.plan.grants] == [((), ())]


def test_a_node_is_to_blame_if_the_same_image_works_on_another():
    scene = proven()
    scene.stuck(3, age=20, node="n1", **of(A))
    scene.running(1, age=20, node="n2", **of(A))
    jobs(scene, 1, A)
    assert [grant.avoid_nodes for grant in scene.cycle().plan.grants] == [("n1",)]


def test_each_submitter_has_few_probes_and_the_longest_pause_goes_first():
    scene = proven()
    images = [MadeFor(f"docker.io/library/i:{number}") for number in range(50)]
    for number, image in enumerate(images):
        scene.stuck(1, age=number, **of(image))
        jobs(scene, 1, image, submitter="mallory")
    scene.stuck(1, **of(A))
    jobs(scene, 1, A, submitter="alice")
    scene.cycle(after=40).remove()
    assert granted(scene.cycle(after=60)) == {images[49]: 1, images[48]: 1, A: 1}
    scene.launch()
    assert granted(scene.cycle(after=15)) == {}


def test_the_probe_of_an_image_is_not_the_probe_of_its_flavor():
    scene = proven()
    scene.now += 100
    scene.ended(3, Cause.FAILED, jobs_run=0, **of(ANY_JOB))
    scene.stuck(1, **of(A))
    jobs(scene, 5, A)
    jobs(scene, 5, ANY_JOB)
    scene.cycle(after=40).remove()
    scene.add(1, purpose=Purpose.PROBE, **of(A))
    assert granted(scene.cycle(after=60)) == {ANY_JOB: 1}


def test_a_trial_inside_an_image_does_not_take_the_place_of_an_ordinary_one():
    scene = proven()
    scene.add(2, purpose=Purpose.TRIAL, **of(A))
    for made_for in (B, ANY_JOB):
        jobs(scene, 5, made_for, verdict=Verdict.UNKNOWN, reason="trial")
    assert granted(scene.cycle()) == {ANY_JOB: 2}


@pytest.mark.parametrize(("reason", "others"), [("rejected", {B: 2, ANY_JOB: 2}), ("no_capacity", {})])
def test_a_rejected_launch_delays_only_its_image(reason, others):
    scene = proven()
    for made_for in (A, B, ANY_JOB):
        jobs(scene, 2, made_for)
    group = Group(*scene.flavor, SMALL)
    refusal = LaunchResult(group, scene.now, Why(reason, "policy"), made_for=A)
    assert granted(scene.cycle(launch_results=(refusal,))) == others
    if others:
        scene.cycle(after=2, launch_results=(LaunchResult(group, scene.now + 2, made_for=B),))
        assert granted(scene) == others | {A: 1}
        assert scene.plan.grants[-1].pilot.made_for == A


def test_a_grant_has_its_users_account_and_none_is_made_without_one():
    scene = proven(**HOME)
    jobs(scene, 1, ALICE)
    jobs(scene, 2, BOB, account=None)
    scene.add(1, **of(BOB))
    assert [grant.account.name for grant in scene.cycle().plan.grants] == ["alice"]
    assert scene.details("name_service") == ["bob@lab"]
    assert not scene.plan.surplus


@pytest.mark.parametrize(
    ("limit", "alice", "bob"), [({"pilots": 3}, 1, 3), ({"cpus": 10}, 1, 5), ({"memory": "4Gi"}, 0, 4)]
)
def test_per_user_counts_all_shapes_and_images_of_one_user(limit, alice, bob):
    scene = proven(flavors={"home": {"as_user": True, "per_user": limit}})
    scene.running(1, BIG, **of(ALICE._replace(image=A.image)))
    scene.running(1, **of(ALICE))
    jobs(scene, 5, ALICE)
    jobs(scene, 5, BOB)
    assert granted(scene.cycle()) == +Counter({ALICE: alice, BOB: bob})
    assert scene.reasons["quota.per_user"] == 10 - alice - bob


@pytest.mark.parametrize(
    ("domains", "starts", "drains"),
    [
        ({}, True, False),
        ({"x": "other"}, True, False),
        ({"x": ""}, False, False),
        ({"x": "LAB"}, False, True),
    ],
)
def test_no_pilot_runs_as_a_user_beside_an_untrusted_schedd_with_namesakes(domains, starts, drains):
    scene = proven(**HOME)
    scene.cannot_drain = ""
    busy = Slot(AD, Shape(), 1, 1, can_drain=True)
    [name], _ = scene.running(1, slot=busy, **of(BOB)), scene.running(1, slot=busy, **of(ANY_JOB))
    jobs(scene, 1, ALICE)
    scene.cycle(pool={"uid_domains": {"ap": "lab", **domains}})
    assert scene.reasons == {"pilot_on_its_way" if starts else "user_not_allowed": 1}
    assert scene.drain() == ({name: "untrusted_schedd"} if drains else {})
    assert ["schedd x is not trusted" in text for text in scene.plan.warnings] == [True] * (not starts)


def test_without_an_as_user_flavor_other_schedds_do_not_matter():
    scene = proven()
    scene.jobs(1)
    assert scene.cycle(pool={"uid_domains": {"x": "lab"}}).granted == {SMALL: 1}
    assert not scene.plan.warnings


def test_a_full_quota_changes_hands_by_draining_since_no_pilot_can_be_handed_over():
    scene = proven(quota={"pilots": 4}, **HOME)
    scene.cannot_drain = ""
    busy = Slot(AD, Shape(), 1, 1, can_drain=True, held=(("alice@lab", Holding.of(1, 0)),))
    scene.running(4, slot=busy, **of(ALICE))
    jobs(scene, 50, ALICE, submitter="alice@lab")
    jobs(scene, 50, BOB, submitter="bob@lab")
    assert list(scene.cycle().cycle(after=61).drain().values()) == ["fair_share"] * 2


def test_a_broken_base_image_and_a_working_job_image_say_nothing_of_each_other():
    scene = proven()
    scene.now += 100
    scene.stuck(3, age=20, **of(ANY_JOB))
    scene.running(1, age=10, **of(A))
    jobs(scene, 5, A)
    jobs(scene, 5, ANY_JOB)
    assert scene.cycle().reasons == {"pilots_failing": 5, "pilot_on_its_way": 5}
    assert granted(scene) == {A: 5}


USERS = [MadeFor(user=f"user{number}@lab") for number in range(10)]


@pytest.mark.parametrize(("users", "avoided"), [(USERS[:3], ("n1",)), (USERS[:1] * 3, ())])
def test_a_node_is_to_blame_for_the_failures_of_three_users(users, avoided):
    scene = proven(**HOME)
    for user in users:
        scene.stuck(1, age=20, node="n1", **of(user))
    scene.running(1, age=20, node="n2", **of(ALICE))
    jobs(scene, 1, BOB)
    assert [grant.avoid_nodes for grant in scene.cycle().plan.grants] == [avoided]


def test_failures_of_three_users_pause_all_and_the_probe_is_for_one_who_has_not_failed():
    scene = proven(**HOME)
    for user in USERS:
        scene.stuck(1, **of(user))
        jobs(scene, 1, user)
    jobs(scene, 3, BOB, submitter="z")
    scene.cycle(after=40).remove()
    assert scene.reasons == {"pilots_failing": 13}
    assert [pause.made_for for pause in scene.plan.pauses] == [MadeFor(user="*")]
    assert granted(scene.cycle(after=20)) == {BOB: 1}
    scene.launch()
    assert granted(scene.cycle(after=15)) == {}
    scene.running(1, age=5, **of(BOB))
    assert granted(scene.cycle())[BOB] == 2


@pytest.mark.parametrize("is_ours", [False, True])
def test_three_submitters_images_pause_all_images_only_if_the_pilot_image_failed(is_ours):
    scene = proven()
    for name in "xyz":
        image = MadeFor(f"docker.io/library/{name}:1")
        scene.stuck(1, pilot_image_failed=is_ours, **of(image))
        jobs(scene, 1, image, submitter=name)
    jobs(scene, 1, A)
    jobs(scene, 1, ANY_JOB)
    assert granted(scene.cycle()) == ({ANY_JOB: 1} if is_ours else {ANY_JOB: 1, A: 1})


def test_failures_of_an_image_do_not_push_out_the_flavors_own():
    scene = Scene()
    scene.ended(3, Cause.FAILED, age=5, jobs_run=0, **of(ANY_JOB))
    images = scene.ended(20, Cause.FAILED, jobs_run=0, **of(A))
    assert scene.cycle().removed("ended") == set(images[5:])


def test_only_the_pilots_of_an_image_that_is_no_longer_allowed_drain():
    scene = proven(pilot={"job_images": [r".*/b:1"]})
    assert scene.settings.policy(scene.flavor).revision == proven().settings.policy(scene.flavor).revision
    scene.cannot_drain = ""
    busy = Slot(AD, Shape(), 1, 1, can_drain=True)
    [name], _ = scene.running(1, slot=busy, **of(A)), scene.running(1, slot=busy, **of(B))
    assert scene.cycle().drain() == {name: "outdated"}
