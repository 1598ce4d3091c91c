"""A job's cause and detail are its own, and a warning is true."""

from dataclasses import replace

import classad2
import pytest

from cycles import GROUP, Script, jobs, running
from provisioner.cli.tables import report_blocks
from provisioner.model import MadeFor, Pilot
from provisioner.planning.results import Waiting
from provisioner.pool import negotiator
from provisioner.pool.schedd import Job
from provisioner.reasons import Why
from provisioner.reporting.explain import explain_job, parse_job
from provisioner.reporting.making import make_report

NO_NODE = "no node could take it"


def with_queued(script, age, count=3, more=(), **changes):
    revision = script.settings.policy(GROUP.flavor_id).revision
    made = {"created": script.now - age, "revision": revision}
    pilots = [Pilot(f"p{n}", GROUP, detail=NO_NODE, **made, **changes) for n in range(count)]
    return script.next([jobs(50)], [*pilots, *(replace(each, **made) for each in more)])


def reasons(cycle):
    return {row.reason: (row.idle_jobs, row.detail) for row in make_report(cycle).reasons}


@pytest.mark.parametrize(("backend", "pilots"), [({"quota": {"gpus": 3}}, 3), ({}, 20)])
def test_jobs_behind_pilots_that_get_no_node_are_not_told_to_raise_a_limit(backend, pilots):
    cycle = with_queued(Script(**backend), 600, pilots)
    assert cycle.plan.groups[GROUP].why.reason in ("quota.gpus", "first_burst")
    assert reasons(cycle) == {"pilot_queued": (50, NO_NODE)}
    report = make_report(cycle)
    assert [(row.reason, row.detail) for row in (*report.groups, *report.waits)] == [
        ("pilot_queued", NO_NODE)
    ] * 2
    explained = explain_job(cycle, parse_job("1.0"), {"ap1": Job(1, 5, "", jobs(1))})
    assert {(row.reason, row.detail) for row in explained.waiting} == {("pilot_queued", NO_NODE)}


def test_the_backends_words_show_at_once_and_only_where_they_apply():
    said = f"their pilots are queued: {NO_NODE}"
    assert reasons(with_queued(Script(), 5, 20)) == {
        "first_burst": (30, said),
        "pilot_on_its_way": (20, said),
    }
    script = Script(quota={"pilots": 3})
    assert "quota.pilots" in reasons(with_queued(script, 600, 2, [running("placed", script.now)]))
    of_another = with_queued(Script(quota={"pilots": 3}), 600, made_for=MadeFor(user="bob@x"))
    assert NO_NODE not in str(reasons(of_another))


def test_a_detail_is_not_given_to_jobs_that_have_another(script):
    report = script.report([jobs(n, f"k{n}", no=f"X == {n}") for n in range(1, 6)])
    parts = [f"{n} job(s): X == {n} on every flavor" for n in (5, 4, 3)]
    assert (
        report.reasons[0].detail
        == report.waits[0].detail
        == " | ".join([*parts, "3 job(s) have other details"])
    )

    cycle = Script().next([jobs(50)])
    failed = Waiting(jobs(2), 2, GROUP, Why("pilot_on_its_way", "the last pilot failed"))
    report = make_report(replace(cycle, plan=replace(cycle.plan, waiting=(failed, *cycle.plan.waiting))))
    [group], [_, _, _, table, *_] = report.groups, report_blocks(report)
    assert (group.reason, group.detail) == ("first_burst", None)
    assert table.rows[0][-1] == "22 pilot_on_its_way (2 job(s): the last pilot failed), 30 first_burst"


@pytest.mark.parametrize(
    ("backend", "period", "warns"),
    [
        ({"pilot": {"idle_timeout": "2m"}}, 61, False),  # HTCondor's 60 s, as the negotiator measures it
        ({"pilot": {"idle_timeout": "1m"}}, 60, True),
        ({"pilot": {"idle_timeout": "1m"}, "paused": True}, 60, False),
        ({}, 600, False),
    ],
)
def test_the_warning_on_idle_timeout(backend, period, warns):
    cycle = Script(**backend).next()
    pool = replace(cycle.snapshot.pool, negotiation_period=period)
    warnings = make_report(replace(cycle, snapshot=replace(cycle.snapshot, pool=pool))).warnings
    assert ["idle_timeout of default is under" in text for text in warnings] == [True] * warns


@pytest.mark.parametrize(
    ("last", "interval", "period"),
    [
        ((3600, 60, 61), "60", 61),
        ((200, 190, 60), "60", 190),
        ((20, 20, 25), "60", 60),
        ((20, 300, 25), None, 300),
    ],
)
def test_one_outage_of_the_negotiator_is_not_its_period(monkeypatch, last, interval, period):
    ad = classad2.ClassAd({f"LastNegotiationCyclePeriod{n}": each for n, each in enumerate(last)})
    settings = {"NEGOTIATOR_INTERVAL": interval} if interval else {}
    monkeypatch.setattr(negotiator.collector, "query", lambda *_: [ad])
    monkeypatch.setattr(negotiator.htcondor2, "RemoteParam", lambda _: settings)
    assert negotiator.period("cm") == period
