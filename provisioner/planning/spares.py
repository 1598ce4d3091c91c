"""Warm spares: how many a flavor keeps at a given time."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from provisioner import sizes
from provisioner.config.backends import DAYS, FlavorSettings, Spares
from provisioner.model import Flavor, Group, Shape


def wanted(now: float, flavor: Flavor, settings: FlavorSettings) -> dict[Group, tuple[int, float]]:
    """For each group, its spares and how much longer they are to wait. Of overlapping entries the largest."""
    found: dict[Group, tuple[int, float]] = {}
    for spares in settings.spares:
        for end in _ends(now, spares):
            group = Group(*flavor.id, _shape(flavor, spares))
            found[group] = max(found.get(group, (0, 0)), (spares.count, end - now))
    return found


def _ends(now: float, spares: Spares) -> Iterator[float]:
    zone = ZoneInfo(spares.timezone)
    today = datetime.fromtimestamp(now, zone).date()
    for day in (today - timedelta(days=1), today):
        start = datetime.combine(day, spares.start, zone).timestamp()
        end = datetime.combine(day + timedelta(days=spares.end <= spares.start), spares.end, zone)
        if DAYS[day.weekday()] in spares.days and start <= now < end.timestamp():
            # Whole days run into one another, and the spares need not leave in between.
            for _ in DAYS if spares.end == spares.start else ():
                end += timedelta(days=DAYS[end.weekday()] in spares.days)
            yield end.timestamp()


def _shape(flavor: Flavor, spares: Spares) -> Shape:
    """A shape that jobs are given too, so that spares and demand share a group."""
    asked = spares.shape.shape(gpu=bool(flavor.gpus)) if spares.shape else Shape(gpus=min(1, flavor.max.gpus))
    if flavor.shapes:
        return next((shape for shape in flavor.shapes if shape.holds(asked)), flavor.shapes[0])
    return sizes.round_up(Shape(*map(min, asked, flavor.max)), flavor.max)
