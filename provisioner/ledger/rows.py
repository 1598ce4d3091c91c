"""What writers and readers share: rows as values, and the statements that store them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Executable, Table, select
from sqlalchemy.dialects import postgresql, sqlite

from provisioner.config.costs import Price
from provisioner.ledger import tables
from provisioner.ledger.answers import Hours
from provisioner.ledger.counting import PriceHistory, Span, Sums
from provisioner.ledger.records import Cursor, PilotRecord, Source
from provisioner.model import FlavorId
from provisioner.usage import JobRun

Row = Mapping[Any, Any]

_PROGRESS = select(tables.progress)
_PRICES = select(tables.prices).order_by(tables.prices.c.since)
_CURSORS = select(tables.cursors)


class Progress(NamedTuple):
    began: float  # `at` of the first batch
    written: float  # of the newest. No counted time is later
    horizon: float  # the pilots and runs that ended before this are deleted


def progress(connection: Connection) -> Progress | None:
    row = connection.execute(_PROGRESS).first()
    return Progress(*row) if row else None


def prices(connection: Connection) -> PriceHistory:
    history = defaultdict(list)
    for backend, flavor, since, *amounts in connection.execute(_PRICES):
        history[FlavorId(backend, flavor)].append((since, _price(*amounts)))
    return dict(history)


@lru_cache(maxsize=1024)
def _price(cpu_hour: float, gib_hour: float, gpu_hour: float, pilot_hour: float) -> Price:
    return Price(cpu_hour=cpu_hour, gib_hour=gib_hour, gpu_hour=gpu_hour, pilot_hour=pilot_hour)


def cursors(connection: Connection) -> dict[Source, Cursor]:
    return {Source(kind, name): Cursor(*rest) for kind, name, *rest in connection.execute(_CURSORS)}


def pilot_record(row: Row) -> PilotRecord:
    return PilotRecord(*[row[name] for name in PilotRecord._fields])


def job_run(row: Row) -> JobRun:
    return JobRun(*[row[name] for name in JobRun._fields])


SPAN_COLUMNS = ("counted_from", "counted_until", "backend", "flavor", "cpus", "memory_mib", "gpus")
OWNER_COLUMNS = ("user", "project", "accounting_group")


def pilot_span(row: Row) -> Span:
    return Span(*[row[name] for name in SPAN_COLUMNS])


def run_span(row: Row) -> Span:
    owner = row["user"], row["project"], row["accounting_group"]
    return Span._make([*[row[name] for name in SPAN_COLUMNS], row["share"], owner])


def store(connection: Connection, table: Table, rows: Iterable[Row]) -> None:
    """Each row replaces the one that has its key. In `totals`, it is added to that."""
    if listed := list(rows):
        connection.execute(_upsert(connection.dialect.name, table), listed)


def add_to_totals(connection: Connection, sums: Sums) -> None:
    store(connection, tables.totals, (key._asdict() | hours._asdict() for key, hours in sums))


@cache
def _upsert(dialect: str, table: Table) -> Executable:
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    if table is tables.totals:
        values = {name: table.c[name] + insert.excluded[name] for name in Hours._fields}
    else:
        values = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values)
