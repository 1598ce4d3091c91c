"""The log has each change once, and one accounting line for each pilot."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from prometheus_client import CollectorRegistry

from cycles import HOSTILE, Script, ended, jobs, running, schedd
from provisioner.model import Cause, Ending
from provisioner.reporting import accounts, journal
from provisioner.reporting.accounts import Accounts
from provisioner.reporting.journal import CYCLES_TO_END, Journal


@pytest.fixture
def lines(caplog):
    """Gives what was logged since it was last called."""
    caplog.set_level(logging.INFO, "provisioner")

    def take():
        messages = caplog.messages
        caplog.clear()
        return messages

    return take


def test_a_problem_is_logged_when_it_begins_and_ends_however_its_detail_varies(lines):
    script, log = Script(), Journal()
    log(script.report(schedds=[schedd("ap1", "no answer yet")]))
    assert lines() == []
    for n in range(40):  # it also flaps
        log(script.report(schedds=[schedd("ap1", None if n % 3 == 1 else f"refused on port {n}")]))
    assert lines() == ["schedd ap1 cannot be read: refused on port 0"]
    for _ in range(10):
        log(script.report())
    assert lines() == ["schedd ap1 is read again"]


def test_a_new_cause_is_logged_in_time_and_a_schedd_that_leaves_has_not_recovered(lines):
    script, log = Script(step=journal.REPEAT_AFTER), Journal()
    for error in ("timeout", "timeout", "denied", "denied"):
        log(script.report(schedds=[schedd("ap2", error)]))
    for _ in range(CYCLES_TO_END):
        log(script.report())
    assert lines() == [
        "schedd ap2 cannot be read: timeout",
        "schedd ap2 cannot be read: denied",
        "schedd ap2 is no longer watched",
    ]


def test_waits_and_warnings_make_no_flood(lines):
    script, log = Script(quota={"pilots": 0}), Journal()
    for n in range(1, 30):
        unserved = [jobs(1, f"{n}-{i}", no=f"Memory > {n}{i}") for i in range(20)]
        seen = {"warnings": (f"{n} addresses are left",)}
        log(script.report([jobs(n), *unserved], seen=seen, errors={"k": f"remove failed: pod {n}"}))
    assert lines() == [
        "backend k: 1 addresses are left",
        "20 job(s) wait: no_match, such as ap1#1.0 ("
        + "".join(f"1 job(s): Memory > {n} on every flavor | " for n in (10, 11, 12))
        + "17 job(s) have other details)",
        "1 job(s) wait for k/default: quota.pilots, such as ap1#1.0 (backend k may have 0)",
    ]
    for _ in range(10):
        log(script.report())
    assert lines() == [
        "resolved: backend k: 1 addresses are left",
        "backend k works again",
        "no more jobs wait: no_match",
        "no more jobs wait for k/default: quota.pilots",
    ]


def test_a_dry_run_logs_each_change_once_and_a_standby_nothing(lines):
    script, dry, standby = Script(), Journal(dry_run=True), Journal()
    for count in [3] * 10 + [5] * 10 + [0] * 10:
        report = script.report([jobs(count)] if count else [], acted=False)
        dry(report)
        standby(report)
    assert [line.partition(" for ")[0] for line in lines()] == [f"would launch {n}" for n in (3, 5, 0)]
    Journal()(script.report([jobs(2)]))
    assert lines() == ["launching 2 for demand: k/default (4 CPU, 4096 MiB memory, 4096 MiB disk, 1 GPU)"]


def names(messages):
    return [message.split()[1] for message in messages]


def test_each_ending_is_logged_once_and_old_ones_not_at_all(lines):
    script, account = Script(), Accounts(CollectorRegistry())
    old, new = ended("old", script.now), ended("new", script.now + 40, Cause.FAILED, 'a "b"\nc=d')
    account(script.report(unread=True))  # the first good reading may come late
    account(script.report(pilots=[old, running("new", script.now), running("lost", script.now)]))
    assert lines() == []
    account(script.report(pilots=[old, new, ended("theirs", script.now, inherited=True)]))
    logged = lines()
    assert names(logged) == ["new", "lost"]
    assert "cause=vanished" in logged[1]
    assert logged[0].startswith("pilot new ended: cause=failed backend=k flavor=default cpus=4 ")
    assert logged[0].endswith(
        'jobs_run=2 busy_seconds=50 held_seconds=100 cpu_seconds=400 gpu_seconds=100 detail="a \\"b\\"\\nc=d"'
    )
    for pilots in ([old, new], [], [old, new]):
        account(script.report(pilots=pilots))
    assert lines() == []


def test_an_accounting_line_leaves_unknown_figures_out_or_null(caplog):
    caplog.set_level(logging.INFO, "provisioner")
    script, account = Script(), Accounts(CollectorRegistry())
    account(script.report())
    preempted = replace(ended("a", script.now), ending=Ending(Cause.PREEMPTED, script.now))
    unplaced = replace(preempted, name="b", placed=None, started=None)
    withdrawn = replace(unplaced, name="c", ending=Ending(Cause.WITHDRAWN, script.now))
    account(script.report(pilots=[preempted, unplaced, withdrawn]))
    keys = ("jobs_run", "busy_seconds", "held_seconds", "cpu_seconds", "gpu_seconds")
    assert [[record.fields[key] for key in keys] for record in caplog.records] == [
        [None, None, 100, 400, 100],
        [None, None, None, None, None],
        [None, None, 0, 0, 0],
    ]
    assert "busy_seconds" not in caplog.text and "_seconds" not in caplog.messages[1]


def test_a_standby_keeps_no_accounts_and_repeats_none_when_it_takes_over(lines):
    script, account = Script(), Accounts(CollectorRegistry())
    a, b, c, d = (ended(name, script.now) for name in "abcd")
    account(script.report(acted=False))
    account(script.report(pilots=[a], acted=False))
    account(script.report(pilots=[a], unread=True))
    account(script.report(pilots=[a, b]))  # the old leader may have logged b
    account(script.report(pilots=[a, b, c]))
    account(script.report(pilots=[a, b, c, d], acted=False))
    assert names(lines()) == ["c"]


def test_memory_stays_flat(monkeypatch):
    monkeypatch.setattr(accounts, "REMEMBERED", 10)
    script, account, log = Script(), Accounts(CollectorRegistry()), Journal(dry_run=True)
    for n in range(200):
        report = script.report(pilots=[ended(f"p{n}", script.now)], schedds=[schedd(f"ap{n}", "down")])
        account(report)
        log(report)
    assert (len(account._seen_ended), len(log._logged)) == (10, CYCLES_TO_END)


PROGRAM = """
import logging, sys
from provisioner.reporting import logs
logs.configure(sys.argv[1])
logs.log_event(logging.WARNING, "waiting", "wait " + sys.argv[2], reason="no_match", detail=sys.argv[2])
logs.log.error("the cycle failed", exc_info=ValueError(sys.argv[2]))
"""


def logged(tmp_path, log_format, journald):
    with (tmp_path / "log").open("w") as file:
        stream = os.fstat(file.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino if journald else 0}"}
        subprocess.run([sys.executable, "-c", PROGRAM, log_format, HOSTILE], stderr=file, env=env, check=True)
    found = (tmp_path / "log").read_text().splitlines()
    assert all(line.isprintable() for line in found)
    return found


def test_journald_gets_priorities_and_no_times(tmp_path):
    first, second, *trace = logged(tmp_path, "text", journald=True)
    assert first.startswith("<4>wait <img src=x") and first.endswith(r"\n<3>forged\x1b[2J\x9b\u202e")
    assert second == "<3>the cycle failed"
    assert trace and all(line.startswith("<3>    ") for line in trace)


def test_an_inherited_journal_stream_is_not_ours(tmp_path):
    assert logged(tmp_path, "text", journald=False)[0].split()[1:3] == ["WARNING", "wait"]


def test_json_has_one_object_a_line_with_fields(tmp_path):
    first, second = map(json.loads, logged(tmp_path, "json", journald=False))
    assert first.pop("time").endswith("Z")
    fields = {"event": "waiting", "reason": "no_match", "detail": HOSTILE}
    assert first == {"level": "warning", "message": f"wait {HOSTILE}", **fields}
    assert second["traceback"].startswith("ValueError")
