"""Which flavor a job asks first, and when it asks the next."""

from dataclasses import replace

import pytest

from provisioner.model import (
    Cause,
    FlavorId,
    Shape,
    Slot,
    State,
    Verdict,
)
from scenes import AD, BIG, SMALL, Scene

GPU = Shape(1, 1024, 1024, 1)
T4, L4, A100 = (
    {"name": n, "capability": c, "memory": m}
    for n, c, m in [("T4", 7.5, "16Gi"), ("L4", 8.9, "16Gi"), ("A100", 8, "80Gi")]
)


def order_of(flavors, shape=SMALL, others=None, fits=None, **backend):
    """Each flavor may have one pilot, so the grants show the order."""
    tables = {name: {"quota": {"pilots": 1}, **table} for name, table in flavors.items()}
    scene = Scene(others=others, flavors=tables, **backend)
    scene.jobs(9, shape)
    known = scene.classes[str(shape)].fits
    scene.change(
        str(shape), fits={key: replace(fit, **(fits or {}).get(key.flavor, {})) for key, fit in known.items()}
    )
    return scene, [grant.pilot.group.flavor for grant in scene.cycle().plan.grants]


def test_flavors_are_asked_in_the_order_of_the_settings_unless_they_have_a_preference():
    assert order_of({"z": {}, "a": {}, "m": {"preference": -1}})[1] == ["m", "z", "a"]


@pytest.mark.parametrize(("preference", "order"), [(0, ["f", "g"]), (1, ["g", "f"])])
def test_a_backends_preference_comes_before_a_flavors(preference, order):
    others = {"a": {"flavors": {"g": {"quota": {"pilots": 1}}}}}
    assert order_of({"f": {"preference": 5}}, others=others, preference=preference)[1] == order


def test_a_backends_own_rank_decides_among_equal_flavors():
    scene, _ = order_of({"f": {}, "g": {}})
    scene.flavors = [replace(flavor, rank=-index) for index, flavor in enumerate(scene.flavors)]
    assert [grant.pilot.group.flavor for grant in scene.cycle().plan.grants] == ["g", "f"]


def test_the_smallest_gpu_is_asked_first_and_an_unknown_one_last():
    flavors = {
        "any": {"gpu": "nvidia.com/gpu"},
        "a100": {"gpu": [A100]},
        "l4": {"gpu": [L4]},
        "t4": {"gpu": [T4]},
    }
    assert order_of(flavors, GPU)[1] == ["t4", "l4", "a100", "any"]


@pytest.mark.parametrize(("narrowed", "order"), [(False, ["both", "l4"]), (True, ["l4", "both"])])
def test_only_the_gpus_that_serve_the_job_count_for_the_order(narrowed, order):
    flavors = {"l4": {"gpu": [L4]}, "both": {"gpu": [T4, A100]}}
    a100 = order_of(flavors, GPU)[0].flavors[1].gpus[1].id
    assert order_of(flavors, GPU, fits={"both": {"gpu_models": (a100,) * narrowed}})[1] == order


def test_jobs_that_every_flavor_refuses_get_the_first_refusal():
    scene, _ = order_of(
        {"f": {}, "g": {"paused": True}, "h": {}, "no": {}}, fits={"no": {"verdict": Verdict.NO}}
    )
    assert scene.rows == [
        (1, "f", "pilot_on_its_way", ""),
        (1, "h", "pilot_on_its_way", ""),
        (7, "f", "quota.pilots", "flavor b/f may have 1"),
    ]


@pytest.mark.parametrize(
    ("backend", "cycle", "why"),
    [
        ({"paused": True}, {}, ("paused", "b/default")),
        ({}, {"unread": frozenset("b")}, ("backend_unread", "b")),
    ],
)
def test_a_paused_or_unread_backend_gets_nothing_and_the_next_gets_its_jobs(backend, cycle, why):
    scene = Scene(others={"c": {"flavors": {"next": {}}, "quota": {"pilots": 2}}}, **backend)
    scene.jobs(5)
    assert scene.cycle(**cycle).rows == [(2, "next", "pilot_on_its_way", ""), (3, "default", *why)]


def test_a_queued_pilot_on_an_unread_backend_does_not_hold_its_job_back():
    scene = Scene(others={"c": {}})
    scene.add(2)
    scene.add(1, state=State.STARTING)
    scene.jobs(3)
    assert [grant.pilot.group.backend for grant in scene.cycle(unread=frozenset("b")).plan.grants] == [
        "c"
    ] * 2


def test_a_full_quota_of_gpus_or_of_one_size_leaves_other_flavors_open():
    flavors = {"gpu": {"gpu": [T4]}, "one": {"quota": {"pilots_per_group": 1}}, "cpu": {}}
    scene = Scene(flavors=flavors, quota={"gpus": 0})
    scene.jobs(3, GPU)
    scene.jobs(3)
    for key, names in {str(GPU): ["gpu"], str(SMALL): ["one", "cpu"]}.items():
        scene.change(key, fits={f: fit for f, fit in scene.classes[key].fits.items() if f.flavor in names})
    assert (scene.cycle().granted_on, scene.reasons["quota.gpus"]) == ({"one": 1, "cpu": 2}, 3)


def test_a_flavor_that_is_full_for_one_class_may_still_serve_another_in_a_later_round():
    scene = Scene(flavors={"first": {"paused": True}, "second": {"quota": {"cpus": 4}}})
    scene.jobs(1, BIG)
    scene.jobs(2)
    scene.change(str(BIG), fits=dict(list(scene.classes[str(BIG)].fits.items())[1:]))
    assert scene.cycle().granted == {SMALL: 2}


@pytest.mark.parametrize(("waited", "pilots"), [({}, 0), ({120: 3}, 2), ({120: 6}, 5)])
def test_only_jobs_that_have_waited_long_enough_get_a_new_pilot(waited, pilots):
    scene = Scene(min_job_wait="2m")
    scene.jobs(6)
    scene.add(1)
    scene.change(waited=waited)
    too_new = [(5 - pilots, "default", "min_job_wait", "120 s")] * (pilots < 5)
    assert scene.cycle().rows == [(1 + pilots, "default", "pilot_on_its_way", ""), *too_new]


@pytest.mark.parametrize(("age", "on_next"), [(300, 0), (301, 4)])
def test_jobs_ask_the_next_flavor_when_their_pilots_have_been_queued_for_spill_after(age, on_next):
    scene = Scene(flavors={"f": {}, "g": {"quota": {"pilots": 4}}})
    scene.add(5, age=age, detail="0/3 nodes are available")
    scene.jobs(5)
    assert (len(scene.cycle().plan.grants), scene.granted_on["g"], scene.plan.surplus) == (
        on_next,
        on_next,
        {},
    )
    if on_next:
        assert scene.rows[1:] == [(1, "f", "pilot_queued", "0/3 nodes are available")]


def test_slow_pilots_stay_while_their_jobs_have_only_queued_pilots_elsewhere():
    scene = Scene(flavors={"f": {}, "g": {}})
    slow = scene.add(3, age=301)
    scene.add(1)
    scene.add(2, flavor=FlavorId("b", "g"))
    scene.jobs(3)
    assert (scene.cycle().granted, len(scene.plan.surplus)) == ({}, 1)
    scene.running(2, slot=Slot(AD, SMALL), flavor=FlavorId("b", "g"))
    assert set(slow[1:]) <= scene.cycle().plan.surplus.keys()


@pytest.mark.parametrize("proven", [False, True])
@pytest.mark.parametrize(("age", "on_next"), [(0, 0), (301, 20)])
def test_jobs_beyond_the_ramp_wait_for_their_flavor_unless_its_pilots_are_slow(proven, age, on_next):
    scene = Scene(flavors={"f": {}, "g": {}})
    scene.ended(proven, Cause.IDLE, jobs_run=1, busy=9000)
    scene.add(19)
    scene.add(1, age=age)
    scene.jobs(100)
    assert len(scene.cycle().plan.grants) == on_next
    last = ("g", "first_burst") if on_next else ("f", "ramp" if proven else "first_burst")
    assert scene.rows[-1][1:3] == last
