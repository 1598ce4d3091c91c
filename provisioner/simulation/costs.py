"""What the simulated pilots cost. It stands in for the ledger."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from provisioner.config.settings import Settings
from provisioner.model import Pilot
from provisioner.usage import HOUR, Amounts, Period, Spent


class Costs:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.total = 0.0  # of the pilots that have ended
        self.by_period: dict[tuple[str, Period], Amounts] = defaultdict(Amounts)  # the same, under budgets

    def add(self, pilot: Pilot, end: float) -> None:
        """Call it when a pilot that had a node ends."""
        if pilot.group.backend not in self.settings.backends:  # it was renamed, so no price is known
            return
        per_hour = self._per_hour(pilot)
        self.total += per_hour.cost * (end - (pilot.placed or end)) / HOUR
        for period, hours in self._hours(pilot, end):
            key = pilot.group.backend, period
            self.by_period[key] = self.by_period[key].plus(per_hour, hours)

    def spent(self, live: Iterable[Pilot], now: float) -> dict[str, Spent]:
        found = {}
        for name, backend in self.settings.backends.items():
            if backend.budget:
                period = Period.around(now, backend.budget.per)
                found[name] = Spent(period, now, self.by_period[name, period])
        for pilot in live if found else ():
            if pilot.placed and (spent := found.get(pilot.group.backend)):
                hours = (now - max(pilot.placed, spent.period.start)) / HOUR
                amounts = spent.amounts.plus(self._per_hour(pilot), hours)
                found[pilot.group.backend] = spent._replace(amounts=amounts)
        return found

    def _per_hour(self, pilot: Pilot) -> Amounts:
        return self.settings.policy(pilot.group.flavor_id).price.per_hour(pilot.group.shape)

    def _hours(self, pilot: Pilot, end: float) -> Iterator[tuple[Period, float]]:
        budget, start = self.settings.backends[pilot.group.backend].budget, pilot.placed or end
        while budget and start < end:
            period = Period.around(start, budget.per)
            yield period, (min(end, period.end) - start) / HOUR
            start = period.end
