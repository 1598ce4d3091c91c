"""The first format."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text, text

revision = "0001"
down_revision = None


def _columns(kind: Any, names: str, *, key: bool = False, null: bool = False) -> list[Column[Any]]:
    return [Column(name, kind, primary_key=key, nullable=null, autoincrement=False) for name in names.split()]


def upgrade() -> None:
    op.create_table("progress", *_columns(Double, "began written horizon"))
    op.create_table(
        "pilots",
        *_columns(Text, "name", key=True),
        *_columns(Text, "backend flavor"),
        *_columns(BigInteger, "cpus memory_mib disk_mib gpus"),
        *_columns(Double, "written horizon"),
        *_columns(Double, "counted_from counted_until", null=True),
        *_columns(Double, "created"),
        *_columns(Double, "placed started registered retiring ended", null=True),
        *_columns(Text, "cause detail drain purpose node image for_user log"),
    )
    op.create_index("pilots_by_end", "pilots", ["counted_until", "backend", "cause"])
    op.create_index("pilots_by_creation", "pilots", ["created", "backend"])
    op.create_table(
        "runs",
        *_columns(Text, "job schedd", key=True),
        *_columns(Double, "start", key=True),
        *_columns(Double, "end", null=True),
        *_columns(Text, "pilot user project accounting_group"),
        *_columns(Double, "cpus memory_mib gpus"),
        *_columns(Text, "backend flavor"),
        *_columns(Double, "share written horizon"),
        *_columns(Double, "counted_from counted_until", null=True),
    )
    op.create_index("runs_by_end", "runs", ["counted_until"])
    op.create_index("runs_by_pilot", "runs", ["pilot"])
    op.create_index("runs_by_user", "runs", ["user", "start"])
    is_open = text('"end" IS NULL')
    no_pilot = text("backend = ''")
    op.create_index(
        "runs_without_pilot", "runs", ["counted_until"], sqlite_where=no_pilot, postgresql_where=no_pilot
    )
    op.create_index("open_runs", "runs", ["schedd"], sqlite_where=is_open, postgresql_where=is_open)
    op.create_table(
        "totals",
        *_columns(Text, "kind", key=True),
        *_columns(BigInteger, "day", key=True),
        *_columns(Text, "backend flavor user project group", key=True),
        *_columns(Double, "cpu_hours gib_hours gpu_hours cost"),
        sqlite_with_rowid=False,
    )
    op.create_table("users", *_columns(Text, "name", key=True), *_columns(Double, "written"))
    op.create_table(
        "prices",
        *_columns(Text, "backend flavor", key=True),
        *_columns(Double, "since", key=True),
        *_columns(Double, "cpu_hour gib_hour gpu_hour pilot_hour"),
    )
    op.create_table(
        "cursors",
        *_columns(Text, "kind name", key=True),
        *_columns(Double, "until"),
        *_columns(Text, "position"),
    )
    op.create_table(
        "gaps",
        *_columns(Text, "kind name", key=True),
        *_columns(Double, "start", key=True),
        *_columns(Double, "end written horizon"),
        *_columns(Text, "why"),
    )
    op.create_index("gaps_by_end", "gaps", ["end"])
    op.create_table(
        "samples",
        *_columns(BigInteger, "time", key=True),
        *_columns(Double, "idle_jobs queued starting idle busy retiring"),
        sqlite_with_rowid=False,
    )
