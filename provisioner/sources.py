"""Readings that go on in the background, so that a cycle never waits for a slow one."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from provisioner.errors import CallError, error_text

QUICK_READING = 0.5  # after one of these, cycles wait for a late source again
ARRIVALS_INTERVAL = 1  # between cycles, each schedd is asked this often whether it has new idle jobs
LEAST_CYCLE_INTERVAL = 2  # new jobs start a cycle early, but no sooner than this after the last one began
NO_ANSWER_YET = "no answer yet"

T = TypeVar("T")


class Pace:
    """Keeps a mean rate, and allows bursts: each use adds a pause, and time that was not used is saved."""

    def __init__(self) -> None:
        self.due = -math.inf  # the time of the next use

    def add(self, now: float, pause: float, *, saved: float) -> None:
        self.due = max(self.due, now - saved) + pause


@dataclass(frozen=True)
class SourceState:
    kind: str  # "collector", "schedd", "backend" or "accounts"
    name: str
    ok: bool
    error: str | None
    age: float  # since the last good reading; if there has been none, since the source was first known
    ever_read: bool


class Source(Generic[T]):
    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name
        self.value: T | None = None  # the last good reading
        self.error: str | None = None
        self.task: asyncio.Task[None] | None = None
        self.late = False  # it did not answer in time for the last cycle that waited for it
        self._good_at = time.monotonic()

    @property
    def ok(self) -> bool:
        return self.value is not None and self.error is None

    @property
    def age(self) -> float:
        return time.monotonic() - self._good_at

    @property
    def busy(self) -> bool:
        return self.task is not None and not self.task.done()

    def state(self) -> SourceState:
        error = self.error or (None if self.ok else NO_ANSWER_YET)
        return SourceState(self.kind, self.name, self.ok, error, self.age, self.value is not None)

    def refresh(self, read: Callable[[], Awaitable[T]]) -> None:
        """Starts a reading, unless one is under way."""
        if not self.busy:
            self.task = asyncio.create_task(self._read(read))

    async def _read(self, read: Callable[[], Awaitable[T]]) -> None:
        began = time.monotonic()
        try:
            self.value, self.error, self._good_at = await read(), None, time.monotonic()
        except Exception as error:  # an error of one source must not affect the others
            self.error = error_text(error)
        self.late = self.late and time.monotonic() - began > QUICK_READING


async def wait_for(sources: Iterable[Source[Any]], wait_timeout: float | None) -> None:
    """Waits for the readings that are likely to arrive in time; with no `wait_timeout`, for all."""
    tasks = {source.task: source for source in sources if source.task and source.busy}
    awaited = [task for task, source in tasks.items() if wait_timeout is None or not source.late]
    if awaited:
        _, pending = await asyncio.wait(awaited, timeout=wait_timeout)
        for task in pending:
            tasks[task].late = True


async def until(condition: Callable[[], object], timeout: float) -> None:
    """Waits for something that another thread does, but no longer than `timeout`."""
    end = time.monotonic() + timeout
    while not condition() and time.monotonic() < end:
        await asyncio.sleep(0.02)


async def cancel(tasks: Iterable[asyncio.Task[Any] | None]) -> None:
    running = [task for task in tasks if task]
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)


def start_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's threads, this one cannot delay the end of the process."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    # Otherwise asyncio logs an error that comes after the caller has stopped waiting.
    future.add_done_callback(lambda done: done.cancelled() or done.exception())

    def deliver(setter: Callable[[Any], None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(setter, value)

    def run() -> None:
        try:
            deliver(future.set_result, function())
        except Exception as error:
            deliver(future.set_exception, error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def answer(call: asyncio.Future[T], timeout: float) -> T:
    """The result of a thread, which is left running if it is late."""
    if not call.done():
        await asyncio.wait([call], timeout=timeout)
    if not call.done():
        raise CallError(f"no answer in {timeout:g} s")
    return call.result()
