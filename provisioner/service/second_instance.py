"""Notices that another process launches pilots under this service's name."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from provisioner.model import Observation, Pilot
from provisioner.runtime import Runtime

WARNING_SHOWN = 600
NAMES_KEPT = 3600  # much longer than any launch takes to be listed
SHORTEST_GRACE = 120

WARNING = (
    "pilots appear that this process did not launch, so a second instance with the same [service] name is"
    " acting, and the two can exceed a quota. Stop one, give it another name, or set leader_election on both"
)


@dataclass
class _Watch:
    """One backend, since it was opened."""

    began: float  # monotonic
    began_wall: float
    listed: set[str] | None = None  # in the latest reading after the grace period
    warn_until: float = -float("inf")


@dataclass
class SecondInstanceDetector:
    runtime: Runtime
    _launched: dict[str, float] = field(default_factory=dict)  # pilot name -> when; the oldest first
    _watches: dict[str, _Watch] = field(default_factory=dict)

    def note_launches(self, pilots: Iterable[Pilot]) -> None:
        now = self.runtime.monotonic()
        self._launched.update((pilot.name, now) for pilot in pilots)
        if now - next(iter(self._launched.values()), now) > 2 * NAMES_KEPT:
            self._launched = {name: at for name, at in self._launched.items() if now - at < NAMES_KEPT}

    def reset(self, backend: str) -> None:
        """The backend has new settings, or a new term has begun in which others may have led."""
        self._watches.pop(backend, None)

    def inspect(self, backend: str, observation: Observation, call_timeout: float) -> None:
        """Call it with a fresh reading in each cycle in which this process acts."""
        now = self.runtime.monotonic()
        watch = self._watches.setdefault(backend, _Watch(now, self.runtime.now()))
        # Calls that the previous leader or process left in flight may still make pilots for a while.
        grace = max(SHORTEST_GRACE, 4 * call_timeout)
        if now - watch.began < grace:
            return
        if watch.listed is not None:
            new = (pilot for pilot in observation.pilots if pilot.name not in watch.listed)
            unknown = (pilot for pilot in new if pilot.name not in self._launched and not pilot.inherited)
            if any(pilot.created > watch.began_wall + grace for pilot in unknown):
                watch.warn_until = now + WARNING_SHOWN
        watch.listed = {pilot.name for pilot in observation.pilots}

    def warns_about(self, backend: str) -> bool:
        return backend in self._watches and self.runtime.monotonic() < self._watches[backend].warn_until
