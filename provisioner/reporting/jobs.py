"""The parts of a report that are about waiting jobs, and the pauses that make them wait."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from provisioner.model import FlavorId, Group
from provisioner.planning.results import Plan, Waiting
from provisioner.reasons import Kind, Why, wording_of
from provisioner.reporting.report import FlavorWait, PauseRow, ReasonRow, Size, UnservedRow

MOST_ROWS = 200  # of unserved jobs; the rest are summed by reason
MOST_PAUSES = 50
MOST_DETAILS = 3  # in the text of one row


def _example(waiting: Waiting) -> str | None:
    """A job to give to `provisioner explain`."""
    job_class = waiting.job_class
    return f"{job_class.schedd}#{job_class.first_job}" if job_class.first_job else None


def detail_of(waiting: Iterable[Waiting]) -> str:
    """A text that is true of all these jobs. If their details differ, it says how many jobs have each."""
    jobs: Counter[str] = Counter()
    for each in waiting:
        jobs[each.why.detail] += each.jobs
    if len(jobs) <= 1:
        return next(iter(jobs), "")
    shown = [(detail, count) for detail, count in jobs.most_common() if detail][:MOST_DETAILS]
    parts = [f"{count} job(s): {detail}" for detail, count in shown]
    if others := jobs.total() - jobs[""] - sum(count for _, count in shown):
        parts.append(f"{others} job(s) have other details")
    return " | ".join(parts)


def reason_rows(waiting: Iterable[Waiting]) -> tuple[ReasonRow, ...]:
    """Faults first, and then the reasons with the most jobs."""
    by_reason = defaultdict(list)
    for each in waiting:
        by_reason[each.why.reason].append(each)
    rows = []
    for reason, some in by_reason.items():
        largest, wording = max(some, key=lambda each: each.jobs), wording_of(reason)
        rows.append(
            ReasonRow(
                reason=reason,
                kind=wording.kind,
                idle_jobs=sum(each.jobs for each in some),
                meaning=wording.meaning,
                remedy=wording.operator or None,
                detail=detail_of(some) or None,
                example=_example(largest),
            )
        )
    return tuple(sorted(rows, key=lambda row: (row.kind != Kind.FAULT, -row.idle_jobs)))


def flavor_waits(waiting: Iterable[Waiting]) -> tuple[FlavorWait, ...]:
    by_flavor = defaultdict(list)
    for each in waiting:
        by_flavor[each.group and each.group[:2], each.why.reason].append(each)
    rows = (
        FlavorWait(
            flavor=FlavorId(*flavor) if flavor else None,
            reason=reason,
            jobs=sum(each.jobs for each in some),
            detail=detail_of(some),
            example=_example(max(some, key=lambda each: each.jobs)),
        )
        for (flavor, reason), some in by_flavor.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.jobs))


def by_group(waiting: Iterable[Waiting]) -> Mapping[Group | None, Sequence[Waiting]]:
    groups = defaultdict(list)
    for each in waiting:
        groups[each.group].append(each)
    return groups


def unserved_rows(waiting: Iterable[Waiting]) -> tuple[UnservedRow, ...]:
    jobs: dict[Why, int] = defaultdict(int)
    first: dict[Why, Waiting] = {}
    for each in waiting:
        jobs[each.why] += each.jobs
        if each.job_class.first_job:
            first.setdefault(each.why, each)
    ranked = Counter(jobs).most_common()
    shown = Counter(dict(ranked[:MOST_ROWS]))
    others: dict[str, int] = defaultdict(int)
    for why, count in ranked[MOST_ROWS:]:
        others[why.reason] += count
    shown.update({Why(reason, "various"): count for reason, count in others.items()})
    return tuple(
        UnservedRow(
            idle_jobs=count,
            reason=why.reason,
            detail=why.detail,
            example=_example(first[why]) if why in first else None,
        )
        for why, count in shown.most_common()
    )


def pause_rows(plan: Plan) -> tuple[PauseRow, ...]:
    """Those that apply to all jobs come first."""
    pauses = sorted(plan.pauses, key=lambda pause: bool(pause.job_class) or any(pause.made_for))[:MOST_PAUSES]
    classes = {pause.job_class for pause in pauses if pause.job_class}
    examples = {each.job_class.key: _example(each) for each in plan.waiting if each.job_class.key in classes}
    return tuple(
        PauseRow(
            backend=pause.where.backend,
            flavor=pause.where.flavor,
            shape=Size.of(pause.where.shape) if isinstance(pause.where, Group) else None,
            job_class=pause.job_class or None,
            example=examples.get(pause.job_class),
            reason=pause.why.reason,
            detail=pause.why.detail or None,
            until=pause.until,
            ends_when=pause.ends_when,
            submitter=pause.submitter or None,
            job_image=pause.made_for.image or None,
            user=pause.made_for.user or None,
        )
        for pause in pauses
    )
