"""A report, for people."""

from provisioner.cli.common import print_table, say, shape_text
from provisioner.service.report import Json


def print_report(report: Json) -> None:
    pilots = ", ".join(f"{count} {state}" for state, count in report["pilots"].items() if count)
    say(f"{report['idle_jobs']} idle jobs; pilots: {pilots or 'none'}")
    if report["groups"]:
        print()
        print_table(
            ("Flavor", "Shape", "Pilots", "Idle jobs", "Wanted", "Granted", "Jobs wait for"),
            (
                (
                    f"{group['backend']}/{group['flavor']}",
                    shape_text(group),
                    sum(group["pilots"].values()),
                    *(group[key] for key in ("idle_jobs", "wanted", "granted")),
                    _waiting(group),
                )
                for group in report["groups"]
            ),
        )
    if report["unserved"]:
        print()
        keys = ("idle_jobs", "reason", "detail", "example")
        print_table(
            ("Unserved", "Reason", "Detail", "Example"),
            ([row[k] for k in keys] for row in report["unserved"]),
        )
    notes = [
        f"{s['kind']} {s['name']} cannot be read: {s['error']}" for s in report["sources"] if not s["ok"]
    ]
    notes += [f"warning: {text}" for text in report["warnings"]]
    if notes:
        print()
    for note in notes:
        say(note)


def _waiting(group: Json) -> str:
    text = ", ".join(f"{each['jobs']} {each['reason']}" for each in group["waiting"]) or group["reason"] or ""
    return f"{text} ({group['detail']})" if group["detail"] else text
