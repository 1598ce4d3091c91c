"""What is read from the ledger, as plain frozen data. Times are epoch seconds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from provisioner.config.database import MEMORY
from provisioner.ledger.records import Gap, PilotRecord, Sample
from provisioner.usage import JobRun, Period

Dimension = Literal["user", "project", "group", "backend", "flavor", "day"]
OWNER = ("user", "project", "group")  # idle time has none of these


class LedgerError(Exception):
    """The database cannot be used now. The text holds no secret."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause, self.remedy = cause, remedy


class NoLedger(LedgerError):
    """Only a reader gets this. A writer makes the ledger."""

    def __init__(self, where: str) -> None:
        super().__init__(f"there is no ledger in {where} yet", "start the service, or correct `database`")


class Hours(NamedTuple):
    cpu_hours: float = 0
    gib_hours: float = 0
    gpu_hours: float = 0
    cost: float = 0

    def plus(self, other: "Hours", times: float = 1) -> "Hours":
        return Hours(*[mine + theirs * times for mine, theirs in zip(self, other, strict=True)])


NO_HOURS = Hours()


class UsageRow(NamedTuple):
    """What jobs claimed, or with `idle`, what pilots held and no job claimed."""

    key: Mapping[Dimension, str]  # an idle row has no user, project or group. A day is "2026-12-31"
    idle: bool
    hours: Hours
    unknown: bool = False  # with `idle`: a schedd's jobs were not known then, so it may have been used


@dataclass(frozen=True)
class Usage:
    period: Period  # the one asked for, widened to whole days; to whole months where days are rolled up
    by: tuple[Dimension, ...]
    rows: tuple[UsageRow, ...]  # sorted by key; the idle rows follow, and then the unknown ones
    used: Hours
    idle: Hours | None  # None if one user was asked for
    gaps: tuple[Gap, ...]  # also the time before the ledger began, and since it was last written
    unknown: Hours = NO_HOURS  # it is not part of `idle`

    @property
    def total(self) -> Hours:
        return self.used.plus(self.idle or Hours()).plus(self.unknown)


@dataclass(frozen=True)
class PilotStory:
    pilot: PilotRecord
    runs: tuple[JobRun, ...]  # the newest first
    run_count: int  # it may be more than those in `runs`
    held: Hours


@dataclass(frozen=True)
class Series:
    step: float  # each sample is the mean of this many seconds. A step with no cycle in it has no sample
    samples: tuple[Sample, ...]


@dataclass(frozen=True)
class LedgerState:
    where: str  # a path, a URL with no password, or "memory"
    error: LedgerError | None = None
    written: float | None = None  # `at` of the last batch that this process has committed
    backlog: int = 0  # records that wait to be written

    @property
    def is_in_memory(self) -> bool:
        return self.where == MEMORY
