"""Keeps the negotiator's policy, and the use of the pool beside our pilots."""

import time
from collections.abc import Mapping
from functools import partial

from provisioner.accounting import Accounting, Holding, Policy
from provisioner.backoff import NEGOTIATOR
from provisioner.pool import collector, negotiator, slots
from provisioner.pool.access import PoolError
from provisioner.pool.kept_answer import Call, KeptAnswer
from provisioner.sources import Source

INTERVAL = 60  # between readings of the negotiator, and of the slots that are not ours


class AccountingReader:
    """Each query has a deadline of its own. A negotiator does not answer during its cycle."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._policy = KeptAnswer[tuple[Policy, str] | None](None, INTERVAL, NEGOTIATOR)
        self._published = KeptAnswer[Policy | None](None, INTERVAL, NEGOTIATOR)
        self._others = KeptAnswer[tuple[int, Mapping[str, Holding]]]((0, {}), INTERVAL, NEGOTIATOR)
        self._limits = KeptAnswer[Mapping[str, float]]({}, 0, NEGOTIATOR)
        self._period_due, self._period_misses = 0.0, 0
        self.period: float | None = None  # of the negotiation cycles
        self.source, self.limits_source = Source[None]("negotiator", ""), Source[None]("collector", "limits")

    def refresh(self, collector_name: str, ours: slots.Request) -> None:
        if self._others.is_due or self._policy.is_due or time.monotonic() >= self._period_due:
            self.source.refresh(partial(self._read, collector_name, ours))

    def refresh_limits(self, collector_name: str) -> None:
        """Call it in every cycle in which a job that has a concurrency limit waits."""
        if self._limits.is_due:
            read = partial(self._limits.refresh, self._call, collector.limits_in_use, collector_name)
            self.limits_source.refresh(read)

    async def _read(self, collector_name: str, ours: slots.Request) -> None:
        """One query at a time, so that they need only one worker."""
        await self._others.refresh(self._call, collector.other_slots, collector_name, ours)
        await self._read_period(collector_name)
        await self._policy.refresh(self._call, negotiator.read_policy, collector_name)
        if not self._policy.value:
            await self._published.refresh(self._call, negotiator.read_published_policy, collector_name)

    async def _read_period(self, collector_name: str) -> None:
        if time.monotonic() < self._period_due:
            return
        self._period_due = time.monotonic() + INTERVAL
        try:
            self.period = await self._call(negotiator.period, collector_name)
        except PoolError:
            return  # the query for its policy will give the cause
        if self.period is None:
            self._period_due = time.monotonic() + NEGOTIATOR.pause(self._period_misses)
        self._period_misses = self._period_misses + 1 if self.period is None else 0

    def latest(self) -> Accounting:
        policy, problem = self._policy.value or (self._published.value or Policy(), self._problem())
        if self._others.error and not problem:
            problem = f"the pool's other slots cannot be read ({self._others.error}), so they may not count"
        return Accounting(policy, *self._others.value, self._limits.value, problem)

    def _problem(self) -> str:
        if not self._policy.error:
            return ""  # the first reading is under way
        if self._published.value:
            result = "concurrency limits, and the priorities of submitters who have no usage, are not known"
        else:
            result = "submitters share equally"
        return f"the negotiator's policy cannot be read ({self._policy.error}), so {result}"
