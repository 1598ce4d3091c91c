"""Warm spares: how many a flavor keeps at a given time."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from provisioner import image_names, sizes
from provisioner.config.backends import DAYS, Spares
from provisioner.model import Flavor, Group, MadeFor, Shape, Subgroup
from provisioner.planning.situation import Situation


class SparesWanted(NamedTuple):
    pilots: int
    wait: float  # for how many more seconds


def wanted(situation: Situation) -> dict[Subgroup, SparesWanted]:
    """Of entries that overlap, the largest applies."""
    found: dict[Subgroup, SparesWanted] = {}
    for flavor in situation.flavors.values():
        for spares in situation.settings.policy(flavor.id).flavor.spares:
            for end in _ends(situation.now, spares):
                made_for = MadeFor(str(image_names.parse(spares.image)) if spares.image else "")
                alike = Subgroup(Group(*flavor.id, _shape(flavor, spares)), made_for)
                entry = SparesWanted(spares.count, end - situation.now)
                found[alike] = max(found.get(alike, entry), entry)
    return found


def _ends(now: float, spares: Spares) -> Iterator[float]:
    zone = ZoneInfo(spares.timezone)
    today = datetime.fromtimestamp(now, zone).date()
    for day in (today - timedelta(days=1), today):
        start = datetime.combine(day, spares.start, zone).timestamp()
        end = datetime.combine(day + timedelta(days=spares.end <= spares.start), spares.end, zone)
        if DAYS[day.weekday()] in spares.days and start <= now < end.timestamp():
            # Spares for whole days stay through midnight.
            for _ in DAYS if spares.end == spares.start else ():
                end += timedelta(days=DAYS[end.weekday()] in spares.days)
            yield end.timestamp()


def _shape(flavor: Flavor, spares: Spares) -> Shape:
    """A shape that jobs are given too, so that spares and demand share a group."""
    asked = spares.shape.shape(gpu=bool(flavor.gpus)) if spares.shape else Shape(gpus=min(1, flavor.max.gpus))
    if flavor.shapes:
        return next((shape for shape in flavor.shapes if shape.holds(asked)), flavor.shapes[0])
    return sizes.round_up(Shape(*map(min, asked, flavor.max)), flavor.max)
