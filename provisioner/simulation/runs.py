"""Runs policies on workloads, and averages the seeds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from provisioner.config.loading import validate
from provisioner.config.settings import Settings
from provisioner.simulation.ours import Ours, flavors_of
from provisioner.simulation.peers import DEFAULT_IDLE_TIMEOUT, PEERS
from provisioner.simulation.scenario import Scenario
from provisioner.simulation.world import World

OURS = "ours"
CURVE = (0, 1, 2, 4, 8, 16)  # values of `scaling.work_per_pilot`

Row = dict[str, Any]


def default_settings() -> Settings:
    """Every default, on one cluster with a CPU and a GPU flavor and no quota."""
    cluster = {"type": "kubernetes", "flavors": {"cpu": {}, "gpu": {"gpu": "nvidia.com/gpu"}}}
    document = {"pool": {"collectors": ["cm"]}, "pilot": {"image": "pilot"}, "backends": {"cluster": cluster}}
    return validate(document, Path("defaults"))


@dataclass(frozen=True)
class Case:
    """One row of the results."""

    workload: str
    policy: str
    settings: Settings
    idle_timeout: float

    def run(self, scenarios: Sequence[Scenario], on_progress: Callable[[float], None]) -> Row:
        """`on_progress` is told how many of the scenarios are done, with the fraction of the present one."""
        flavors = flavors_of(self.settings)
        outcomes: list[Row] = []
        for seed, scenario in enumerate(scenarios, 1):
            world = World(scenario, flavors, seed)
            peer = PEERS.get(self.policy)
            policy = peer(world, self.idle_timeout) if peer else Ours(world, self.settings)
            outcomes.append(asdict(world.run(policy, lambda part: on_progress(len(outcomes) + part))))
        row: Row = {"workload": self.workload, "policy": self.policy, "idle_timeout_s": self.idle_timeout}
        if self.policy == OURS:
            row["work_per_pilot"] = self.settings.scaling.work_per_pilot
        return row | {key: round(fmean(each[key] for each in outcomes), 2) for key in outcomes[0]}


def cases(workload: str, scenario: Scenario, settings: Settings, *, peers: bool) -> Iterator[Case]:
    """Ours; then each peer at its own idle limit, and at that of our first flavor."""
    first = next(iter(flavors_of(settings)))
    ours = settings.policy(first.id).idle_timeout(scenario.negotiation_period)
    yield Case(workload, OURS, settings, ours)
    for peer in PEERS if peers else ():
        for limit in dict.fromkeys((DEFAULT_IDLE_TIMEOUT, ours)):
            yield Case(workload, peer, settings, limit)


def curve(workload: str, scenario: Scenario, settings: Settings) -> Iterator[Case]:
    for value in CURVE:
        scaling = settings.scaling.model_copy(update={"work_per_pilot": value})
        yield from cases(workload, scenario, settings.model_copy(update={"scaling": scaling}), peers=False)
