"""What is particular to PostgreSQL."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg

from provisioner.deadline import Deadline, time_left
from provisioner.ledger.answers import LedgerError
from provisioner.ledger.database import Database

CONNECT_WAIT = 10  # seconds, for each address
WRITERS_LOCK = 0x70696C6F74  # any number that all replicas share


class PostgreSQL:
    url = "postgresql+psycopg://"
    Error = psycopg.Error

    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def connect(self, write: bool) -> Iterator[psycopg.Connection[Any]]:
        """A connection that is cut at the deadline, since a silent server would be waited for without end."""
        connection = psycopg.connect(
            self._database.where,
            password=self._database.password(),
            connect_timeout=math.ceil(min(CONNECT_WAIT, time_left())),
            client_encoding="utf8",
            fallback_application_name="pilot-provisioner",
            prepare_threshold=None,  # for connection poolers
        )
        with closing(connection), socket.socket(fileno=os.dup(connection.fileno())) as line:

            def cut() -> None:
                with suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)

            with Deadline.current().on_expiry(cut):
                yield connection

    @staticmethod
    def first_statement(write: bool) -> str:
        """The limits make the server free the lock of a replica that is frozen or cut off."""
        limit = math.ceil(time_left() * 1000)
        limits = (
            f"SET LOCAL statement_timeout = {limit}; SET LOCAL idle_in_transaction_session_timeout = {limit}"
        )
        if write:
            return (
                f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {limits};"
                f" SELECT pg_advisory_xact_lock({WRITERS_LOCK})"
            )
        return f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; {limits}"

    def explain(self, error: BaseException) -> LedgerError:
        name = f"the ledger {self._database.where}"
        if Deadline.current().expired or isinstance(error, psycopg.errors.ConnectionTimeout):
            return LedgerError(
                f"{name} did not answer in time", "check the server, its locks and the network"
            )
        cause = str(error).partition("\n")[0]
        if isinstance(error, psycopg.errors.DiskFull):
            remedy = "free some space on the server"
        elif isinstance(error, psycopg.errors.InsufficientPrivilege):
            remedy = "make this role the owner of the database"
        elif "password" in cause:
            remedy = "check the role's name in `database`, and `database_password_file`"
        else:
            remedy = "check `database`, and that the server runs and accepts this role"
        return LedgerError(f"{name} cannot be used: {cause}", remedy)
