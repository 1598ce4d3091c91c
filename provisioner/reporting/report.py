"""The report of one cycle. The JSON, the terminal, the page, the metrics and the log all show this value.

A field's name is its JSON key, which docs/monitoring.md describes. None means "not known", or "none".
The commands also read reports from services of other releases. So a new field needs a default, and states,
causes and kinds are plain strings.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, SkipValidation, TypeAdapter

from provisioner.model import FlavorId, Group, Pilot, Purpose, Shape, State

T = TypeVar("T")
NotInJson = Annotated[T, SkipValidation, Field(exclude=True)]
ACTIVE_STATES = tuple(state for state in State if state is not State.ENDED)


@dataclass(frozen=True, kw_only=True)
class Size:
    cpus: int
    memory_mib: int
    disk_mib: int
    gpus: int

    @classmethod
    def of(cls, shape: Shape, **more: Any) -> Self:
        return cls(**shape._asdict(), **more)


@dataclass(frozen=True, kw_only=True)
class OnFlavor:
    backend: str
    flavor: str

    @property
    def flavor_id(self) -> FlavorId:
        return FlavorId(self.backend, self.flavor)


@dataclass(frozen=True, kw_only=True)
class PilotType(Size, OnFlavor):
    """A `Group`, with its shape as separate fields."""

    @classmethod
    def of_group(cls, group: Group, **more: Any) -> Self:
        return cls.of(group.shape, backend=group.backend, flavor=group.flavor, **more)


@dataclass(frozen=True, kw_only=True)
class PilotRow(PilotType):
    name: str
    purpose: str
    state: str
    node: str | None
    created: float | None
    started: float | None
    ended: float | None
    cause: str | None
    detail: str | None
    overrun: str | None = None
    jobs_run: int | None
    busy_seconds: float | None
    held_seconds: int | None = None  # from getting a node to its end
    image: str | None = None
    drain_reason: str | None = None  # of the request that its backend keeps
    job_image: str | None = None  # if it runs inside its jobs' image
    user: str | None = None  # if it runs as its jobs' user


@dataclass(frozen=True, kw_only=True)
class LivePilotRow(PilotRow):
    problem: str | None
    running_jobs: int | None
    outdated: bool = False
    draining: bool = False
    cannot_drain: str | None = None  # why a request would not reach it


@dataclass(frozen=True, kw_only=True)
class ImageRow(OnFlavor):
    """The live pilots of one flavor that run one image."""

    image: str | None
    pilots: int
    running_jobs: int
    outdated: int
    draining: Mapping[str, int]  # by reason
    cannot_drain: int


@dataclass(frozen=True, kw_only=True)
class ReasonRow:
    reason: str
    kind: str
    idle_jobs: int
    meaning: str
    remedy: str | None
    detail: str | None
    example: str | None


@dataclass(frozen=True, kw_only=True)
class JobCount:
    jobs: int
    reason: str
    detail: str | None = None


@dataclass(frozen=True, kw_only=True)
class GroupRow(PilotType):
    idle_jobs: int
    wanted: int
    granted: int
    reason: str | None
    detail: str | None
    waiting: tuple[JobCount, ...]
    pilots: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class UnservedRow:
    idle_jobs: int
    reason: str
    detail: str
    example: str | None


@dataclass(frozen=True, kw_only=True)
class SourceRow:
    kind: str
    name: str
    ok: bool
    error: str | None
    age_s: float | None
    age_or_wait: NotInJson[float] = 0  # if it has never been read: the time since it was first known


@dataclass(frozen=True, kw_only=True)
class FlavorRow(OnFlavor):
    max: Size
    note: str | None
    proven: bool
    avoided_nodes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RemovalRow:
    pilot: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class DrainRow(OnFlavor):
    pilot: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class PauseRow(OnFlavor):
    shape: Size | None  # None: every shape of the flavor
    job_class: str | None  # None: all jobs
    example: str | None  # a job of that class
    reason: str
    detail: str | None
    until: float
    ends_when: str
    submitter: str | None = None  # None: every submitter
    job_image: str | None = None  # if it is only for the pilots inside this image
    user: str | None = None  # if it is only for this user's pilots


@dataclass(frozen=True, kw_only=True)
class ShareRow:
    """In CPUs, or in GPUs."""

    demand: int
    held: int
    share: float


@dataclass(frozen=True, kw_only=True)
class SubmitterRow:
    name: str
    accounting_group: str | None
    priority: float
    floor: float | None
    ceiling: float | None
    idle_jobs: int
    cpus: ShareRow
    gpus: ShareRow


@dataclass(frozen=True, kw_only=True)
class BudgetRow:
    """One limit of a backend's budget, in its present period."""

    backend: str
    kind: str  # "cpu_hours", "gpu_hours" or "cost"; the unit of the amounts
    limit: float
    per: str
    start: float
    end: float
    spent: float | None
    reserved: float  # the most that the existing pilots can still spend in this period
    per_hour: float
    runs_out: float | None  # at that rate, if it is before the period's end
    warning: str | None  # as it stands among the report's warnings


@dataclass(frozen=True, kw_only=True)
class FlavorWait:
    """The jobs that wait on one flavor for one reason."""

    flavor: FlavorId | None  # None: no flavor serves them
    reason: str
    jobs: int
    detail: str
    example: str | None


@dataclass(frozen=True, kw_only=True)
class BackendRow:
    name: str
    is_read: bool
    error: str | None  # of its latest launch or removal
    launches: int | None  # all that it has accepted from this process
    token_expiry: float | None
    longest_pilot_life: float
    held: Mapping[str, int]  # "cpu" or "gpu" -> how many its pilots hold on nodes now
    used: Mapping[str, int]  # the part of that which jobs have claimed
    cost_per_hour: float = 0  # of those pilots

    @property
    def error_warning(self) -> str | None:
        """The error, as it stands among the report's warnings."""
        return self.error and f"backend {self.name}: {self.error}"


@dataclass(frozen=True, kw_only=True)
class Report:
    service: str
    time: float
    acting: bool
    idle_jobs: int
    running_jobs: int
    pilots: Mapping[str, int]
    reasons: tuple[ReasonRow, ...]
    groups: tuple[GroupRow, ...]
    unserved: tuple[UnservedRow, ...]
    sources: tuple[SourceRow, ...]
    flavors: tuple[FlavorRow, ...]
    removals: tuple[RemovalRow, ...]
    live: tuple[LivePilotRow, ...]
    ended: tuple[PilotRow, ...]
    poll_interval_s: float
    negotiation_period_s: float | None
    warnings: tuple[str, ...]
    pauses: tuple[PauseRow, ...] = ()
    images: tuple[ImageRow, ...] = ()
    drains: tuple[DrainRow, ...] = ()
    submitters: tuple[SubmitterRow, ...] = ()
    budgets: tuple[BudgetRow, ...] = ()

    # For the metrics and the log. Inherited pilots are not counted in these.
    cycle_seconds: NotInJson[float] = 0
    pool_token_expiry: NotInJson[float | None] = None
    backends: NotInJson[tuple[BackendRow, ...]] = ()
    waits: NotInJson[tuple[FlavorWait, ...]] = ()  # the most jobs first
    grants: NotInJson[Mapping[tuple[Group, Purpose], int]] = field(default_factory=dict)
    claimed: NotInJson[Mapping[str, Pilot]] = field(default_factory=dict)  # live pilots that have had a job
    just_ended: NotInJson[tuple[PilotRow, ...]] = ()


@dataclass(frozen=True, kw_only=True)
class ServiceState:
    """What the process knows of itself now, which may be long after its last cycle."""

    name: str
    now: float
    healthy: bool
    dry_run: bool
    reload_error: str | None
    lease_error: str | None


@dataclass(frozen=True, kw_only=True)
class Status(Report):
    """What `/status` serves: the last report, and the state of the service."""

    healthy: bool
    dry_run: bool
    age_s: float
    history: Mapping[str, tuple[float, ...]]

    @classmethod
    def of(cls, report: Report, service: ServiceState, history: Mapping[str, tuple[float, ...]]) -> Self:
        warnings = report.warnings
        if service.reload_error:
            warnings += (f"new settings were refused: {service.reload_error}",)
        if service.lease_error:
            warnings += (f"the lease cannot be renewed: {service.lease_error}",)
        return cls(
            **vars(replace(report, warnings=warnings)),
            healthy=service.healthy,
            dry_run=service.dry_run,
            age_s=round(max(0, service.now - report.time), 1),
            history=history,
        )


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(value: object) -> dict[str, Any]:
    """For `json.dumps`. Pydantic's own JSON mode refuses text that is not valid Unicode."""
    document: dict[str, Any] = _adapter(value.__class__).dump_python(value, warnings=False)
    return document


def from_json(kind: type[T], document: object) -> T:
    """Ignores unknown keys. Raises ValueError."""
    value: T = _adapter(kind).validate_python(document)
    return value
