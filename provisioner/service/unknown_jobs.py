"""Notices pilots that run jobs which no schedd shows on them, so that their time is not taken as idle. Pure.

The jobs may be those of an excluded schedd. Or the pilot's name is not in its slots' names.
"""

from collections.abc import Iterable, Mapping

from provisioner.ledger.records import Gap, Source
from provisioner.state.pilots import ActivePilot
from provisioner.usage import JobRun

INTERVAL = 60  # between looks at the pilots
WHY = "pilots ran jobs that no schedd showed on them, such as those of an excluded schedd"


class UnknownJobs:
    def __init__(self, running: Iterable[JobRun]) -> None:
        self._with_runs = {run.pilot for run in running}
        self._suspected: set[str] = set()
        self._looked_at = 0.0
        self.gap: Gap | None = None  # while there are such pilots

    def note(self, runs: Iterable[JobRun]) -> None:
        self._with_runs.update(run.pilot for run in runs)

    def look(self, pilots: Mapping[str, ActivePilot], now: float, read_until: float) -> list[Gap]:
        """`read_until` is the time of the oldest among the schedds' last readings."""
        if now < self._looked_at + INTERVAL or read_until < self._looked_at:
            return []
        self._with_runs.intersection_update(pilots)
        others = (pilots[name] for name in pilots.keys() - self._with_runs)
        busy = {
            each.pilot.name: each.pilot.started or now
            for each in others
            if each.slot and each.slot.running and each.slot.jobs_started and not each.pilot.inherited
        }
        starts = [start for name, start in busy.items() if name in self._suspected]
        self._suspected, self._looked_at, last = set(busy), now, self.gap
        self.gap = Gap(Source("service"), last.start if last else min(starts), now, WHY) if starts else None
        return [gap._replace(end=now)] if (gap := self.gap or last) else []
