"""Keeps the size bounded. Pilots and runs are in the totals before they are deleted, so no hour is lost."""

from collections import defaultdict

from sqlalchemy import Connection, delete, func, select

from provisioner.ledger import rows, tables
from provisioner.ledger.answers import Hours
from provisioner.ledger.counting import DAY, KINDS, Key, Sums, day_of
from provisioner.ledger.rows import Progress
from provisioner.usage import HOUR, Period

DETAIL_KEPT = 30 * DAY
DETAIL_KEPT_IN_MEMORY = 2 * DAY
SAMPLES_KEPT = 32 * DAY
DAYS_KEPT = 370 * DAY  # before the horizon. Older days are merged into months
MONTHS_KEPT = 3660 * DAY
LONGEST_STEP = 2 * DAY  # so that the first transaction after a long stop is short too
MOST_ROWS_PER_USER = 100  # in a day or a month. A job's owner can give each job a project of its own
OTHER = "(other)"


def horizon_at(now: float, detail_kept: float) -> float:
    return (now - detail_kept) // HOUR * HOUR


def first_single_day(horizon: float) -> float:
    """Before this time, the totals are by month."""
    return Period.around(max(0, horizon - DAYS_KEPT), "month").start


def roll_up(connection: Connection, now: Progress, detail_kept: float) -> float:
    """Returns the new horizon. There is work once an hour."""
    horizon = min(horizon_at(now.written, detail_kept), now.horizon + LONGEST_STEP)
    if horizon <= now.horizon:
        return now.horizon
    for table in (tables.pilots, tables.runs):
        connection.execute(delete(table).where(table.c.counted_until < horizon))
    oldest_sample = int(horizon + detail_kept - SAMPLES_KEPT)
    connection.execute(delete(tables.samples).where(tables.samples.c.time < oldest_sample))
    for day in range(day_of(now.horizon), day_of(horizon)):
        _limit_projects(connection, day)
    if (month := first_single_day(now.horizon)) < first_single_day(horizon):
        _merge_days(connection, Period.around(month, "month"))
        _limit_projects(connection, day_of(month))
        oldest = Period.around(max(0, horizon - MONTHS_KEPT), "month").start
        connection.execute(delete(tables.totals).where(tables.totals.c.day < day_of(oldest)))
        connection.execute(delete(tables.gaps).where(tables.gaps.c.end < oldest))
        connection.execute(delete(tables.cursors).where(tables.cursors.c.until < oldest))
        connection.execute(delete(tables.users).where(tables.users.c.written < oldest))
    return horizon


def _merge_days(connection: Connection, month: Period) -> None:
    c, first, sums = tables.totals.c, day_of(month.start), Sums({})
    later_days = (c.kind.in_(KINDS), c.day > first, c.day < day_of(month.end))
    names = [c[name] for name in Key._fields if name != "day"]
    query = select(*names, *[func.sum(c[name]) for name in Hours._fields]).where(*later_days).group_by(*names)
    for kind, *row in connection.execute(query):
        sums.add(Key(kind, first, *row[:-4]), Hours(*row[-4:]))
    connection.execute(delete(tables.totals).where(*later_days))
    rows.add_to_totals(connection, sums)


def _limit_projects(connection: Connection, day: int) -> None:
    """A user's smallest rows lose their project and accounting group."""
    c, sums = tables.totals.c, Sums({})
    that_day = (c.kind == "used", c.day == day)
    users = select(c.user).where(*that_day).group_by(c.user).having(func.count() > MOST_ROWS_PER_USER)
    theirs = (*that_day, c.user.in_(users.correlate(None)))
    seen: dict[str, int] = defaultdict(int)
    for row in connection.execute(select(tables.totals).where(*theirs).order_by(c.cpu_hours.desc())):
        key = Key(*row[:-4])
        seen[key.user] += 1
        if seen[key.user] > MOST_ROWS_PER_USER:
            key = key._replace(project=OTHER, group=OTHER)
        sums.add(key, Hours(*row[-4:]))
    if seen:
        connection.execute(delete(tables.totals).where(*theirs))
        rows.add_to_totals(connection, sums)
