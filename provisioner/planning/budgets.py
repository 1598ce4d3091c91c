"""Where each budget stands: what is spent, and the most that the existing pilots can still spend."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from provisioner.config.costs import Budget
from provisioner.config.settings import FlavorPolicy, Settings
from provisioner.model import FlavorId, Pilot, Shape, Snapshot
from provisioner.state.pilots import ActivePilot, PilotInventory
from provisioner.usage import HOUR, LONGEST_PERIOD, Amounts, Period


@dataclass(frozen=True)
class Balance:
    """Of one backend's budget."""

    budget: Budget
    period: Period
    spent: Amounts | None  # None while the ledger has not been read
    reserved: Amounts  # the most that the pilots can spend in the rest of this period
    reserved_later: Amounts  # the same in any later period, which starts with nothing spent
    rate: Amounts  # what the pilots that have a node spend in an hour

    @property
    def used_up(self) -> list[str]:
        """The limits that are reached."""
        limits = self.budget.limits.items() if self.spent else ()
        return [name for name, limit in limits if getattr(self.spent, name) >= limit]


def find(snapshot: Snapshot, settings: Settings, pilots: PilotInventory) -> Mapping[str, Balance]:
    return {
        name: _balance(name, budget, snapshot, settings, pilots)
        for name in snapshot.backends
        if (budget := settings.backends[name].budget)
    }


def longest_stay(policy: FlavorPolicy) -> float:
    """For how long a new pilot can hold a node."""
    return policy.backend.start_timeout + policy.pilot.longest_run + policy.pilot.grace_period


def within_periods(seconds: float, budget: Budget, period: Period, now: float) -> tuple[float, float]:
    """How many of so many seconds from now can fall into this period, and into any later one."""
    return min(seconds, period.end - now), min(seconds, LONGEST_PERIOD[budget.per])


def _balance(
    backend: str, budget: Budget, snapshot: Snapshot, settings: Settings, pilots: PilotInventory
) -> Balance:
    now, period = snapshot.now, Period.around(snapshot.now, budget.per)
    recorded = snapshot.spent.get(backend)
    if recorded and recorded.period != period:
        recorded = None
    since = recorded.until if recorded else now
    # The seconds for which the pilots of each flavor and shape count towards each of the four sums.
    seconds: dict[tuple[FlavorId, Shape], list[float]] = defaultdict(lambda: [0.0] * 4)
    for pilot in _own(backend, pilots.ended.values()):
        seconds[pilots.flavor_of(pilot), pilot.group.shape][0] += _held(pilot, since, now)
    for pilot in _own(backend, (each.pilot for each in pilots.active.values())):
        flavor = pilots.flavor_of(pilot)
        left = _time_left(pilots.active[pilot.name], settings.policy(flavor), now)
        in_this_period, in_a_later_one = within_periods(left, budget, period, now)
        sums = seconds[flavor, pilot.group.shape]
        sums[0] += _held(pilot, since, now)
        sums[1] += in_this_period
        sums[2] += in_a_later_one
        sums[3] += HOUR * bool(pilot.placed or pilot.started)
    totals = [recorded.amounts if recorded else Amounts(), Amounts(), Amounts(), Amounts()]
    for (flavor, shape), sums in seconds.items():
        per_hour = settings.policy(flavor).price.per_hour(shape)
        totals = [total.plus(per_hour, each / HOUR) for total, each in zip(totals, sums, strict=True)]
    spent, reserved, reserved_later, rate = totals
    return Balance(budget, period, spent if recorded else None, reserved, reserved_later, rate)


def _own(backend: str, pilots: Iterable[Pilot]) -> Iterable[Pilot]:
    return (pilot for pilot in pilots if pilot.group.backend == backend and not pilot.inherited)


def _held(pilot: Pilot, since: float, now: float) -> float:
    placed, end = pilot.placed or pilot.started, pilot.ending.at if pilot.ending else now
    return max(0, end - max(placed, since)) if placed else 0


def _time_left(each: ActivePilot, policy: FlavorPolicy, now: float) -> float:
    pilot, settings = each.pilot, policy.pilot
    if pilot.started is None:
        return longest_stay(policy)
    started = pilot.started
    if pilot.revision != policy.revision and each.slot and each.slot.dies < math.inf:
        started = each.slot.dies - settings.lifetime - settings.retirement  # it may have another lifetime
    return max(0, started + settings.longest_run + settings.grace_period - now)
