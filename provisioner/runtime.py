"""The clock, the threads and the randomness that a cycle uses. The simulator and the tests give their own."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from provisioner.sources import start_thread

T = TypeVar("T")

Term = Callable[[], int | None]
"""Gives the number of this process's current term as leader, or None while it must not act."""


class Runtime:
    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def start(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Runs a blocking function outside the event loop."""
        return start_thread(function)

    async def run(self, function: Callable[[], T]) -> T:
        """For long computations, so that they delay no HTTP route, watchdog message or lease renewal."""
        return await asyncio.shield(self.start(function))

    def random_bytes(self, count: int) -> bytes:
        return secrets.token_bytes(count)
