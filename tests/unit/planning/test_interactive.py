"""Jobs that a person waits for, and the spares that are kept for them."""

from collections import Counter

import pytest

from provisioner.model import ANY_JOB, Account, Cause, MadeFor, Purpose, Shape, Slot, SlotAd
from scenes import AD, BIG, SMALL, Scene, one_of_many_started, proven

IMAGE = MadeFor("docker.io/library/python:3")
ALICE = MadeFor(user="alice@lab")
IDLE = Slot(AD, SMALL, can_drain=True)


def session(scene, number=1, shape=SMALL, key="session", submitter="alice", made_for=ANY_JOB, **fit):
    scene.jobs(number, shape, key, submitter, made_for=made_for, account=Account("alice", 2001, 2001), **fit)
    scene.change(key, interactive=True)


def granted(scene):
    return Counter(grant.pilot.job_class or "spare" for grant in scene.plan.grants)


@pytest.mark.parametrize("made_for", [ANY_JOB, IMAGE])
@pytest.mark.parametrize("is_proven", [False, True])
def test_they_skip_the_first_burst_and_the_ramp(is_proven, made_for):
    scene = Scene({"first_burst": 2})
    scene.ended(is_proven, Cause.IDLE, jobs_run=1, busy=9000)
    scene.add(4, job_class="batch")
    scene.jobs(30, key="batch", submitter="bob", duration=1)
    session(scene, 30, made_for=made_for)
    assert granted(scene.cycle()) == {"session": 26 if made_for == ANY_JOB else 30}


def test_they_skip_min_job_wait():
    scene = proven(min_job_wait="5m")
    scene.jobs(3, key="batch")
    session(scene, 2)
    assert scene.cycle().reasons == {"min_job_wait": 3, "pilot_on_its_way": 2}


@pytest.mark.parametrize("interactive", [False, True])
def test_they_do_not_take_turns_on_a_few_pilots(interactive):
    scene = one_of_many_started()
    scene.ended(1, Cause.IDLE, jobs_run=50, busy=100)
    scene.jobs(9)
    scene.change(interactive=interactive)
    assert scene.cycle(after=20).reasons == {"pilot_on_its_way" if interactive else "short_jobs": 9}


def test_a_large_batch_is_not_interactive_whatever_it_says():
    scene = Scene({"first_burst": 2})
    session(scene, 26, key="a", submitter="mallory")
    session(scene, 25, key="b", submitter="mallory")
    session(scene, 50)
    assert granted(scene.cycle()) == {"a": 1, "b": 1, "session": 50}


def test_quotas_and_shares_hold_and_a_session_comes_before_its_submitters_batch():
    scene = proven(quota={"pilots": 4})
    session(scene, 10)
    scene.jobs(10, key="a batch", submitter="alice")
    scene.jobs(10, key="bob's", submitter="bob")
    assert granted(scene.cycle())["bob's"] == 2
    assert scene.plan.grants[0].pilot.job_class == "session"
    assert len(scene.plan.grants) == 4


@pytest.mark.parametrize("pilots", [1, 2])
def test_a_later_user_does_not_take_the_only_pilot_that_a_person_waits_for(pilots):
    scene = proven(flavors={"home": {"as_user": True}}, quota={"pilots": pilots})
    scene.cannot_drain = ""
    session(scene, pilots, made_for=ALICE)
    scene.running(pilots, age=1, slot=IDLE, job_class="session", made_for=ALICE)
    scene.cycle(after=5)
    for user in "bob", "carol":
        session(scene, key=user, submitter=user, made_for=MadeFor(user=f"{user}@lab"))
    taken = set()
    for _ in range(5):
        taken |= scene.cycle(after=20).drain().keys()
    assert len(taken) == pilots - 1


def test_a_pilot_that_ends_too_soon_is_no_supply():
    scene = proven()
    scene.running(1, slot=Slot(AD, SMALL, dies=scene.now + 3600))
    session(scene, duration=4 * 3600)
    assert granted(scene.cycle()) == {"session": 1}


def with_spares(count=3, running=3, flavor=None, **backend):
    scene = proven(
        flavors={"home": {"as_user": True, "spares": {"count": count}} | (flavor or {})}, **backend
    )
    scene.cannot_drain = ""
    spare = {"purpose": Purpose.SPARE, "job_class": ""}
    return scene, scene.running(running, slot=IDLE, **spare), scene.add(count - running, **spare)


def test_a_spare_gives_way_to_a_users_pilot_and_is_replaced_once_that_has_a_node():
    scene, _, _ = with_spares()
    assert not (scene.cycle().plan.grants or scene.plan.drains)
    session(scene, made_for=ALICE)
    assert granted(scene.cycle()) == {"session": 1}
    [(spare, reason)] = scene.drain().items()
    assert reason == "spare"
    [own] = scene.add(1, job_class="session", made_for=ALICE)
    assert not (scene.cycle(after=1).plan.grants or scene.plan.drains)
    del scene.pilots[spare], scene.pilots[own]
    scene.running(1, age=1, slot=IDLE, job_class="session", made_for=ALICE)
    assert granted(scene.cycle(after=15)) == {"spare": 1}
    assert not scene.plan.drains


def test_under_a_full_quota_the_spare_leaves_first():
    scene, _, _ = with_spares(count=30, quota={"pilots": 3}, running=3)
    scene.pilots = {name: pilot for name, pilot in scene.pilots.items() if pilot.started is not None}
    session(scene, 2, made_for=ALICE)
    assert granted(scene.cycle()) == {}
    leaving = scene.drain()
    assert len(leaving) == 2
    assert not scene.cycle(after=1).plan.drains
    for name in leaving:
        del scene.pilots[name]
    assert granted(scene.cycle(after=1)) == {"session": 2}


def test_a_job_waits_for_a_spares_quota_and_does_not_ask_the_next_backend():
    scene, _, _ = with_spares(count=2, running=2, quota={"pilots": 2}, others={"cloud": {"preference": 1}})
    session(scene, 3, made_for=ALICE)
    assert scene.cycle().granted_on == {"default": 1}
    assert scene.details("quota.pilots") == ["a spare is leaving to make room"]
    assert len(scene.drain()) == 2


def test_queued_spares_do_not_take_the_place_that_is_made():
    scene, _, queued = with_spares(count=5, running=2)
    assert not scene.cycle().removed("surplus")
    session(scene, made_for=ALICE)
    assert scene.cycle().removed("surplus") == set(queued)


@pytest.mark.parametrize(("shape", "age"), [(BIG, 0), (SMALL, 61)])
def test_no_spare_leaves_for_a_pilot_that_it_cannot_help(shape, age):
    scene, _, _ = with_spares()
    session(scene, shape=shape, made_for=ALICE)
    scene.add(1, shape, age, job_class="session", made_for=ALICE)
    assert not scene.cycle().plan.drains


def test_the_ad_of_a_spare_with_no_user_says_nothing_about_users_pilots():
    scene, _, _ = with_spares()
    own = SlotAd("own", {}, frozenset())
    scene.running(1, slot=Slot(own, Shape(), 1, 1), made_for=ALICE)
    assert scene.cycle().evidence.slot_ads.of(scene.flavor) == (own,)


def test_a_spare_inside_an_image_starts_its_jobs_and_gives_way_to_others():
    spares = [{"count": 1, "image": "python:3"}, {"count": 1}]
    scene = proven(flavors={"f": {"spares": spares, "pilot": {"job_images": [".*"]}}})
    scene.cannot_drain = ""
    assert {grant.pilot.made_for for grant in scene.cycle().plan.grants} == {IMAGE, ANY_JOB}
    spare = {"purpose": Purpose.SPARE, "job_class": "", "slot": IDLE}
    _, [plain] = scene.running(1, made_for=IMAGE, **spare), scene.running(1, **spare)
    session(scene, made_for=IMAGE)
    assert scene.cycle().reasons == {"pilot_ready": 1}
    assert ([grant.pilot.made_for for grant in scene.plan.grants], scene.plan.drains) == ([IMAGE], ())
    session(scene, key="other", made_for=MadeFor("docker.io/library/r:4"))
    assert scene.cycle().drain() == {plain: "spare"}


def test_a_spare_gives_way_while_another_schedd_is_unread():
    scene, _, _ = with_spares(quota={"pilots": 3})
    session(scene, made_for=ALICE)
    assert list(scene.cycle(has_unread_schedd=True).drain().values()) == ["spare"]


def test_no_more_spares_leave_than_a_user_may_have_pilots():
    scene, _, _ = with_spares(quota={"pilots": 3}, flavor={"per_user": {"pilots": 1}})
    for key in "ab":
        session(scene, 4, key=key, made_for=ALICE)
    assert len(scene.cycle().drain()) == 1


def test_a_pilot_that_stays_queued_gets_one_spare_only():
    scene, _, _ = with_spares()
    session(scene, made_for=ALICE)
    [spare] = scene.cycle().drain()
    scene.launch()
    del scene.pilots[spare]
    assert not any(scene.cycle(after=5).plan.drains for _ in range(20))


def test_each_further_pilot_gets_one_further_spare():
    scene, _, _ = with_spares(6, 6, quota={"pilots": 6})
    session(scene, made_for=ALICE)
    session(scene, key="bob", submitter="bob", made_for=MadeFor(user="bob@lab"))
    assert len(scene.cycle().drain()) == 2
    session(scene, 2, made_for=ALICE)
    assert [len(scene.cycle(after=1).drain()) for _ in range(2)] == [1, 0]


def test_another_spare_is_asked_if_one_does_not_leave():
    scene, _, _ = with_spares(quota={"pilots": 3})
    session(scene, made_for=ALICE)
    assert [len(scene.cycle(after=after).drain()) for after in (0, 59, 1)] == [1, 0, 1]


def test_no_spare_leaves_for_a_quota_that_it_does_not_hold():
    flavor = {"spares": {"count": 1, "shape": {"cpus": 8, "memory": "8Gi", "disk": "8Gi"}}}
    scene, _, _ = with_spares(0, 0, flavor, quota={"pilots_per_group": 1})
    scene.running(1, BIG, slot=IDLE, purpose=Purpose.SPARE, job_class="")
    scene.running(1, made_for=ALICE)
    session(scene, made_for=ALICE)
    assert scene.cycle().reasons == {"quota.pilots_per_group": 1}
    assert not scene.plan.drains
