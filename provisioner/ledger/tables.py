"""The ledger's tables. A change here needs a file in migrations/versions, and a new `FORMAT`."""

from typing import Any

from sqlalchemy import BigInteger, Column, Double, Index, MetaData, Table, Text, text

FORMAT = "0001"  # the newest migration
VERSION_TABLE = "ledger_version"  # not Alembic's default, which another program's database may have

metadata = MetaData()


def _columns(kind: Any, names: str, *, key: bool = False, null: bool = False) -> list[Column[Any]]:
    return [Column(name, kind, primary_key=key, nullable=null, autoincrement=False) for name in names.split()]


def _counting() -> list[Column[float]]:
    """The columns that tell what a pilot or a run has added to `totals`."""
    return [
        *_columns(Double, "written"),  # `at` of the newest batch that gave it
        *_columns(Double, "horizon"),  # the ledger's, when it was first given. Earlier time is not counted
        *_columns(Double, "counted_from counted_until", null=True),  # see `counting.Span`
    ]


NO_PILOT = text("backend = ''")  # of a run

# One row. See `Progress`.
progress = Table("progress", metadata, *_columns(Double, "began written horizon"))

pilots = Table(
    "pilots",
    metadata,
    *_columns(Text, "name", key=True),
    *_columns(Text, "backend flavor"),
    *_columns(BigInteger, "cpus memory_mib disk_mib gpus"),
    *_counting(),
    *_columns(Double, "created"),
    *_columns(Double, "placed started registered retiring ended", null=True),
    *_columns(Text, "cause detail drain purpose node image for_user log"),
    Index("pilots_by_end", "counted_until", "backend", "cause"),
    Index("pilots_by_creation", "created", "backend"),
)

runs = Table(
    "runs",
    metadata,
    *_columns(Text, "job schedd", key=True),
    *_columns(Double, "start", key=True),
    *_columns(Double, "end", null=True),
    *_columns(Text, "pilot user project accounting_group"),
    *_columns(Double, "cpus memory_mib gpus"),
    *_columns(Text, "backend flavor"),  # its pilot's; empty while that is not known
    *_columns(Double, "share"),  # of its pilot's CPUs
    *_counting(),
    Index("runs_by_end", "counted_until"),
    Index("runs_by_pilot", "pilot"),
    Index("runs_by_user", "user", "start"),
    Index("runs_without_pilot", "counted_until", sqlite_where=NO_PILOT, postgresql_where=NO_PILOT),
    Index("open_runs", "schedd", sqlite_where=text('"end" IS NULL'), postgresql_where=text('"end" IS NULL')),
)

# The sums of the pilots and runs that have ended. The key is a `counting.Key`.
totals = Table(
    "totals",
    metadata,
    *_columns(Text, "kind", key=True),
    *_columns(BigInteger, "day", key=True),
    *_columns(Text, "backend flavor user project group", key=True),
    *_columns(Double, "cpu_hours gib_hours gpu_hours cost"),
    sqlite_with_rowid=False,
)

users = Table("users", metadata, *_columns(Text, "name", key=True), *_columns(Double, "written"))

prices = Table(
    "prices",
    metadata,
    *_columns(Text, "backend flavor", key=True),
    *_columns(Double, "since", key=True),
    *_columns(Double, "cpu_hour gib_hour gpu_hour pilot_hour"),
)

cursors = Table(
    "cursors",
    metadata,
    *_columns(Text, "kind name", key=True),
    *_columns(Double, "until"),
    *_columns(Text, "position"),
)

gaps = Table(
    "gaps",
    metadata,
    *_columns(Text, "kind name", key=True),
    *_columns(Double, "start", key=True),
    *_columns(Double, "end"),  # its start, if it was removed
    *_columns(Double, "written horizon"),  # as for a pilot
    *_columns(Text, "why"),
    Index("gaps_by_end", "end"),
)

samples = Table(
    "samples",
    metadata,
    *_columns(BigInteger, "time", key=True),
    *_columns(Double, "idle_jobs queued starting idle busy retiring"),
    sqlite_with_rowid=False,
)
