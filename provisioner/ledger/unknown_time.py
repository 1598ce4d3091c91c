"""While a schedd's jobs are not known, time that no known job claims is unknown, not idle."""

from collections.abc import Iterator
from itertools import pairwise

from sqlalchemy import BigInteger, Connection, Table, bindparam, case, cast, func, literal_column, select

from provisioner.ledger import rows, tables
from provisioner.ledger.counting import DAY, Span, Sums
from provisioner.ledger.periods import united
from provisioner.usage import Period

_GAPS = tables.gaps.c
_UNREAD = select(_GAPS.start, _GAPS.end, _GAPS.horizon).where(
    _GAPS.kind != "backend", _GAPS.end > bindparam("since")
)


def in_gaps(connection: Connection, since: float) -> list[Period]:
    found = connection.execute(_UNREAD, {"since": since})
    return united([Period(max(start, horizon), end) for start, end, horizon in found])


def move(connection: Connection, sums: Sums, period: Period, sign: int) -> None:
    """Makes what the totals have as idle in this period unknown; with a negative sign, the reverse."""
    changes = {since for history in sums.prices.values() for since, _ in history}
    times = sorted({*period, *(time for time in changes if period.start < time < period.end)})
    for start, end in pairwise(times):
        for table, its_sign in ((tables.pilots, sign), (tables.runs, -sign)):
            for count, span in _ended_spans(connection, table, start, end):
                sums.move_to_unknown(span, count * its_sign)


def _ended_spans(
    connection: Connection, table: Table, start: float, end: float
) -> Iterator[tuple[int, Span]]:
    """Those of one size that begin and end on the same days are counted, and given with their mean times."""
    c = table.c
    size = [c[name] for name in (*rows.SPAN_COLUMNS[2:], "share") if name in c]
    parts = (
        select(
            case((c.counted_from < start, start), else_=c.counted_from).label("first"),
            case((c.counted_until > end, end), else_=c.counted_until).label("last"),
            *size,
        )
        .where(c.counted_until > start, c.counted_from < end, c.counted_from < c.counted_until)
        .subquery()
    )
    first, last, *others = parts.c
    days = [cast(time, BigInteger).op("/")(literal_column(str(DAY))) for time in (first, last)]
    query = select(func.count(), func.avg(first), func.avg(last), *others).group_by(*days, *others)
    for count, *fields in connection.execute(query):
        yield count, Span(*fields)
