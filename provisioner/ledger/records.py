"""What is written to the ledger, as plain frozen data. Times are epoch seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from provisioner.config.costs import Price
from provisioner.model import FlavorId
from provisioner.usage import JobRun


class PilotRecord(NamedTuple):
    """A field that is None or empty keeps what the ledger has. So an end can be moved, but not taken back."""

    name: str  # it tells the pilots apart
    backend: str
    flavor: str
    cpus: int
    memory_mib: int
    disk_mib: int
    gpus: int
    created: float
    placed: float | None = None  # when it got a node. It holds its shape from then until `ended`
    started: float | None = None  # when its container began to run
    registered: float | None = None  # when it was first seen in the collector; the earliest is kept
    retiring: float | None = None  # when it was first seen to take no new job; the earliest is kept
    ended: float | None = None
    cause: str = ""  # a `Cause`
    detail: str = ""
    drain: str = ""  # a `DrainReason`
    purpose: str = ""
    node: str = ""
    image: str = ""
    for_user: str = ""  # if it starts only this user's jobs
    log: str = ""  # its last lines


class Source(NamedTuple):
    kind: Literal["backend", "schedd", "service"]
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".strip()


class Cursor(NamedTuple):
    """How far a source has been read."""

    until: float  # its open pilots or runs are counted up to here. An earlier cursor is ignored
    position: str = ""  # where its reader goes on; the ledger only keeps it


class Gap(NamedTuple):
    """A time for which usage may be missing. Given again, it gets the new end; `end <= start` removes it."""

    source: Source
    start: float  # with the source, it tells the gaps apart
    end: float
    why: str

    def concerns(self, backend: str | None) -> bool:
        return self.source.kind != "backend" or backend in (None, self.source.name)


class Sample(NamedTuple):
    """One point of the chart: the idle jobs, and the pilots by state."""

    time: float
    idle_jobs: float = 0
    queued: float = 0
    starting: float = 0
    idle: float = 0
    busy: float = 0
    retiring: float = 0


@dataclass(frozen=True)
class Batch:
    """What one transaction writes. Only what is new or has changed is needed, but any of it may be repeated.

    A pilot or run that has no end is counted up to the cursor of its backend or schedd. A run is counted only
    within its pilot's time and size, and once that pilot has been given.
    """

    at: float  # now. No time in it is taken as later, and it does not overrule what a later batch said
    pilots: Sequence[PilotRecord] = ()
    runs: Sequence[JobRun] = ()
    cursors: Mapping[Source, Cursor] = field(default_factory=dict)
    prices: Mapping[FlavorId, Price] = field(default_factory=dict)  # in force since the batch before
    gaps: Sequence[Gap] = ()
    samples: Sequence[Sample] = ()


@dataclass(frozen=True)
class Unfinished:
    """What a writer needs to go on after a restart, or as the new leader."""

    pilots: Sequence[PilotRecord] = ()  # those with no end
    runs: Sequence[JobRun] = ()  # likewise
    cursors: Mapping[Source, Cursor] = field(default_factory=dict)
    written: float | None = None  # `at` of the last batch; None if the ledger is new
