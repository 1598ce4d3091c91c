"""Simulated waits of small submitters, beside the last release's rule: `python -m benchmarks.fair_share`.

That release shared a quota among pilot groups, whoever's jobs they were for. Today's planner does the same
if it is shown every job and every claim as one submitter's.
"""

import sys
from dataclasses import asdict
from statistics import fmean

from benchmarks.scale.results import Figures, Results
from provisioner.simulation import runs
from provisioner.simulation.service import SimulatedService, flavors_of
from provisioner.simulation.workloads import WORKLOADS
from provisioner.simulation.world import World

SEEDS = range(101, 104)
SHOWN = ("small_submitters_p95_wait_s", "mean_wait_s", "wasted_core_hours", "pilots_started", "unserved_jobs")


def measure(*, by_submitter: bool) -> Figures:
    settings, outcomes = runs.default_settings(), []
    for seed in SEEDS:
        world = World(WORKLOADS["many-users"].scenario(seed), flavors_of(settings), seed)
        service = SimulatedService(world, settings)
        service.pool.shows_submitters = by_submitter
        outcomes.append(asdict(world.run(service)))
    return {key: fmean(each[key] for each in outcomes) for key in SHOWN}


def main() -> int:
    results, (old, new) = Results(), (measure(by_submitter=each) for each in (False, True))
    results.show("by pilot group", old)
    results.show("by submitter", new)
    wait, waste = SHOWN[0], "wasted_core_hours"
    results.target("times lower 95th-percentile wait of small submitters", old[wait] / new[wait], least=5)
    results.target("times the waste", new[waste] / old[waste], most=1.1)
    return bool(results.missed)


if __name__ == "__main__":
    sys.exit(main())
