"""Periods of time."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from provisioner.usage import Period


def named_period(text: str) -> Period:
    """The month "2026-11", or the day "2026-11-30". Raises ValueError."""
    match = re.fullmatch(r"([12]\d{3})-(\d\d?)(?:-(\d\d?))?", text.strip())
    if not match:
        raise ValueError(text)
    start = datetime(int(match[1]), int(match[2]), int(match[3] or 1), tzinfo=UTC)
    return Period.around(start.timestamp(), "day" if match[3] else "month")


def united(periods: Sequence[Period]) -> list[Period]:
    """In order, and with no overlap."""
    result: list[Period] = []
    for start, end in sorted(period for period in periods if period.start < period.end):
        if result and start <= result[-1].end:
            result[-1] = Period(result[-1].start, max(end, result[-1].end))
        else:
            result.append(Period(start, end))
    return result


def without(periods: Sequence[Period], others: Sequence[Period]) -> Iterator[Period]:
    """Both are united."""
    for start, end in periods:
        for other in others:
            if other.start < end and other.end > start:
                if start < other.start:
                    yield Period(start, other.start)
                start = other.end
        if start < end:
            yield Period(start, end)
