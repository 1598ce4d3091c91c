"""The comparison with peers: the options of `simulate`, and the efficiency benchmark."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from benchmarks import comparison, efficiency
from paths import ROOT
from provisioner.simulation.peers import PEERS

SIMULATE = [sys.executable, "-m", "provisioner", "simulate"]


@pytest.fixture
def trace(tmp_path):
    """Ten jobs of five minutes, and one with no run time."""
    path = tmp_path / "trace.swf"
    path.write_text("".join(f"1 0 0 {seconds} 1{' -1' * 13}\n" for seconds in [300] * 10 + [-1]))
    return path


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT)


def test_peers_run_on_a_trace_at_each_idle_limit(trace):
    done = run(*SIMULATE, "--history", trace, "--json", "--peer-idle-limit", "2m", "--peer-idle-limit", "8m")
    ours, *others = json.loads(done.stdout)["results"]
    rows = {(row["policy"], row["idle_timeout_s"]): row for row in others}
    assert list(rows) == [(peer, limit) for peer in PEERS for limit in (120, 480)]
    assert {row["completed_jobs"] for row in (ours, *others)} == {10}
    short, long = rows["keda", 120], rows["keda", 480]
    more_waste = long["wasted_core_hours"] - short["wasted_core_hours"]
    assert more_waste == pytest.approx(long["pilots_started"] * 360 / 3600, abs=0.02)
    assert "as each has no run time: 1 (first: line 11)" in done.stderr


def test_the_first_seed_chooses_the_runs():
    def wait(first, seeds):
        done = run(*SIMULATE, "-w", "class", "--json", "--first-seed", first, "--seeds", seeds)
        return json.loads(done.stdout)["results"][0]["mean_wait_s"]

    seventh, eighth = wait(7, 1), wait(8, 1)
    assert seventh != eighth
    assert wait(7, 2) == pytest.approx((seventh + eighth) / 2, abs=0.02)


def test_a_terminal_gets_a_progress_bar_and_the_results_stay_apart(trace):
    ours, theirs = pty.openpty()
    command, shown = [*SIMULATE, "--history", trace, "--json"], b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
        assert json.load(process.stdout)["results"]
    assert re.search(rb"history: ours.*\d+%", shown) and b"simulating 1 of" not in shown


def rows(policy, limit, a, b):
    """With a wait and a waste for each of two workloads."""
    return [
        {"workload": name, "policy": policy, "idle_timeout_s": limit, "unserved_jobs": 0}
        | {"mean_wait_s": wait, "wasted_core_hours": waste, "useless_pilots": 5 if policy == "ours" else 60}
        for name, (wait, waste) in (("a", a), ("broken-image", b))
    ]


def test_the_goals_are_judged_on_geometric_means_and_on_each_workload(capsys):
    missed = comparison.show(
        rows("ours", 300, (10, 10), (100, 100))
        + rows("original", 1200, (160, 9), (100, 1000))
        + rows("successor", 1200, (99, 99), (999, 999))
        + rows("glideinwms", 1200, (9, 9), (999, 999))
        + rows("keda", 1200, (10, 40), (100, 400))
        + rows("keda", 60, (5, 20), (50, 200))
        + rows("keda", 10, (50, 11), (500, 110))
    )
    out = capsys.readouterr().out
    assert re.findall(r"^  (met|MISSED) +(.*): ([\d.]+) \(", out, re.MULTILINE) == [
        ("met", "times less wait", "4.00"),
        ("MISSED", "times less waste", "3.00"),
        ("met", "our wait over its wait in the worst workload, broken-image", "1.00"),
        ("MISSED", "our waste over its waste in the worst workload, a", "1.11"),
        ("met", "times fewer useless pilots in broken-image", "12.00"),
        ("met", "in the geometric mean", "0.00"),
        ("MISSED", "in a single workload", "1.00"),
        ("met", "our wait over its wait", "1.00"),
        ("met", "its waste over our waste", "4.00"),
        ("MISSED", "our wait over its wait", "2.00"),
        ("MISSED", "its waste over our waste", "2.00"),
    ]
    assert missed == 5
    assert "in a, glideinwms at 1200 s: 9.0 / 9.0, against our 10.0 / 10.0" in out
    assert "Against keda at 60 s, its best idle limit" in out


def test_the_benchmark_draws_a_trace_and_runs_the_peers_only_once(trace, tmp_path):
    command = [sys.executable, "-m", "benchmarks.efficiency", "--history", trace, "--idle-limits", 60]
    command += ["--seeds", 1, "--peers", tmp_path / "peers.json", "--plot", tmp_path / "plot.svg"]
    first, second = run(*command), run(*command)
    assert "keda at 60 s" in first.stdout and "seeds 101 to 101" in first.stdout
    assert second.stdout == first.stdout
    assert "history: keda" in first.stderr and "history: keda" not in second.stderr
    lines = ElementTree.parse(tmp_path / "plot.svg").iterfind(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [0, 2, 2, 2, 2]


def test_only_a_whole_run_redraws_the_figure_in_the_docs():
    assert efficiency.parse([]).plot.is_file()
    assert efficiency.parse(["-w", "burst"]).plot is None
