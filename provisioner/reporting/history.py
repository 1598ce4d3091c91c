"""Recent demand and pilots, for the status page's chart."""

from provisioner.reporting.report import ACTIVE_STATES, Report

MOST_CYCLES = 480  # two hours at the default poll interval
_COLUMNS = ("time", "idle_jobs", *ACTIVE_STATES)


class History:
    def __init__(self) -> None:
        self._rows: tuple[tuple[float, ...], ...] = ()  # replaced whole, so any thread may read it

    def __call__(self, report: Report) -> None:
        row = (round(report.time, 1), report.idle_jobs, *(report.pilots[state] for state in ACTIVE_STATES))
        self._rows = (*self._rows[1 - MOST_CYCLES :], row)

    def columns(self) -> dict[str, tuple[float, ...]]:
        rows = self._rows
        return {name: tuple(row[index] for row in rows) for index, name in enumerate(_COLUMNS)}
