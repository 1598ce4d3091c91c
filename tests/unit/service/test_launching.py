"""Launches and removals: what is sent, what stays pending, and what is reported."""

import pytest

from engines import Gate, Process, until
from provisioner.backend import BackendError, NoCapacity, Rejected
from provisioner.service import open_backend
from provisioner.testing import FakeBackend


def sizes_tried(process):
    return [launch.pilot.group.shape.cpus for launch in process.called("launch")]


def fail_sizes(process, error, sizes):
    record = process.site.intercept

    def intercept(method, launch):
        record(method, launch)
        if method == "launch" and launch.pilot.group.shape.cpus in sizes:
            raise error

    process.site.intercept = intercept


@pytest.mark.parametrize(
    ("error", "reason"),
    [(BackendError("500"), "launch_failed"), (NoCapacity("429", retry_after=1), "no_capacity")],
)
async def test_a_failing_backend_gets_one_launch_a_cycle_and_the_groups_take_turns(error, reason):
    process = Process()
    process.backends.connections["a"].opened.backend.concurrency = 8
    process.waiting = dict.fromkeys([1, 2, 3, 4], 5)
    fail_sizes(process, error, process.waiting)
    await process.cycle()
    for _ in range(3):
        [result] = (await process.cycle(after=100)).snapshot.launch_results
        assert (result.error, result.whole_backend) == ((reason, str(error)), True)
    assert sorted(sizes_tried(process)) == [1, 2, 3, 4]


async def test_a_refusal_stops_only_its_own_group_and_leaves_nothing_pending():
    process = Process()
    process.waiting = {1: 3, 2: 3}
    fail_sizes(process, Rejected("too large"), [2])
    await process.cycle()
    assert sorted(sizes_tried(process)) == [1, 1, 1, 2]
    assert sorted(process.pending()) == sorted(process.site.pilots())
    cycle = await process.cycle(after=1)
    results = [
        (each.group.shape.cpus, each.error, each.whole_backend) for each in cycle.snapshot.launch_results
    ]
    assert sorted(results) == [(1, None, False)] * 3 + [(2, ("rejected", "too large"), False)]
    assert (cycle.launches, process.pending()) == ({"a": 3}, [])


async def test_a_launch_with_no_reply_counts_until_a_late_enough_reading_lacks_it():
    process = Process(a={"quota": {"pilots": 1}})
    process.waiting = {1: 5}
    with process.site.failing(BackendError("the reply was lost"), "launch"):
        await process.cycle()
    await process.cycle(after=60)
    assert (len(process.pending()), process.site.pilots()) == (1, [])
    with process.site.failing(BackendError("down"), "observe"):
        await process.cycle(after=600)
    assert len(process.pending()) == 1
    await process.cycle()
    assert process.pending() == process.site.pilots() != []


@pytest.mark.parametrize(
    "event", ["timeout", "jobs removed", "lease lost", "new term", "unread", "reload", "shutdown"]
)
async def test_only_the_launch_in_flight_goes_on_and_it_stays_pending(event, monkeypatch):
    process = Process()
    process.waiting, gate = {1: 5}, Gate(process.site, "launch")
    await process.begin_cycle()
    if event == "timeout":  # so that the launcher looks at the clock often
        monkeypatch.setattr(open_backend, "TIMEOUT_MARGIN", 0.01 - 30)
    await until(lambda: gate.held)
    assert len(process.pending()) == 5
    process.waiting = {}
    if event == "timeout":
        process.time[0] += 1
        await process.backends.finish()
        assert "no answer" in process.backends.view().errors["a"]
    elif event == "jobs removed":
        await process.begin_cycle()
    elif event == "lease lost":
        process.term = None
    elif event == "new term":
        await process.backends.read(2, None)
    elif event == "unread":
        with process.site.failing(BackendError("down"), "observe"):
            await process.backends.read(1, None)
    elif event == "reload":
        await process.reload(a={})
    else:
        monkeypatch.setattr("provisioner.service.backends.CLOSE_TIMEOUT", 0)
        await process.backends.close()
    await gate.open()
    if event != "shutdown":
        await process.backends.finish()
    assert len(process.called("launch")) == 1
    assert process.pending() == process.site.pilots() != []


async def test_every_kind_of_failed_call_is_shown_until_it_succeeds(monkeypatch):
    monkeypatch.setattr(FakeBackend, "maintain", lambda self: self.site.intercept("maintain", None))
    process = Process()
    process.waiting = {1: 1}
    await process.cycle()
    [name] = process.site.pilots()
    process.site.start(name)
    process.site.finish(name, '{"cause": "preempted", "jobs_run": 1, "busy_seconds": 1}', 0)
    with process.site.failing(BackendError("403"), "remove"):
        with process.site.failing(BackendError("500"), "launch", "maintain"):
            await process.cycle()
        cycle = await process.cycle(after=100)
        assert cycle.errors == {"a": "launch failed: 500; maintain failed: 500; remove failed: 403"}
        assert (await process.cycle()).errors == {"a": "remove failed: 403"}
    await process.cycle()
    assert (await process.cycle()).errors == {}


async def test_a_launch_error_is_no_longer_shown_long_after_the_jobs_have_gone():
    process = Process()
    process.waiting = {1: 1}
    with process.site.failing(Rejected("403"), "launch"):
        await process.cycle()
    process.waiting = {}
    assert [(await process.cycle(after=400)).errors for _ in range(2)] == [{"a": "launch failed: 403"}, {}]


async def test_a_backend_is_not_maintained_while_a_launch_from_before_a_reload_is_in_flight(monkeypatch):
    monkeypatch.setattr(FakeBackend, "maintain", lambda self: self.site.intercept("maintain", None))
    process = Process()
    process.waiting, gate = {1: 1}, Gate(process.site, "launch")
    await process.begin_cycle()
    await until(lambda: gate.held)
    await process.reload(a={"quota": {"pilots": 9}})
    await process.cycle()
    assert len(process.called("maintain")) == 1
    await gate.open()
    await process.cycle()
    assert len(process.called("maintain")) == 2
