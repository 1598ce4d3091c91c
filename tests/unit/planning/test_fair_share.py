"""Grants follow the pool's priorities, floors, ceilings, group quotas and concurrency limits."""

import math
from collections import Counter
from random import Random

import pytest
from classad2 import ClassAd

from provisioner.accounting import Account, Accounting, AccountingGroup, Holding, Policy
from provisioner.model import Shape, Slot
from provisioner.planning import share_tree
from provisioner.planning.share_tree import Bounds
from provisioner.planning.situation import Situation
from provisioner.planning.submitter_shares import standings
from provisioner.pool.claims import concurrency_limits
from scenes import AD, BIG, SMALL, Scene, proven

GPU = Shape(2, 1024, 1024, 1)
WITH_GPUS = {"flavors": {"cpu": {}, "gpu": {"gpu": "nvidia.com/gpu"}}}


def policy(accounts=None, *groups, **fields):
    accounts = {
        name: Account(*each) if isinstance(each, tuple) else Account(each)
        for name, each in (accounts or {}).items()
    }
    return Policy(accounts, {group.name.lower(): group for group in groups}, **fields)


def scene_with(rules, queue, **backend):
    scene = proven(**backend)
    scene.accounting = Accounting(rules)
    for submitter, jobs in queue.items():
        scene.jobs(jobs, key=submitter, submitter=submitter)
    return scene


def claim(scene, submitter, pilots, shape=SMALL, **fields):
    held = ((submitter, Holding.of(shape.cpus, shape.gpus)),)
    return scene.running(pilots, shape, slot=Slot(AD, Shape(), 1, 1, held=held), job_class="gone", **fields)


G = AccountingGroup
PHYSICS = (G("p", 12), G("p.hep", 8), G("p.astro", 4), G("Chem", 8))
OPEN = tuple(group._replace(surplus=True) for group in PHYSICS)
MANY = 99


@pytest.mark.parametrize(
    ("rules", "queue", "granted"),
    [
        (policy({"a": 500, "b": 1500}), {"a": MANY, "b": MANY}, [15, 5]),
        (policy({"a": 500, "b": 1500}), {"a": 3, "b": MANY}, [3, 17]),
        (policy(nice_factor=1e10), {"nice-user.a": MANY, "b": MANY}, [0, 20]),
        (policy(nice_factor=1e10), {"nice-user.a": MANY, "b": 5}, [15, 5]),
        (policy(remote_factor=3000, local_domain="x"), {"a@x": MANY, "a@y": MANY}, [15, 5]),
        (policy({"a": 1e20, "b": 0.5}), {"a": MANY, "b": 4, "c": 6}, [10, 4, 6]),
        (policy({"a": (1e6, 6)}), {"a": MANY, "b": MANY, "c": MANY}, [6, 7, 7]),
        (policy({"a": (500, 30), "b": (500, 10)}), {"a": MANY, "b": MANY, "c": MANY}, [15, 5, 0]),
        (policy({"a": (500, 0, 2)}), {"a": MANY, "b": MANY, "c": MANY}, [2, 9, 9]),
        (policy({"a": (500, 0, 0)}), {"a": MANY, "b": 1}, [0, 1]),
        (policy({"p.hep.b": 1500}, *PHYSICS), {"p.hep.a": MANY, "p.hep.b": MANY, "CHEM.c": MANY}, [6, 2, 8]),
        (policy({}, *PHYSICS), {"p.hep.a": MANY, "p.other.b": MANY, "nowhere.c": MANY}, [8, 4, 8]),
        (policy({}, *PHYSICS[:1], *OPEN[1:]), {"p.hep.a": MANY, "p.astro.b": 1, "chem.c": 2}, [11, 1, 2]),
        (policy({}, *OPEN), {"p.hep.a": MANY, "p.astro.b": MANY, "chem.c": 2}, [12, 6, 2]),
        (policy({}, G("x", 6, surplus=True), G("y", 4)), {"x.a": MANY, "b": MANY}, [8, 12]),
        (policy({}, G("x", 30), G("y", 10)), {"x.a": MANY, "y.b": MANY, "c": MANY}, [15, 5, 0]),
        (policy({}, G("x", 30), G("y", surplus=True)), {"x.a": 15, "y.b": MANY}, [15, 5]),
        (policy({}, G("x", 1), G("x.y", 1, surplus=True, regroup=True)), {"x.y.a": MANY}, [20]),
        (policy({}, G("x", 8), G("y", 0.5, True)), {"x.a": MANY, "y.b": MANY, "c": MANY}, [8, 6, 6]),
        (policy({}, G("x", 0.9, True), G("y", 0.3, True)), {"x.a": MANY, "y.b": MANY}, [15, 5]),
        (policy({}, G("x", 20, factor=3000)), {"x.a": MANY, "x.b": MANY}, [10, 10]),
        (policy({"x.a": 500}, G("x", 20, factor=3000)), {"x.a": MANY, "x.b": MANY}, [15, 5]),
    ],
)
def test_a_quota_of_20_is_granted_and_reported_as_the_negotiator_would_divide_it(rules, queue, granted):
    scene = scene_with(rules, queue, quota={"pilots": 20}).cycle()
    assert [scene.granted_to[name] for name in queue] == granted
    shown = standings(Situation(scene.snapshot, scene.settings, scene.evidence), scene.plan, gpus=False)
    assert [shown[name].share if name in shown else 0 for name in queue] == pytest.approx(granted, abs=0.51)


def test_what_is_held_counts_wherever_it_is_and_whoever_the_pilot_was_started_for():
    scene = scene_with(Policy(), dict.fromkeys("abc", MANY), quota={"pilots": 24})
    scene.accounting = Accounting(held_elsewhere={"a": Holding.of(8, 0), "idle": Holding.of(500, 0)})
    scene.running(4, job_class="c", slot=Slot(AD, Shape(), 1, 1, held=(("b", Holding.of(1, 0)),)))
    assert scene.cycle().granted_to in (
        {"a": 3, "b": 7, "c": 10},
        {"a": 2, "b": 7, "c": 11},
        {"a": 3, "b": 6, "c": 11},
    )
    shown = standings(Situation(scene.snapshot, scene.settings, scene.evidence), scene.plan, gpus=False)
    assert shown["a"] == (MANY, 8, pytest.approx(32 / 3)) and shown["idle"] == (0, 500, 500)


def test_what_others_in_a_group_hold_counts_against_it():
    scene = scene_with(policy({}, G("x", 50), G("y", 50)), {"x.a": MANY, "y.b": MANY}, quota={"pilots": 20})
    claim(scene, "x.other", 8)
    assert scene.cycle().granted_to == {"x.a": 2, "y.b": 10}


def test_claims_count_for_a_submitter_whose_domain_is_not_known():
    scene = scene_with(Policy(), {"a": MANY, "b": MANY}, quota={"pilots": 20})
    claim(scene, "a@example.org", 8)
    assert scene.cycle().granted_to == {"a": 2, "b": 10}


def test_claims_count_for_a_submitter_whose_schedd_has_an_accounting_domain():
    scene = scene_with(Policy(), {"a@accounts": MANY, "b@accounts": MANY}, quota={"pilots": 20})
    claim(scene, "a@users", 8)
    claim(scene, "b@far", 2)
    assert scene.cycle(queue={"domains": ("users", "accounts")}).granted_to == {
        "a@accounts": 1,
        "b@accounts": 9,
    }


def with_gpus(**quota):
    scene = Scene({"first_burst": 1000}, quota=quota, **WITH_GPUS)

    def add(submitter, shape, jobs=MANY):
        key, flavor = f"{submitter} {shape.gpus}", scene.flavors[shape.gpus].id
        scene.jobs(jobs, shape, key, submitter)
        scene.change(key, fits={flavor: scene.classes[key].fits[flavor]})

    return scene, add


def test_gpus_and_cpus_are_shared_each_on_their_own():
    scene, add = with_gpus(gpus=6, cpus=112)
    claim(scene, "a", 10, BIG)
    claim(scene, "b", 2, GPU, flavor=scene.flavors[1].id)
    for submitter in "ab":
        add(submitter, GPU)
    assert scene.cycle().granted_to == {"a": 3, "b": 1}
    scene.classes.clear()
    for submitter in "bc":
        add(submitter, SMALL)
    assert scene.cycle().granted_to == {"b": 14, "c": 14}


def test_pilots_with_and_without_gpus_share_a_quota_that_both_need():
    scene, add = with_gpus(pilots=20)
    for submitter, shape in (("a", GPU), ("b", SMALL), ("c", SMALL)):
        add(submitter, shape)
    assert scene.cycle().granted_to == {"a": 10, "b": 5, "c": 5}


@pytest.mark.parametrize(
    ("quota", "granted"),
    [
        ({"pilots": 10}, {BIG: 2, GPU: 2}),
        ({"cpus": 64}, {BIG: 1, GPU: 13}),
        ({"pilots": 10, "gpus": 4}, {BIG: 4}),
    ],
)
def test_the_kind_of_pilot_that_has_less_of_its_quotas_goes_first(quota, granted):
    scene, add = with_gpus(**quota)
    claim(scene, "a", 3, BIG)
    claim(scene, "b", 3, GPU, flavor=scene.flavors[1].id)
    add("a", BIG)
    add("b", GPU)
    assert scene.cycle().granted == granted


def test_the_share_that_is_shown_counts_new_pilots_and_is_at_most_what_the_jobs_can_use():
    scene, add = with_gpus(gpus=10)
    scene.accounting = Accounting(policy({"b": (500, 9)}))  # a floor is in CPUs
    claim(scene, "a", 6, GPU, flavor=scene.flavors[1].id)
    claim(scene, "c", 1, GPU, flavor=scene.flavors[1].id)
    claim(scene, "d", 5)
    add("a", GPU, 1)
    add("b", GPU)
    scene.cycle()
    shown = standings(Situation(scene.snapshot, scene.settings, scene.evidence), scene.plan, gpus=True)
    assert shown == {"a": (1, 6, pytest.approx(4.5)), "b": (MANY, 0, pytest.approx(4.5)), "c": (0, 1, 1)}


def test_a_ceiling_counts_claims_and_pilots_on_their_way_once():
    scene = scene_with(policy({"a": (500, 0, 10)}), {"a": 50})
    claim(scene, "a", 3)
    claim(scene, "a", 1, GPU)
    scene.add(2, job_class="a")
    assert (scene.cycle().granted_to, scene.reasons) == ({"a": 3}, {"pilot_on_its_way": 5, "fair_share": 45})
    assert scene.details("fair_share") == ["a holds 5 CPUs, and has a ceiling of 10"]


@pytest.mark.parametrize(("cpus", "by_ceiling", "by_quota"), [(4, 0, 1), (8, 1, 1), (12, 1, 2)])
def test_the_last_job_may_exceed_a_groups_quota_but_not_a_ceiling(cpus, by_ceiling, by_quota):
    scene = scene_with(policy({"a": (500, 0, cpus)}, G("x", cpus)), {})
    for submitter in ("a", "x.b"):
        scene.jobs(5, BIG, submitter, submitter)
    assert [scene.cycle().granted_to["a"], scene.granted_to["x.b"]] == [by_ceiling, by_quota]


@pytest.mark.parametrize(("accounts", "pilots"), [(["a@x"], 2), (["a@x", "a@y"], 10)])
def test_a_submitter_whose_domain_is_not_known_has_the_only_account_of_that_name(accounts, pilots):
    scene = scene_with(policy(dict.fromkeys(accounts, (500, 0, 2))), {"a": 10})
    assert scene.cycle().granted_to == {"a": pilots}


def test_a_concurrency_limit_holds_while_our_quota_stops_some_of_its_jobs():
    scene, add = with_gpus(gpus=4)
    scene.accounting = Accounting(policy(limit_settings={"l_limit": 10}))
    add("a", GPU)
    add("b", SMALL)
    for key in list(scene.classes):
        scene.change(key, concurrency_limits=(("l", 1),))
    for _ in range(4):
        scene.cycle(after=15).launch()
    assert Counter(pilot.group.shape for pilot in scene.pilots.values()) == {GPU: 4, SMALL: 6}


def test_a_groups_room_is_not_granted_twice_when_our_quota_comes_free():
    scene = scene_with(policy({}, G("x", 12)), {"x.a": MANY}, quota={"pilots": 30})
    claim(scene, "z", 30)
    assert not scene.cycle().granted
    scene.pilots.clear()
    scene.slots.clear()
    scene.jobs(MANY, key="x.b", submitter="x.b")
    assert [scene.cycle(after=15).granted_to for _ in range(2)] == [
        {"x.a": 1, "x.b": 12},
        {"x.a": 6, "x.b": 6},
    ]


def test_jobs_that_get_no_pilot_do_not_raise_a_dynamic_quota():
    scene, add = with_gpus(gpus=3)
    scene.accounting = Accounting(policy({}, G("x", 0.25, True)))
    add("b", GPU)
    scene.cycle().launch()
    add("x.a", SMALL)
    assert scene.cycle().granted_to == {"x.a": 2}


@pytest.mark.parametrize("amount", ["1e308", "1e-320", "nan", "-1"])
@pytest.mark.parametrize("in_use", [0, 1e12])
def test_an_absurd_amount_of_a_concurrency_limit_costs_only_its_owner(amount, in_use):
    scene = scene_with(Policy(), {"a": 50, "b": 5})
    scene.accounting = Accounting(policy(limit_settings={"l_limit": 10}), limits_in_use={"l": in_use})
    scene.change("a", concurrency_limits=concurrency_limits(ClassAd({"ConcurrencyLimits": f"l:{amount}"})))
    assert scene.cycle().granted_to["b"] == 5


def test_jobs_at_their_ceiling_do_not_take_the_pilots_of_others():
    scene = scene_with(policy({"a": (500, 0, 0)}), {"a": 5, "b": 10})
    scene.add(10, job_class="b")
    assert (scene.cycle().granted, scene.reasons) == ({}, {"fair_share": 5, "pilot_on_its_way": 10})


def test_the_room_in_a_group_goes_to_the_member_who_holds_least():
    scene = scene_with(policy({}, G("X", 12)), {"x.a": MANY, "x.b": MANY})
    claim(scene, "x.a", 5)
    assert scene.cycle().granted_to == {"x.a": 1, "x.b": 6}
    assert set(scene.details("fair_share")) == {"group X holds 5 CPUs, may hold 12, and takes no surplus"}


def test_a_class_that_gets_no_pilot_leaves_the_room_in_its_group_to_the_others():
    scene = scene_with(policy({}, G("x", 12)), {"x.a": MANY}, quota={"memory": "12Gi"})
    scene.jobs(MANY, Shape(1, 16384, 1024), "large", "x.b")
    assert [scene.cycle().granted_to for _ in range(3)] == [{"x.a": 6}, {"x.a": 12}, {"x.a": 12}]


@pytest.mark.parametrize(("other_cpus", "others", "pilots"), [(0, 0, 0), (0, 6, 2), (30, 0, 10), (30, 6, 12)])
def test_a_dynamic_quota_grows_with_the_pilots_that_jobs_will_fill(other_cpus, others, pilots):
    rules = policy({}, G("x", 0.25, True))
    scene = scene_with(rules, {"x.a": 1000} | ({"b": others} if others else {}))
    scene.accounting = Accounting(rules, other_cpus)
    assert (scene.cycle().granted_to["x.a"], scene.granted_to["b"]) == (pilots, others)


@pytest.mark.parametrize(
    ("limits", "pilots"),
    [
        ([("license", 1)], 7),
        ([("license", 2)], 3),
        ([("license", 8)], 0),
        ([("license", 0.1)], 50),
        ([("db.one", 1), ("license", 1)], 2),
        ([("other", 1)], 20),
    ],
)
def test_concurrency_limits_bound_the_demand(limits, pilots):
    rules = policy(
        limit_settings={
            "license_limit": 10,
            "concurrency_limit_default_db": 2,
            "concurrency_limit_default": 20,
        }
    )
    scene = scene_with(rules, {"a": 50})
    scene.accounting = Accounting(rules, limits_in_use={"license": 3})
    scene.change("a", concurrency_limits=tuple(limits))
    assert (scene.cycle().granted.total(), scene.reasons["concurrency_limit"]) == (pilots, 50 - pilots)


def test_a_concurrency_limit_is_shared_by_priority_and_what_one_cannot_use_goes_to_the_others():
    rules = policy({"b": 1500, "c": (500, 0, 1)}, limit_settings={"l_limit": 13})
    scene = scene_with(rules, dict.fromkeys("abc", MANY))
    for key in "abc":
        scene.change(key, concurrency_limits=(("l", 1),))
    assert scene.cycle().granted_to == {"a": 9, "b": 3, "c": 1}
    assert "the limit l is 13, and 0 are in use" in scene.details("concurrency_limit")


def random_policy(random):
    names = ["x", "x.y", "x.z", "w"][: random.randint(0, 4)]
    groups = [
        G(name, random.choice([0, 0.2, 0.9] if dynamic else [0, 3, 40]), dynamic, random.random() < 0.6)
        for name in names
        for dynamic in [random.random() < 0.3]
    ]
    submitters = [f"{random.choice([*names, 'no.such'])}.u{number}" for number in range(random.randint(1, 8))]
    accounts = {
        name: (random.choice([0.5, 500, 900, 1e20]), random.choice([0, 0, 4]), random.choice([math.inf, 5]))
        for name in submitters
    }
    return policy(accounts, *groups, oversubscribed=random.random() < 0.5), submitters


@pytest.mark.parametrize("seed", range(150))
def test_shares_use_up_the_total_and_stay_within_their_bounds(seed):
    random = Random(seed)
    rules, submitters = random_policy(random)
    bounds = {
        name: Bounds(least := random.choice([0, 0, 7]), least + random.randint(0, 30)) for name in submitters
    }
    least, most = map(sum, zip(*bounds.values(), strict=True))
    total = random.uniform(least, most + 5)
    shares = share_tree.divide(share_tree.build(rules, submitters, total, gpus=seed % 2), total, bounds)
    assert sum(shares.values()) == pytest.approx(min(total, most))
    assert all(low - 1e-6 <= shares[name] <= high + 1e-6 for name, (low, high) in bounds.items())


@pytest.mark.parametrize("seed", range(100))
def test_grants_keep_every_limit_and_follow_the_shares(seed):
    random = Random(seed)
    rules, submitters = random_policy(random)
    queue = {name: random.randint(1, 40) for name in submitters}
    scene = scene_with(rules, queue, quota={"cpus": 30}).cycle()
    for name in submitters:
        assert scene.granted_to[name] <= min(queue[name], rules.account(name).ceiling)
    for key, group in rules.groups.items():
        inside = sum(
            n for name, n in scene.granted_to.items() if f"{rules.group_of(name)}.".startswith(f"{key}.")
        )
        assert group.surplus or group.dynamic or inside <= group.quota
    shown = standings(Situation(scene.snapshot, scene.settings, scene.evidence), scene.plan, gpus=False)
    assert {name: scene.granted_to[name] for name in shown} == pytest.approx(
        {name: each.share for name, each in shown.items()}, abs=2
    )
