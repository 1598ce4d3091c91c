"""What `status`, `plan`, `explain` and the metrics say about draining."""

import json
import re
from dataclasses import replace

from typer.testing import CliRunner

from cycles import GROUP, HOSTILE, Script, ended, jobs, running, series, slot
from provisioner.cli import app
from provisioner.cli.explaining import job_blocks, pilot_blocks
from provisioner.cli.tables import report_blocks
from provisioner.cli.terminal import print_blocks
from provisioner.model import Cause, DrainReason
from provisioner.pool.schedd import Job
from provisioner.reasons import DRAIN_REASONS
from provisioner.reporting.explain import explain_job, explain_pilot, parse_job
from provisioner.reporting.making import make_report
from provisioner.reporting.pilots import MOST_PILOTS

CAN_DRAIN = {"cannot_drain": ""}
BUSY = replace(slot(1), can_drain=True)


def status(server, *options):
    return CliRunner().invoke(app, ["status", "--url", server.url, *options]).stdout


def roll_out(script, new=1):
    """The old pilots: one drains, one waits for its turn, and one has an image that ignores the request."""
    revision = script.settings.policy(GROUP.flavor_id).revision
    old = {"revision": "old", "image": "pilot:0", "drainable": True}
    pilots = [
        running("leaving", script.now - 7200, **old, drain="outdated"),
        running("staying", script.now - 7200, **old),
        running("deaf", script.now - 7200, **old, drain="operator"),
        *(
            running(f"new{n}", script.now, revision=revision, image="pilot:1", drainable=True)
            for n in range(new)
        ),
    ]
    return script.next([], pilots, {p.name: BUSY for p in pilots} | {"deaf": slot(1)}, seen=CAN_DRAIN)


def test_status_shows_each_pilots_image_and_whether_it_leaves(script, server):
    server.show(roll_out(script))
    text = status(server)
    assert re.search(r"k/default +pilot:0 +3 +3 +3 +1 +1\nk/default +pilot:1 +1 +1 +0 +0 +0\n", text)
    assert re.search(r"leaving +k/default +pilot:0 +retiring +2h +1 +draining \(outdated\)\n", text)
    assert re.search(r"staying +k/default +pilot:0 +busy +2h +1 +outdated\n", text)
    assert re.search(r"deaf .* busy .* outdated, cannot drain\n", text)
    assert "warning: flavor k/default: 1 pilot(s) should drain, but cannot be asked: its image" in text
    assert "new0" not in text and re.search(r"new0 +k/default +pilot:1 +busy", status(server, "--pilots"))
    rows = json.loads(status(server, "--json"))["live"]
    assert [(p["name"], p["outdated"], p["draining"], bool(p["cannot_drain"])) for p in rows] == [
        ("leaving", True, True, False),
        ("deaf", True, False, True),
        ("staying", True, False, False),
        ("new0", False, False, False),
    ]


def test_with_thousands_of_pilots_status_is_short_and_can_list_them_all(script, server):
    server.show(roll_out(script, new=2000))
    text = status(server)
    assert len(text.splitlines()) < 25 and "leaving" in text and re.search(r"pilot:1 +2000 +2000", text)
    assert len(json.loads(status(server, "--json"))["live"]) == MOST_PILOTS
    assert len(re.findall(r"^new\d+ ", status(server, "--pilots"), re.MULTILINE)) == 2000


def test_plan_shows_its_drains_and_explain_names_the_setting(capsys):
    script = Script(drain=True)
    pilots = [running(f"p{n}", script.now, drainable=True) for n in range(8)]
    cycle = script.next([jobs(1)], pilots, {p.name: slot(4) for p in pilots[:1]}, seen=CAN_DRAIN, acted=False)
    report = make_report(cycle)
    assert [(row.pilot, row.reason) for row in report.drains] == [(f"p{n}", "setting") for n in range(1, 8)]
    print_blocks(report_blocks(report))
    text = capsys.readouterr().out
    assert re.search(
        r"Would ask to drain .*\n +7 +k/default +setting: .*`drain = true` +p1, .* and 2 more", text
    )
    assert "1 pilot(s) should drain, but cannot be asked" in text

    cycle = script.next([jobs(1)], seen=CAN_DRAIN)
    print_blocks(job_blocks(explain_job(cycle, parse_job("1.0"), {"ap1": Job(1, 5, "", jobs(1))})))
    text = capsys.readouterr().out
    assert (
        "Detail: k/default has `drain = true`" in text and "Remove `paused = true` or `drain = true`" in text
    )


def test_explain_says_whether_a_pilot_was_asked_and_why(script, capsys):
    cycle = roll_out(script)
    for name, words in (("leaving", "asked: it was made from older"), ("deaf", "not possible: its image")):
        print_blocks(pilot_blocks(explain_pilot(cycle, cycle.evidence.pilots.active[name].pilot, [], "")))
        assert f"  Image    pilot:0\n  Settings outdated\n  Drain    {words}" in capsys.readouterr().out
    assert DRAIN_REASONS.keys() == set(DrainReason)


def test_an_unread_backend_is_not_said_to_be_unable_to_drain(script):
    pilots = [running("p", script.now, drainable=True, cordoned=True)]
    report = script.report([], pilots, {"p": BUSY}, unread=True)
    assert (report.live[0].cannot_drain, report.warnings) == (None, ())


def test_metrics_count_drains_by_reason(script, server):
    server.show(roll_out(script))
    assert series(server, "pilots_draining", "flavor", "reason") == {"default outdated": 1}
    assert series(server, "pilots_outdated", "backend") == {"k": 3}
    assert series(server, "pilots_undrainable", "backend") == {"k": 1}
    pilots = [
        ended("leaving", script.now, Cause.DRAINED, drain="outdated"),
        ended("staying", script.now, Cause.PREEMPTED, drain="outdated"),
        ended("deaf", script.now, Cause.DRAINED, drain=HOSTILE),
        running("new0", script.now, drainable=True, drain=HOSTILE),
    ]
    for _ in range(2):
        server.show(script.next([], pilots, {"new0": BUSY}, seen=CAN_DRAIN))
    assert series(server, "pilots_drained_total", "reason") == {"outdated": 1, "other": 1}
    assert series(server, "pilots_draining", "reason") == {"other": 1}
    assert series(server, "pilots_outdated") == series(server, "pilots_undrainable") == {}
