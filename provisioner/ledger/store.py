"""The ledger. Every method blocks, has a deadline, and raises LedgerError. Any thread may call them."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Select, func, literal_column, select, update

from provisioner.ledger import rolling_up, rows, summing, tables, writing
from provisioner.ledger.answers import Dimension, PilotStory, Series, Usage
from provisioner.ledger.cleaning import LARGEST_NUMBER, clean_name
from provisioner.ledger.database import Database
from provisioner.ledger.records import Batch, Cursor, PilotRecord, Sample, Source, Unfinished
from provisioner.ledger.transactions import Transactions
from provisioner.usage import JobRun, Period, PeriodName, Spent

_PILOTS, _RUNS = tables.pilots.c, tables.runs.c


class Ledger:
    """Only `prepare`, `write` and `unfinished` make or upgrade the database."""

    def __init__(self, database: Database) -> None:
        self._begin = Transactions(database).begin
        self._detail_kept = rolling_up.DETAIL_KEPT
        if database.is_in_memory:
            self._detail_kept = rolling_up.DETAIL_KEPT_IN_MEMORY
            self.prepare()

    def prepare(self) -> None:
        self.write(None)

    def rehearse(self) -> None:
        """Makes or upgrades the ledger, writes to it, and undoes all that."""
        with self._begin(write=True) as connection:
            connection.execute(update(tables.progress).values(written=tables.progress.c.written))
            connection.rollback()

    def write(self, batch: Batch | None, after: float | None = None) -> bool:
        """Writes nothing, and returns False, if the ledger has lost the batch whose time was `after`."""
        with self._begin(write=True) as connection:
            progress = rows.progress(connection)
            if after is not None and (not progress or progress.written < after):
                return False
            if batch:
                writing.write(connection, batch, progress, self._detail_kept)
            return True

    def unfinished(self) -> Unfinished:
        with self._begin(write=True) as connection:
            progress = rows.progress(connection)
            return Unfinished(
                _pilots(connection, select(tables.pilots).filter_by(counted_until=None)),
                _runs(connection, select(tables.runs).filter_by(end=None)),
                rows.cursors(connection),
                progress.written if progress else None,
            )

    def written(self) -> float | None:
        """The time of the newest batch."""
        with self._begin() as connection:
            progress = rows.progress(connection)
            return progress.written if progress else None

    def usage(
        self,
        period: Period,
        by: Sequence[Dimension] = ("user",),
        *,
        user: str | None = None,
        backend: str | None = None,
        now: float | None = None,
    ) -> Usage:
        only = _given(user=user, backend=backend)
        with self._begin() as connection:
            return summing.usage(connection, period, list(dict.fromkeys(by)), only, now or time.time())

    def spent(self, budgets: Mapping[str, PeriodName], now: float) -> dict[str, Spent]:
        """`budgets` has each backend's kind of period."""
        with self._begin() as connection:
            return summing.spent(connection, budgets, now)

    def pilot(self, name: str, limit: int = 200) -> PilotStory | None:
        name = clean_name(name)
        with self._begin() as connection:
            if not (row := connection.execute(select(tables.pilots).filter_by(name=name)).mappings().first()):
                return None
            cursor = rows.cursors(connection).get(Source("backend", row["backend"]), Cursor(0))
            held = rows.pilot_span(row).hours(
                rows.prices(connection), 0, row["counted_until"] or cursor.until
            )
            runs = _runs(connection, _newest_runs(limit, pilot=name))
            count = connection.execute(select(func.count()).where(_RUNS.pilot == name)).scalar_one()
            return PilotStory(rows.pilot_record(row), tuple(runs), count, held)

    def pilots(
        self,
        *,
        backend: str | None = None,
        user: str | None = None,
        causes: Collection[str] = (),
        limit: int = 100,
        offset: int = 0,
    ) -> list[PilotRecord]:
        """The newest first. With `user`, those that ran a job of that user.

        With `causes`, those that have ended for one of them, and the latest ending first.
        """
        query = select(tables.pilots).filter_by(**_given(backend=backend))
        if causes:
            query = query.where(_PILOTS.counted_until.is_not(None), _PILOTS.cause.in_(map(str, causes)))
            query = query.order_by(_PILOTS.counted_until.desc())
        if user is not None:
            query = query.where(_PILOTS.name.in_(select(_RUNS.pilot).filter_by(user=clean_name(user))))
        query = query.order_by(_PILOTS.created.desc(), _PILOTS.name).limit(limit).offset(offset)
        with self._begin() as connection:
            return _pilots(connection, query)

    def runs(self, user: str, limit: int = 100) -> list[JobRun]:
        with self._begin() as connection:
            return _runs(connection, _newest_runs(limit, user=user))

    def job_runs(self, job: str, limit: int = 100) -> list[JobRun]:
        """Of "cluster.proc", on any schedd."""
        with self._begin() as connection:
            return _runs(connection, _newest_runs(limit, job=job))

    def users(self) -> list[str]:
        with self._begin() as connection:
            return sorted(connection.scalars(select(tables.users.c.name)))

    def series(self, period: Period, points: int = 240) -> Series:
        start, end = (int(min(max(0, time), LARGEST_NUMBER)) for time in period)
        step = max(1, math.ceil((end - start) / points / writing.SAMPLE_STEP)) * writing.SAMPLE_STEP
        c = tables.samples.c
        first = (c.time - c.time % literal_column(str(step))).label("first")
        query = select(first, *[func.avg(c[name]) for name in Sample._fields[1:]])
        query = query.where(c.time >= start - start % step, c.time <= end).group_by("first").order_by("first")
        with self._begin() as connection:
            return Series(step, tuple(Sample(*row) for row in connection.execute(query)))


def _given(**filters: str | None) -> dict[str, str]:
    return {name: clean_name(value) for name, value in filters.items() if value is not None}


def _newest_runs(limit: int, **filters: str) -> Select[Any]:
    return select(tables.runs).filter_by(**_given(**filters)).order_by(_RUNS.start.desc()).limit(limit)


def _pilots(connection: Connection, query: Select[Any]) -> list[PilotRecord]:
    return [rows.pilot_record(row) for row in connection.execute(query).mappings()]


def _runs(connection: Connection, query: Select[Any]) -> list[JobRun]:
    return [rows.job_run(row) for row in connection.execute(query).mappings()]
