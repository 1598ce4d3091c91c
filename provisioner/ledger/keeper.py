"""The ledger for the service: a thread does the writing, so no fault of the database delays a cycle."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from provisioner.config.settings import Settings
from provisioner.deadline import Deadline
from provisioner.errors import error_text
from provisioner.ledger.answers import LedgerError, LedgerState, NoLedger
from provisioner.ledger.backlog import LARGEST_TRANSACTION, Backlog, size
from provisioner.ledger.database import COMMAND_WAIT, Database
from provisioner.ledger.records import Batch, Unfinished
from provisioner.usage import Period, PeriodName, Spent

if TYPE_CHECKING:
    from provisioner.ledger.store import Ledger

T = TypeVar("T")
log = logging.getLogger(__name__)

RETRY = 2.0  # seconds after a failure
REFRESH = 30.0  # with nothing to write, the database is tried this often
BURST = 50  # transactions. After these, batches are gathered, for `CYCLES_PER_WRITE`
CYCLES_PER_WRITE = 2  # half of a small transaction's CPU time does not depend on its size
STALLED = 20.0  # a step that takes longer counts as a failure, until it ends


class Keeper:
    """Only `read`, `close` and `resume` with `wait` block their caller."""

    def __init__(self, settings: Settings) -> None:
        self._changed = threading.Condition()  # guards all below, and is never held while the database works
        self._database = Database.of_service(settings.service)
        self._budgets = _budgets(settings)
        self._backlog = Backlog()
        self._writing: Batch | None = None
        self._spent: Mapping[str, Spent] = {}
        self._error: LedgerError | None = None
        self._written: float | None = None
        self._busy_since: float | None = None
        self._next_step = 0.0
        self._pace, self._next_write = _pace(settings), -math.inf
        self._must_resume = True
        self._was_lost = False
        self._wants_unfinished = False
        self._unfinished: Unfinished | None = None
        self._closing = False
        self._opening = threading.Lock()
        self._opened: tuple[Database, Ledger] | None = None
        self._thread = threading.Thread(target=self._run, name="ledger", daemon=True)
        self._thread.start()

    @property
    def must_resume(self) -> bool:
        """True at the start, and when writes were lost. No cursor moves until `resume` has given a value."""
        return self._must_resume

    def write(self, batch: Batch) -> None:
        with self._changed:
            if not self._backlog.add(replace(batch, cursors={}) if self._must_resume else batch):
                if not self._must_resume:
                    log.warning("the ledger's backlog is full; what is missed will be read again later")
                self._must_resume = True
            self._changed.notify_all()

    def resume(self, wait: float = 0) -> Unfinished | None:
        """Ask until it gives a value. Then forget what you have written, and go on from that value."""
        with self._changed:
            self._wants_unfinished = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._unfinished, wait)
            unfinished, self._unfinished = self._unfinished, None
            if unfinished:
                self._must_resume = self._wants_unfinished = False
            return unfinished

    @property
    def spent(self) -> Mapping[str, Spent]:
        """For each backend that has a budget. Empty while the database fails."""
        with self._changed:
            if self.state.error:
                return {}
            return {
                backend: _in_period(spent, Period.around(time.time(), self._budgets[backend]))
                for backend, spent in self._spent.items()
            }

    @property
    def state(self) -> LedgerState:
        with self._changed:
            where, error = self._database.where, self._error
            if not error and self._busy_since and time.monotonic() - self._busy_since > STALLED:
                error = LedgerError(f"the ledger {where} does not answer", "check its disk or its server")
            if not error and self._was_lost and self._budgets:
                error = LedgerError(
                    f"the ledger {where} was deleted or replaced, and may lack what the budgets have spent",
                    "restore it or lower the budgets, and then restart the service",
                )
            waiting = self._backlog.records + (size(self._writing) if self._writing else 0)
            waiting = waiting or int(bool(self._backlog or self._writing))  # a batch may have only cursors
            return LedgerState(where, error, self._written, waiting)

    def read(self, query: "Callable[[Ledger], T]", timeout: float = 5) -> T:
        ledger = self._ledger(self._database)
        with Deadline(timeout):
            return query(ledger)

    def reconfigure(self, settings: Settings) -> None:
        with self._changed:
            database, budgets = Database.of_service(settings.service), _budgets(settings)
            if database.where != self._database.where:
                self._start_over()
                self._spent, self._was_lost = {}, False
            self._spent = {
                name: self._spent[name] for name in self._spent if budgets.get(name) == self._budgets[name]
            }
            self._database, self._budgets, self._next_step = database, budgets, 0
            self._pace = _pace(settings)
            self._changed.notify_all()

    def close(self, timeout: float = 5) -> None:
        """Writes the backlog, if the database takes it in time."""
        with self._changed:
            self._closing, self._next_step = True, 0
            self._changed.notify_all()
        self._thread.join(timeout)
        if lost := self.state.backlog:
            log.warning("%d records could not be written to the ledger before the stop", lost)

    def _ledger(self, database: Database) -> "Ledger":
        from provisioner.ledger.store import Ledger

        with self._opening:
            if not self._opened or self._opened[0] != database:
                self._opened = database, Ledger(database)
            return self._opened[1]

    def _start_over(self) -> None:
        """The database lacks what was written before, so the cursors would skip that."""
        self._must_resume, self._unfinished, self._written = True, None, None
        self._backlog.drop_cursors()
        self._writing = self._writing and replace(self._writing, cursors={})

    def _run(self) -> None:
        while True:
            with self._changed:
                while (wait := self._due() - time.monotonic()) > 0:
                    self._changed.wait(wait)
                is_last = self._closing
                if is_last and not self._backlog:
                    return
                now = time.monotonic()
                self._busy_since, self._next_step = now, now + REFRESH
                self._next_write = min(max(self._next_write, now - BURST * self._pace), now) + self._pace
            error = self._try_step()
            with self._changed:
                if error and str(error) != str(self._error):
                    log.warning("%s", error)
                elif self._error and not error:
                    log.info("the ledger works again")
                self._error, self._busy_since = error, None
                if error:
                    self._spent, self._next_step = {}, time.monotonic() + RETRY
                    if is_last:
                        return
                self._changed.notify_all()

    def _due(self) -> float:
        """When the next step begins."""
        is_urgent = (
            self._wants_unfinished and not self._unfinished
        ) or self._backlog.records >= LARGEST_TRANSACTION
        if self._closing or (is_urgent and not self._error):
            return -math.inf
        return (
            min(self._next_step, self._next_write) if self._backlog and not self._error else self._next_step
        )

    def _try_step(self) -> LedgerError | None:
        try:
            self._step()
        except LedgerError as error:
            return error.with_traceback(None)
        except Exception as error:  # a fault of ours, which the same batch would cause again
            with self._changed:
                self._writing = None
                self._start_over()
            return LedgerError(f"the ledger failed: {error_text(error)}", "please report this as a bug")
        finally:
            with self._changed:
                if self._writing:
                    self._backlog.put_back(self._writing)
                    self._writing = None
        return None

    def _step(self) -> None:
        with self._changed:
            database, budgets, after = self._database, self._budgets, self._written
            batch = self._writing = self._backlog.take() if self._backlog else None
            wants_unfinished = self._wants_unfinished and not self._backlog
        ledger = self._ledger(database)
        is_whole = ledger.write(batch, after)
        with self._changed:
            if database.where != self._database.where:
                return
            if not is_whole:
                log.warning("the ledger %s was deleted, or replaced by an older copy", database.where)
                self._start_over()
                self._was_lost = True
                return
            if batch:
                self._writing, self._written = None, batch.at
        spent = ledger.spent(budgets, time.time()) if budgets else {}
        unfinished = ledger.unfinished() if wants_unfinished else None
        with self._changed:
            if (database.where, budgets) == (self._database.where, self._budgets):
                self._spent = spent
                if unfinished and self._wants_unfinished:
                    self._unfinished = unfinished


def read_spent(settings: Settings, now: float) -> dict[str, Spent]:
    """For a command. It changes nothing. Where there is no ledger yet, nothing has been spent."""
    if not (budgets := _budgets(settings)):
        return {}
    from provisioner.ledger.store import Ledger

    try:
        ledger = Ledger(Database.of_command(settings))
        with Deadline(COMMAND_WAIT):
            return ledger.spent(budgets, now)
    except NoLedger:
        return Ledger(Database()).spent(budgets, now)


def _budgets(settings: Settings) -> dict[str, PeriodName]:
    return {name: backend.budget.per for name, backend in settings.backends.items() if backend.budget}


def _pace(settings: Settings) -> float:
    return min(CYCLES_PER_WRITE * settings.service.poll_interval, REFRESH)


def _in_period(spent: Spent, period: Period) -> Spent:
    """A new period may have begun since it was read."""
    return spent if spent.period == period else Spent(period, period.start)
