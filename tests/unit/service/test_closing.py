"""A backend is closed once, after its calls in flight, and gets no call after that."""

import asyncio
from functools import partial

import pytest

from engines import Gate, Process, settings_with, until
from provisioner.backend import BackendError
from provisioner.service.provisioner import Provisioner


@pytest.mark.parametrize("method", ["observe", "launch", "remove", "report"])
@pytest.mark.parametrize("cause", ["new settings", "renamed", "new term", "shutdown"])
async def test_a_backend_is_closed_only_after_its_calls_in_flight(method, cause, monkeypatch):
    monkeypatch.setattr("provisioner.service.backends.CLOSE_TIMEOUT", 60)
    process = Process()
    process.waiting = {1: 1}
    await process.cycle()
    [name] = process.site.pilots()
    process.site.start(name)
    process.site.finish(name, '{"cause": "preempted", "jobs_run": 1, "busy_seconds": 1}', 0)

    old, gate = process.backends.connections["a"].opened, Gate(process.site, method)
    if method == "report":  # as `explain` calls it
        old.start(partial(process.site.intercept, "report", None))
    await process.begin_cycle(wait_timeout=0 if method == "observe" else None)
    await until(lambda: gate.held)
    closed_during_call = []
    old.backend.close = lambda: closed_during_call.append(not gate.is_open)

    if cause == "new term":
        change = process.backends.read(2, 0)
    elif cause == "shutdown":
        change = process.backends.close()
    else:
        change = process.reload(**{"a" if cause == "new settings" else "b": {"quota": {"pilots": 9}}})
    changing = asyncio.create_task(change)

    def refuses_calls():
        try:
            old.start(lambda: None)
        except BackendError:
            return True

    await until(refuses_calls)
    await process.runtime.start(lambda: None)  # a close that did not wait would have started by now
    await gate.open()
    await changing
    await until(lambda: closed_during_call)
    assert closed_during_call == [False]


async def test_a_reload_keeps_a_backend_whose_settings_are_the_same():
    process = Process(a={}, b={"namespace": "other"})
    await process.cycle()
    await process.reload(a={}, b={"namespace": "other", "paused": True})
    assert process.backends.view().unread == {"b"}
    await process.cycle()
    assert process.called("close") == []
    await process.backends.close()
    assert len(process.called("close")) == 1


async def test_a_reload_that_adds_a_backend_tells_the_others_its_name():
    provisioner = Provisioner(settings_with({"a": {}}), lambda: None)
    await provisioner.reconfigure(settings_with({"a": {}, "b": {}}))
    assert provisioner.backends.connections["a"].opened.backend.other_backends == {"b"}
    await provisioner.close()
