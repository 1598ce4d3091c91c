"""The ledger as a source of each cycle: it gives what the budgets have spent, and it can fail."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from provisioner.config.settings import Settings
from provisioner.deadline import Deadline
from provisioner.engine import Cycle
from provisioner.ledger.answers import LedgerError, LedgerState
from provisioner.ledger.database import COMMAND_WAIT, Database
from provisioner.ledger.keeper import Keeper, read_spent
from provisioner.sources import SourceState, start_thread, until
from provisioner.usage import Spent

if TYPE_CHECKING:
    from provisioner.ledger.store import Ledger

T = TypeVar("T")

KIND = "ledger"


class ReadOnlyLedger:
    """Stands in for the `Keeper` in a command or a dry run."""

    def __init__(self, settings: Settings) -> None:
        self._reading: asyncio.Future[None] | None = None
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        self._settings, self._database = settings, Database.of_command(settings)
        self.spent: Mapping[str, Spent] = {}
        self.state = LedgerState(self._database.where)

    def refresh(self) -> None:
        """Starts a reading of `spent`, unless one is under way."""
        if not self._reading or self._reading.done():
            self._reading = start_thread(self._read_spent)

    def _read_spent(self) -> None:
        settings = self._settings
        try:
            spent, error = read_spent(settings, time.time()), None
        except LedgerError as raised:
            spent, error = {}, raised
        if settings is self._settings:
            self.spent, self.state = spent, replace(self.state, error=error)

    def read(self, query: "Callable[[Ledger], T]", timeout: float = 5) -> T:
        from provisioner.ledger.store import Ledger

        ledger = Ledger(self._database)
        with Deadline(timeout):
            return query(ledger)

    def close(self) -> None:
        """No connection stays open."""


class LedgerSource:
    def __init__(self, ledger: Keeper | ReadOnlyLedger) -> None:
        self._ledger = ledger
        self._awaited: Settings | None = None  # the settings for whose budgets a cycle has waited
        self._good_at, self._ever_read = time.monotonic(), False

    async def refresh(self, settings: Settings, wait_timeout: float | None) -> None:
        """Only the first cycle after a start or a reload waits, and only if there is a budget."""
        ledger, budgets = self._ledger, _budgets(settings)
        if budgets and isinstance(ledger, ReadOnlyLedger):
            ledger.refresh()
        if settings is not self._awaited:
            self._awaited = settings
            timeout = COMMAND_WAIT if wait_timeout is None else wait_timeout / 2
            await until(lambda: ledger.spent.keys() >= set(budgets) or ledger.state.error, timeout)

    def added_to(self, cycle: Cycle, warnings: Sequence[str]) -> Cycle:
        state, budgets = self._ledger.state, _budgets(cycle.settings)
        if not (budgets or isinstance(self._ledger, Keeper)):
            return cycle  # it was not read
        if error := state.error:
            stopped = " and backends that have a budget start no pilots" if budgets else ""
            warnings = [f"ledger: reports are not up to date{stopped}, because {error.cause}", *warnings]
        else:
            self._good_at, self._ever_read = time.monotonic(), True
        if budgets and state.is_in_memory:
            text = "it is only in memory, so a restart forgets what the budgets have spent"
            warnings = [f"ledger: {text}; set [service] database", *warnings]
        age = time.monotonic() - self._good_at
        source = SourceState(KIND, "database", not error, str(error) if error else None, age, self._ever_read)
        others = (each for each in cycle.sources if each.kind != KIND)
        return replace(cycle, sources=(*others, source), warnings=tuple(warnings))


def _budgets(settings: Settings) -> list[str]:
    return [name for name, backend in settings.backends.items() if backend.budget]
