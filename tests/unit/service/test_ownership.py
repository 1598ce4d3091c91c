"""Pilots under an old backend name, and pilots that another instance of the service launches."""

import pytest

from engines import Gate, Process, until
from provisioner.backend import BackendError, Group, Pilot, Shape
from provisioner.service import second_instance
from provisioner.testing.fake import StoredPilot

QUOTA = {"quota": {"pilots": 3}}


def counts(cycle):
    return {name: len(each.pilots) for name, each in cycle.snapshot.backends.items()}


def warnings(cycle):
    return [(name, text) for name, each in cycle.snapshot.backends.items() for text in each.warnings]


async def with_three_pilots():
    process = Process(old=QUOTA)
    process.waiting = {1: 10}
    await process.cycle()
    return process


@pytest.mark.parametrize("how", ["reload", "restart"])
async def test_a_renamed_backend_counts_uses_and_removes_the_old_pilots(how):
    process = await with_three_pilots()
    if how == "reload":
        await process.reload(new=QUOTA)
    else:
        process = Process(process, new=QUOTA)
        process.waiting = {1: 10}
    cycle = await process.cycle()
    assert (counts(cycle), cycle.plan.grants, process.pending()) == ({"new": 3}, (), [])
    assert sum(each.jobs for each in cycle.plan.waiting if each.why.reason == "pilot_on_its_way") == 3
    [(backend, text)] = warnings(cycle)
    assert backend == "new" and '"old"' in text

    process.waiting = {}
    for _ in range(6):
        cycle = await process.cycle()
    assert (process.site.pilots(), warnings(cycle)) == ([], [])


async def test_a_launch_in_flight_counts_on_the_renamed_backend():
    process = Process(old={"quota": {"pilots": 1}})
    process.waiting, gate = {1: 10}, Gate(process.site, "launch")
    await process.begin_cycle()
    await until(lambda: gate.held)
    await process.reload(new={"quota": {"pilots": 1}})
    assert (await process.begin_cycle()).plan.grants == ()
    await gate.open()
    cycle = await process.cycle()
    assert (counts(cycle), cycle.plan.grants, process.pending()) == ({"new": 1}, (), [])


async def test_only_the_first_backend_that_lists_an_old_pilot_adopts_it():
    process = await with_three_pilots()
    process.waiting = {}
    await process.reload(far={"namespace": "other"}, first={}, second={})
    assert counts(await process.cycle()) == {"far": 0, "first": 3, "second": 0}


async def test_pilots_stay_counted_where_they_run_when_their_backends_name_moves_to_another_place():
    process = await with_three_pilots()
    await process.cycle()
    await process.reload(old={"namespace": "other", "paused": True}, new=QUOTA)
    cycle = await process.cycle()
    assert (counts(cycle), cycle.plan.grants) == ({"old": 0, "new": 3}, ())


@pytest.mark.parametrize("stale", ["a", "b", "a, never read"])
async def test_two_backends_in_one_namespace_never_count_each_others_pilots(stale):
    """Not even if one reading is older than the other, and so has a pilot that the other lacks."""
    backends = {"a": QUOTA, "b": {"paused": True}}
    leader = Process(**backends)
    standby = Process(leader, **backends)
    standby.term = None
    if stale == "a":
        await standby.cycle()
    leader.waiting = {1: 3}
    await leader.cycle()
    if stale == "b":
        await standby.cycle()
        leader.site.stored.clear()

    def down():
        raise BackendError("down")

    standby.backends.connections[stale[0]].opened.backend.observe = down
    cycle = await standby.cycle()
    assert (counts(cycle), warnings(cycle)) == ({"a": 0, "b": 0}, [])


async def settled(process):
    for _ in range(3):
        await process.cycle(after=100)
    return process


async def test_a_second_acting_instance_is_warned_of_until_it_has_stopped():
    first = await settled(Process())
    second = Process(first)
    second.waiting = first.waiting = {1: 1}
    await second.cycle()
    await first.cycle()
    assert warnings(await first.cycle()) == [("a", second_instance.WARNING)]
    assert warnings(await first.cycle(after=second_instance.WARNING_SHOWN)) == []


@pytest.mark.parametrize(
    "case", ["restart", "standby", "new term", "lost reply", "inherited", "listed late", "clock ahead"]
)
async def test_no_false_alarm_of_a_second_instance(case):
    process = Process()

    def appear(age=0, **more):
        pilot = Pilot("x", Group("a", "default", Shape(1)), created=process.time[0] - age, **more)
        process.site.stored["x"] = StoredPilot(pilot, process.engine.settings.service.name)

    if case in ("restart", "clock ahead"):  # the last process had a launch in flight
        await process.cycle()
        await process.cycle(after=60)
        appear(age=-3600 if case == "clock ahead" else 0)
    elif case in ("standby", "new term"):
        await settled(process)
        process.term = None
        await process.cycle()
        appear()
        process.term = 2 if case == "new term" else None
    elif case == "lost reply":
        await settled(process)
        process.waiting = {1: 1}
        with process.site.failing(BackendError("lost"), "launch"):
            await process.cycle()
        process.waiting = {}
        await settled(process)
        assert process.pending() == []
        process.site.create(*process.called("launch"), process.engine.settings.service.name)
    else:
        await settled(process)
        appear(age=1000 if case == "listed late" else 0, inherited=case == "inherited")
    cycles = [await process.cycle(after=100) for _ in range(3)]
    assert counts(cycles[0]) == {"a": 1}
    assert [warnings(cycle) for cycle in cycles] == [[], [], []]


@pytest.mark.parametrize("other_has_pilots", [True, False])
async def test_a_rename_beside_another_backend_in_the_namespace_doubles_no_quota(other_has_pilots):
    other = {"quota": {"pilots": 2 * other_has_pilots}}
    process = Process(other=other, old={"quota": {"pilots": 5}})
    process.waiting = {1: 20}
    await process.cycle()
    process = Process(process, other=other, new={"quota": {"pilots": 5}})
    process.waiting = {1: 20}
    cycle = await process.cycle()
    assert cycle.plan.grants == ()
    assert counts(cycle) == ({"other": 2, "new": 5} if other_has_pilots else {"other": 5, "new": 0})


async def test_a_launch_in_flight_counts_on_the_new_backend_that_is_most_like_the_old_one():
    process = Process(old={"quota": {"pilots": 1}})
    process.waiting, gate = {1: 10}, Gate(process.site, "launch")
    await process.begin_cycle()
    await until(lambda: gate.held)
    await process.reload(far={"namespace": "other", "paused": True}, new={"quota": {"pilots": 1}})
    assert (await process.begin_cycle()).plan.grants == ()
    await gate.open()
