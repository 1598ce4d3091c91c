"""Runs policies on workloads, and averages the seeds."""

import gc
import os
import signal
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

from provisioner.config.loading import validate
from provisioner.config.settings import Settings
from provisioner.simulation.costs import Costs
from provisioner.simulation.peers import DEFAULT_IDLE_TIMEOUT, PEERS
from provisioner.simulation.scenario import Scenario
from provisioner.simulation.service import SimulatedService, flavors_of
from provisioner.simulation.world import Outcome, Policy, World

OURS = "ours"
CURVE = (0, 1, 2, 4, 8, 16)  # values of `scaling.work_per_pilot`
MOST_PROCESSES = 8  # each holds a copy of its workload

Row = dict[str, Any]


def default_settings() -> Settings:
    """Every default, on one cluster with a CPU and a GPU flavor and no quota."""
    cluster = {"type": "kubernetes", "flavors": {"cpu": {}, "gpu": {"gpu": "nvidia.com/gpu"}}}
    document = {"pool": {"collectors": ["cm"]}, "pilot": {"image": "pilot"}, "backends": {"cluster": cluster}}
    return validate(document, Path("defaults"))


def simulate(
    settings: Settings,
    scenarios: Sequence[Scenario],
    peer: Callable[[World], Policy] | None = None,
    on_progress: Callable[[float], None] = lambda done: None,
    first_seed: int = 1,
) -> list[Outcome]:
    """Each scenario with a seed of its own. `on_progress` is told how many are done, fractions included."""
    outcomes: list[Outcome] = []
    for seed, scenario in enumerate(scenarios, first_seed):
        world = World(scenario, flavors_of(settings), seed)
        world.costs = Costs(settings)
        policy = peer(world) if peer else SimulatedService(world, settings)
        outcomes.append(world.run(policy, lambda part: on_progress(len(outcomes) + part)))
    return outcomes


@dataclass(frozen=True)
class Case:
    """One row of the results."""

    workload: str
    policy: str
    settings: Settings
    idle_timeout: float
    first_seed: int = 1

    def run(
        self, scenarios: Sequence[Scenario], on_progress: Callable[[float], None] = lambda _: None
    ) -> Row:
        peer = partial(PEERS[self.policy], idle_timeout=self.idle_timeout) if self.policy != OURS else None
        outcomes = list(map(asdict, simulate(self.settings, scenarios, peer, on_progress, self.first_seed)))
        row: Row = {"workload": self.workload, "policy": self.policy, "idle_timeout_s": self.idle_timeout}
        if self.policy == OURS:
            row["work_per_pilot"] = self.settings.scaling.work_per_pilot
        return row | {key: round(fmean(each[key] for each in outcomes), 2) for key in outcomes[0]}


def rows(
    cases: Sequence[Case], scenarios: Mapping[str, Sequence[Scenario]], on_progress: Callable[[float], None]
) -> Generator[Row, None, None]:
    """In order, with a process for each core. The first case runs here, and reports its progress."""
    first, *others = cases
    if not others:
        yield first.run(scenarios[first.workload], on_progress)
        return
    processes = min(len(others), os.cpu_count() or 1, MOST_PROCESSES)
    with get_context("spawn").Pool(processes, _prepare_worker) as pool:
        results = [pool.apply_async(case.run, (scenarios[case.workload],)) for case in others]
        yield first.run(scenarios[first.workload], on_progress)
        yield from (result.get() for result in results)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and ends the workers
    gc.set_threshold(100_000)  # frequent collections took up to 30% of a run with many pilots


def cases(
    workload: str, scenario: Scenario, settings: Settings, *, peers: bool, idle_limits: Sequence[float] = ()
) -> Iterator[Case]:
    """This service; then each peer at each limit, or else at its own and at that of our first flavor."""
    first = next(iter(flavors_of(settings)))
    ours = settings.policy(first.id).idle_timeout(scenario.negotiation_period)
    yield Case(workload, OURS, settings, ours)
    for peer in PEERS if peers else ():
        for limit in dict.fromkeys(idle_limits or (DEFAULT_IDLE_TIMEOUT, ours)):
            yield Case(workload, peer, settings, limit)


def curve(workload: str, scenario: Scenario, settings: Settings) -> Iterator[Case]:
    for value in CURVE:
        scaling = settings.scaling.model_copy(update={"work_per_pilot": value})
        yield from cases(workload, scenario, settings.model_copy(update={"scaling": scaling}), peers=False)
