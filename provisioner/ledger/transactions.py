"""Transactions with a deadline. Each has a connection of its own, so nothing has to recover after a fault."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sqlalchemy import Connection, NullPool, StaticPool, create_engine
from sqlalchemy.exc import DBAPIError

from provisioner.deadline import Deadline
from provisioner.ledger import schema
from provisioner.ledger.answers import LedgerError
from provisioner.ledger.database import Database
from provisioner.ledger.sqlite import SQLite

if TYPE_CHECKING:
    from provisioner.ledger.postgresql import PostgreSQL

LONGEST = 60.0  # seconds


class Transactions:
    def __init__(self, database: Database) -> None:
        self._where = database.where
        self._driver = _driver(database)
        self._thread = threading.local()
        self._engine = create_engine(
            self._driver.url,
            creator=lambda: (
                self._thread.connection
            ),  # it must be under the deadline before SQLAlchemy uses it
            poolclass=StaticPool if database.is_in_memory else NullPool,
            pool_reset_on_return=None,
            hide_parameters=True,
        )

    @contextmanager
    def begin(self, *, write: bool = False) -> Iterator[Connection]:
        """Writers take turns. A reader sees one moment, and changes nothing."""
        with Deadline(LONGEST):
            try:
                with (
                    self._driver.connect(write) as self._thread.connection,
                    self._engine.begin() as connection,
                ):
                    connection.exec_driver_sql(self._driver.first_statement(write))
                    schema.ensure(connection, self._where, may_change=write)
                    yield connection
            except DBAPIError as error:
                raise self._driver.explain(error.orig or error) from None
            except self._driver.Error as error:
                raise self._driver.explain(error) from None


def _driver(database: Database) -> "SQLite | PostgreSQL":
    if not database.is_postgresql:
        return SQLite(database)
    try:
        from provisioner.ledger.postgresql import PostgreSQL
    except ImportError:
        raise LedgerError("PostgreSQL needs psycopg", "install pilot-provisioner[postgres]") from None
    return PostgreSQL(database)
