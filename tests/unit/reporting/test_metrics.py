"""What /metrics says of known cycles."""

import re
from dataclasses import replace

import pytest

from cycles import HOSTILE, ended, families, jobs, running, schedd, series, slot
from paths import ROOT
from provisioner.model import Cause, Ceiling, State
from provisioner.reporting import metrics


def test_gauges_follow_the_plan_and_go_when_it_does(script, server):
    assert series(server, "healthy") == {"": 1}  # before the first cycle too
    expiry = {None: script.now + 1e7, "k": script.now + 2e7}
    classes, pilots = [jobs(10), jobs(4, "b", no="false")], [running("p", script.now)]
    server.show(script.next(classes, pilots, {"p": slot(4)}, token_expiry=expiry, launches={"k": 7}))
    assert series(server, "idle_jobs", "backend", "reason") == {
        "k pilot_on_its_way": 2,
        "k quota.pilots": 8,
        " no_match": 4,
    }
    assert series(server, "pilots_wanted", "reason") == {"quota.pilots": 10}
    assert series(server, "pilots_granted", "reason") == {"quota.pilots": 2}
    assert series(server, "pilots", "state") == {"busy": 1}
    assert series(server, "launches_total", "backend") == {"k": 7}
    assert series(server, "token_expiry_timestamp_seconds", "token") == pytest.approx(
        {"pool": expiry[None], "pilot": expiry["k"]}, abs=1
    )
    assert series(server, "token_needed_seconds", "token") == {"pilot": 2 * 86400}
    server.show(script.next(schedds=[schedd("ap1", "down", age=700)]))
    assert series(server, "idle_jobs") == series(server, "pilots") == {}
    assert series(server, "source_up", "kind") == {"collector": 1, "backend": 1}
    assert series(server, "source_age_seconds", "name")["ap1"] == 700


def test_a_pilots_life_is_counted_once(script, server):
    older = running("older", script.now - 500)  # its first job came before this process
    server.show(script.next(pilots=[older]))
    pilot = running("p", script.now)
    queued = replace(running("q", script.now), state=State.QUEUED, placed=None, started=None)
    server.show(script.next(pilots=[older, pilot, queued], slots={"p": slot(), "older": slot(1)}))
    for _ in range(3):
        server.show(script.next(pilots=[older, pilot, queued], slots={"p": slot(3), "older": slot(1)}))
    server.show(script.next(pilots=[older, pilot, queued], unread=True))
    for _ in range(3):
        server.show(script.next(pilots=[ended("p", script.now), ended("older", script.now, Cause.PREEMPTED)]))
    assert series(server, "held_seconds_total", "resource") == {"cpu": 4 * 15 * 8, "gpu": 4 * 15 * 2}
    assert series(server, "used_seconds_total", "resource") == {"cpu": 15 * (4 + 3 * 3), "gpu": 15 * (4 + 3)}
    assert series(server, "time_to_first_job_seconds_count") == {"": 1}
    assert series(server, "time_to_first_job_seconds_sum") == {"": 30}
    assert series(server, "pilots_ended_total", "cause") == {"idle": 1, "preempted": 1, "withdrawn": 1}
    assert series(server, "jobs_run_total") == {"": 4}


def test_overruns_are_counted_by_resource(script, server):
    server.show(script.next())
    pilot = ended("p", script.now, Cause.FAILED)
    pilots = [
        replace(pilot, ending=replace(pilot.ending, overrun="disk")),
        ended("q", script.now, Cause.FAILED),
    ]
    for _ in range(2):
        server.show(script.next(pilots=pilots))
    assert series(server, "pilot_overruns_total", "resource") == {"disk": 1}
    assert series(server, "pilots_ended_total", "cause") == {"failed": 2}


def test_a_standby_counts_nothing(script, server):
    pilot = running("p", script.now)
    for pilots in ([pilot], [pilot], [ended("p", script.now)]):
        server.show(script.next(pilots=pilots, slots={"p": slot(1)}, acted=False))
    for name in ("acting", "held_seconds_total", "used_seconds_total", "pilots_ended_total"):
        assert series(server, name) == {}


def test_labels_are_bounded_over_the_life_of_the_process(script, server):
    reasons, names = set(), set()
    for n in range(30):
        schedds = [schedd(f"{HOSTILE}{n}-{i}", "down" if i == 0 else None) for i in range(40)]
        ceiling = Ceiling(f"limit_{n}" if n else "Free text: 12 of 12", pilots=0)
        server.show(script.next([jobs(5)], schedds=schedds, seen={"ceilings": (ceiling,)}))
        reasons |= series(server, "idle_jobs", "reason").keys()
        names |= series(server, "source_age_seconds", "name").keys()
    assert reasons == {"other", *(f"limit_{n + 1}" for n in range(metrics.MOST_OWN_REASONS))}
    assert len(names - {"cm", "k", "other"}) == metrics.MOST_SCHEDDS
    assert all(name.isprintable() for name in names)
    assert "other" in names and "other" not in series(server, "source_up", "name")  # one of them is down


def test_the_docs_alerts_and_dashboard_name_the_metrics_that_exist(script, server):
    server.show(script.next())
    names = {f.name + "_total" * (f.type == "counter") for f in families(server) if "provisioner" in f.name}

    def named_in(path):
        return {name.removesuffix("_bucket") for name in re.findall(r"provisioner_\w+", path.read_text())}

    assert named_in(ROOT / "docs/monitoring.md") == names
    assert named_in(ROOT / "deploy/alerts.yaml") | named_in(ROOT / "deploy/dashboard.json") <= names
