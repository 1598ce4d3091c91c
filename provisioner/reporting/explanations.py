"""What `explain` answers. As in report.py, field names are JSON keys, and a new field needs a default."""

from collections.abc import Mapping
from dataclasses import dataclass

from provisioner.reporting.report import OnFlavor, PilotRow, PilotType, Size, SubmitterRow


@dataclass(frozen=True, kw_only=True)
class JobSize(Size):
    duration_s: int | None


@dataclass(frozen=True, kw_only=True)
class FitRow(OnFlavor):
    verdict: str
    reason: str | None
    detail: str | None
    shape: Size | None
    gpu_models: tuple[str, ...]
    job_image: str | None = None
    user: str | None = None


@dataclass(frozen=True, kw_only=True)
class WaitingRow:
    jobs: int
    reason: str
    detail: str
    kind: str | None = None
    meaning: str
    owner: str
    operator: str
    group: PilotType | None


@dataclass(frozen=True, kw_only=True)
class JobExplanation:
    job: str
    status: str
    summary: str
    note: str | None = None
    failed_starts: int | None = None
    last_failure: str | None = None
    last_pilot: PilotRow | None = None
    size: JobSize | None = None
    flavors: tuple[FitRow, ...] = ()
    waiting: tuple[WaitingRow, ...] = ()
    submitter: SubmitterRow | None = None


@dataclass(frozen=True, kw_only=True)
class PilotExplanation(PilotRow):
    events: tuple[str, ...]
    log: str
    outdated: bool = False
    cannot_drain: str | None = None


@dataclass(frozen=True, kw_only=True)
class JobsRow:
    """Jobs of one user on one schedd that are in the same state for the same cause."""

    schedd: str
    user: str
    status: str
    jobs: int
    example: str  # the first of them, for `/explain`
    summary: str
    advice: str | None = None  # what the owner can do
    reason: str | None = None  # these two are for idle jobs that the service has planned for
    kind: str | None = None
    detail: str | None = None  # of the reason; for held jobs, HTCondor's reason for the first
    size: Size | None = None


@dataclass(frozen=True, kw_only=True)
class JobList:
    totals: Mapping[str, int]  # jobs by status
    rows: tuple[JobsRow, ...]
    notes: tuple[str, ...] = ()  # what is missing from the list, and why
