"""A report, as lines and tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from provisioner.cli.terminal import Block, Table
from provisioner.reasons import DRAIN_REASONS, Kind
from provisioner.reporting.report import (
    BudgetRow,
    GroupRow,
    ImageRow,
    LivePilotRow,
    PauseRow,
    Report,
    ShareRow,
    Size,
    SourceRow,
    Status,
    SubmitterRow,
)

MOST_NAMES = 5
MOST_SUBMITTERS = 20


def status_blocks(status: Status, *, pilots: bool = False) -> Iterator[Block]:
    role = "a dry run" if status.dry_run else "acting" if status.acting else "on standby"
    when = datetime.fromtimestamp(status.time).astimezone()
    yield f"Service {status.service} is {role}. Its last cycle was at {when:%T %Z}."
    if not status.healthy:
        yield f"STALLED: what follows is {_duration(status.age_s)} old."
    yield from report_blocks(status)
    yield from _images(status.images)
    if pilots:
        yield from _live_pilots(status.live, status.time)
        if (more := sum(status.pilots.values()) - len(status.live)) > 0:
            yield f"and {more} more"
        yield from _table(
            ("Ended pilot", "Flavor", "Cause", "Ago", "Jobs run", "Detail"),
            [
                (p.name, p.flavor_id, p.cause, ago(p.ended, status.time), p.jobs_run, p.detail)
                for p in status.ended
            ],
        )
    elif status.live or status.ended:
        yield from _live_pilots(
            [p for p in status.live if p.problem or p.draining or p.outdated], status.time
        )
        yield ""
        yield "--pilots lists all pilots; `provisioner explain` says more about a job or a pilot."


def report_blocks(report: Report) -> Iterator[Block]:
    pilots = ", ".join(f"{count} {state}" for state, count in report.pilots.items() if count)
    yield f"{report.idle_jobs} idle jobs; pilots: {pilots or 'none'}"
    yield from _sources(report.sources)
    yield from (f"warning: {text}" for text in report.warnings)
    yield from _table(
        ("Flavor", "Shape", "Pilots", "Idle jobs", "Wanted", "Granted", "Jobs wait for"),
        [
            (g.flavor_id, size_text(g), sum(g.pilots.values()), g.idle_jobs, g.wanted, g.granted, _waiting(g))
            for g in report.groups
        ],
    )
    yield from _table(
        ("Unserved", "Reason", "Detail", "Example"),
        [(row.idle_jobs, row.reason, row.detail, row.example) for row in report.unserved],
    )
    yield from _submitters(report.submitters)
    yield from _table(
        ("Backend", "Budget", "Limit", "Spent", "Reserved", "Per hour", "Renewed in"),
        [_budget(row, report.time) for row in report.budgets],
    )
    yield from _table(
        ("Paused", "Shape", "Jobs", "Reason", "Next probe", "Ends when"),
        [_pause(pause, report.time) for pause in report.pauses],
    )
    yield from _drains(report)
    if held_back := [row for row in report.reasons if row.kind != Kind.COMING]:
        yield ""
        yield from (f"{row.reason}: {row.meaning} {row.remedy or ''}".rstrip() for row in held_back)


def _sources(sources: Sequence[SourceRow]) -> Iterator[str]:
    known = Counter(source.kind for source in sources)
    read = Counter(source.kind for source in sources if source.ok)
    kinds = ("collector", "schedd", "backend")
    yield "read: " + ", ".join(f"{read[kind]} of {known[kind]} {kind}s" for kind in kinds)
    for source in sources:
        if not source.ok:
            since = "" if source.age_s is None else f" (last read {_duration(source.age_s)} ago)"
            why = f": {source.error}" if source.error else ""
            yield f"{source.kind} {source.name} cannot be read{why}{since}"


def _submitters(rows: Sequence[SubmitterRow]) -> Iterator[Block]:
    yield from _table(
        ("Submitter", "Priority", "Idle jobs", "Unit", "Wants", "Holds", "Share"),
        [
            (row.name, _short(row.priority), row.idle_jobs, unit, each.demand, each.held, _short(each.share))
            for row in rows[:MOST_SUBMITTERS]
            for unit, each in shares(row).items()
        ],
    )
    if len(rows) > MOST_SUBMITTERS:
        yield f"and {len(rows) - MOST_SUBMITTERS} more submitters, which --json lists"


def _budget(row: BudgetRow, now: float) -> tuple[object, ...]:
    amounts = (row.limit, row.spent, row.reserved, row.per_hour)
    texts = ("not known" if amount is None else _short(round(amount, 2)) for amount in amounts)
    return row.backend, f"{row.kind} per {row.per}", *texts, _duration(row.end - now)


def _short(number: float) -> float:
    """Without `.0`."""
    return int(number) if number % 1 == 0 and number < 1e15 else number


def shares(row: SubmitterRow) -> dict[str, ShareRow]:
    """By unit: those that the submitter wants or holds, or else CPUs."""
    both = {"CPUs": row.cpus, "GPUs": row.gpus}
    return {unit: each for unit, each in both.items() if each.demand or each.held} or {"CPUs": row.cpus}


def _images(images: Sequence[ImageRow]) -> Iterator[Block]:
    return _table(
        ("Flavor", "Image", "Pilots", "Jobs", "Outdated", "Draining", "Cannot drain"),
        [
            (
                i.flavor_id,
                i.image,
                i.pilots,
                i.running_jobs,
                i.outdated,
                sum(i.draining.values()),
                i.cannot_drain,
            )
            for i in images
        ],
    )


def _live_pilots(pilots: Sequence[LivePilotRow], now: float) -> Iterator[Block]:
    return _table(
        ("Pilot", "Flavor", "Image", "State", "Age", "Jobs", "Node", "Detail"),
        [
            (p.name, p.flavor_id, p.image, p.state, ago(p.created, now), p.running_jobs, p.node, _detail(p))
            for p in pilots
        ],
    )


def _detail(pilot: LivePilotRow) -> str:
    notes = (
        pilot.draining and f"draining ({pilot.drain_reason})",
        pilot.outdated and not (pilot.draining and pilot.drain_reason == "outdated") and "outdated",
        pilot.cannot_drain and "cannot drain",
        pilot.problem or pilot.detail,
    )
    return ", ".join(note for note in notes if note)


def _drains(report: Report) -> Iterator[Block]:
    names = defaultdict(list)
    for row in report.drains:
        names[row.flavor_id, row.reason].append(row.pilot)
    return _table(
        ("Asks to drain" if report.acting else "Would ask to drain", "Flavor", "Why", "Pilots"),
        [
            (len(some), flavor, f"{reason}: {DRAIN_REASONS.get(reason, '')}".rstrip(": "), _some(some))
            for (flavor, reason), some in names.items()
        ],
    )


def _some(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _pause(pause: PauseRow, now: float) -> Sequence[object]:
    whose = f"of {pause.user or pause.submitter or 'all'}" + f" in {pause.job_image}" * bool(pause.job_image)
    return (
        pause.flavor_id,
        size_text(pause.shape) if pause.shape else "all",
        f"like {pause.example or pause.job_class}" if pause.job_class else whose,
        pause.reason,
        f"in {_duration(pause.until - now)}" if pause.until > now else "due",
        pause.ends_when,
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[Block]:
    if rows:
        yield ""
        yield Table(headings, rows)


def _waiting(group: GroupRow) -> str:
    if any(each.detail for each in group.waiting):  # an older service has only the group's
        return ", ".join(f"{w.jobs} {w.reason}" + f" ({w.detail})" * bool(w.detail) for w in group.waiting)
    text = ", ".join(f"{each.jobs} {each.reason}" for each in group.waiting) or group.reason or ""
    return f"{text} ({group.detail})" if group.detail else text


def ago(time: float | None, now: float) -> str | None:
    return None if time is None else _duration(now - time)


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def size_text(size: Size) -> str:
    text = f"{size.cpus} CPU, {_mib_text(size.memory_mib)}, {_mib_text(size.disk_mib)} disk"
    return f"{text}, {size.gpus} GPU" if size.gpus else text


def _mib_text(mib: int) -> str:
    return f"{mib / 1024:g}Gi" if mib % 256 == 0 and mib >= 1024 else f"{mib}Mi"
