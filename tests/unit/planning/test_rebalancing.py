"""A full quota is shared anew: just enough pilots leave, the soonest first, and none comes back at once."""

from collections import Counter
from dataclasses import replace

import pytest
from test_fair_share import GPU, G, claim, policy, with_gpus

from provisioner.accounting import Accounting, Holding
from provisioner.model import Shape, Slot
from provisioner.sources import SourceState
from scenes import AD, BIG, SMALL, proven

DOUBLE, MORE_MEMORY = Shape(2, 2048, 2048), Shape(1, 4096, 1024)


def full(pilots=20, quota="pilots", **backend):
    """Submitter a has all of the quota, and wants more."""
    scene = proven(quota={quota: pilots}, **backend)
    scene.cannot_drain = ""
    scene.jobs(500, submitter="a")
    return scene, busy(scene, "a", pilots)


def busy(scene, submitter, pilots, shape=SMALL, job_age=600, **fields):
    names = claim(scene, submitter, pilots, shape, age=3000, **fields)
    for name in names:
        scene.slots[name] = replace(scene.slots[name], can_drain=True, claims=((scene.now - job_age, shape),))
    return names


def asked(scene, **cycle):
    """The pilots that are asked to drain, once the jobs have waited for a negotiation cycle."""
    assert scene.cycle(**cycle).plan.drains == ()
    drained = scene.cycle(after=60, **cycle).drain()
    assert set(drained.values()) <= {"fair_share"}
    return set(drained)


def end(scene, names):
    for name in names:
        del scene.pilots[name], scene.slots[name]


def test_one_pilot_drains_for_a_larger_job_which_then_gets_its_quota():
    scene, _ = full()
    scene.jobs(1, BIG, submitter="b")
    drained = asked(scene)
    assert (len(drained), scene.reasons) == (1, {"fair_share": 500, "quota.pilots": 1})
    assert scene.details("fair_share") == ["a holds 20 of 20 CPUs; their share is 12; backend b may have 20"]
    assert scene.details("quota.pilots")[0].endswith("other submitters' pilots are leaving to make room")
    scene.restart()
    assert asked(scene) == set()
    end(scene, drained)
    assert scene.cycle().granted == {BIG: 1}
    scene.launch()
    assert not scene.cycle(after=15).plan.drains


def test_cpus_that_come_free_one_by_one_are_kept_for_the_larger_job():
    scene, names = full(quota="cpus")
    end(scene, names[:2])
    scene.jobs(1, BIG, submitter="b")
    *first, last = asked(scene)
    assert len(first) == 5
    for name in first:
        end(scene, [name])
        assert (scene.cycle(after=15).granted, scene.plan.drains) == ({}, ())
    end(scene, [last])
    assert scene.cycle().granted == {BIG: 1}


def test_every_quota_that_lacks_room_gets_it():
    scene = proven(quota={"pilots": 20, "cpus": 21})
    scene.cannot_drain = ""
    busy(scene, "a", 20)
    scene.jobs(1, BIG, submitter="b")
    assert len(asked(scene)) == 7


def test_a_small_pilot_stays_if_a_large_one_must_leave_anyway():
    scene = proven(quota={"cpus": 17})
    scene.cannot_drain = ""
    _, sooner, _ = (
        busy(scene, "a", 1, job_age=900),
        busy(scene, "a", 1, BIG, 800),
        busy(scene, "a", 1, BIG, 700),
    )
    scene.jobs(1, Shape(6, 1024, 1024), submitter="b")
    assert asked(scene) == {*sooner}


@pytest.mark.parametrize("change", ["idle", "oldest job", "short jobs", "lifetime"])
def test_the_pilot_that_will_end_soonest_is_chosen(change):
    scene, names = full()
    slot = scene.slots[names[7]]
    scene.slots[names[7]] = {
        "idle": replace(slot, free=SMALL, running=0, claims=(), held=(), changed=scene.now),
        "oldest job": replace(slot, claims=((scene.now - 900, SMALL),)),
        "short jobs": replace(slot, jobs_started=4),
        "lifetime": replace(slot, dies=scene.now + 400),
    }[change]
    scene.pilots[names[7]] = replace(scene.pilots[names[7]], job_class=str(SMALL))
    scene.jobs(1, BIG, submitter="b")
    assert asked(scene) == {names[7]}


def test_another_pilot_drains_if_the_first_ones_job_is_long_overdue():
    scene, names = full()
    for name in names:
        scene.slots[name] = replace(scene.slots[name], jobs_started=30, claims=((scene.now - 50, SMALL),))
    scene.jobs(1, BIG, submitter="b")
    [first], later = asked(scene), Counter()
    for minute in range(20):
        for name in {*names} - {first, *later}:
            scene.slots[name] = replace(scene.slots[name], jobs_started=31 + minute)
        later.update(dict.fromkeys(scene.cycle(after=60).drain(), minute))
        if later:
            break
    assert len(later) == 1 and later.total() > 10


def test_a_queued_pilot_is_withdrawn_before_any_is_drained():
    scene, names = full()
    end(scene, names[:3])
    queued = scene.add(3, age=30)
    scene.jobs(1, BIG, submitter="b")
    assert (asked(scene), [*scene.plan.surplus]) == (set(), queued[:1])


@pytest.mark.parametrize(
    ("fit", "drained"), [({}, 0), ({"refused_by": frozenset(["ad"])}, 2), ({"duration": 9999}, 2)]
)
def test_no_pilot_drains_for_jobs_that_the_negotiator_can_give_it(fit, drained):
    scene, names = full()
    scene.slots |= {name: replace(scene.slots[name], dies=scene.now + 5000) for name in names}
    scene.jobs(50, key="b", submitter="b", **fit)
    assert len(asked(scene)) == drained


@pytest.mark.parametrize(("need", "drained"), [(SMALL, 0), (DOUBLE, 1)])
def test_a_pilot_of_a_fixed_shape_drains_if_it_is_cut_into_parts_that_are_too_small(need, drained):
    scene = proven(
        quota={"pilots": 4}, flavors={"f": {"shapes": [{"cpus": 8, "memory": "8Gi", "disk": "8Gi"}]}}
    )
    scene.cannot_drain = ""
    claims, held = ((scene.now - 600, SMALL),) * 8, (("a", Holding.of(8, 0)),)
    scene.running(4, BIG, slot=Slot(AD, Shape(), 8, 8, claims=claims, can_drain=True, held=held))
    scene.jobs(1, BIG, submitter="b", need=need)
    assert len(asked(scene)) == drained


def settle(scene):
    """Drained pilots end at once, and new ones get their job. Returns the drains, and the CPUs held."""
    drains = 0
    for _ in range(150):
        drained = scene.cycle(after=60).drain()
        drains += len(drained)
        end(scene, drained)
        for pilot, *_ in scene.plan.grants:
            [name] = busy(scene, scene.classes[pilot.job_class].submitter, 1, pilot.group.shape)
            scene.pilots[name] = replace(scene.pilots[name], created=scene.now)
    held = Counter()
    for slot in scene.slots.values():
        held[slot.held[0][0]] += slot.held[0][1].cpus
    return drains, held


@pytest.mark.parametrize(
    ("quota", "shape", "priority", "drains", "held"),
    [
        ("cpus", MORE_MEMORY, 500, 20, {"a": 20, "b": 20}),
        ("cpus", MORE_MEMORY, 1500, 10, {"a": 30, "b": 10}),
        ("cpus", BIG, 500, 16, {"a": 24, "b": 16}),
        ("pilots", BIG, 500, 3, {"a": 37, "b": 24}),
        ("cpus", BIG, 5e9, 0, {"a": 40}),
    ],
)
def test_shares_are_reached_a_few_pilots_at_a_time_and_then_nothing_changes(
    quota, shape, priority, drains, held
):
    scene, _ = full(40, quota)
    scene.accounting = Accounting(policy({"b": priority}))
    scene.jobs(500, shape, submitter="b")
    assert settle(scene) == (drains, held)


@pytest.mark.parametrize(("quota", "cpus", "priority"), [(16, 16, 600), (16, 8, 12000), (64, 48, 20000)])
def test_a_large_job_gets_the_room_that_was_made_for_it_though_the_others_then_have_less(
    quota, cpus, priority
):
    scene, _ = full(quota, "cpus")
    scene.accounting = Accounting(policy({"b": priority}))
    scene.jobs(1, Shape(cpus, 1024, 1024), submitter="b")
    *first, last = asked(scene)
    assert len(first) == cpus - 1
    end(scene, first)
    assert (scene.cycle(after=15).granted, scene.plan.drains) == ({}, ())
    end(scene, [last])
    assert scene.cycle(after=15).granted_to == {"b": 1}


def test_a_submitter_who_comes_later_may_use_what_is_kept_for_a_large_job():
    scene, _ = full(16, "cpus")
    scene.jobs(1, BIG, submitter="b")
    scene.accounting = Accounting(policy({"b": 600}))
    end(scene, list(asked(scene))[:3])
    scene.jobs(1, MORE_MEMORY, submitter="c")
    assert scene.cycle(after=15).granted_to == {"c": 1}


def test_a_submitters_last_pilot_drains_if_the_rest_of_the_quota_is_kept_unused():
    scene, names = full(16, "cpus")
    end(scene, names[1:])
    scene.jobs(1, Shape(16, 1024, 1024), submitter="b")
    assert asked(scene) == {names[0]}
    assert "leaving" not in "".join(why.detail for job, *_, why in scene.plan.waiting if job.submitter == "a")


def test_no_quota_is_kept_for_a_further_pilot_that_would_exceed_its_submitters_share():
    scene, names = full(20, "cpus")
    end(scene, names[9:])
    busy(scene, "b", 1, BIG)
    scene.jobs(50, BIG, submitter="b")
    assert settle(scene) == (0, {"a": 12, "b": 8})


def test_room_for_one_job_is_made_on_one_backend():
    scene = proven(quota={"cpus": 40}, others={name: {"quota": {"cpus": 40}} for name in "cd"})
    scene.cannot_drain = ""
    for flavor in scene.flavors:
        busy(scene, "a", 40, flavor=flavor.id)
    scene.jobs(1, BIG, submitter="b")
    assert len(asked(scene)) == 8
    assert not scene.cycle(after=60).plan.drains


def test_a_pilot_drains_although_a_small_submitter_has_a_job_on_each():
    scene = proven(
        quota={"pilots": 4}, flavors={"f": {"shapes": [{"cpus": 8, "memory": "8Gi", "disk": "8Gi"}]}}
    )
    scene.cannot_drain = ""
    claims, held = ((scene.now - 600, SMALL),) * 8, (("a", Holding.of(7, 0)), ("c", Holding.of(1, 0)))
    scene.running(4, BIG, slot=Slot(AD, Shape(), 8, 8, claims=claims, can_drain=True, held=held))
    scene.jobs(500, BIG, "a", "a", need=SMALL)
    scene.jobs(1, BIG, "b", "b", need=DOUBLE)
    assert len(asked(scene)) == 1


def test_the_kind_of_pilot_that_has_most_of_a_quota_gives():
    scene, add = with_gpus(pilots=20)
    scene.cannot_drain = ""
    without_gpus = busy(scene, "a", 19)
    busy(scene, "c", 1, GPU, flavor=scene.flavors[1].id)
    add("c", GPU)
    add("b", GPU._replace(memory_mib=8192))
    [drained] = asked(scene)
    assert drained in without_gpus


def test_many_new_submitters_get_at_most_a_quarter_of_the_quota_at_a_time():
    scene, _ = full(100)
    for number in range(100):
        scene.jobs(1, MORE_MEMORY, f"c{number}", f"c{number}")
    assert len(asked(scene)) == 25
    assert not scene.cycle(after=60).plan.drains


def test_a_tenth_of_the_quota_is_freed_at_a_time_and_first_pilots_do_not_wait_for_that():
    scene, _ = full(100)
    scene.jobs(500, MORE_MEMORY, submitter="b")
    assert len(asked(scene)) == 10
    assert not scene.cycle(after=60).plan.drains
    for number in range(15):
        scene.jobs(1, MORE_MEMORY, f"c{number}", f"c{number}")
    assert len(asked(scene)) == 15


def test_two_submitters_whose_jobs_each_need_the_whole_quota_take_turns_of_twenty_minutes():
    scene = proven(quota={"pilots": 1})
    scene.cannot_drain = ""
    busy(scene, "a", 1)
    scene.jobs(500, submitter="a")
    scene.jobs(500, MORE_MEMORY, submitter="b")
    assert settle(scene)[0] == 8


def test_only_those_over_their_share_give_and_a_group_gives_only_its_surplus():
    scene, names = full(10)
    end(scene, names)
    scene.accounting = Accounting(policy({}, G("x", 8), G("y", 1, surplus=True), G("z", 1)))
    _, surplus = busy(scene, "x.a", 8, job_age=900), busy(scene, "y.b", 2)
    scene.jobs(5, MORE_MEMORY, submitter="z.c")
    [drained] = asked(scene)
    assert drained in surplus


def test_what_a_submitter_holds_elsewhere_is_part_of_their_share():
    scene, _ = full()
    scene.accounting = Accounting(held_elsewhere={"b": Holding.of(19, 0)})
    scene.jobs(50, MORE_MEMORY, submitter="b")
    assert asked(scene) == set()
    scene.accounting = Accounting(held_elsewhere={"b": Holding.of(18, 0), "c": Holding.of(1000, 0)})
    assert len(scene.cycle().plan.drains) == 1


def test_a_gpu_job_gets_one_pilot_of_a_quota_that_is_full_of_pilots_without_gpus():
    scene, add = with_gpus(pilots=20)
    scene.cannot_drain = ""
    busy(scene, "a", 20)
    add("a", SMALL)
    add("b", GPU)
    drained = asked(scene)
    end(scene, drained)
    assert (len(drained), scene.cycle().granted) == (1, {GPU: 1})


def test_gpus_are_shared_anew_whatever_cpus_their_submitters_hold():
    scene, add = with_gpus(gpus=4)
    scene.cannot_drain = ""
    busy(scene, "b", 50)
    gpus = busy(scene, "a", 4, GPU, flavor=scene.flavors[1].id)
    add("a", GPU)
    add("b", GPU._replace(memory_mib=8192))
    drained = asked(scene)
    assert len(drained) == 2 and drained < {*gpus}
    assert scene.details("fair_share") == ["a holds 4 of 4 GPUs; their share is 2; backend b may have 4"]


@pytest.mark.parametrize(
    "case", ["own jobs", "too large", "ceiling", "cannot drain", "unread", "inherited", "spills"]
)
def test_no_pilot_drains_in_vain(case):
    others = {"others": {"c": {"preference": 9}}} if case == "spills" else {}
    scene, names = full(quota="cpus", **others)
    scene.jobs(
        1, Shape(21 if case == "too large" else 2, 1024, 1024), submitter="a" if case == "own jobs" else "b"
    )
    if case == "ceiling":
        scene.accounting = Accounting(policy({"b": (500, 0, 0)}))
    if case == "cannot drain":
        scene.cannot_drain = "no right"
    if case == "inherited":
        scene.pilots = {name: replace(scene.pilots[name], inherited=True) for name in names}
    sources = [SourceState("schedd", "ap2", case != "unread", None, 0, True)]
    assert asked(scene, sources=sources) == set()
