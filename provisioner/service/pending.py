"""Launches that count against the quotas although no reading of their backend shows them yet."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace

from provisioner.model import Observation, Pilot


@dataclass
class _Entry:
    pilot: Pilot
    # A reading that begins after this time, and lacks the pilot, shows that it was never made.
    visible_by: float = math.inf


def on_backend(pilot: Pilot, backend: str) -> Pilot:
    """The same pilot, counted on another backend."""
    return replace(pilot, group=pilot.group._replace(backend=backend))


class PendingLaunches:
    """Of all backends. It outlives reloads and leader terms, and is safe in any thread."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()

    def pilots(self) -> tuple[Pilot, ...]:
        with self._lock:
            return tuple(entry.pilot for entry in self._entries.values())

    def add(self, pilots: Iterable[Pilot]) -> None:
        with self._lock:
            self._entries.update((pilot.name, _Entry(pilot)) for pilot in pilots)

    def discard(self, name: str) -> None:
        """The launch was refused or never sent, so it certainly made no pilot."""
        with self._lock:
            self._entries.pop(name, None)

    def expect_by(self, name: str, time: float) -> None:
        """The call has returned. If it made a pilot, the backend lists it by this monotonic time."""
        with self._lock:
            if entry := self._entries.get(name):
                entry.visible_by = time

    def confirm(self, backend: str, observation: Observation, began: float) -> None:
        """Drops the launches that a reading shows, and those that it should have shown."""
        if not self._entries:
            return
        listed = {pilot.name for pilot in (*observation.pilots, *observation.others)}
        with self._lock:
            for name, entry in list(self._entries.items()):
                if entry.pilot.group.backend == backend and (name in listed or entry.visible_by <= began):
                    del self._entries[name]

    def hand_over(self, backend: str, successor: str | None) -> None:
        """A backend has left the settings. Its launches count on its successor, if it has one."""
        with self._lock:
            for name, entry in list(self._entries.items()):
                if entry.pilot.group.backend != backend:
                    continue
                if successor:
                    entry.pilot = on_backend(entry.pilot, successor)
                else:
                    del self._entries[name]
