"""A runtime with which the same input always gives the same cycles."""

import asyncio
from collections.abc import Callable
from random import Random
from typing import TypeVar

from provisioner.runtime import Runtime

T = TypeVar("T")


class VirtualRuntime(Runtime):
    """It reads a given clock, starts no threads, and has seeded randomness."""

    def __init__(self, clock: Callable[[], float], seed: int = 0) -> None:
        self._clock, self._random = clock, Random(seed)

    def now(self) -> float:
        return self._clock()

    def monotonic(self) -> float:
        return self._clock()

    def start(self, function: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        return future

    def random_bytes(self, count: int) -> bytes:
        return self._random.randbytes(count)
