"""The ledger's answers as JSON documents, with only what a viewer may see."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

from provisioner.ledger.answers import Dimension, Hours, PilotStory, Usage
from provisioner.ledger.records import PilotRecord
from provisioner.reporting.viewer import Viewer
from provisioner.usage import JobRun

MOST_ROWS = 1000  # of users, projects or accounting groups. The smaller ones are summed
_PERSONAL = ("user", "project", "group")
_PUBLIC_OF_PILOT = (
    *("name", "backend", "flavor", "cpus", "memory_mib", "disk_mib", "gpus", "purpose", "node"),
    *("created", "placed", "started", "registered", "retiring", "ended", "cause", "drain"),
)


def columns(by: Dimension, viewer: Viewer) -> tuple[Dimension, ...]:
    """What the ledger must split the usage by, for `usage`."""
    if by == "flavor":
        return ("backend", by)
    return ("user", by) if by in _PERSONAL and not viewer.sees_all else (by,)


def usage(found: Usage, by: Dimension, viewer: Viewer) -> dict[str, Any]:
    rows: dict[str, dict[str, Hours]] = defaultdict(lambda: defaultdict(Hours))
    others = []
    for row in found.rows:
        if by not in row.key:  # idle time has no user, and is only in the totals
            continue
        if by in _PERSONAL and not viewer.may_see(row.key.get("user")):
            others.append(row.hours)
            continue
        name = f"{row.key['backend']}/{row.key[by]}" if by == "flavor" else row.key[by]
        part = "unknown" if row.unknown else "idle" if row.idle else "used"
        rows[name][part] = rows[name][part].plus(row.hours)
    if by in _PERSONAL:
        for name in sorted(rows, key=lambda name: rows[name]["used"], reverse=True)[MOST_ROWS:]:
            others.append(rows.pop(name)["used"])
    return {
        **found.period._asdict(),
        "by": by,
        "used": found.used._asdict(),
        "idle": found.idle and found.idle._asdict(),
        "unknown": found.idle and found.unknown._asdict(),
        "rows": [
            {"name": name, **{part: hours._asdict() for part, hours in parts.items()}}
            for name, parts in rows.items()
        ],
        "others": reduce(Hours.plus, others)._asdict() if others else None,
        "gaps": [
            {
                **gap._asdict(),
                "source": str(gap.source),
                # A source's error may quote a job.
                "why": gap.why if viewer.sees_all or gap.source.kind == "service" else None,
            }
            for gap in found.gaps
        ],
    }


def pilot(record: PilotRecord, viewer: Viewer) -> dict[str, Any]:
    is_open = viewer.may_see(record.for_user)
    return {
        name: value if value != "" and (is_open or name in _PUBLIC_OF_PILOT) else None
        for name, value in record._asdict().items()
    }


def runs(found: Iterable[JobRun], viewer: Viewer) -> list[dict[str, Any]]:
    return [run._asdict() for run in found if viewer.may_see(run.user)]


def story(found: PilotStory, viewer: Viewer) -> dict[str, Any]:
    return {
        "pilot": pilot(found.pilot, viewer),
        "held": found.held._asdict(),
        "runs": runs(found.runs, viewer),
        "run_count": found.run_count,
    }
