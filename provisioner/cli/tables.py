"""A report, for people."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from provisioner.cli.common import print_table, say, shape_text
from provisioner.reporting.report import Json


def print_status(status: Json, *, pilots: bool = False) -> None:
    """What a running service has sent: a report, and the state of the service itself."""
    role = "a dry run" if status["dry_run"] else "acting" if status["acting"] else "on standby"
    when = datetime.fromtimestamp(status["time"]).astimezone()
    say(f"Service {status['service']} is {role}. Its last cycle was at {when:%T %Z}.")
    if not status["healthy"]:
        say(f"STALLED: what follows is {_duration(status['age_s'])} old.")
    print_report(status)
    troubled = [pilot for pilot in status["live"] if pilot["problem"]]
    live = status["live"] if pilots else troubled
    _table(
        ("Pilot", "Flavor", "State", "Age", "Jobs", "Node", "Detail"),
        [
            (
                *(p["name"], _flavor(p), p["state"], _duration(status["time"] - p["created"])),
                *(p["running_jobs"], p["node"], p["problem"] or p["detail"]),
            )
            for p in live
        ],
    )
    if pilots:
        if (more := sum(status["pilots"].values()) - len(live)) > 0:
            say(f"and {more} older ones")
        _table(
            ("Ended pilot", "Flavor", "Cause", "Ago", "Jobs run", "Detail"),
            [
                (
                    *(p["name"], _flavor(p), p["cause"], _duration(status["time"] - p["ended"])),
                    *(p["jobs_run"], p["detail"]),
                )
                for p in status["ended"]
            ],
        )
    elif status["live"] or status["ended"]:
        print("\n--pilots lists the pilots; `provisioner explain` tells more of a job or a pilot.")


def print_report(report: Json) -> None:
    pilots = ", ".join(f"{count} {state}" for state, count in report["pilots"].items() if count)
    say(f"{report['idle_jobs']} idle jobs; pilots: {pilots or 'none'}")
    _print_sources(report["sources"])
    for text in report["warnings"]:
        say(f"warning: {text}")
    _table(
        ("Flavor", "Shape", "Pilots", "Idle jobs", "Wanted", "Granted", "Jobs wait for"),
        [
            (
                *(_flavor(group), shape_text(group), sum(group["pilots"].values())),
                *(group["idle_jobs"], group["wanted"], group["granted"], _waiting(group)),
            )
            for group in report["groups"]
        ],
    )
    keys = ("idle_jobs", "reason", "detail", "example")
    _table(
        ("Unserved", "Reason", "Detail", "Example"), [[row[k] for k in keys] for row in report["unserved"]]
    )
    if held_back := [row for row in report["reasons"] if row["kind"] != "coming"]:
        print()
    for row in held_back:
        say(f"{row['reason']}: {row['meaning']} {row['remedy'] or ''}".rstrip())


def _print_sources(sources: list[Json]) -> None:
    known = Counter(source["kind"] for source in sources)
    read = Counter(source["kind"] for source in sources if source["ok"])
    kinds = ("collector", "schedd", "backend")
    say("read:", ", ".join(f"{read[kind]} of {known[kind]} {kind}s" for kind in kinds))
    for source in sources:
        if not source["ok"]:
            age = source["age_s"]
            since = "" if age is None else f" (last read {_duration(age)} ago)"
            say(f"{source['kind']} {source['name']} cannot be read: {source['error']}{since}")


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print()
        print_table(headings, rows)


def _flavor(row: Json) -> str:
    return f"{row['backend']}/{row['flavor']}"


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def _waiting(group: Json) -> str:
    text = ", ".join(f"{each['jobs']} {each['reason']}" for each in group["waiting"]) or group["reason"] or ""
    return f"{text} ({group['detail']})" if group["detail"] else text
