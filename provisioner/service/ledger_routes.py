"""The routes that read the ledger. Each leaves out what its viewer may not see."""

import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from provisioner.ledger.answers import Dimension, LedgerError
from provisioner.ledger.counting import DAY
from provisioner.ledger.keeper import Keeper
from provisioner.model import FAILURES, Cause
from provisioner.reporting import past
from provisioner.reporting.explain import parse_job
from provisioner.reporting.viewer import Viewer, canonical
from provisioner.service.ledger_source import ReadOnlyLedger
from provisioner.service.replies import Refusal, Reply, Request, Route, json_reply
from provisioner.usage import HOUR, Period

if TYPE_CHECKING:  # SQLAlchemy is slow to import
    from provisioner.ledger.store import Ledger

LONGEST_TEXT = 300
LONGEST_PERIOD_DAYS = 3660
PILOTS_ON_A_PAGE = 50
Reading = Callable[[Request, "Ledger"], dict[str, Any]]


def ledger_routes(keeper: Keeper | ReadOnlyLedger) -> dict[str, Route]:
    readings = {"/usage": _usage, "/pilots": _pilots, "/pilot": _pilot, "/runs": _runs, "/series": _series}
    return {path: partial(_answer, keeper, reading) for path, reading in readings.items()}


def _answer(keeper: Keeper | ReadOnlyLedger, reading: Reading, request: Request) -> Reply:
    if any(len(value) > LONGEST_TEXT for value in request.query.values()):
        raise Refusal(400, f"a parameter may have at most {LONGEST_TEXT} characters")
    try:
        document = keeper.read(partial(reading, request))
    except LedgerError as error:
        for_others = "the ledger cannot be read; if this lasts, tell the pool's administrator"
        raise Refusal(503, str(error) if request.viewer.sees_all else for_others) from None
    return json_reply(document | {"in_memory": keeper.state.is_in_memory})


def _usage(request: Request, ledger: "Ledger") -> dict[str, Any]:
    query, viewer = request
    by = next((name for name in get_args(Dimension) if name == query.get("by", "user")), None)
    if not by:
        raise Refusal(400, f"`by` must be one of {', '.join(get_args(Dimension))}")
    period = _period(query)
    user = _user(query["user"], viewer, ledger) if "user" in query else None
    usage = ledger.usage(period, past.columns(by, viewer), user=user, backend=query.get("backend"))
    return past.usage(usage, by, viewer)


def _pilots(request: Request, ledger: "Ledger") -> dict[str, Any]:
    query, viewer = request
    if query.get("failed", "yes") != "yes":
        raise Refusal(400, "`failed` must be yes, or be left out")
    found = ledger.pilots(
        user=None if viewer.sees_all else _user(viewer.user or "", viewer, ledger),
        causes=FAILURES if "failed" in query else set(Cause),
        limit=PILOTS_ON_A_PAGE + 1,
        offset=PILOTS_ON_A_PAGE * (_number(query, "page", 1, range(1, 2001)) - 1),
    )
    pilots = [past.pilot(pilot._replace(log=""), viewer) for pilot in found[:PILOTS_ON_A_PAGE]]
    return {"pilots": pilots, "more": len(found) > PILOTS_ON_A_PAGE}


def _pilot(request: Request, ledger: "Ledger") -> dict[str, Any]:
    if not (name := request.query.get("name")):
        raise Refusal(400, "give the `name` of a pilot")
    if not (story := ledger.pilot(name)):
        raise Refusal(404, "the ledger has no pilot of this name; it may have ended too long ago")
    return past.story(story, request.viewer)


def _runs(request: Request, ledger: "Ledger") -> dict[str, Any]:
    query, viewer = request
    limit = _number(query, "limit", 100, range(1, 1001))
    if ("user" in query) == ("job" in query):
        raise Refusal(400, "give either a `user` or a `job`")
    if "user" in query:
        return {"runs": past.runs(ledger.runs(_user(query["user"], viewer, ledger), limit), viewer)}
    try:
        schedd, cluster, proc = parse_job(query["job"])
    except ValueError as error:
        raise Refusal(400, str(error)) from None
    runs = ledger.job_runs(f"{cluster}.{proc}", limit=1000)  # of all schedds and users
    exact = [run for run in runs if run.schedd == schedd]
    runs = exact or [run for run in runs if run.schedd.startswith(schedd or "")]
    return {"runs": past.runs(runs, viewer)[:limit]}


def _series(request: Request, ledger: "Ledger") -> dict[str, Any]:
    now, seconds = time.time(), _number(request.query, "seconds", HOUR, range(60, 31 * DAY + 1))
    series = ledger.series(Period(now - seconds, now))
    return {"step": series.step, "samples": [sample._asdict() for sample in series.samples]}


def _user(name: str, viewer: Viewer, ledger: "Ledger") -> str:
    """The `User` that a name means. It may lack its domain."""
    if not viewer.sees_all:
        if not viewer.user:
            raise Refusal(403, "the service does not know which jobs are yours, so you see only the totals")
        if not viewer.is_user(name) and name != viewer.user.rpartition("@")[0]:
            raise Refusal(403, "you may see only your own jobs and usage")
        name = viewer.user
    if ledger.runs(name, limit=1):  # much cheaper than listing all users
        return name
    users = ledger.users()
    meant = [user for user in users if canonical(name) in (canonical(user), user.rpartition("@")[0])]
    if len(meant) > 1 and "@" not in name:
        raise Refusal(400, f"several users have this name; name one: {', '.join(meant[:10])}")
    return name if name in users or not meant else meant[0]


def _number(query: Mapping[str, str], name: str, default: int, allowed: range) -> int:
    text = query.get(name, str(default))
    if not re.fullmatch("[0-9]+", text) or int(text) not in allowed:
        raise Refusal(400, f"`{name}` must be a whole number from {allowed[0]} to {allowed[-1]}")
    return int(text)


def _period(query: Mapping[str, str]) -> Period:
    """Both days are part of it. By default it is the 30 days that end with today."""
    end = (_day(query, "until") if "until" in query else time.time() // DAY * DAY) + DAY
    start = _day(query, "since") if "since" in query else end - 30 * DAY
    if start >= end:
        raise Refusal(400, "the period's first day is after its last; exchange them")
    if end - start > LONGEST_PERIOD_DAYS * DAY:
        raise Refusal(400, f"a period may have at most {LONGEST_PERIOD_DAYS} days; choose a shorter one")
    return Period(start, end)


def _day(query: Mapping[str, str], name: str) -> float:
    try:
        day = datetime.strptime(query[name], "%Y-%m-%d").replace(tzinfo=UTC)
    except ValueError:
        raise Refusal(400, f"`{name}` must be a date, such as 2026-03-31") from None
    if not 2000 <= day.year < 3000:
        raise Refusal(400, f"`{name}` must be in a year from 2000 to 2999")
    return day.timestamp()
