"""Tells a ledger from other databases, and brings it to this version's format."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect

from provisioner.ledger.answers import LedgerError, NoLedger
from provisioner.ledger.tables import FORMAT, VERSION_TABLE

_ALEMBIC = threading.Lock()  # it keeps the running migration in global variables


def ensure(connection: Connection, where: str, may_change: bool) -> None:
    """Every transaction starts with this: the file may have been replaced, or another replica upgraded."""
    tables = inspect(connection).get_table_names()
    found = ""
    if VERSION_TABLE in tables:
        found = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar() or ""
    if found == FORMAT:
        return
    if found > FORMAT:
        raise LedgerError(
            f"the ledger {where} is from a newer version (format {found}; this one knows {FORMAT})",
            "run that version, or restore a backup from before it, or set `database` to a new place",
        )
    if tables and not found:
        raise LedgerError(
            f"the database {where} is not a ledger: it has another program's table {tables[0]!r}",
            "set `database` to a new file, or to an empty database",
        )
    if may_change:
        upgrade(connection)
    elif found:
        raise LedgerError(f"the ledger {where} has an older format", "start the service, which upgrades it")
    else:
        raise NoLedger(where)


def upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(config, "head")
