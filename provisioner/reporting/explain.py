"""Why one job has no pilot, and what became of one pilot. The service reads the schedds and the backend."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from provisioner.engine import Cycle
from provisioner.model import Fit, FlavorId, JobClass, Pilot
from provisioner.planning import timing
from provisioner.planning.results import Waiting
from provisioner.pool.schedd import SLOTLESS_UNIVERSES, Job, NotMaterialized
from provisioner.reasons import Reason, Why, wording_of
from provisioner.reporting import causes
from provisioner.reporting.explanations import FitRow, JobExplanation, JobSize, PilotExplanation, WaitingRow
from provisioner.reporting.pilots import live_row, pilot_row
from provisioner.reporting.report import PilotRow, PilotType, Size
from provisioner.reporting.submitters import submitter_rows

STATUSES = {1: "idle", 2: "running", 3: "removed", 4: "completed", 5: "held", 6: "running", 7: "suspended"}
_IDLE, _RUNNING, _HELD = 1, 2, 5
TOO_NEW = "It is newer than the service's last reading of the queue. Ask again in a moment."
_PILOT_LOST = (
    "Its pilot has ended. HTCondor shows it as running until its lease is over, by default for 40 minutes."
)


class NotFound(Exception):
    """The text says what was looked for, and where."""


class JobId(NamedTuple):
    schedd: str | None  # its name, or the start of its name
    cluster: int
    proc: int


def parse_job(text: str) -> JobId:
    """Also takes a GlobalJobId, which ends in a time. Raises ValueError."""
    match = re.fullmatch(r"(?:([^#]+)#)?(\d{1,9})(?:\.(\d{1,9}))?(?:#\d+)?", text.strip(), re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is not a job; write 1234.0, or ap1.example.org#1234.0")
    return JobId(match[1], int(match[2]), int(match[3] or 0))


def explain_job(
    cycle: Cycle, job_id: JobId, answers: Mapping[str, object], excluded: Sequence[str] = ()
) -> JobExplanation:
    """`answers` has each schedd's answer or error. The settings exclude `excluded`."""
    number = f"{job_id.cluster}.{job_id.proc}"
    found = {name: job for name, job in answers.items() if _exists(job, job_id.proc)}
    if len(found) > 1:
        choices = ", ".join(f"{name}#{number}" for name in found)
        raise NotFound(f"several schedds have a job {number}; name one: {choices}")
    if not found:
        raise NotFound(_why_not_found(job_id, answers, cycle, excluded))
    ((name, job),) = found.items()
    if isinstance(job, NotMaterialized):
        return JobExplanation(job=f"{name}#{number}", status="not materialized", summary=_why_not_made(job))
    last_pilot = _ended_pilot(job.slot, cycle)
    explanation = JobExplanation(
        job=f"{name}#{number}",
        status=STATUSES.get(job.status, "unknown"),
        summary=_PILOT_LOST if last_pilot and job.status == _RUNNING else why_no_demand(job, cycle),
        note=job.note or None,
        failed_starts=job.failed_starts,
        last_failure=job.last_failure or None,
        last_pilot=pilot_row(PilotRow, last_pilot) if last_pilot else None,
    )
    return _with_class(explanation, job.job_class, cycle) if job.job_class else explanation


def _exists(answer: object, proc: int) -> TypeGuard[Job | NotMaterialized]:
    """Whether a schedd has the job, or will make it."""
    return isinstance(answer, Job) or (isinstance(answer, NotMaterialized) and proc < answer.total)


def _why_not_made(factory: NotMaterialized) -> str:
    text = f"The schedd has made {factory.made} of its cluster's {factory.total} jobs so far."
    if factory.paused:
        return f"{text} It makes no more, since the cluster's job factory is paused: {factory.paused}"
    limits = {"max_idle": factory.max_idle, "max_materialize": factory.max_materialize}
    named = ", ".join(f"{name} = {value}" for name, value in limits.items() if value)
    return f"{text} It makes more as those start or finish" + (f" ({named})." if named else ".")


def _ended_pilots(cycle: Cycle) -> dict[str, Pilot]:
    """Those that backends still list, and those whose failure is remembered."""
    failed = {name: failure.pilot for name, failure in cycle.evidence.failures.by_pilot.items()}
    return failed | dict(cycle.evidence.pilots.ended)


def _ended_pilot(slot: str, cycle: Cycle) -> Pilot | None:
    """A slot's name contains the name of its pilot."""
    known = (pilot for name, pilot in _ended_pilots(cycle).items() if pilot.ending and name in slot)
    return next((pilot for pilot in known if re.search(rf"\b{re.escape(pilot.name)}\b", slot)), None)


def _why_not_found(
    job_id: JobId, answers: Mapping[str, object], cycle: Cycle, excluded: Sequence[str]
) -> str:
    job, schedd = f"{job_id.cluster}.{job_id.proc}", job_id.schedd
    factories = {name: each for name, each in answers.items() if isinstance(each, NotMaterialized)}
    lacking = [name for name, each in answers.items() if each is None or name in factories]
    known = [*(source.name for source in cycle.sources if source.kind == "schedd"), *excluded]
    meant = [name for name in known if name == schedd] or [n for n in known if n.startswith(schedd or "")]
    unread = [name for name in meant if name not in lacking][:5]
    if lacking:
        text = f"job {job} is not in the queue of {', '.join(lacking)}"
        for name, factory in factories.items():
            text += f"; {name} will never make it, since that cluster has only {factory.total} jobs"
        if len(factories) < len(lacking):
            text += "; it may never have existed, or may have finished (see condor_history)"
        return text + "".join(f"; it may be on {name}, which was not read" for name in unread)
    if not cycle.answered("collector"):
        why = "no collector answered"
    elif unread:
        why = f"it may be on {' or '.join(unread)}, which was not read"
    else:
        why = f"the collector lists no schedd {schedd or ''}".rstrip()
    return f"job {job} cannot be looked up: {why}; `provisioner status` shows what is read"


def why_no_demand(job: Job, cycle: Cycle) -> str:
    if job.status == _HELD:
        return "It is held, so it needs no pilot. Fix the cause, then run condor_release."
    if job.status != _IDLE:
        return "It is not idle, so it needs no pilot."
    if job.universe in SLOTLESS_UNIVERSES:
        return f"It is a {SLOTLESS_UNIVERSES[job.universe]} universe job, which uses no slot."
    return f"The operator's job filter excludes it: {cycle.settings.pool.job_filter}"


def rows_for_start_time(job_class: JobClass, rows: list[Waiting], now: float) -> list[Waiting]:
    """The jobs of a class may be deferred to different times. Keeps the rows that can apply to this job."""
    own = next((timing.why(each, now, now) for each in job_class.timings), None)
    others = [row for row in rows if row.why.reason not in timing.REASONS]
    if not own:
        return others or rows
    same = [row for row in rows if row.why.reason == own.reason]
    if others and not same and own.reason != Reason.DEFERRAL_MISSED:  # for example, no flavor fits it
        return others
    first = next(iter(same or rows), Waiting(job_class, 1, None, own))
    return [first._replace(jobs=1, why=own)]


def _with_class(explanation: JobExplanation, job_class: JobClass, cycle: Cycle) -> JobExplanation:
    """Adds what the plan says of the job's class."""
    identity = (job_class.schedd, job_class.ad)
    rows = [row for row in causes.waiting(cycle) if (row.job_class.schedd, row.job_class.ad) == identity]
    rows = rows_for_start_time(job_class, rows, cycle.snapshot.now)
    if not rows:
        return replace(explanation, summary=TOO_NEW)
    fits = rows[0].job_class.fits
    jobs: Counter[Why] = Counter()
    for row in rows:
        jobs[row.why] += row.jobs
    sizes = (JobSize.of(fit.need, duration_s=fit.duration or None) for fit in fits.values() if fit.need)
    alike = f"It is one of {jobs.total()} idle jobs that are alike. " if jobs.total() > 1 else ""
    return replace(
        explanation,
        summary=alike + wording_of(jobs.most_common(1)[0][0].reason).meaning,
        size=next(sizes, None),
        flavors=tuple(_fit_row(flavor, fit) for flavor, fit in fits.items()),
        waiting=tuple(map(_waiting_row, rows)),
        submitter=next(
            (each for each in submitter_rows(cycle) if each.name == rows[0].job_class.submitter), None
        ),
    )


def _fit_row(flavor: FlavorId, fit: Fit) -> FitRow:
    return FitRow(
        backend=flavor.backend,
        flavor=flavor.flavor,
        verdict=fit.verdict,
        reason=fit.reason or None,
        detail=fit.detail or None,
        shape=Size.of(fit.shape) if fit.shape else None,
        gpu_models=fit.gpu_models,
        job_image=fit.made_for.image or None,
        user=fit.made_for.user or None,
    )


def _waiting_row(row: Waiting) -> WaitingRow:
    return WaitingRow(
        jobs=row.jobs,
        reason=row.why.reason,
        detail=row.why.detail,
        **wording_of(row.why.reason)._asdict(),
        group=PilotType.of_group(row.group) if row.group else None,
    )


def find_pilot(cycle: Cycle, name: str) -> Pilot | None:
    active = cycle.evidence.pilots.active.get(name)
    return active.pilot if active else _ended_pilots(cycle).get(name)


def explain_pilot(cycle: Cycle, pilot: Pilot, events: Sequence[str], log: str) -> PilotExplanation:
    """`events` and `log` come from its backend."""
    explanation = pilot_row(PilotExplanation, pilot, events=tuple(events), log=log)
    if active := cycle.evidence.pilots.active.get(pilot.name):
        row = live_row(active, cycle)
        return replace(
            explanation,
            state=row.state,
            detail=row.problem or row.detail,
            outdated=row.outdated,
            cannot_drain=row.cannot_drain,
        )
    return explanation
