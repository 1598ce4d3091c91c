"""Fills a ledger with a year of pilots. One day is written as the service writes it, and SQL copies that."""

import random
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Table, delete, func, insert, literal, select, update

from provisioner.config.costs import Price
from provisioner.ledger import rolling_up, tables
from provisioner.ledger.answers import Hours
from provisioner.ledger.counting import DAY, day_of
from provisioner.ledger.database import Database
from provisioner.ledger.records import Batch, Cursor, PilotRecord, Sample, Source
from provisioner.ledger.store import Ledger
from provisioner.ledger.transactions import Transactions
from provisioner.model import FlavorId
from provisioner.usage import JobRun

PILOTS_A_DAY, RUNS_A_PILOT, USERS, DAYS = 10_000, 5, 1000, 365
LIFETIME = DAY / 10  # on average, so that 1,000 pilots are running
POLL = 15
BACKENDS = ("campus", "cloud", "hpc")
PRICES = {
    FlavorId(backend, flavor): Price(cpu_hour=0.04, gib_hour=0.005, gpu_hour=1.2)
    for backend in BACKENDS
    for flavor in ("cpu", "gpu")
}
SOURCES = [
    *(Source("backend", name) for name in BACKENDS),
    *(Source("schedd", f"ap{n}.example.org") for n in range(4)),
]
LOG = "12/31/26 09:00:00 slot1: State change: no job has come, so this pilot leaves\n" * 13  # 1 KB
Record = PilotRecord | JobRun


def records(start: float, length: float, prefix: str) -> Iterator[Record]:
    """The pilots that are placed in that time, and their runs. A user has two flavors and two projects."""
    chance, flavors = random.Random(prefix), list(PRICES)
    for number in range(round(PILOTS_A_DAY * length / DAY)):
        placed, life = start + chance.uniform(0, length), chance.uniform(0.1, 1.9) * LIFETIME
        kind, name = chance.randrange(len(flavors)), f"pilot-{prefix}-{chance.getrandbits(48):012x}"
        cpus, gpus = chance.choice((1, 2, 4, 8)), kind % 2
        times = (placed - 5, placed, placed + 10, placed + 20, None, placed + life)
        text = (
            "idle",
            "",
            "",
            "demand",
            f"node-{number % 300}.example.org",
            "registry.example.org/pilot:1",
            "",
            LOG,
        )
        yield PilotRecord(name, *flavors[kind], cpus, 2048 * cpus, 20_000, gpus, *times, *text)
        for turn in range(RUNS_A_PILOT):
            user = (chance.randrange(USERS // 3) * 3 + kind // 2 + 3 * turn) % USERS
            user = USERS - 1 if chance.random() < 1 / USERS else user
            began = placed + life * (turn + 0.1) / RUNS_A_PILOT
            job = (
                f"ap{user % 4}.example.org",
                f"{prefix}{number}.{turn}",
                began,
                began + 0.8 * life / RUNS_A_PILOT,
            )
            owner = (f"user{user}@example.org", f"project{user % 200 + turn % 2}", f"group{user % 20}")
            yield JobRun(*job, name, *owner, cpus, 2048 * cpus, gpus)


def batch(now: float, some: list[Record], samples: list[Sample]) -> Batch:
    pilots = [each for each in some if isinstance(each, PilotRecord)]
    runs = [each for each in some if isinstance(each, JobRun)]
    return Batch(now, pilots, runs, dict.fromkeys(SOURCES, Cursor(now, "x" * 200)), PRICES, (), samples)


def cycles(start: float, length: float) -> Iterator[Batch]:
    """The first has all that is running then. Each other has what changed in one poll interval."""
    changes: dict[int, list[Record]] = {}
    for record in records(start - 2 * LIFETIME, 2 * LIFETIME + length, "live"):
        if isinstance(record, JobRun):
            steps: list[tuple[Any, Record]] = [
                (record.start, record._replace(end=None)),
                (record.end, record),
            ]
        else:
            live = record._replace(ended=None, cause="", log="")
            queued = live._replace(placed=None, started=None, registered=None)
            placed = live._replace(started=None, registered=None)
            steps = [
                (live.created, queued),
                (live.placed, placed),
                (live.registered, live),
                (record.ended, record),
            ]
        if steps[-1][0] > start:
            for time, step in steps:
                changes.setdefault(max(0, int((time - start) // POLL) + 1), []).append(step)
    for number in range(int(length // POLL) + 1):
        now = start + number * POLL
        yield batch(now, changes.get(number, []), [Sample(now, 500, 5, 5, 100, 900)])


def fill(database: Database, today: float, now: float) -> Hours:
    """Returns what one day's pilots hold. The ledger is then as if it had last been written at `now`."""
    ledger, first = Ledger(database), today - rolling_up.DETAIL_KEPT
    day = list(records(first, DAY, "0"))
    samples = [Sample(first + second, 500, 5, 5, 100, 900) for second in range(0, DAY, POLL)]
    for index in range(0, len(day), 5000):
        ledger.write(batch(first + 2 * DAY, day[index : index + 5000], [] if index else samples))
    begin, shifted = Transactions(database).begin, "written horizon counted_from counted_until"
    for days in range(1, day_of(rolling_up.DETAIL_KEPT)):
        with begin(write=True) as connection:
            pilot_times = f"{shifted} created placed started registered ended"
            _copy(connection, tables.pilots, first, days, pilot_times, "name")
            _copy(connection, tables.runs, first, days, f"{shifted} start end", "job pilot")
            _copy(connection, tables.samples, first, days, "time", "")
    with begin(write=True) as connection:
        held = _spread_totals(connection, day_of(today))
        horizon = rolling_up.horizon_at(now, rolling_up.DETAIL_KEPT)
        connection.execute(
            update(tables.progress).values(began=today - DAYS * DAY, written=now, horizon=horizon)
        )
    return held


def _copy(connection: Connection, table: Table, first: float, days: int, times: str, names: str) -> None:
    columns: dict[str, Any] = {column.name: column for column in table.c}
    columns |= {name: table.c[name] + days * DAY for name in times.split()}
    columns |= {name: literal(f"{days}-") + table.c[name] for name in names.split()}
    if table is tables.samples:
        original = table.c.time < first + DAY
    else:
        original = (table.c.counted_until < first + 2 * DAY) & (table.c.written == first + 2 * DAY)
    connection.execute(insert(table).from_select(list(columns), select(*columns.values()).where(original)))


def _spread_totals(connection: Connection, today: int) -> Hours:
    """Every day of the year gets the sums of the one day's pilots."""
    c = tables.totals.c
    names = [column for column in tables.totals.primary_key if column is not c.day]
    sums = [func.sum(c[name]).label(name) for name in Hours._fields]
    day = [dict(row) for row in connection.execute(select(*names, *sums).group_by(*names)).mappings()]
    connection.execute(delete(tables.totals))
    connection.execute(insert(tables.totals), [row | {"day": today - DAYS} for row in day])
    for number in range(today - DAYS + 1, today):
        columns = [literal(number) if column is c.day else column for column in c]
        copy = select(*columns).where(c.kind.in_(["held", "idle", "used"]), c.day == today - DAYS)
        connection.execute(insert(tables.totals).from_select(list(c), copy))
    return Hours(*[sum(row[name] for row in day if row["kind"] == "held") for name in Hours._fields])
