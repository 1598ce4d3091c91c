"""The one owner of a backend object. Every call goes through it, so it can close the backend safely."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from provisioner.backend import Backend, BackendError, Refusal
from provisioner.runtime import Runtime, Term
from provisioner.sources import answer

T = TypeVar("T")

TIMEOUT_MARGIN = 2
CLOSE_TIMEOUT = 1  # how long a process that is ending waits for its backends to close


class NotLeader(Refusal):
    """A call was not made, because the leader's term is over."""


class OpenBackend:
    """It serves one version of the backend's settings, and one term as leader or as standby."""

    def __init__(self, backend: Backend[Any], runtime: Runtime, current_term: Term, term: int | None) -> None:
        self.backend, self.runtime, self.term = backend, runtime, term
        self._current_term = current_term
        self._in_flight: set[asyncio.Future[Any]] = set()
        self._latest: dict[str, asyncio.Future[Any]] = {}  # by kind of call
        self._closed = False

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def timeout(self) -> float:
        """How long the service waits for a call. It matters only if the backend misses its own deadline."""
        return float(self.backend.settings.timeout) + TIMEOUT_MARGIN

    def start(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Runs a function that uses the backend, in a thread."""
        if self._closed:
            raise BackendError(f"backend {self.name} is being closed; try again")
        call = self.runtime.start(function)
        if not call.done():
            self._in_flight.add(call)
            call.add_done_callback(self._in_flight.discard)
        return call

    async def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        return await answer(self.start(function), timeout or self.timeout)

    async def call_one_at_a_time(self, kind: str, function: Callable[[], T]) -> T:
        """Fails while the last call of this kind hangs, so that threads do not pile up."""
        if kind in self._latest and not self._latest[kind].done():
            raise self.no_answer()
        call = self.start(function)
        self._latest[kind] = call
        return await answer(call, self.timeout)

    def no_answer(self) -> BackendError:
        return BackendError(f"no answer in {self.timeout:g} s")

    def as_leader(self, function: Callable[..., None], *arguments: object) -> Callable[[], None]:
        """The function, guarded. The term is tested in the calling thread, just before the call."""
        return partial(self._if_leader, function, *arguments)

    def _if_leader(self, function: Callable[..., None], *arguments: object) -> None:
        if self.term is None or self._current_term() != self.term:
            raise NotLeader("this process is no longer the leader")
        function(*arguments)

    def close(self) -> asyncio.Task[None]:
        """Refuses new calls at once. The task closes the backend when the calls in flight have returned."""
        self._closed = True
        return asyncio.create_task(self._close_when_unused())

    async def _close_when_unused(self) -> None:
        if self._in_flight:
            await asyncio.wait(self._in_flight)
        await asyncio.wait([self.runtime.start(self.backend.close)])
