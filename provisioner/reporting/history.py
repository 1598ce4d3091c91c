"""Recent demand and pilots, for the status page's chart."""

from collections import Counter

from provisioner.engine import Cycle
from provisioner.model import State

MOST_CYCLES = 480  # two hours at the default poll interval
_STATES = tuple(state for state in State if state is not State.ENDED)
_COLUMNS = ("time", "idle_jobs", *_STATES)


class History:
    def __init__(self) -> None:
        self._rows: tuple[tuple[float, ...], ...] = ()  # replaced whole, so any thread may read it

    def __call__(self, cycle: Cycle) -> None:
        states = Counter(live.state for live in cycle.evidence.live.values())
        idle_jobs = sum(waiting.jobs for waiting in cycle.plan.waiting)
        row = (round(cycle.snapshot.now, 1), idle_jobs, *(states[state] for state in _STATES))
        self._rows = (*self._rows[1 - MOST_CYCLES :], row)

    def columns(self) -> dict[str, list[float]]:
        rows = self._rows
        return {name: [row[index] for row in rows] for index, name in enumerate(_COLUMNS)}
