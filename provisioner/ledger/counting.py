"""Turns the time of pilots and runs into hours and cost, for each day. Nothing here uses the database."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from provisioner.config.costs import Price
from provisioner.ledger.answers import NO_HOURS, Hours
from provisioner.model import FlavorId
from provisioner.usage import HOUR, Period

DAY = 24 * HOUR
KINDS = ("held", "used", "idle", "unknown")
NEGLIGIBLE = 1e-7  # what is left when hours are added and taken away again

PriceHistory = Mapping[FlavorId, Sequence[tuple[float, Price]]]
"""Each price with the time since which it is in force, the oldest first."""


class Key(NamedTuple):
    """Pilots add to `held` and `idle`. Runs add to `used`, and take from `idle`.

    In a schedd's gaps, `unknown` takes the place of `idle`.
    """

    kind: Literal["held", "used", "idle", "unknown"]
    day: int  # since 1970. Where days are rolled up, the month's first
    backend: str
    flavor: str
    user: str = ""
    project: str = ""
    group: str = ""


class Span(NamedTuple):
    """What a pilot holds or a run claims, and when."""

    start: float | None  # None for a pilot that has no node, and a run whose pilot is not known
    end: float | None  # it is in the totals if this is set. Otherwise readers add it, up to its cursor
    backend: str
    flavor: str
    cpus: float
    memory_mib: float
    gpus: float
    share: float = 1  # of `pilot_hour`
    owner: tuple[str, str, str] | None = None  # a run's user, project and accounting group

    def hours(self, prices: PriceHistory, start: float, end: float) -> Hours:
        """Those between two times."""
        start = max(start, math.inf if self.start is None else self.start)
        end = min(end, math.inf if self.end is None else self.end)
        if end <= start:
            return Hours()
        hours, cost = (end - start) / HOUR, 0.0
        for since, price in reversed(prices.get(FlavorId(self.backend, self.flavor), ())):
            if (since := max(since, start)) < end:
                rate = (
                    price.of_resources(self.cpus, self.memory_mib, self.gpus) + price.pilot_hour * self.share
                )
                cost, end = cost + rate * (end - since) / HOUR, since
        return Hours(self.cpus * hours, self.memory_mib / 1024 * hours, self.gpus * hours, cost)

    def days(self, prices: PriceHistory) -> Iterator[tuple[int, Hours]]:
        """One that is open has none."""
        if self.start is not None and self.end is not None:
            for day in range(day_of(self.start), math.ceil(self.end / DAY)):
                yield day, self.hours(prices, day * DAY, (day + 1) * DAY)


class Sums:
    def __init__(self, prices: PriceHistory, unknown: Sequence[Period] = ()) -> None:
        """`unknown` is in order, and has no overlap."""
        self.prices, self._unknown = prices, unknown
        self._sums: dict[Key, Hours] = {}

    def add_span(self, span: Span, sign: int = 1) -> None:
        if span.start is None or span.end is None:
            return
        idle_sign = -sign if span.owner else sign
        for day, hours in span.days(self.prices):
            self.add(
                Key("used" if span.owner else "held", day, span.backend, span.flavor, *span.owner or ()),
                hours,
                sign,
            )
            self.add(Key("idle", day, span.backend, span.flavor), hours, idle_sign)
        first = bisect.bisect(self._unknown, span.start, key=lambda period: period.end)
        last = bisect.bisect(self._unknown, span.end, key=lambda period: period.start)
        for start, end in self._unknown[first:last]:
            self.move_to_unknown(
                span._replace(start=max(start, span.start), end=min(end, span.end)), idle_sign
            )

    def move_to_unknown(self, span: Span, times: int) -> None:
        for day, hours in span.days(self.prices):
            self.add(Key("unknown", day, span.backend, span.flavor), hours, times)
            self.add(Key("idle", day, span.backend, span.flavor), hours, -times)

    def add(self, key: Key, hours: Hours, times: int = 1) -> None:
        self._sums[key] = self._sums.get(key, NO_HOURS).plus(hours, times)

    def __iter__(self) -> Iterator[tuple[Key, Hours]]:
        return ((key, hours) for key, hours in self._sums.items() if is_significant(hours))


def is_significant(hours: Hours) -> bool:
    return max(map(abs, hours)) > NEGLIGIBLE


def day_of(time: float) -> int:
    return int(time // DAY)
