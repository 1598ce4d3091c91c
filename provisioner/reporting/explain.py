"""Why one job has no pilot, and what became of one pilot."""

import re
from collections import Counter
from functools import partial

from provisioner import sources
from provisioner.engine import Cycle
from provisioner.errors import error_text
from provisioner.model import JobClass, Pilot
from provisioner.planning import timing
from provisioner.planning.results import Waiting
from provisioner.pool.schedd import SLOTLESS_UNIVERSES, Job
from provisioner.reasons import Why, wording_of
from provisioner.reporting.report import Json, group_json, pilot_json
from provisioner.service.cycle import Provisioner

_STATUSES = {1: "idle", 2: "running", 3: "removed", 4: "completed", 5: "held", 6: "running", 7: "suspended"}
_LOST = (
    "Its pilot has ended. HTCondor shows it as running until its lease is over, by default for 40 minutes."
)


class NotFound(Exception):
    """The text says what was looked for, and where."""


def parse_job(text: str) -> tuple[str | None, int, int]:
    """Also takes a GlobalJobId, which ends in a time. Raises ValueError."""
    match = re.fullmatch(r"(?:([^#]+)#)?(\d{1,9})(?:\.(\d{1,9}))?(?:#\d+)?", text.strip(), re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is not a job; write 1234.0, or ap1.example.org#1234.0")
    return match[1], int(match[2]), int(match[3] or 0)


async def explain_job(provisioner: Provisioner, cycle: Cycle, text: str) -> Json:
    schedd, cluster, proc = parse_job(text)
    answers = await provisioner.pool.find_job(schedd, cluster, proc)
    found = {name: job for name, job in answers.items() if isinstance(job, Job)}
    if len(found) > 1:
        choices = ", ".join(f"{name}#{cluster}.{proc}" for name in found)
        raise NotFound(f"several schedds have a job {cluster}.{proc}; name one: {choices}")
    if not found:
        asked = [name for name, job in answers.items() if job is None]
        raise NotFound(_why_not_found(f"{cluster}.{proc}", schedd, asked, cycle, provisioner.pool.excluded))
    ((name, job),) = found.items()
    about = {
        "job": f"{name}#{cluster}.{proc}",
        "status": _STATUSES.get(job.status, "unknown"),
        "note": job.note or None,
        "last_pilot": pilot_json(last) if (last := _ended_pilot(job.slot, cycle)) else None,
    }
    if job.job_class:
        return about | _about_class(job.job_class, cycle)
    summary = _LOST if last and job.status == 2 else _why_no_demand(job, cycle)
    return about | {"summary": summary, "size": None, "flavors": [], "waiting": []}


def _ended_pilot(slot: str, cycle: Cycle) -> Pilot | None:
    """The pilot of a slot, if it has ended and is still known. A slot's name holds that of its pilot."""
    known = (*cycle.evidence.ended.values(), *(strike.pilot for strike in cycle.evidence.strikes.values()))
    return next((p for p in known if p.ending and re.search(rf"\b{re.escape(p.name)}\b", slot)), None)


def _why_not_found(job: str, schedd: str | None, asked: list[str], cycle: Cycle, excluded: list[str]) -> str:
    """`asked` answered, and lack the job. Of any other schedd nothing is known."""
    known = [*(source.name for source in cycle.sources if source.kind == "schedd"), *excluded]
    meant = [name for name in known if name == schedd] or [n for n in known if n.startswith(schedd or "")]
    unread = [name for name in meant if name not in asked][:5]
    if asked:
        text = (
            f"job {job} is not in the queue of {', '.join(asked)}; it may have finished (see condor_history)"
        )
        return text + "".join(f", or be on {name}, which was not read" for name in unread)
    if not cycle.answered("collector"):
        why = "no collector answered"
    elif unread:
        why = f"it may be on {' or '.join(unread)}, which was not read"
    else:
        why = f"the collector lists no schedd {schedd or ''}".rstrip()
    return f"job {job} cannot be looked up: {why}; `provisioner status` shows what is read"


def _why_no_demand(job: Job, cycle: Cycle) -> str:
    if job.status == 5:
        return "It is held, so it needs no pilot. Mend the cause, then run condor_release."
    if job.status != 1:
        return "It is not idle, so it needs no pilot."
    if job.universe in SLOTLESS_UNIVERSES:
        return f"It is a {SLOTLESS_UNIVERSES[job.universe]} universe job, which uses no slot."
    return f"The operator's job filter leaves it out: {cycle.settings.pool.job_filter}"


def _for_its_time(job_class: JobClass, rows: list[Waiting], now: float) -> list[Waiting]:
    """Of the rows of a class whose jobs have different times, those that can be about this one job."""
    own = next((timing.why(each, now, now) for each in job_class.timings), None)
    others = [row for row in rows if row.why.reason not in timing.REASONS]
    if not own:
        return others or rows
    same = [row for row in rows if row.why.reason == own.reason]
    if others and not same and own.reason != "deferral_missed":  # no flavor fits it, say
        return others
    first = next(iter(same or rows), Waiting(job_class, 1, None, own))
    return [first._replace(jobs=1, why=own)]


def _about_class(job_class: JobClass, cycle: Cycle) -> Json:
    rows = [
        w
        for w in cycle.plan.waiting
        if (w.job_class.schedd, w.job_class.ad) == (job_class.schedd, job_class.ad)
    ]
    rows = _for_its_time(job_class, rows, cycle.snapshot.now)
    if not rows:
        summary = "It is newer than the service's last look at the queue. Ask again in a moment."
        return {"summary": summary, "size": None, "flavors": [], "waiting": []}
    fits = rows[0].job_class.fits
    jobs: Counter[Why] = Counter()
    for row in rows:
        jobs[row.why] += row.jobs
    sized = next((fit for fit in fits.values() if fit.need), None)
    alike = f"It is one of {jobs.total()} idle jobs that are alike. " if jobs.total() > 1 else ""
    return {
        "summary": alike + wording_of(jobs.most_common(1)[0][0].reason).meaning,
        "size": sized and sized.need and sized.need._asdict() | {"duration_s": sized.duration or None},
        "flavors": [
            {
                "backend": flavor.backend,
                "flavor": flavor.flavor,
                "verdict": fit.verdict,
                "reason": fit.reason or None,
                "detail": fit.detail or None,
                "shape": fit.shape and fit.shape._asdict(),
                "gpu_models": list(fit.gpu_models),
            }
            for flavor, fit in fits.items()
        ],
        "waiting": [
            {"jobs": row.jobs, **row.why._asdict(), **wording_of(row.why.reason)._asdict()}
            | {"group": row.group and group_json(row.group)}
            for row in rows
        ],
    }


async def explain_pilot(provisioner: Provisioner, cycle: Cycle, name: str) -> Json:
    evidence = cycle.evidence
    live, strike = evidence.live.get(name), evidence.strikes.get(name)
    pilot = live.pilot if live else evidence.ended.get(name) or (strike and strike.pilot)
    if not pilot or pilot.group.backend not in provisioner.actors:
        raise NotFound(f"no backend has a pilot {name!r}; of ended pilots only the latest are kept")
    about = pilot_json(pilot, live.state if live else None)
    about["detail"] = (live and live.problem) or about["detail"]
    backend = provisioner.actors[pilot.group.backend].backend
    try:
        more = await sources.answer(
            sources.start_thread(partial(backend.report, pilot)), backend.settings.timeout + 2
        )
    except Exception as error:
        return about | {"events": [f"cannot be read: {error_text(error)}"], "log": ""}
    return about | {"events": list(more.events), "log": more.log}
