"""Simulated wait and waste at our defaults, beside each peer's at a range of idle limits."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import comparison
from lab.host import CHECKOUT
from provisioner.cli import simulating
from provisioner.cli.common import Failure
from provisioner.config.loading import load
from provisioner.simulation import runs
from provisioner.simulation.peers import DEFAULT_IDLE_TIMEOUT
from provisioner.simulation.plot import plot
from provisioner.simulation.runs import OURS, Row
from provisioner.simulation.workloads import WORKLOADS

IDLE_LIMITS = (30, 60, 120, 300, 600, 1200)
NINE = [name for name in WORKLOADS if name != "many-users"]  # that one has a benchmark of its own
FIGURE = CHECKOUT / "docs/images/tradeoff.svg"


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.efficiency", description=__doc__)
    add = parser.add_argument
    add("-w", "--workload", nargs="+", default=[], help="default: nine, unless there is a history")
    add("--history", type=Path, help="a trace: the output of condor_history, or the Standard Workload Format")
    add("-c", "--config", type=Path, help="settings to use instead of our defaults")
    add("--first-seed", type=int, default=101, help="default: 101; the rules are tuned on lower ones")
    add("--seeds", type=int, default=3, help="runs to average; default: 3")
    add("--idle-limits", type=int, nargs="+", default=IDLE_LIMITS, help="of the peers, in seconds")
    add("--peers", type=Path, help="a file that keeps the peers' results; delete it when the model changes")
    add("--plot", type=Path, default=None if arguments else FIGURE, help="with no options: the docs' figure")
    options = parser.parse_args(arguments)
    if min(options.seeds, *options.idle_limits) < 1:
        parser.error("--seeds and --idle-limits must be at least 1")
    return options


def measure(options: argparse.Namespace) -> list[Row]:
    settings = load(options.config) if options.config else runs.default_settings()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    makers = simulating.workloads(options.workload or ([] if options.history else NINE), options.history)
    scenarios = {name: [make(seed) for seed in seeds] for name, make in makers.items()}
    limits = sorted({*options.idle_limits, DEFAULT_IDLE_TIMEOUT})
    cases = {
        f"{options.history} {seeds} {name} {case.policy} {case.idle_timeout}": case
        for name, some in scenarios.items()
        for case in runs.cases(name, some[0], settings, peers=True, idle_limits=limits)
    }
    rows = json.loads(options.peers.read_text()) if options.peers and options.peers.exists() else {}
    keys = [key for key, case in cases.items() if case.policy == OURS or key not in rows]
    needed = [replace(cases[key], first_seed=seeds.start) for key in keys]
    rows.update(zip(keys, simulating.run(needed, scenarios, len(seeds)), strict=True))
    if options.peers:
        options.peers.write_text(json.dumps(rows))
    return [rows[key] for key in cases]


def main() -> int:
    options = parse(sys.argv[1:])
    try:
        rows = measure(options)
    except Failure as error:
        sys.exit(str(error))
    if options.plot:
        options.plot.write_text(plot(rows, [], options.seeds))
    print(f"Simulated, as means of seeds {options.first_seed} to {options.first_seed + options.seeds - 1}.")
    return bool(comparison.show(rows))


if __name__ == "__main__":
    sys.exit(main())
