"""Usage over a period, and what each budget has spent: the totals, and what is still open."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import Any

from sqlalchemy import Connection, bindparam, case, func, select

from provisioner.ledger import rolling_up, rows, tables, unknown_time
from provisioner.ledger.answers import OWNER, Dimension, Hours, Usage, UsageRow
from provisioner.ledger.counting import DAY, Key, PriceHistory, Span, Sums, day_of, is_significant
from provisioner.ledger.periods import united, without
from provisioner.ledger.records import Cursor, Gap, Source
from provisioner.ledger.rows import Progress
from provisioner.usage import Amounts, Period, PeriodName, Spent

LONGEST_SILENCE = 600  # seconds with no write, before a report calls that a gap
MOST_GAPS = 20  # of runs without a pilot; more are shown as one
LAST_TIME = 250_000_000_000  # in the year 9892

_TOTALS, _PILOTS = tables.totals.c, tables.pilots.c
_SUMS = [func.coalesce(func.sum(_TOTALS[name]), 0.0) for name in Hours._fields]
_NEVER = Cursor(0)


def usage(
    connection: Connection, period: Period, by: Sequence[Dimension], only: Mapping[str, str], now: float
) -> Usage:
    progress = rows.progress(connection)
    months_until = rolling_up.first_single_day(progress.horizon) if progress else 0
    period = _widened(period, months_until)
    days = range(day_of(period.start), day_of(period.end))
    in_period = (_TOTALS.day >= days.start, _TOTALS.day < days.stop)
    sums = _sums_so_far(connection, period, only, progress.written if progress else 0)
    if "user" not in only:
        query = (
            select(tables.totals).filter_by(**only).where(_TOTALS.kind.in_(["idle", "unknown"]), *in_period)
        )
        for row in connection.execute(query):
            sums.add(Key(*row[:-4]), Hours(*row[-4:]))

    columns = [_TOTALS[name] for name in by]
    query = select(*_SUMS, *columns).filter_by(kind="used", **only).where(*in_period).group_by(*columns)
    used = {tuple(row[4:]): Hours(*row[:4]) for row in connection.execute(query)}
    unclaimed: dict[str, dict[tuple[Any, ...], Hours]] = {"idle": {}, "unknown": {}}
    places = [name for name in by if name not in OWNER]
    for key, hours in sums:
        if key.day not in days or only.get("backend", key.backend) != key.backend:
            continue
        if key.kind == "used":
            _add(used, key, by, hours)
        elif key.kind in unclaimed and "user" not in only:
            # Runs may be known for longer than their pilots are. The total then follows the runs.
            _add(unclaimed[key.kind], key, places, Hours(*[max(0, amount) for amount in hours]))
    found = [UsageRow(key, False, hours) for key, hours in _named(used, by, months_until)]
    for kind, its in unclaimed.items():
        found += [
            UsageRow(key, True, hours, kind == "unknown") for key, hours in _named(its, places, months_until)
        ]
    gaps = tuple(_gaps(connection, period, progress, only.get("backend"), now))
    idle = None if "user" in only else _total(unclaimed["idle"])
    return Usage(period, tuple(by), tuple(found), _total(used), idle, gaps, _total(unclaimed["unknown"]))


def _sums_so_far(connection: Connection, period: Period, only: Mapping[str, str], written: float) -> Sums:
    """What the totals lack: the open pilots and runs, and that the last moments' jobs are not yet known."""
    cursors, gaps = rows.cursors(connection), unknown_time.in_gaps(connection, period.start)
    read = [cursor.until for source, cursor in cursors.items() if source.kind == "schedd"]
    unread = [
        Period(min((time for time in read if time > written - LONGEST_SILENCE), default=written), written)
    ]
    sums = Sums(rows.prices(connection), united([*gaps, *unread]))
    for part in without(unread, gaps):
        unknown_time.move(connection, sums, part, 1)
    for span in _open_spans(connection, only, cursors):
        sums.add_span(span)
    return sums


def _widened(period: Period, months_until: float) -> Period:
    start, end = (min(max(0, time), LAST_TIME) for time in period)
    last = max(start, end - 0.001)
    return Period(
        Period.around(start, "month" if start < months_until else "day").start,
        Period.around(last, "month" if last < months_until else "day").end,
    )


def _open_spans(
    connection: Connection, only: Mapping[str, str], cursors: Mapping[Source, Cursor]
) -> Iterator[Span]:
    """Each with its cursor as its end."""
    columns = [tables.runs.c[name] for name in (*rows.SPAN_COLUMNS, *rows.OWNER_COLUMNS, "share", "schedd")]
    for run in connection.execute(select(*columns).filter_by(counted_until=None)).mappings():
        if all(run[name] == value for name, value in only.items()):
            yield rows.run_span(run)._replace(end=cursors.get(Source("schedd", run["schedd"]), _NEVER).until)
    if "user" not in only:
        columns = [_PILOTS[name] for name in rows.SPAN_COLUMNS]
        for pilot in connection.execute(select(*columns).filter_by(counted_until=None, **only)):
            yield Span(*pilot)._replace(end=cursors.get(Source("backend", pilot.backend), _NEVER).until)


def _add(sums: dict[tuple[Any, ...], Hours], key: Key, by: Sequence[str], hours: Hours) -> None:
    values = tuple(getattr(key, name) for name in by)
    sums[values] = sums.get(values, Hours()).plus(hours)


def _total(sums: Mapping[Any, Hours]) -> Hours:
    return Hours(*[max(0, sum(column)) for column in zip(*sums.values(), strict=True)])


def _named(
    sums: Mapping[tuple[Any, ...], Hours], by: Sequence[Dimension], months_until: float
) -> Iterator[tuple[dict[Dimension, str], Hours]]:
    for values, hours in sorted(sums.items()):
        if is_significant(hours):
            key = dict(zip(by, values, strict=True))
            if (day := key.get("day")) is not None:
                text = (date(1970, 1, 1) + timedelta(day)).isoformat()
                key["day"] = text[:7] if day * DAY < months_until else text
            yield key, hours


def _gaps(
    connection: Connection, period: Period, progress: Progress | None, backend: str | None, now: float
) -> Iterator[Gap]:
    c, service = tables.gaps.c, Source("service")
    query = select(c.kind, c.name, c.start, c.end, c.why).order_by(c.start, c.name)
    query = query.where(c.end > period.start, c.start < period.end, c.start < c.end)
    gaps = [Gap(service, 0, progress.began if progress else now, "the ledger had not begun")]
    gaps += [Gap(Source(kind, name), *rest) for kind, name, *rest in connection.execute(query)]
    if progress:
        gaps += _without_pilots(connection, Period(max(period.start, progress.began), period.end))
    if progress and now - progress.written > LONGEST_SILENCE:
        gaps.append(Gap(service, progress.written, now, "nothing has been recorded since then"))
    for gap in gaps:
        gap = gap._replace(start=max(gap.start, period.start), end=min(gap.end, period.end))
        if gap.start < gap.end and gap.concerns(backend):
            yield gap


def _without_pilots(connection: Connection, period: Period) -> list[Gap]:
    """A run counts only within its pilot. So these count nothing, until their pilots are written."""
    c = tables.runs.c
    query = select(c.start, c.counted_until).where(tables.NO_PILOT, c.counted_until > period.start)
    found = connection.execute(query.where(c.start < period.end))
    times = united([Period(max(start, period.start), end) for start, end in found])
    if len(times) > MOST_GAPS:
        times = [Period(times[0].start, times[-1].end)]
    return [
        Gap(Source("service"), *each, "jobs ran on pilots that the ledger does not have") for each in times
    ]


_SHAPE = [_PILOTS[name] for name in rows.SPAN_COLUMNS[2:]]
_HELD = select(*_SUMS).where(
    _TOTALS.kind == "held",
    _TOTALS.day >= bindparam("first_day"),
    _TOTALS.day < bindparam("end_day"),
    _TOTALS.backend == bindparam("backend"),
)
_ENDED_LATER = select(*[_PILOTS[name] for name in rows.SPAN_COLUMNS]).where(
    _PILOTS.counted_until > bindparam("until"), _PILOTS.backend == bindparam("backend")
)
# Under one price, pilots of one shape cost as much as if each had started at their mean time. This is read
# after every cycle, so the database does most of the sum.
_EARLY_START = case((_PILOTS.counted_from < bindparam("one_price_since"), _PILOTS.counted_from)).label(
    "early"
)
_OPEN = (
    select(func.count(), func.avg(_PILOTS.counted_from), _EARLY_START, *_SHAPE)
    .filter_by(counted_until=None)
    .where(_PILOTS.backend == bindparam("backend"), _PILOTS.counted_from < bindparam("until"))
    .group_by("early", *_SHAPE)
)


def spent(connection: Connection, budgets: Mapping[str, PeriodName], now: float) -> dict[str, Spent]:
    cursors, prices = rows.cursors(connection), rows.prices(connection)
    result = {}
    for backend, name in budgets.items():
        period = Period.around(now, name)
        until = min(cursors.get(Source("backend", backend), _NEVER).until, period.end)
        if until <= period.start:
            result[backend] = Spent(period, period.start)
        else:
            held = _held(connection, backend, period, until, prices)
            amounts = Amounts(*[max(0, amount) for amount in (held.cpu_hours, held.gpu_hours, held.cost)])
            result[backend] = Spent(period, until, amounts)
    return result


def _held(connection: Connection, backend: str, period: Period, until: float, prices: PriceHistory) -> Hours:
    changes = [history[-1][0] for flavor, history in prices.items() if flavor.backend == backend]
    values = {
        "backend": backend,
        "first_day": day_of(period.start),
        "end_day": day_of(period.end),
        "until": until,
        "one_price_since": max([period.start, *changes]),
    }
    held = Hours(*connection.execute(_HELD, values).one())
    for row in connection.execute(_ENDED_LATER, values):
        held = held.plus(Span(*row).hours(prices, until, period.end), -1)
    for count, mean_start, _, *shape in connection.execute(_OPEN, values):
        held = held.plus(Span(mean_start, None, *shape).hours(prices, period.start, until), count)
    return held
