"""The figures on which a full quota is shared anew, and the pilots that are chosen from them."""

from dataclasses import replace

import pytest
from test_fair_share import GPU, MANY, G, claim, policy, scene_with, with_gpus
from test_rebalancing import DOUBLE, MORE_MEMORY, asked, busy, end, full

from provisioner.accounting import Accounting, Holding
from provisioner.model import Shape, Slot
from provisioner.planning import share_tree
from provisioner.planning.situation import Situation
from provisioner.planning.submitter_shares import standings
from scenes import AD, BIG, SMALL, proven


def shares(scene):
    """Of those who hold more than theirs."""
    return [detail.rpartition(";")[0] for detail in scene.cycle().details("fair_share")]


def test_the_share_counts_the_pilots_that_this_plan_grants():
    scene, names = full(21, "cpus")
    end(scene, names[:4])
    scene.jobs(500, DOUBLE, submitter="b")
    assert shares(scene) == ["a holds 17 of 21 CPUs; their share is 10.5"]
    assert scene.granted_to == {"b": 2}


@pytest.mark.parametrize(("quota", "share"), [("cpus", 10), ("memory", 8.5)])
def test_what_is_free_is_divided_only_if_the_quota_is_in_cpus(quota, share):
    scene = proven(quota={quota: 20 if quota == "cpus" else "20Gi"})
    busy(scene, "a", 17)
    scene.jobs(500, Shape(4, 4096, 1024), "a", "a")
    scene.jobs(500, BIG, submitter="b")
    assert shares(scene) == [f"a holds 17 of 17 CPUs; their share is {share}"]


def test_a_share_is_at_most_what_the_waiting_jobs_of_all_classes_ask_for():
    scene, _ = full()
    scene.jobs(2, DOUBLE, submitter="b")
    scene.jobs(1, MORE_MEMORY, submitter="b")
    assert shares(scene) == ["a holds 20 of 20 CPUs; their share is 15"]


def test_pilots_under_another_quota_count_for_their_holder_and_are_not_divided():
    scene = proven(quota={"cpus": 20}, others={"c": {"paused": True, "preference": 1}})
    busy(scene, "a", 20)
    busy(scene, "b", 6, flavor=scene.flavors[1].id)
    busy(scene, "z", 30, flavor=scene.flavors[1].id)
    scene.jobs(500, submitter="a")
    scene.jobs(500, MORE_MEMORY, submitter="b")
    assert shares(scene) == ["a holds 20 of 26 CPUs; their share is 13"]


def test_what_the_other_members_of_a_group_hold_elsewhere_is_part_of_its_share():
    scene = proven(quota={"cpus": 20})
    elsewhere = {"y.c": Holding.of(3, 0), "y.d": Holding.of(5, 0)}
    rules = policy({}, G("x", 1, surplus=True), G("y", 1, surplus=True))
    scene.accounting = Accounting(rules, held_elsewhere=elsewhere)
    busy(scene, "x.a", 20)
    scene.jobs(500, submitter="x.a")
    scene.jobs(500, MORE_MEMORY, submitter="y.b")
    assert shares(scene) == ["x.a holds 20 of 20 CPUs; their share is 14"]


def test_a_further_pilot_takes_nothing_from_one_who_would_then_have_less_than_their_share():
    scene = proven(quota={"cpus": 20})
    scene.cannot_drain = ""
    busy(scene, "a", 2, BIG)
    busy(scene, "b", 4, MORE_MEMORY)
    scene.jobs(50, BIG, submitter="a")
    scene.jobs(50, Shape(1, 16384, 1024), submitter="b")
    assert asked(scene) == set()


def test_pilots_that_have_not_had_their_turn_are_passed_over():
    scene, names = full(4)
    scene.jobs(1, BIG, submitter="b")
    scene.cycle().now += 10
    end(scene, names[:1])
    [new] = busy(scene, "a", 1, job_age=2000)
    scene.pilots[new] = replace(scene.pilots[new], created=scene.now)
    [drained] = scene.cycle(after=60).drain()
    assert drained != new


def test_exactly_enough_cpus_leave():
    scene = proven(quota={"cpus": 17})
    scene.cannot_drain = ""
    busy(scene, "a", 1, job_age=900)
    sooner, _ = busy(scene, "a", 1, BIG, 800), busy(scene, "a", 1, BIG, 700)
    scene.jobs(1, Shape(8, 1024, 1024), submitter="b")
    assert asked(scene) == {*sooner}


def test_only_pilots_under_the_full_quota_make_room_in_it():
    flavors = {"one": {"quota": {"pilots": 2}}, "two": {"paused": True}}
    scene = proven(quota={"pilots": 4}, flavors=flavors)
    scene.cannot_drain = ""
    inside, _ = busy(scene, "a", 2), busy(scene, "a", 2, job_age=2000, flavor=scene.flavors[1].id)
    scene.jobs(1, BIG, submitter="b")
    [drained] = asked(scene)
    assert drained in inside


@pytest.mark.parametrize(("models", "drained"), [(("t4",), 0), (("a100",), 1), ((), 1)])
def test_a_queued_pilot_is_handed_over_only_if_it_will_have_the_right_gpu(models, drained):
    scene, add = with_gpus(gpus=4)
    add("a", GPU)
    scene.add(4, GPU, age=2000, flavor=scene.flavors[1].id, job_class="a 1", gpu_models=models)
    add("b", GPU, 1)
    fit = replace(scene.classes["b 1"].fits[scene.flavors[1].id], gpu_models=("t4", "l4"))
    scene.change("b 1", fits={scene.flavors[1].id: fit})
    assert scene.cycle().cycle(after=60).plan.is_contested
    assert any("leaving" in why.detail for *_, why in scene.plan.waiting) == bool(drained)


def test_two_claims_that_are_each_too_small_are_not_handed_over():
    shapes = [{"cpus": 8, "memory": "8Gi", "disk": "8Gi"}]
    scene, half = proven(quota={"pilots": 4}, flavors={"f": {"shapes": shapes}}), Shape(4, 4096, 4096)
    scene.cannot_drain = ""
    claims, held = ((scene.now - 600, half),) * 2, (("a", Holding.of(8, 0)),)
    scene.running(4, BIG, slot=Slot(AD, Shape(), 2, 2, claims=claims, can_drain=True, held=held))
    scene.jobs(1, BIG, submitter="b")
    assert len(asked(scene)) == 1


def test_dynamic_quotas_that_add_up_to_more_than_all_are_scaled_down():
    rules = policy({}, G("s", 20), G("x", 0.9, True), G("y", 0.6, True))
    assert share_tree.group_quotas(rules, 50) == pytest.approx({"": 50, "s": 20, "x": 18, "y": 12})


def test_a_concurrency_limit_is_divided_in_its_own_units():
    scene = scene_with(policy(limit_settings={"l_limit": 24}), {"a": MANY, "b": MANY})
    claim(scene, "a", 30)
    for key, amount in (("a", 4), ("b", 2)):
        scene.change(key, concurrency_limits=(("l", amount),))
    assert scene.cycle().granted_to == {"a": 3, "b": 6}


def test_a_ceiling_is_divided_equally_among_classes_and_a_small_one_is_served_whole():
    scene = scene_with(policy({"a": (500, 0, 12)}), {})
    sizes = (SMALL, MORE_MEMORY, Shape(1, 8192, 1024))
    for shape, jobs in zip(sizes, (MANY, 2, MANY), strict=True):
        scene.jobs(jobs, shape, submitter="a")
    assert scene.cycle().granted == dict(zip(sizes, (5, 2, 5), strict=True))


def test_the_share_that_is_shown_holds_a_whole_pilot_that_is_larger_than_its_job():
    scene = proven()
    claim(scene, "a", 2)
    scene.jobs(1, BIG, submitter="a", need=SMALL)
    scene.cycle()
    shown = standings(Situation(scene.snapshot, scene.settings, scene.evidence), scene.plan, gpus=False)
    assert shown == {"a": (1, 2, 10)}
