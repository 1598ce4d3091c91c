"""The last good answer to a query that the service can do without."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from provisioner.backoff import Backoff
from provisioner.pool.access import PoolError

EXPIRES = 600  # the last good answer is used for this long

T = TypeVar("T")
Call = Callable[..., Awaitable[Any]]  # runs a function with its arguments in a worker


class KeptAnswer(Generic[T]):
    def __init__(self, default: T, interval: float, backoff: Backoff) -> None:
        self._default, self._interval, self._backoff = default, interval, backoff
        self._good_at = self._due = -float("inf")
        self._failures = 0  # in a row
        self.value, self.error = default, ""

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    async def refresh(self, call: Call, read: Callable[..., T], *arguments: object) -> None:
        if not self.is_due:
            return
        try:
            self.value, self.error = await call(read, *arguments), ""
            self._good_at, self._failures = time.monotonic(), 0
            self._due = self._good_at + self._interval
        except PoolError as error:
            self.error = str(error).strip()
            if time.monotonic() - self._good_at > EXPIRES:
                self.value = self._default
            self._due = time.monotonic() + self._backoff.pause(self._failures)
            self._failures += 1
