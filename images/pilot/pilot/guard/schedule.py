"""When to measure jobs: every few seconds, and as soon as they may have used up the pilot's resources."""

from __future__ import annotations

import time

from guard.jobs import DISK, Job
from guard.resources import MIB, Resource

MEASURE_EVERY = 2  # seconds
LONGEST_SLEEP = 1
SMALLEST_STEP = 32 * MIB  # on a full pilot, the growth that causes a new measurement


class Schedule:
    def __init__(self, resource: Resource, cpus: int) -> None:
        self.resource = resource
        self._rate = resource.fastest_growth * cpus
        self._level = self._full_at = 0
        self._measure_at = self.check_at = 0.0

    def is_due(self) -> bool:
        now = time.monotonic()
        if now < self.check_at:
            return False
        before, self._level = self._level, self.resource.level()
        room = self._full_at - self._level
        rising = self._level > before + 4 * MIB
        shortest = self.resource.shortest_sleep / (10 if rising else 1)
        self.check_at = now + min(max(room / self._rate, shortest), LONGEST_SLEEP)
        return room <= 0 or now >= self._measure_at

    def measure(self, jobs: list[Job], *, quick: bool) -> int:
        """Returns the bytes that are left of the pilot's size. Below 0, jobs are using its headroom."""
        began, level = time.monotonic(), self.resource.level()
        room = self.resource.size - self.resource.measure(jobs, quick=quick)
        if not quick:
            took = time.monotonic() - began
            self._full_at = level + max(room, SMALLEST_STEP)
            self._measure_at = began + max(MEASURE_EVERY, 20 * took)
            # Other pods raise the disk's level too, and a sandbox may have millions of files.
            self.check_at = began + 2 * took if self.resource.name == DISK else 0
        return room
