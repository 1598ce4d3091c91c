"""The jobs of a user or a cluster, in a few rows: why each waits, and what its owner can do."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from provisioner.engine import Cycle
from provisioner.model import JobClass
from provisioner.planning.results import Waiting
from provisioner.pool.classes import job_id
from provisioner.pool.job_listing import Alike, QueuePart, Selection
from provisioner.pool.schedd import HELD, Job
from provisioner.reasons import Why, wording_of
from provisioner.reporting import causes
from provisioner.reporting.explain import STATUSES, TOO_NEW, parse_job, rows_for_start_time, why_no_demand
from provisioner.reporting.explanations import JobList, JobsRow
from provisioner.reporting.public import own_detail
from provisioner.reporting.report import Size
from provisioner.reporting.viewer import Viewer

MOST_ROWS = 100
MOST_NAMES = 5
_ORDER = {"held": 0, "idle": 1}


def parse_selection(text: str) -> tuple[str | None, Selection]:
    """The schedd, if one is named, and the jobs. Raises ValueError."""
    text = text.strip()
    if "#" in text or re.fullmatch(r"[0-9.]+", text):
        job = parse_job(text)
        has_proc = re.search(r"\.\d+(#\d+)?$", text.removeprefix(f"{job.schedd}#"))
        return job.schedd, Selection(None, job.cluster, job.proc if has_proc else None)
    if not (text.isprintable() and re.fullmatch(r"[^@]{1,256}(@[^@]{1,256})?", text)):
        raise ValueError("that is not a job or a user; write 1234.0, 1234, alice or alice@example.org")
    return None, Selection(text)


def job_list(cycle: Cycle, answers: Mapping[str, object], named: str | None, viewer: Viewer) -> JobList:
    """`answers` has each schedd's answer or error. `named` is the start of the name of those that count."""
    parts = {name: each for name, each in answers.items() if isinstance(each, QueuePart)}
    planned = defaultdict(list)
    for each in causes.waiting(cycle):
        planned[each.job_class.schedd, each.job_class.ad].append(each)
    rows: list[JobsRow] = []
    for schedd, part in parts.items():
        rows += (_other_row(schedd, each, cycle) for each in part.others)
        for user, job_class in part.classes:
            rows += _idle_rows(user, job_class, planned[schedd, job_class.ad], cycle, viewer)
    rows = _merged(row for row in rows if viewer.may_see(row.user))
    rows.sort(key=lambda row: (_ORDER.get(row.status, 2), -row.jobs))
    totals: Counter[str] = Counter()
    for row in rows:
        totals[row.status] += row.jobs
    notes = []
    if not rows:
        whose = "No such job" if viewer.sees_all else "No such job of yours"
        notes.append(f"{whose} is in a queue that was read. Finished jobs are in condor_history.")
    notes += _of_unread(cycle, answers, named)
    notes += (
        f"The jobs on {name} differ too much, so only some are counted. Ask for one cluster."
        for name, part in parts.items()
        if not part.is_complete
    )
    if left_out := sum(row.jobs for row in rows[MOST_ROWS:]):
        notes.append(f"{left_out} more jobs are not listed. Ask for one cluster.")
    return JobList(totals=dict(totals), rows=tuple(rows[:MOST_ROWS]), notes=tuple(notes))


def _of_unread(cycle: Cycle, answers: Mapping[str, object], named: str | None) -> Iterator[str]:
    known = [
        each.name for each in cycle.sources if each.kind == "schedd" and each.name.startswith(named or "")
    ]
    meant = [name for name in known if name == named] or known
    if unread := [name for name in meant if name not in answers or isinstance(answers[name], BaseException)]:
        more = f" and {len(unread) - MOST_NAMES} more" * (len(unread) > MOST_NAMES)
        yield f"Jobs may be missing, since {', '.join(unread[:MOST_NAMES])}{more} could not be read."
    elif not meant:
        yield "The service reads no schedd" + (" of that name." if named else ".")


def _other_row(schedd: str, alike: Alike, cycle: Cycle) -> JobsRow:
    status = STATUSES.get(alike.status, "unknown")
    summary, advice = f"The job is {status}.", None
    if alike.status == HELD:
        summary = "The job is held, so it will not start."
        summary += " The detail is the first job's; the others have the same hold code." * (alike.jobs > 1)
        advice = "Fix the cause, then run `condor_release`. Or remove the job with `condor_rm`."
    elif status == "idle":
        summary = why_no_demand(Job(alike.status, alike.universe, "", None), cycle)
    return JobsRow(
        schedd=schedd,
        user=alike.user,
        status=status,
        jobs=alike.jobs,
        example=f"{schedd}#{alike.first_job}",
        summary=summary,
        advice=advice,
        detail=alike.hold_reason or None,
    )


def _idle_rows(
    user: str, job_class: JobClass, planned: list[Waiting], cycle: Cycle, viewer: Viewer
) -> Iterator[JobsRow]:
    schedd, count = job_class.schedd, job_class.count
    example = f"{schedd}#{job_class.first_job}"
    row = JobsRow(schedd=schedd, user=user, status="idle", jobs=count, example=example, summary=TOO_NEW)
    if not planned:
        yield row
        return
    if sum(each.jobs for each in planned) != count and [t.jobs for t in job_class.timings] in ([], [count]):
        planned = rows_for_start_time(job_class, planned, cycle.snapshot.now)
    jobs: Counter[Why] = Counter()
    for each in planned:
        jobs[each.why] += each.jobs
    needs = (fit.need for fit in planned[0].job_class.fits.values())
    size, most = next((Size.of(need) for need in needs if need), None), ""
    if jobs.total() != count:  # the plan does not say which jobs of a class get the pilots
        most = " This is the most common reason among the jobs that are like it." * (len(jobs) > 1)
        jobs = Counter({jobs.most_common(1)[0][0]: count})
    for why, number in jobs.items():
        wording = wording_of(why.reason)
        yield replace(
            row,
            jobs=number,
            summary=wording.meaning + most,
            advice=wording.owner or None,
            reason=why.reason,
            kind=wording.kind,
            detail=own_detail(why.reason, why.detail, viewer) or None,
            size=size,
        )


def _merged(rows: Iterable[JobsRow]) -> list[JobsRow]:
    """Joins those that differ only in their size."""
    alike = defaultdict(list)
    for row in rows:
        alike[replace(row, jobs=0, example="", size=None)].append(row)
    return [
        replace(
            common,
            jobs=sum(row.jobs for row in some),
            example=min((row.example for row in some), key=lambda job: job_id(job.rpartition("#")[2])),
            size=some[0].size if len({row.size for row in some}) == 1 else None,
        )
        for common, some in alike.items()
    ]
