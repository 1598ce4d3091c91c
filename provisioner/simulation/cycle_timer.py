"""When the cycles of a simulated provisioner begin."""

import math
from collections.abc import Callable

from provisioner.service.early_cycles import EarlyCycles
from provisioner.simulation.clock import Clock
from provisioner.sources import ARRIVALS_INTERVAL

RunCycle = Callable[[], float | None]
"""It may return a time before which cycles can be skipped, for as long as nothing changes."""


class CycleTimer:
    """Each cycle begins one interval after the last, or earlier for new jobs. A skipped cycle counts too."""

    def __init__(self, clock: Clock) -> None:
        self.starts_early = False
        self._clock, self.interval = clock, 0.0
        self._began, self._due = clock.now, math.inf
        self._early, self._allowed = EarlyCycles(), -math.inf  # the service's own rule
        self._cycle: RunCycle = lambda: None

    def start(self, cycle: RunCycle, interval: float, delay: float) -> None:
        self._cycle, self.interval = cycle, interval
        self._began = self._clock.now + delay - interval
        self.note_change()

    def note_change(self) -> None:
        """The next cycle is not skipped."""
        if self.interval:
            self._run_by(self._latest(self._clock.now, self.interval) + self.interval)

    def note_submission(self) -> None:
        self.note_change()
        if self.interval and self.starts_early:
            noticed = self._latest(self._clock.now, ARRIVALS_INTERVAL) + ARRIVALS_INTERVAL
            last = self._latest(self._clock.now, self.interval)
            if last != self._began:
                self._allowed = self._early.allowed_at(last, last, self.interval, was_early=False)
            self._run_by(max(noticed, self._allowed), early=True)

    def _latest(self, time: float, step: float) -> float:
        """The last whole step from the last cycle that is not after a time."""
        return self._began + (time - self._began) // step * step

    def _run_by(self, time: float, *, early: bool = False) -> None:
        if time < self._due:
            self._due = time
            self._clock.at(time, self._run, time, early)

    def _run(self, due: float, early: bool) -> None:
        if due == self._due:
            self._began, self._due = due, math.inf
            self._allowed = self._early.allowed_at(due, due, self.interval, was_early=early)
            skip_until = self._cycle() or due
            self._run_by(max(due + self.interval, self._latest(skip_until, self.interval)))
