"""Reads the new records of a schedd's history, or of its epoch history. Runs in a worker.

A schedd reads a history from its newest record backwards. A time cannot tell it where to stop: the records
are not in the order of any time in them, and a job's owner can write those. So the last reading's two newest
records are the marks. The older one stops the scan. The newer one is in the reply, unless records are lost.
"""

import re
from statistics import median
from typing import Literal, NamedTuple

import classad2
import htcondor2

from provisioner.pool import ads, job_runs
from provisioner.pool.access import diagnosed
from provisioner.pool.collector import Schedd
from provisioner.pool.job_runs import Found, on_pilot

MOST_RECORDS = 200_000  # in one reply. Older ones are lost
NEVER_ROTATED = 1000  # a history with fewer records is taken to have all that were ever written
OVERLAP = 20  # records before the time at which a first reading starts, as some may be out of order

Kind = Literal["history", "epochs"]
Marks = tuple[str, ...]  # constraints, the newest first

_WRITTEN = {"history": "EnteredCurrentStatus", "epochs": "EpochWriteDate"}
_IS_OFF = re.compile("undefined in remote configuration|history has been disabled")


class Scan(NamedTuple):
    found: Found
    marks: Marks
    lost_until: float = 0  # records from before this time may be missing


class _Off(Exception):
    pass


def newest(schedd: Schedd, kind: Kind) -> Marks | None:
    """None if the schedd keeps no such history, or does not let it be read."""
    try:
        return _marks(kind, _query(schedd, kind, "true", 5))[:2]
    except _Off:
        return None


def read(schedd: Schedd, kind: Kind, pilots: str, marks: Marks, since: float) -> Scan | None:
    """The records after the marks; without marks, those since a time. None as for `newest`."""
    if (latest := newest(schedd, kind)) is None:
        return None
    if latest == marks:
        return Scan(Found(), marks)
    written = _WRITTEN[kind]
    if not marks:
        marks = _marks(kind, _query(schedd, kind, f"{written} < {since:.0f}", OVERLAP))[-2:]
    wanted = [on_pilot("RemoteHost", pilots), *marks[:1]]
    if kind == "history":
        wanted += [on_pilot("LastRemoteHost", pilots), "NumShadowStarts > 1"]
    records = _query(schedd, kind, " || ".join(wanted), MOST_RECORDS, job_runs.ATTRIBUTES, *marks[1:])
    if marks:
        is_whole = bool(records) and _marks(kind, records[-1:]) == marks[:1]
        records = records[:-1] if is_whole else records
    else:
        is_whole = len(_query(schedd, kind, "true", NEVER_ROTATED)) < NEVER_ROTATED
    found = job_runs.describe(schedd.name, pilots, records, written)
    if is_whole:
        return Scan(found, latest)
    oldest = [ads.number(ads.lines(record).get(written.lower())) for record in records[-OVERLAP:]]
    return Scan(found, latest, max(since + 1, median(oldest)) if oldest else float("inf"))


def _marks(kind: Kind, records: list[ads.ClassAd]) -> Marks:
    def mark(lines: dict[str, str]) -> str:
        values = {name: lines.get(name.lower(), "") for name in ("ClusterId", "ProcId", _WRITTEN[kind])}
        tests = (f"{name} =?= {text}" for name, text in values.items() if re.fullmatch("[0-9]{1,18}", text))
        return " && ".join(tests)

    return tuple(dict.fromkeys(filter(None, (mark(ads.lines(record)) for record in records))))


def _query(
    schedd: Schedd, kind: Kind, constraint: str, most: int, more: list[str] | None = None, stop: str = ""
) -> list[ads.ClassAd]:
    location = classad2.ClassAd(schedd.ad)
    daemon, projection = htcondor2.Schedd(location), [*(more or ("ClusterId", "ProcId")), _WRITTEN[kind]]
    ask = daemon.history if kind == "history" else daemon.jobEpochHistory
    try:
        return list(ask(constraint, projection, most, classad2.ExprTree(stop) if stop else None))
    except htcondor2.HTCondorException as error:
        if _IS_OFF.search(str(error)):
            raise _Off from None
        raise diagnosed(error, ads.string(location, "MyAddress")) from None
