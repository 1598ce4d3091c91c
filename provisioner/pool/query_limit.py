"""Limits how many schedds are queried at once, and keeps half of those places for schedds that answer.

A query is *slow* if it has stalled, or if its schedd's last query stalled and failed. If slow queries hold
more than half of the places while a normal one waits, one of them is cancelled, and is started again later.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from provisioner.pool.workers import Workers

STALLED_AFTER = 1  # seconds without an answer, beyond twice the expected time

T = TypeVar("T")


class _Cancelled(Exception):
    pass


@dataclass(eq=False)
class _Query:
    slow: bool
    may_start: asyncio.Event = field(default_factory=asyncio.Event)


class QueryLimit:
    def __init__(self, workers: Workers, places: int, timeout: float) -> None:
        self._workers, self._places, self._timeout = workers, places, timeout
        self._waiting: list[_Query] = []
        self._running: set[_Query] = set()
        self.stalled: set[str] = set()  # schedds whose last query stalled, and has had no answer

    async def call(
        self, schedd: str, expected: float, function: Callable[..., T], *arguments: object, timeout: float = 0
    ) -> T:
        """Runs a query in a worker. `expected` is its usual time. `timeout` can extend its deadline."""
        timeout = max(timeout, self._timeout)
        while True:
            with contextlib.suppress(_Cancelled):
                return await self._try(schedd, STALLED_AFTER + 2 * expected, function, arguments, timeout)

    async def _try(
        self,
        schedd: str,
        stalled_after: float,
        function: Callable[..., T],
        arguments: tuple[object, ...],
        timeout: float,
    ) -> T:
        query = _Query(started_slow := schedd in self.stalled)
        stalled = False

        def on_silence(seconds: float) -> None:
            nonlocal stalled
            if seconds >= min(stalled_after, self._timeout):
                stalled = query.slow = True
                self.stalled.add(schedd)
                must_give_way = self._slow() > self._places // 2 and not all(q.slow for q in self._waiting)
                if must_give_way and not started_slow:
                    query.slow = False  # it does not count as slow while its worker is being killed
                    raise _Cancelled

        self._waiting.append(query)
        try:
            self._start_waiting()
            await query.may_start.wait()
            result: T = await self._workers.run(function, arguments, timeout, on_silence=on_silence)
            stalled = False
            return result
        finally:
            if not stalled:
                self.stalled.discard(schedd)
            (self._running if query in self._running else self._waiting).remove(query)
            self._start_waiting()

    def _slow(self) -> int:
        return sum(query.slow for query in self._running)

    def _start_waiting(self) -> None:
        for query in list(self._waiting):
            if len(self._running) >= self._places:
                return
            if not query.slow or self._slow() < self._places // 2:
                self._waiting.remove(query)
                self._running.add(query)
                query.may_start.set()
