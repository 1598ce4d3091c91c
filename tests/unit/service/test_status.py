"""The HTTP routes, and `provisioner status` against them."""

import asyncio
import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import requests
from typer.testing import CliRunner

from cycles import GROUP, HOSTILE, ended, jobs, running, schedd, slot
from lab.host import wait_for
from paths import ROOT
from provisioner.cli import app
from provisioner.model import Cause, Ending, PoolView
from provisioner.planning.results import Pause
from provisioner.reasons import Why
from provisioner.reporting import history
from provisioner.reporting.jobs import MOST_PAUSES
from provisioner.reporting.making import make_report
from provisioner.reporting.report import to_json
from provisioner.service import daemon, http


def get(server, route, method="GET"):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, server.url + route, timeout=30)


def status(server, *options):
    return CliRunner().invoke(app, ["status", "--url", server.url, *options])


def eventful(script):
    pilots = [
        running("stuck-one", script.now - 9, stuck=True, detail=HOSTILE),
        running("busy-one", script.now),
        ended("failed-one", script.now, Cause.FAILED, HOSTILE),
    ]
    schedds = [schedd("ap1"), schedd("ap2", HOSTILE, age=7200)]
    return script.next([jobs(10), jobs(4, "b", no=HOSTILE)], pilots, {"busy-one": slot(4)}, schedds=schedds)


def test_status_says_what_waits_and_what_fails_as_plain_text(script, server):
    server.show(eventful(script))
    text = status(server).stdout
    assert "14 idle jobs; pilots: 1 starting, 1 busy" in text
    assert "1 of 2 schedds" in text and "(last read 2h ago)" in text
    assert "such pilots use up quota.pilots" in " ".join(text.split()) and "ap1#1.0" in text
    assert "stuck-one" in text and "busy-one" not in text
    text = status(server, "--pilots").stdout
    assert "busy-one" in text and "failed-one" in text
    assert text.count("\"'[bold]\\n<3>forged\\x1b[2J\\x9b\\u202e") == 5
    assert all(line.isprintable() for line in text.split("\n"))


def test_the_json_adds_up_and_every_key_is_documented(script, server):
    server.show(eventful(script))
    document = json.loads(status(server, "--json").stdout)
    assert [(row["reason"], row["kind"], row["idle_jobs"]) for row in document["reasons"]] == [
        ("pilots_failing", "fault", 9),
        ("no_match", "unserved", 4),
        ("pilot_on_its_way", "coming", 1),
    ]
    assert (document["running_jobs"], document["history"]["idle_jobs"]) == (1, [14])

    def keys(value):
        if isinstance(value, dict):
            return set(value).union(*map(keys, value.values()))
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    docs = (ROOT / "docs/monitoring.md").read_text()
    routes = {route for route in server.routes.table if "." not in route}
    assert (keys(document) | routes) - set(re.findall(r"`([\w/.]+)", docs)) == set()


def test_the_commands_show_the_answers_of_the_last_release(server):
    answers = json.loads((ROOT / "tests/samples/status/0.1.0.json").read_text())
    for route, answer in answers.items():
        server.routes.table[route] = lambda _, answer=answer: http.json_reply(answer)
    text = status(server, "--pilots").stdout
    assert "14 idle jobs; pilots: 1 busy" in text and "Memory > 9000" in text and "lost-one" in text
    assert json.loads(status(server, "--json").stdout) == answers["/status"]
    text = CliRunner().invoke(app, ["explain", "--url", server.url, "1.0"]).stdout
    assert "Its last pilot, lost-one, ended as preempted" in text and "it fits a pilot of 4 CPU" in text


def test_status_keeps_the_keys_and_words_of_a_newer_release(script, server):
    server.show(eventful(script))
    document = get(server, "/status").json() | {"budgets": [], "backends": 3}
    document["pilots"]["draining"], document["ended"][0]["cause"] = 2, "drained"
    server.routes.table["/status"] = lambda _: http.json_reply(document)
    text = status(server, "--pilots").stdout
    assert "2 draining" in text and "drained" in text
    assert json.loads(status(server, "--json").stdout) == document


def test_an_unknown_figure_is_null(script):
    preempted = replace(ended("a", script.now), created=0, ending=Ending(Cause.PREEMPTED, script.now))
    cycle = script.next(pilots=[preempted, running("b", script.now)])
    [row] = to_json(make_report(cycle))["ended"]
    assert [row[key] for key in ("created", "jobs_run", "busy_seconds")] == [None] * 3
    assert make_report(cycle).live[0].running_jobs == 0
    no_collector = replace(cycle, snapshot=replace(cycle.snapshot, pool=PoolView(ok=False)))
    assert make_report(no_collector).live[0].running_jobs is None


def test_status_shows_a_pause_and_what_ends_it(script, server):
    revision = script.settings.policy(GROUP.flavor_id).revision
    failed = [ended(f"p{n}", script.now, Cause.FAILED, "no image", revision=revision) for n in range(3)]
    server.show(script.next([jobs(5)], [replace(p, ending=replace(p.ending, jobs_run=0)) for p in failed]))
    document = get(server, "/status").json()
    [pause] = document["pauses"]
    assert (pause["reason"], pause["shape"]["cpus"], pause["job_class"]) == ("pilots_failing", 4, None)
    assert pause["until"] > document["time"] and "no image" in pause["detail"]
    assert re.search(rf"all +pilots_failing +in \d+s +{pause['ends_when']}", status(server).stdout)
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text())
    assert pause.keys() <= set(documented)


def test_the_plans_warnings_and_widest_pauses_are_reported(script, server):
    cycle, why = script.next([jobs(1)]), Why("pilots_unclaimed")
    of_classes = [Pause(GROUP, why, 0, "a job starts", key) for key in ("a", *map(str, range(1000)))]
    pauses = (*of_classes, Pause(GROUP.flavor_id, why, 0, "a pilot works"))
    server.show(replace(cycle, plan=replace(cycle.plan, pauses=pauses, warnings=("jobs end at once on p1",))))
    rows = get(server, "/status").json()["pauses"]
    assert (len(rows), rows[0]["shape"], rows[1]["example"]) == (MOST_PAUSES, None, "ap1#1.0")
    text = status(server).stdout
    assert "warning: jobs end at once on p1" in text
    assert re.search(r"like ap1#1.0 +pilots_unclaimed +due +a job starts", text)
    assert "provisioner_warnings 1.0" in get(server, "/metrics").text


def test_the_status_stays_small(script, server):
    for _ in range(history.MOST_CYCLES + 5):
        server.show(script.next())
    server.show(script.next(pilots=[running(f"p{n}", script.now) for n in range(10_000)]))
    reply = get(server, "/status")
    assert reply.json()["pilots"]["starting"] == reply.json()["history"]["starting"][-1] == 10_000
    assert len(reply.json()["history"]["time"]) == history.MOST_CYCLES
    assert len(reply.content) < 50_000


def test_routes_refuse_what_they_do_not_serve(script, server, monkeypatch):
    assert "first cycle" in str(status(server).exception)
    codes = {"/healthz": 200, "/readyz": 503, "/status": 503, "/": 200, "/page/../http.py": 404}
    assert {route: get(server, route).status_code for route in codes} == codes
    assert get(server, "/status", "POST").status_code == 501
    assert server.routes.answer("http://[").status == 400
    server.show(script.next())
    monkeypatch.setattr(http, "to_json", None)
    assert get(server, "/status").status_code == 500
    server.routes.table["/status"] = lambda _: http.json_reply(["another program's"])
    assert "is not a provisioner" in str(status(server).exception)


@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_health_fails_while_the_loop_stalls(script, server, monkeypatch, fault):
    monkeypatch.setattr(daemon, "STALL", -1)  # two poll intervals in all
    sound, over = threading.Event(), threading.Event()

    async def cycle(_):
        if fault == "hangs":
            sound.wait()  # blocks the whole event loop
        if over.is_set():
            raise asyncio.CancelledError
        assert sound.is_set()
        return script.next()

    async def poll():
        await asyncio.gather(server.daemon._poll(), return_exceptions=True)

    server.daemon.provisioner.cycle = cycle
    loop = threading.Thread(target=asyncio.run, args=(poll(),), daemon=True)
    sound.set()
    loop.start()
    try:
        wait_for(lambda: get(server, "/readyz").ok, "a cycle")
        sound.clear()
        wait_for(lambda: get(server, "/healthz").status_code == 503, "health to fail")
        assert get(server, "/readyz").status_code == 503
        assert "provisioner_healthy 0.0" in get(server, "/metrics").text
        result = status(server)
        assert "STALLED" in result.stdout and "stalled" in str(result.exception)
        sound.set()
        wait_for(lambda: get(server, "/healthz").ok, "health to return")
    finally:
        over.set()
        sound.set()
        loop.join()


def test_watch_shows_each_cycle_and_outlasts_the_service(script, server):
    server.show(script.next([jobs(1)]))
    program = "from provisioner.cli import main, status; status.WATCH_INTERVAL = 0.05; main()"
    line = [sys.executable, "-c", program, "status", "--watch", "--json", "--url", server.url]

    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it

    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, preexec_fn=interruptible) as watch:
        try:
            documents = map(json.loads, watch.stdout)
            assert next(documents)["idle_jobs"] == 1
            server.stop()
            assert "no service answers" in next(documents)["error"]
            server.show(script.next([jobs(2)]))
            server.start()
            assert next(documents)["idle_jobs"] == 2
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0


def read_until(stream, end):
    text = ""
    while not text.endswith(end):
        text += stream.read(1)
    return text


def test_watch_redraws_a_terminal_and_keeps_within_it(script, server):
    server.show(eventful(script))
    screen, terminal = pty.openpty()
    line = [sys.executable, "-m", "provisioner", "status", "--watch", "--pilots", "--url", server.url]
    env = os.environ | {"LINES": "12", "COLUMNS": "200", "NO_COLOR": "1", "TERM": "xterm"}
    with subprocess.Popen(line, stdout=terminal, env=env) as watch, os.fdopen(screen) as shown:
        os.close(terminal)
        try:
            first = read_until(shown, "...")  # stands for the lines that do not fit
            server.show(script.next([jobs(2)]))
            second = read_until(shown, "2 idle jobs")
        finally:
            watch.kill()
    first = first.splitlines()
    assert "Service default is acting." in first[0] and "14 idle jobs" in first[1]
    assert len(first) == 12
    assert second.count("\x1b[1A") == 11  # the cursor goes up to the first line again
    assert "\x1b[2J" not in "".join(first)  # which is in a job's text
