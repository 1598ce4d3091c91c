"""Budgets: which pilots start, drain and are withdrawn."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from provisioner.model import Cause, Shape, Slot, State
from provisioner.usage import HOUR, Amounts, Period, Spent
from scenes import AD, BIG, SMALL, Scene, proven

# A new pilot can hold its node for exactly 10 hours, and for 9.75 once it runs.
LIFE = {"lifetime": "5h", "retirement": "4h42m"}
GPU = Shape(1, 1024, 1024, 1)
BUSY = Slot(AD, Shape(), running=1, jobs_started=1, can_drain=True)


def budgeted(others=None, **keys):
    scene = proven(others, pilot=LIFE, **keys)
    scene.cannot_drain = ""
    return scene


def cycle(scene, after=0, until=0, **amounts):
    now = scene.now + after
    period = Period.around(now, scene.settings.backends["b"].budget.per)
    return scene.cycle(after, spent={"b": Spent(period, now - until, Amounts(**amounts))})


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("day", (2028, 2, 29), (2028, 3, 1)),
        ("week", (2028, 2, 28), (2028, 3, 6)),
        ("month", (2028, 2, 1), (2028, 3, 1)),
        ("year", (2028, 1, 1), (2029, 1, 1)),
    ],
)
def test_periods_follow_the_calendar(name, start, end):
    period = Period(*(datetime(*day, tzinfo=UTC).timestamp() for day in (start, end)))
    for time in (period.start, datetime(2028, 2, 29, 13, tzinfo=UTC).timestamp(), period.end - 0.001):
        assert Period.around(time, name) == period
    assert Period.around(period.end, name).start == period.end


@pytest.mark.parametrize(("spent", "pilots"), [(0, 10), (0.1, 9), (60, 4), (90, 1)])
def test_each_pilot_needs_the_price_of_its_longest_life(spent, pilots):
    scene = budgeted(budget={"cpu_hours": 100})
    scene.jobs(30)
    assert cycle(scene, cpu_hours=spent).reasons == {"pilot_on_its_way": pilots, "budget": 30 - pilots}
    assert scene.details("budget") == [
        "what is left of the budget of backend b (cpu_hours = 100 per month)"
        " is reserved for the pilots that exist"
    ]
    scene.launch()
    assert not cycle(scene, cpu_hours=spent).granted


def test_a_budget_that_cannot_pay_for_one_pilot_says_what_that_needs():
    scene = budgeted(budget={"cpu_hours": 50})
    scene.jobs(1, BIG)
    scene.jobs(1)
    assert cycle(scene).granted == {SMALL: 1}
    assert scene.details("budget") == [
        "what is left of the budget of backend b (cpu_hours = 50 per month)"
        " cannot pay for a pilot, which may use 80"
    ]


def test_running_pilots_reserve_only_the_rest_of_their_lives():
    scene = budgeted(budget={"cpu_hours": 100})
    scene.running(8, age=4.75 * HOUR)
    scene.jobs(30)
    assert cycle(scene, cpu_hours=40).granted == {SMALL: 2}
    assert scene.plan.budgets["b"].reserved.cpu_hours == 40
    assert scene.plan.budgets["b"].rate.cpu_hours == 8


def test_a_pilot_from_older_settings_counts_with_its_own_end():
    scene = budgeted(budget={"cpu_hours": 100})
    slot = Slot(AD, Shape(), 1, 1, dies=scene.now + 80 * HOUR - 180)
    scene.running(1, slot=slot, revision="older")
    scene.running(1, age=4.75 * HOUR, slot=slot)  # a current pilot's word is not needed
    scene.running(5, inherited=True)
    assert cycle(scene).plan.budgets["b"].reserved.cpu_hours == 85


def test_what_the_ledger_does_not_have_yet_is_added():
    scene = budgeted(budget={"cpu_hours": 100})
    scene.pilots.clear()
    scene.running(1, age=5 * HOUR)
    scene.running(1, age=HOUR)
    scene.ended(1, Cause.IDLE, age=HOUR, lived=5 * HOUR)
    scene.ended(1, Cause.IDLE, age=3 * HOUR, lived=5 * HOUR)
    scene.add(1, age=5 * HOUR)  # a queued pilot is free
    assert cycle(scene, until=2 * HOUR, cpu_hours=10).plan.budgets["b"].spent.cpu_hours == 10 + 2 + 1 + 1


def test_the_price_is_the_sum_of_its_parts_and_a_flavor_overrides_single_keys():
    price = {"cpu_hour": 1, "gib_hour": 0.25, "gpu_hour": 100, "pilot_hour": 7}
    scene = budgeted(price=price, budget={"cost": 1000}, flavors={"f": {"price": {"pilot_hour": 0}}})
    scene.jobs(30, BIG)
    assert cycle(scene).granted == {BIG: 10}


def test_pilots_of_all_sizes_share_the_budget_and_the_tightest_limit_decides():
    scene = budgeted(price={"cpu_hour": 2}, budget={"cost": 400, "cpu_hours": 1000})
    scene.jobs(100)
    scene.jobs(100, BIG)
    assert sum(shape.cpus * number for shape, number in cycle(scene).granted.items()) == 20
    assert all("cost = 400" in detail for detail in scene.details("budget"))


def test_at_the_end_of_a_period_pilots_must_also_fit_the_next_one():
    scene = budgeted(budget={"cpu_hours": 100, "per": "day"})
    scene.jobs(300)
    assert cycle(scene, after=11 * HOUR, cpu_hours=97).granted == {SMALL: 3}
    assert cycle(scene, cpu_hours=0).granted == {SMALL: 10}


def test_a_spent_budget_drains_its_pilots_and_sends_the_jobs_elsewhere():
    scene = budgeted({"other": {"preference": 1, "quota": {"pilots": 2}}}, budget={"cpu_hours": 100})
    running, queued = scene.running(2, slot=BUSY), scene.add(1)
    scene.jobs(5)
    assert not cycle(scene, cpu_hours=99).drain()
    assert cycle(scene, cpu_hours=100).drain() == dict.fromkeys([*running, *queued], "budget")
    assert [grant.pilot.group.backend for grant in scene.plan.grants] == ["other"] * 2
    assert scene.details("budget") == ["the budget of backend b (cpu_hours = 100 per month) is spent"]


def test_a_spent_budget_withdraws_pilots_that_cannot_drain_and_have_not_started():
    scene = Scene(pilot=LIFE, budget={"cpu_hours": 100})
    unstarted = {*scene.add(1, drainable=False), *scene.stuck(3, age=HOUR, drainable=False)}
    scene.running(1, drainable=False)
    scene.jobs(5)
    for _ in range(4):
        cycle(scene, after=15, cpu_hours=100)
    assert scene.removed("surplus") | scene.removed("stuck") == unstarted


def test_pilots_that_spend_nothing_of_a_spent_budget_go_on():
    scene = budgeted(budget={"gpu_hours": 10}, flavors={"cpu": {}, "gpu": {"gpu": "nvidia.com/gpu"}})
    scene.running(1, slot=BUSY)
    [with_gpu] = scene.running(1, GPU, slot=BUSY, flavor=scene.flavors[1].id)
    scene.jobs(3)
    assert cycle(scene, gpu_hours=10).drain() == {with_gpu: "budget"}
    assert scene.granted == {SMALL: 3}


def test_spares_need_the_budget_too():
    scene = budgeted(budget={"cpu_hours": 25}, flavors={"f": {"spares": {"count": 5}}})
    assert cycle(scene).granted.total() == 2


@pytest.mark.parametrize("is_stale", [False, True])
def test_without_the_ledger_nothing_starts_and_nothing_drains(is_stale):
    scene = budgeted({"other": {"preference": 1, "quota": {"pilots": 1}}}, budget={"cpu_hours": 100})
    scene.running(1, slot=BUSY)
    scene.jobs(3)
    last_month = Period.around(scene.now - 20 * 24 * HOUR, "month")
    scene.cycle(spent={"b": Spent(last_month, last_month.end)} if is_stale else {})
    assert [grant.pilot.group.backend for grant in scene.plan.grants] == ["other"]
    assert scene.details("budget") == ["backend b has a budget, and the ledger has not been read"]
    assert not scene.plan.drains


def test_a_launch_that_is_under_way_is_reserved_for():
    scene = budgeted(budget={"cpu_hours": 10})
    scene.jobs(5)
    [grant] = cycle(scene).plan.grants
    spent = scene.snapshot.spent
    sent = replace(grant.pilot, name="sent", created=scene.now, state=State.QUEUED)
    assert not scene.cycle(spent=spent, launching=(sent,)).granted
