"""What is particular to SQLite.

It keeps its default rollback journal, not WAL. So a reader needs no file but the ledger, and makes none.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from provisioner.deadline import Deadline, time_left
from provisioner.ledger.answers import LedgerError, NoLedger
from provisioner.ledger.database import Database

LOCK_WAIT = 10.0  # seconds
_DAMAGED = ("is damaged, or is not an SQLite file", "restore a backup, or move it away to start a new ledger")
_DENIED = "check that its directory exists, and that the service's user may write there and owns the file"
_PROBLEMS = {
    sqlite3.SQLITE_BUSY: ("is locked by another program", "end that program; `fuser` shows it"),
    sqlite3.SQLITE_CANTOPEN: ("cannot be opened", _DENIED),
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_FULL: ("cannot be written, because its disk is full", "free some space there"),
    sqlite3.SQLITE_INTERRUPT: ("did not answer in time", "ask for less, or check its disk"),
    sqlite3.SQLITE_IOERR: ("cannot be read or written", "check its disk, and the quota there"),
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_READONLY: ("cannot be written", _DENIED),
}


class SQLite:
    url = "sqlite://"
    Error = sqlite3.Error

    def __init__(self, database: Database) -> None:
        self._where = database.where
        self._memory = _connect(":memory:") if database.is_in_memory else None
        self._memory_lock = threading.Lock()

    @contextmanager
    def connect(self, write: bool) -> Iterator[sqlite3.Connection]:
        opened = self._in_memory(self._memory) if self._memory else closing(self._open_file(write))
        with opened as connection, Deadline.current().on_expiry(lambda: _interrupt(connection)):
            connection.execute(f"PRAGMA query_only = {not write}")
            yield connection

    @staticmethod
    def first_statement(write: bool) -> str:
        return "BEGIN IMMEDIATE" if write else "BEGIN"

    @contextmanager
    def _in_memory(self, connection: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
        if not self._memory_lock.acquire(timeout=time_left()):
            raise LedgerError("the ledger in memory is busy", "try again")
        try:
            yield connection
        finally:
            try:
                connection.rollback()
            finally:
                self._memory_lock.release()

    def _open_file(self, write: bool) -> sqlite3.Connection:
        path = Path(self._where).absolute()
        try:
            if write and not path.exists():  # SQLite would let everybody read it
                path.touch(0o640)
            path.stat()
        except OSError as error:
            if write:
                raise LedgerError(f"the ledger {path} cannot be made: {error.strerror}", _DENIED) from None
            if isinstance(error, FileNotFoundError):
                raise NoLedger(self._where) from None
        if not write and not os.access(path, os.R_OK, effective_ids=True):
            raise LedgerError(
                f"you may not read the ledger {path}", "run this as root, or as the service's user"
            )
        # Not "ro": after a crash, the next connection must undo the unfinished write before it can read.
        return _connect(f"{path.as_uri()}?mode=rw")

    def explain(self, error: BaseException) -> LedgerError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        cause, remedy = _PROBLEMS.get(code, (f"cannot be used: {error}", _DAMAGED[1]))
        return LedgerError(f"the ledger {self._where} {cause}", remedy)


def _connect(uri: str) -> sqlite3.Connection:
    wait = min(LOCK_WAIT, time_left())
    return sqlite3.connect(uri, wait, isolation_level=None, check_same_thread=False, uri=True)


def _interrupt(connection: sqlite3.Connection) -> None:
    with suppress(sqlite3.ProgrammingError):  # SQLAlchemy has closed it
        connection.interrupt()
