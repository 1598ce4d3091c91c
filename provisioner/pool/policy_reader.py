"""Keeps each schedd's own rules. If they cannot be read, its queue is served without them."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from provisioner.backoff import SCHEDD_POLICY
from provisioner.pool import policy
from provisioner.pool.access import PoolError
from provisioner.pool.collector import Schedd
from provisioner.pool.policy import Config, Policy, Records

CONFIG_INTERVAL = 120  # between readings of a configuration
EXPIRES = 600  # the last good reading is used for this long

T = TypeVar("T")
Call = Callable[..., Awaitable[Any]]  # runs a function with its arguments in a worker


class _Answer(Generic[T]):
    def __init__(self, default: T, interval: float) -> None:
        self._default, self._interval = default, interval
        self._good_at = self._due = -float("inf")
        self._failures = 0  # in a row
        self.value, self.error = default, ""

    async def refresh(self, call: Call, read: Callable[..., T], *arguments: object) -> None:
        if time.monotonic() < self._due:
            return
        try:
            self.value, self.error = await call(read, *arguments), ""
            self._good_at, self._failures = time.monotonic(), 0
            self._due = self._good_at + self._interval
        except PoolError as error:
            self.error = str(error).strip()
            if time.monotonic() - self._good_at > EXPIRES:
                self.value = self._default
            self._due = time.monotonic() + SCHEDD_POLICY.pause(self._failures)
            self._failures += 1


class PolicyReader:
    """For one schedd. Each query has a deadline of its own, so that its failure does not fail the queue's."""

    def __init__(self) -> None:
        self._config = _Answer(Config(), CONFIG_INTERVAL)
        self._records = _Answer(Records(), 0)  # its counts of running jobs must be as old as the queue
        self.problem = ""  # why the limits of a schedd that may have some are not known

    @property
    def latest(self) -> Policy:
        return Policy(self._config.value, self._records.value)

    async def refresh(self, call: Call, schedd: Schedd) -> None:
        await self._config.refresh(call, policy.read_config, schedd)
        if policy.has_records_to_read(schedd, self._config.value):
            await self._records.refresh(call, policy.read_records, schedd, self._config.value)
            errors = {"configuration": self._config.error, "user and project records": self._records.error}
            self.problem = "; ".join(f"its {what} cannot be read: {e}" for what, e in errors.items() if e)
        else:
            self._records, self.problem = _Answer(Records(), 0), ""
