"""The engine's own duties. The planner's rules are tested in tests/unit/planning."""

import asyncio
import threading
from dataclasses import replace

import pytest

from engines import PATIENCE, Process
from provisioner import engine
from provisioner.backend import Rejected
from provisioner.reasons import Reason, Why


@pytest.mark.parametrize("name", ["learn", "plan"])
async def test_the_event_loop_runs_while_the_engine_computes(name, monkeypatch):
    loop, compute, loop_ran = asyncio.get_running_loop(), getattr(engine, name), threading.Event()

    def needs_the_loop(*arguments):
        loop.call_soon_threadsafe(loop_ran.set)
        assert loop_ran.wait(PATIENCE)
        return compute(*arguments)

    monkeypatch.setattr(engine, name, needs_the_loop)
    process = Process()
    process.waiting = {1: 2}
    await process.cycle()
    assert (loop_ran.is_set(), len(process.site.pilots())) == (True, 2)


@pytest.mark.parametrize("cycles_in_the_pause", [0, 1])
async def test_a_pause_does_not_outlast_a_clock_that_goes_back(cycles_in_the_pause):
    process = Process()
    process.waiting = {1: 2}
    with process.site.failing(Rejected("403"), "launch"):
        await process.cycle()
    for _ in range(cycles_in_the_pause):
        assert (await process.cycle(after=1)).plan.grants == ()
    assert len((await process.cycle(after=-3600)).plan.grants) == 2


async def test_no_pilot_is_surplus_while_a_job_class_waits_to_be_evaluated():
    process = Process()
    process.waiting = {1: 2}
    await process.cycle()

    async def not_yet(queues, *_):
        [queue], why = queues, Why(Reason.NOT_EVALUATED)
        return (replace(queue, classes=tuple(replace(c, fits={}, blocked=why) for c in queue.classes)),)

    process.pool.fit = not_yet
    assert not (await process.cycle()).plan.surplus
    process.waiting = {}
    assert len((await process.cycle()).plan.surplus) == 2
