"""Usage over a period, as the rows of `provisioner report --json` and `--csv`."""

import csv
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

from provisioner.ledger.answers import NO_HOURS, OWNER, Dimension, Hours, Usage, UsageRow
from provisioner.ledger.periods import named_period, united
from provisioner.text import printable
from provisioner.usage import HOUR, Period

KINDS = ("used", "idle", "unknown")
NOBODY = "(idle)"
_DIGITS = 6
# A spreadsheet may split at ";" too, and takes the full-width forms of these signs for the plain ones.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-+=@\uff0d\uff0b\uff1d\uff20])""")


def kind_of(row: UsageRow) -> str:
    return "unknown" if row.unknown else "idle" if row.idle else "used"


def time_text(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def to_document(usage: Usage, where: str) -> dict[str, Any]:
    total = {"used": usage.used, "idle": usage.idle or NO_HOURS, "unknown": usage.unknown}
    return {
        "ledger": where,
        "since": time_text(usage.period.start),
        "until": time_text(usage.period.end),
        "by": list(usage.by),
        "rows": _rows(usage),
        "total": _amounts(total),
        "gaps": [
            {"source": str(source), "since": time_text(start), "until": time_text(end), "why": why}
            for source, start, end, why in usage.gaps
        ],
    }


def write_csv(usage: Usage, file: TextIO) -> None:
    writer = csv.writer(file)
    writer.writerow([*usage.by, "idle", *_amounts({}), "gap_hours"])
    writer.writerows([_cell(value) for value in row.values()] for row in _rows(usage))


def _cell(value: str | float | bool) -> str:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    return str(value).lower() if isinstance(value, bool) else f"{value:.{_DIGITS}f}".rstrip("0").rstrip(".")


def _rows(usage: Usage) -> list[dict[str, Any]]:
    """Time that no job claimed has no owner. So if the rows have owners, it gets rows of its own."""
    has_owner = any(name in OWNER for name in usage.by)
    found: dict[tuple[bool, tuple[str, ...]], dict[str, Hours]] = {}
    for row in usage.rows:
        key = row.idle and has_owner, tuple(row.key.get(name, NOBODY) for name in usage.by)
        found.setdefault(key, {})[kind_of(row)] = row.hours
    gap_hours: dict[tuple[str | None, ...], float] = {}
    rows: list[dict[Any, Any]] = []
    for (idle, values), hours in sorted(found.items()):
        names = dict(zip(usage.by, values, strict=True))
        if (scope := (names.get("day"), names.get("backend"))) not in gap_hours:
            gap_hours[scope] = _gap_hours(usage, names)
        rows.append({**names, "idle": idle, **_amounts(hours), "gap_hours": gap_hours[scope]})
    return rows


_NAMES: Mapping[str, Sequence[str]] = {kind: [f"{kind}_{name}" for name in Hours._fields] for kind in KINDS}


def _amounts(hours: Mapping[str, Hours]) -> dict[str, float]:
    amounts: dict[str, float] = {}
    for kind, names in _NAMES.items():
        amounts.update(
            zip(names, [_rounded(each) for each in hours[kind]] if kind in hours else NO_HOURS, strict=True)
        )
    return amounts | {"cost": _rounded(sum(each.cost for each in hours.values()))}


def _rounded(amount: float) -> float:
    return max(0, round(amount, _DIGITS))


def _gap_hours(usage: Usage, row: Mapping[Dimension, str]) -> float:
    """For how much of the row's day or period something may be missing."""
    start, end = named_period(row["day"]) if "day" in row else usage.period
    gaps = (gap for gap in usage.gaps if gap.concerns(row.get("backend")))
    periods = united([Period(max(gap.start, start), min(gap.end, end)) for gap in gaps])
    return _rounded(sum(period.end - period.start for period in periods) / HOUR)
