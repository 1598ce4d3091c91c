"""Usage and its cost, as plain frozen data. Times are epoch seconds, and days and months are those of UTC."""

from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

HOUR = 3600
PeriodName = Literal["day", "week", "month", "year"]
LONGEST_PERIOD = {"day": 24 * HOUR, "week": 7 * 24 * HOUR, "month": 31 * 24 * HOUR, "year": 366 * 24 * HOUR}


class Period(NamedTuple):
    start: float
    end: float

    @classmethod
    def around(cls, time: float, name: PeriodName) -> "Period":
        """A week starts on Monday."""
        day = datetime.fromtimestamp(time, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        if name == "day":
            start, end = day, day + timedelta(days=1)
        elif name == "week":
            start = day - timedelta(days=day.weekday())
            end = start + timedelta(days=7)
        elif name == "month":
            start = day.replace(day=1)
            end = (start + timedelta(days=31)).replace(day=1)
        else:
            start = day.replace(month=1, day=1)
            end = start.replace(year=start.year + 1)
        return cls(start.timestamp(), end.timestamp())


class Amounts(NamedTuple):
    """What a budget can limit. The names are those of its settings."""

    cpu_hours: float = 0
    gpu_hours: float = 0
    cost: float = 0

    def plus(self, other: "Amounts", times: float = 1) -> "Amounts":
        return Amounts(*[mine + theirs * times for mine, theirs in zip(self, other, strict=True)])


class Spent(NamedTuple):
    """What a backend's pilots have held, busy or idle, from the start of its budget's period until `until`.

    A pilot holds its shape from when it gets a node until it ends.
    """

    period: Period
    until: float  # the backend's last reading that the ledger has; the period's start if it has none in it
    amounts: Amounts = Amounts()


class JobRun(NamedTuple):
    """One run of a job on a pilot. A job that is evicted and starts again has several."""

    schedd: str
    job: str  # "cluster.proc"
    start: float  # with the two fields above, it tells the runs apart
    end: float | None  # None while it runs
    pilot: str
    user: str  # the job's `User`
    project: str = ""
    accounting_group: str = ""
    cpus: float = 0  # these three are what the job claimed of the pilot
    memory_mib: float = 0
    gpus: float = 0
