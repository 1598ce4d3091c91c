"""What `status`, `explain` and the metrics say about submitters."""

import json
import re
from dataclasses import replace

from test_drain_reports import status

from cycles import HOSTILE, jobs, running, series, slot
from provisioner.accounting import Holding
from provisioner.cli.explaining import job_blocks
from provisioner.pool.schedd import Job
from provisioner.reporting.explain import explain_job, parse_job
from provisioner.reporting.metrics import MOST_SUBMITTERS


def of(submitter, count):
    return replace(jobs(count, submitter), submitter=submitter, ad=submitter)


def test_each_output_has_a_submitters_demand_holding_and_share(script, server):
    busy = replace(slot(4), held=(("running@x", Holding.of(4, 1)),))
    cycle = script.next([of("a@x", 2), of(HOSTILE, 1)], [running("p", script.now)], {"p": busy})
    server.show(cycle)
    text = status(server)
    assert re.search(r"running@x +500 +0 +GPUs +0 +1 +1\na@x +500 +2 +GPUs +2 +0 +1\n<img", text)
    assert "\x1b" not in text and "\n<3>" not in text
    assert json.loads(status(server, "--json"))["submitters"][1] == {
        **{"name": "a@x", "accounting_group": None, "priority": 500, "floor": None, "ceiling": None},
        **{"idle_jobs": 2, "cpus": {"demand": 0, "held": 0, "share": 0}},
        "gpus": {"demand": 2, "held": 0, "share": 1},
    }
    for figure, value in (("demand", 2), ("held", 0), ("share", 1)):
        assert series(server, f"submitter_{figure}", "submitter", "resource").get("a@x gpu", 0) == value
    explained = explain_job(cycle, parse_job("1.0"), {"ap1": Job(1, 5, "", of("a@x", 1))})
    assert "The submitter holds 0 GPUs, wants 2 more, and has a share of 1." in list(job_blocks(explained))


def test_with_many_submitters_the_status_is_short_and_the_labels_are_bounded(script, server):
    for first in (0, 1000):
        server.show(script.next([of(f"u{number}", 1) for number in range(first, first + 300)]))
        demand = series(server, "submitter_demand", "submitter")
        assert (len(demand), sum(demand.values())) == (1 if first else MOST_SUBMITTERS + 1, 300)
    assert "and 280 more submitters" in status(server)
    assert len(json.loads(status(server, "--json"))["submitters"]) == 300
