"""The built-in workloads."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from provisioner.model import Shape
from provisioner.simulation.scenario import Asks, Fault, FaultKind, Job, JobKind, Scenario, Site

MINUTE, HOUR = 60, 3600
SPREAD = 0.5  # run times are log-normal, with this sigma

_Mix = Sequence[tuple[JobKind, float]]
_SIZES = ((1, 2048, 55), (1, 5000, 20), (2, 4096, 12), (4, 8192, 8), (8, 16384, 5))  # CPUs, MiB, percent
_MIXED = [(JobKind(f"{cpus}x{memory}", Shape(cpus, memory, 4096)), share) for cpus, memory, share in _SIZES]
_SESSIONS = [
    (JobKind("gpu", Shape(2, 8192, 8192, 1)), 80),
    (JobKind("large-gpu", Shape(4, 16384, 8192, 1)), 20),
]


def _jobs(random: Random, times: Iterable[float], mean: float, mix: _Mix = _MIXED) -> list[Job]:
    kinds, shares = zip(*mix, strict=True)
    mu = math.log(mean) - SPREAD**2 / 2
    return [Job(time, random.lognormvariate(mu, SPREAD), random.choices(kinds, shares)[0]) for time in times]


def _within(random: Random, seconds: float, jobs: int) -> list[float]:
    return [random.uniform(0, seconds) for _ in range(jobs)]


def _unmatchable(random: Random) -> Scenario:
    causes = (Asks.OTHER_ARCH, Asks.MISSING_FEATURE, Asks.EXHAUSTED_LIMIT)
    mix = [(replace(k, name=f"{k.name}-{asks}", asks=asks), share) for k, share in _MIXED for asks in causes]
    jobs = _jobs(random, _within(random, HOUR, 600), 20 * MINUTE)
    return Scenario(jobs + _jobs(random, _within(random, HOUR, 300), 20 * MINUTE, mix), lasts=6 * HOUR)


def _many_users(random: Random) -> Scenario:
    """Each submitter has jobs of one size, or of two if they are a large one."""

    def mix(submitter: str, sizes: int) -> _Mix:
        kinds = dict.fromkeys(random.choices(*zip(*_MIXED, strict=True), k=sizes))
        return [(replace(kind, name=f"{submitter}-{kind.name}", submitter=submitter), 1) for kind in kinds]

    jobs = []
    for number, count in enumerate((4000, 1500, 500)):
        jobs += _jobs(random, [number * 10 * MINUTE] * count, 20 * MINUTE, mix(f"large{number}", 2))
    for number, time in enumerate(_within(random, 4 * HOUR, 60)):
        jobs += _jobs(random, [time] * random.randint(1, 10), 20 * MINUTE, mix(f"small{number}", 1))
    return Scenario(jobs, Site(cpus=400, is_quota=True))


class Workload(NamedTuple):
    description: str
    make: Callable[[Random], Scenario]

    def scenario(self, seed: int) -> Scenario:
        return self.make(Random(f"jobs {seed}"))


WORKLOADS = {
    "burst": Workload("1,000 ten-minute jobs at once", lambda r: Scenario(_jobs(r, [0] * 1000, 10 * MINUTE))),
    "short": Workload("5,000 one-minute jobs at once", lambda r: Scenario(_jobs(r, [0] * 5000, MINUTE))),
    "long": Workload("500 four-hour jobs at once", lambda r: Scenario(_jobs(r, [0] * 500, 4 * HOUR))),
    "steady": Workload(
        "1,200 twenty-minute jobs that arrive at random over four hours",
        lambda r: Scenario(_jobs(r, _within(r, 4 * HOUR, 1200), 20 * MINUTE)),
    ),
    "waves": Workload(
        "200 fifteen-minute jobs every hour, six times",
        lambda r: Scenario(_jobs(r, [wave * HOUR for wave in range(6)] * 200, 15 * MINUTE)),
    ),
    "class": Workload(
        "100 GPU sessions of 90 minutes, opened within five minutes; a node takes five minutes to start",
        lambda r: Scenario(_jobs(r, _within(r, 5 * MINUTE, 100), 90 * MINUTE, _SESSIONS), Site(5 * MINUTE)),
    ),
    "backfill": Workload(
        "600 one-hour jobs at once on 400 spare cores; pilots are preempted after four hours on average,"
        " and the pool negotiates every ten minutes",
        lambda r: Scenario(
            _jobs(r, [0] * 600, HOUR),
            Site(cpus=400, preempted_after=4 * HOUR),
            negotiation_period=10 * MINUTE,
            negotiation_delay=10 * MINUTE,
        ),
    ),
    "unmatchable": Workload(
        "900 twenty-minute jobs within an hour; a third can never start, and stay for six hours", _unmatchable
    ),
    "broken-image": Workload(
        "500 twenty-minute jobs at once; for two hours every pilot crashes as it starts",
        lambda r: Scenario(
            _jobs(r, [0] * 500, 20 * MINUTE), faults=[Fault(FaultKind.CRASHING_IMAGE, 0, 2 * HOUR)]
        ),
    ),
    "many-users": Workload(
        "a quota of 400 cores; three submitters have 6,000 twenty-minute jobs, and 60 others up to ten each",
        _many_users,
    ),
}
