"""The engine, connected to the real pool and the real backends."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from provisioner.config.settings import Settings
from provisioner.engine import Cycle, Engine
from provisioner.ledger.keeper import Keeper
from provisioner.model import Queue
from provisioner.pool.fitting import FlavorDescription
from provisioner.pool.match_cache import MatchCache
from provisioner.pool.reader import PoolReader
from provisioner.runtime import Runtime, Term
from provisioner.service.backends import BackendSet
from provisioner.service.ledger_source import LedgerSource, ReadOnlyLedger
from provisioner.service.recorder import Recorder
from provisioner.service.tokens import latest_expiry
from provisioner.service.users import Users
from provisioner.sources import SourceState, cancel


class HTCondorPool(PoolReader):
    """Reads the pool, and fits its jobs, in the same worker processes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.pool, settings.service.name)
        self._match_cache = MatchCache(self.workers)
        self.users = Users(settings.users)

    async def fit(
        self, queues: Sequence[Queue], flavors: Sequence[FlavorDescription], wait_timeout: float | None
    ) -> tuple[Queue, ...]:
        fitted = await self._match_cache.attach(queues, flavors, wait_timeout)
        return await self.users.attach(fitted, wait_timeout)

    def states(self) -> list[SourceState]:
        return super().states() + self.users.states()

    def token_expiry(self) -> float | None:
        return latest_expiry(self.workers.tokens)

    async def close(self) -> None:
        await cancel([self._match_cache.task])
        await self.users.close()
        await super().close()


class Provisioner:
    def __init__(self, settings: Settings, term: Term, *, records: bool = False) -> None:
        """Unless it `records`, it does not make or change the ledger."""
        self.runtime = Runtime()
        self.pool = HTCondorPool(settings)
        self.backends = BackendSet(settings, self.runtime, term)
        self.ledger = Keeper(settings) if records else ReadOnlyLedger(settings)
        self.recorder: Recorder | None = None
        if isinstance(self.ledger, Keeper):
            self.recorder = Recorder(self.ledger, self.pool, self.backends, term)
            self.backends.may_remove = self.recorder.may_remove
        self._ledger_source = LedgerSource(self.ledger)
        self.engine = Engine(
            settings, self.runtime, self.pool, self.backends, term, lambda: self.ledger.spent
        )

    @property
    def settings(self) -> Settings:
        return self.engine.settings

    async def cycle(self, wait_timeout: float | None) -> Cycle:
        if not self.pool.slots_only:
            await self._ledger_source.refresh(self.settings, wait_timeout)
        cycle = await self.engine.step(wait_timeout)
        if self.recorder:
            self.recorder.record(cycle)
        return self._ledger_source.added_to(cycle, self.recorder.warnings() if self.recorder else ())

    async def complete_cycle(self) -> Cycle:
        """A cycle that waits for every reading and for its own launches, and includes their errors."""
        cycle = await self.cycle(None)
        await self.backends.finish()
        errors = self.backends.view().errors
        if self.recorder and cycle.acted:  # ended pilots are removed only when the ledger has them
            await self.recorder.finish()
            self.backends.remove([each for each in cycle.plan.removals if each.pilot.ending])
            await self.backends.finish()
            cycle = self._ledger_source.added_to(cycle, self.recorder.warnings())
        after = self.backends.view()
        token_expiry = dict([*cycle.token_expiry.items(), *after.token_expiry.items()])
        return replace(cycle, errors={**errors, **after.errors}, token_expiry=token_expiry)

    async def reconfigure(self, settings: Settings) -> None:
        """Call it between cycles. The evidence and the pending launches are kept."""
        await self.backends.reconfigure(settings)
        self.ledger.reconfigure(settings)
        if settings.pool != self.settings.pool:
            old, self.pool = self.pool, HTCondorPool(settings)
            if self.recorder:
                await self.recorder.use(self.pool)
            await old.close()
        elif settings.users != self.settings.users:
            await self.pool.users.close()
            self.pool.users = Users(settings.users)
        self.engine.reconfigure(settings, self.pool)

    async def close(self) -> None:
        if self.recorder:
            await self.recorder.close()
        await asyncio.gather(self.backends.close(), self.pool.close(), self.runtime.run(self.ledger.close))
