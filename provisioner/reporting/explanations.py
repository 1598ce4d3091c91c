"""What `explain` answers. As in report.py, field names are JSON keys, and a new field needs a default."""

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
