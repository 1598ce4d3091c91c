"""What people other than operators may see. A field, a label or a detail is hidden unless it is listed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import cache
from types import NoneType
from typing import Any, TypeVar, get_args, get_type_hints

from prometheus_client.core import Metric

from provisioner.reasons import Reason
from provisioner.reporting import causes, explanations, report
from provisioner.reporting.viewer import Viewer

T = TypeVar("T")

_SIZE = "cpus memory_mib disk_mib gpus"
_TYPE = f"backend flavor {_SIZE}"
_PILOT = (
    f"{_TYPE} name purpose state node created started ended cause overrun jobs_run busy_seconds held_seconds"
    " image drain_reason"
)
# Free text is left out everywhere: an error or a detail may quote any job, image, user or log.
FIELDS: dict[type, str] = {
    report.Status: (
        "service time acting idle_jobs running_jobs pilots reasons groups unserved sources flavors removals"
        " live ended poll_interval_s negotiation_period_s pauses images drains submitters healthy dry_run"
        " age_s history budgets"
    ),
    report.Size: _SIZE,
    report.PilotType: _TYPE,
    report.PilotRow: _PILOT,
    report.LivePilotRow: f"{_PILOT} running_jobs outdated draining",
    report.ImageRow: "backend flavor image pilots running_jobs outdated draining cannot_drain",
    report.ReasonRow: "reason kind idle_jobs meaning remedy",
    report.JobCount: "jobs reason",
    report.GroupRow: f"{_TYPE} idle_jobs wanted granted reason waiting pilots",
    report.UnservedRow: "idle_jobs reason",
    report.SourceRow: "kind name ok age_s",
    report.FlavorRow: "backend flavor max note proven avoided_nodes",
    report.RemovalRow: "pilot reason",
    report.DrainRow: "backend flavor pilot reason",
    report.PauseRow: "backend flavor shape reason until ends_when",
    report.BudgetRow: "backend kind limit per start end spent reserved per_hour runs_out warning",
    # These are made only of the viewer's own jobs.
    explanations.JobExplanation: (
        "job status summary note failed_starts last_failure last_pilot size flavors waiting submitter"
    ),
    explanations.JobSize: f"{_SIZE} duration_s",
    explanations.FitRow: "backend flavor verdict reason detail shape gpu_models job_image user",
    explanations.WaitingRow: "jobs reason kind meaning owner operator group",
}
LABELS = frozenset(
    {"backend", "flavor", "reason", "state", "cause", "resource", "kind", "name", "version", "token", "le"}
)
# The details of these reasons quote only the job itself, its own pilots, or the settings.
OWN_DETAILS = frozenset(
    {
        *(Reason.NO_MATCH, Reason.TOO_LARGE, Reason.TOO_LONG, Reason.OTHER_KIND, Reason.UNSIZABLE),
        *(Reason.FILTERED, Reason.SET_ASIDE, Reason.NOT_FLOCKING, Reason.SCHEDD_POLICY, Reason.TRIAL),
        *(Reason.DEFERRED, Reason.DEFERRAL_MISSED, Reason.COOL_DOWN, Reason.MIN_JOB_WAIT, Reason.PAUSED),
        *(Reason.IMAGE_NOT_ALLOWED, Reason.IMAGE_FAILING, Reason.USER_NOT_ALLOWED, Reason.PILOT_QUEUED),
        *(Reason.RUNNING_LIMIT, Reason.CONCURRENCY_LIMIT, Reason.SCHEDD_SATURATED, Reason.SCHEDD_UNREAD),
        *(Reason.QUOTA_PER_USER, Reason.SHORT_JOBS, Reason.BUDGET),
    }
)
_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def for_viewer(value: T, viewer: Viewer) -> T:
    """Hidden fields become None or empty, so the value keeps its type."""
    shown: T = value if viewer.sees_all else _filtered(value, viewer)
    return shown


def own_detail(reason: str, detail: str, viewer: Viewer) -> str:
    """The detail of why one of the viewer's own jobs waits."""
    return detail if viewer.sees_all or reason in OWN_DETAILS or detail.startswith(causes.QUEUED) else ""


def only_reasons(job: explanations.JobExplanation) -> explanations.JobExplanation:
    """Nothing that the job's owner wrote, or that names them."""
    waiting = tuple(replace(row, detail="", group=None) for row in for_viewer(job.waiting, Viewer()))
    return explanations.JobExplanation(job=job.job, status=job.status, summary="", waiting=waiting)


def metrics_for(viewer: Viewer, families: Iterable[Metric]) -> Iterator[Metric]:
    for family in families:
        if viewer.sees_all or all(LABELS.issuperset(sample.labels) for sample in family.samples):
            yield family


def _filtered(value: Any, viewer: Viewer) -> Any:
    if type(value) is tuple:
        return tuple(shown for each in value if (shown := _filtered(each, viewer)) is not None)
    if isinstance(value, report.SubmitterRow):
        name = value.name.removeprefix(f"{value.accounting_group}.") if value.accounting_group else value.name
        return value if viewer.is_user(name) else None
    if isinstance(value, report.PauseRow) and (
        value.job_class or value.submitter or value.job_image or value.user
    ):
        is_own = viewer.is_user(value.user or value.submitter)
        return replace(value, detail=None, example=None, job_class=None) if is_own else None
    if isinstance(value, report.PilotRow) and viewer.is_user(value.user):
        return value
    if type(value) not in FIELDS:
        return None if is_dataclass(value) else value
    listed, hints = FIELDS[type(value)].split(), _hints(type(value))
    changes = {}
    for name in (each.name for each in fields(value)):
        old = getattr(value, name)
        changes[name] = _filtered(old, viewer) if name in listed else _empty(old, hints[name])
    if isinstance(value, explanations.WaitingRow):
        changes["detail"] = own_detail(value.reason, value.detail, viewer)
    return replace(value, **changes)


def _empty(value: object, annotation: object) -> object:
    if NoneType in get_args(annotation):
        return None
    return next((kind() for kind in (str, bool, int, float, tuple, dict) if isinstance(value, kind)), None)
