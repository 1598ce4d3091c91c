"""Feeds the ledger while this process is the leader. Nothing here makes a cycle wait."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from operator import attrgetter

from provisioner.config.costs import Price
from provisioner.engine import Cycle
from provisioner.errors import error_text
from provisioner.ledger.answers import LedgerState
from provisioner.ledger.database import COMMAND_WAIT
from provisioner.ledger.keeper import Keeper
from provisioner.ledger.records import Batch, Cursor, Gap, Sample, Source
from provisioner.model import FlavorId, Pilot
from provisioner.pool.reader import PoolReader
from provisioner.runtime import Term
from provisioner.service.backends import BackendSet
from provisioner.service.pilot_logs import PilotLogs
from provisioner.service.pilot_records import KEPT_FOR_THE_LEDGER, PilotRecords, record_of
from provisioner.service.run_records import RunRecords
from provisioner.sources import cancel, until
from provisioner.usage import JobRun

log = logging.getLogger(__name__)

MOST_MISSED = 20_000  # ended pilots that are remembered while the ledger cannot be read
ASK_AGAIN = 0.1  # seconds, for where the ledger stands


class Recorder:
    def __init__(self, keeper: Keeper, pool: PoolReader, backends: BackendSet, term: Term) -> None:
        self._keeper, self._pool, self._current_term = keeper, pool, term
        self._logs = PilotLogs(backends, self._write_log)
        self._term: int | None = None  # of the cycle that was recorded last
        self._latest: Cycle | None = None
        self._resuming: asyncio.Task[None] | None = None
        self._records: tuple[PilotRecords, RunRecords] | None = None  # None until it has resumed
        self._missed: dict[str, Pilot] = {}
        self._ended_in: dict[str, float] = {}  # by pilot: the batch with its end, until that is written
        self._at = 0.0  # of the last batch

    def record(self, cycle: Cycle) -> None:
        self._latest, term = cycle, self._current_term() if cycle.acted else None
        is_resuming = bool(self._resuming and not self._resuming.done())
        if term != self._term or (term and self._keeper.must_resume and not is_resuming):
            self._term = term
            self._resuming = asyncio.create_task(self._resume(self._resuming, self._records))
            self._records = None
        if term:
            self._write_cycle(cycle, _samples(cycle))

    def _write_cycle(self, cycle: Cycle, samples: Sequence[Sample]) -> None:
        if not self._records:
            self._write(Batch(0, samples=samples))
            ended = (each for each in cycle.evidence.pilots.ended.items() if each[0] not in self._missed)
            self._missed |= dict(islice(ended, max(0, MOST_MISSED - len(self._missed))))
            return
        try:
            self._write_changes(cycle, *self._records, samples)
        except Exception as error:  # planning goes on, and the next cycle starts from what the ledger has
            log.error("the cycle could not be recorded: %s", error_text(error), exc_info=error)
            self._term = None

    async def _resume(
        self, earlier: asyncio.Task[None] | None, old: tuple[PilotRecords, RunRecords] | None
    ) -> None:
        """Another leader may have written, or writes were lost. So it goes on from what the ledger has."""
        await cancel([earlier])
        if old:
            await old[1].stop()
        if not self._term:
            return
        self._keeper.resume()  # an answer that is ready now was for an earlier term
        while not (unfinished := self._keeper.resume()):
            await asyncio.sleep(ASK_AGAIN)
        self._records = PilotRecords(unfinished), RunRecords(unfinished, self._write_runs)
        if self._latest and self._term:
            self._write_cycle(self._latest, [])

    def _write_changes(
        self, cycle: Cycle, pilots: PilotRecords, runs: RunRecords, samples: Sequence[Sample]
    ) -> None:
        changes, self._missed = pilots.changes(cycle, self._missed.values()), {}
        cursors, gaps = runs.refresh(cycle, self._pool)
        prices, state = _prices(cycle, changes.ended), self._keeper.state
        self._ended_in = {name: at for name, at in self._ended_in.items() if not _is_written(at, state)}
        self._write(
            Batch(0, changes.pilots, (), changes.cursors | cursors, prices, changes.gaps + gaps, samples)
        )
        self._ended_in |= dict.fromkeys((pilot.name for pilot in changes.ended), self._at)
        self._logs.fetch(pilot for pilot in changes.ended if pilot.name in cycle.evidence.pilots.ended)

    def _write_runs(
        self, runs: Sequence[JobRun], cursors: Mapping[Source, Cursor], gaps: Sequence[Gap]
    ) -> None:
        if self._records:
            pilots = self._records[0].prolonged(runs, time.time())
            self._write(Batch(0, pilots, runs, cursors, gaps=gaps))

    def _write_log(self, pilot: Pilot, text: str) -> None:
        self._write(Batch(0, [record_of(pilot)._replace(placed=None, started=None, log=text)]))

    def _write(self, batch: Batch) -> None:
        if self._term and self._term == self._current_term():
            self._at = time.time()
            self._keeper.write(replace(batch, at=self._at))

    def may_remove(self, pilot: Pilot) -> bool:
        """Whether the ledger has all that it needs of an ended pilot, or has kept it waiting for too long."""
        state = self._keeper.state
        is_old = pilot.ending and time.time() - pilot.ending.at > KEPT_FOR_THE_LEDGER
        if state.error and (is_old or pilot.holds_resources):
            return True
        return bool(
            self._records
            and self._records[0].has_ended(pilot.name)
            and not self._keeper.must_resume
            and _is_written(self._ended_in.get(pilot.name, 0), state)
            and not self._logs.is_needed(pilot)
        )

    def warnings(self) -> list[str]:
        return list(self._records[1].warnings(self._pool)) if self._records else []

    async def use(self, pool: PoolReader) -> None:
        """Call it before the old pool's workers are closed."""
        self._pool = pool
        if self._records:
            await self._records[1].stop()

    async def finish(self) -> None:
        """For a single cycle: waits for the readings that it starts, and until they are written."""
        keeper = self._keeper
        await until(lambda: self._records or keeper.state.error, COMMAND_WAIT)
        if self._records:
            await asyncio.gather(self._records[1].finish(), self._logs.finish())
            await until(lambda: not keeper.state.backlog or keeper.state.error, COMMAND_WAIT)

    async def close(self) -> None:
        await cancel([self._resuming])
        await self._logs.stop()
        if self._records:
            await self._records[1].stop()


def _is_written(at: float, state: LedgerState) -> bool:
    return not state.backlog or at <= (state.written or 0)


def _samples(cycle: Cycle) -> list[Sample]:
    """None if the cycle saw nothing, since that is not the same as no jobs and no pilots."""
    if not (cycle.answered("collector") and cycle.answered("backend")):
        return []
    states = Counter(map(attrgetter("state"), cycle.evidence.pilots.active.values()))
    return [Sample(cycle.snapshot.now, sum(each.jobs for each in cycle.plan.waiting), **states)]


def _prices(cycle: Cycle, ended: Sequence[Pilot]) -> dict[FlavorId, Price]:
    """Also of the old names of renamed flavors. A flavor that is gone keeps its last price."""
    pilots = cycle.evidence.pilots
    examples = (*ended, *(members[-1].pilot for members in pilots.by_group.values()))
    flavors = {pilot.group.flavor_id: pilots.flavor_of(pilot) for pilot in examples}
    flavors |= {flavor.id: flavor.id for flavor in cycle.snapshot.flavors}
    return {old: cycle.settings.policy(new).price for old, new in flavors.items() if new in pilots.revisions}
