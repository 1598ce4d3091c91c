"""The real engine keeps its promises through random jobs, faults, restarts and reloads."""

import os
from collections import Counter
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from promises import FOR_EVER, CheckedService
from provisioner.config.loading import validate
from provisioner.model import Purpose, Shape
from provisioner.reasons import Reason
from provisioner.simulation.scenario import Asks, Fault, FaultKind, Job, JobKind, Scenario, Site
from provisioner.simulation.service import flavors_of
from provisioner.simulation.world import World

PLACES, SCHEDDS = ["a", "b"], ["ap1", "ap2"]
PAUSES = (Reason.PILOTS_FAILING, Reason.PILOTS_UNCLAIMED)

one_of = st.sampled_from
quotas = st.fixed_dictionaries(
    {},
    optional={
        "pilots": st.integers(1, 12),
        "cpus": st.integers(4, 40),
        "memory": one_of(["16Gi", "64Gi"]),
        "gpus": st.integers(1, 4),
        "pilots_per_group": st.integers(1, 6),
    },
)
T4, A100 = (
    {"name": n, "capability": c, "memory": m} for n, c, m in [("T4", 7.5, "16Gi"), ("A100", 8, "80Gi")]
)
FLAVORS = {
    "sized": {},
    "small": {"max": {"cpus": 2, "memory": "4Gi"}},
    "blocks": {"shapes": [{"cpus": n, "memory": f"{2 * n}Gi", "disk": "64Gi"} for n in (4, 16)]},
    "models": {"gpu": [T4, A100], "max": {"gpus": 2}},
    "any-gpu": {"gpu": "nvidia.com/gpu"},
}


def rarely(value):
    return one_of([{}, {}, {}, {}, value])


@st.composite
def backends(draw):
    flavors = {
        name: FLAVORS[name]
        | draw(rarely({"spares": {"count": 2}}))
        | draw(rarely({"paused": True}))
        | draw(rarely({"quota": draw(quotas)}))
        for name in draw(st.lists(one_of(list(FLAVORS)), min_size=1, max_size=4, unique=True))
    }
    return (
        {"type": "kubernetes", "flavors": flavors, "quota": draw(quotas)}
        | draw(rarely({"withdraw": False}))
        | draw(rarely({"min_job_wait": "3m"}))
        | draw(rarely({"pilot": {"lifetime": "10m"}}))
    )


def settings_for(tables, first_burst):
    document = {
        "service": {"poll_interval": "30s"},
        "pool": {"collectors": ["cm"]},
        "pilot": {"image": "pilot"},
        "scaling": {"first_burst": first_burst, "max_pause": "8m"},
        "backends": tables,
    }
    return validate(document, Path("test"))


sites = st.builds(
    Site, one_of([45, 200]), cpus=one_of([None, None, 4, 20]), preempted_after=one_of([None, None, 900])
)
needs = st.builds(Shape, one_of([1, 2, 7]), one_of([1024, 2048, 5000]), st.just(1024), one_of([0, 0, 1]))
minutes = one_of([0.5, 2, 6, 20])


class Operation(RuleBasedStateMachine):
    """Each rule changes something and lets time pass. `CheckedService` checks every cycle."""

    service = None

    @initialize(
        places=st.lists(st.tuples(backends(), sites), min_size=1, max_size=len(PLACES)),
        first_burst=one_of([20, 2]),
        period=one_of([60, 60, 300]),
    )
    def start(self, places, first_burst, period):
        self.tables = {name: table for name, (table, _) in zip(PLACES, places, strict=False)}
        self.names = {place: place for place in self.tables}  # what each place's backend is called now
        self.first_burst, self.numbers, self.submitted = first_burst, count(), Counter()
        # These jobs are never submitted. They only give the pool its schedds.
        jobs = [Job(0, 1, JobKind(schedd, Shape(1), schedd=schedd)) for schedd in SCHEDDS]
        site_of = {name: site for name, (_, site) in zip(PLACES, places, strict=False)}
        scenario = Scenario(jobs, Site(), site_of, period, period)
        self.world = World(scenario, flavors_of(self.config()), seed=1)
        self.world.pool.negotiate_by(self.world.clock.now)
        self.service = CheckedService(self.world, self.config())
        self.is_sound = True

    def config(self):
        return settings_for({self.names[p]: table for p, table in self.tables.items()}, self.first_burst)

    def cycle(self):
        self.is_sound = False  # so that `teardown` adds no second failure
        self.service.cycle()
        self.is_sound = True
        return self.service.latest

    def run_for(self, minutes):
        for _ in range(int(minutes * 60 / self.service.interval)):
            self.cycle()
            self.world.clock.advance(self.service.interval)

    def add_jobs(self, kind, jobs, longest):
        self.submitted[kind] += jobs
        for _ in range(jobs):
            self.world.pool.submit(next(self.numbers), Job(0, self.world.random.uniform(5, longest), kind))

    @rule(
        need=needs,
        asks=one_of([Asks.NOTHING] * 4 + list(Asks)),
        capability=one_of([0, 8.0]),
        schedd=one_of(SCHEDDS),
        submitter=one_of(["alice", "bob"]),
        jobs=one_of([12, 1, 3, 25]),
        longest=one_of([400, 30]),
        then=minutes,
    )
    def submit(self, need, asks, capability, schedd, submitter, jobs, longest, then):
        kind = JobKind(f"kind-{next(self.numbers)}", need, asks, capability * need.gpus, schedd, submitter)
        self.add_jobs(kind, jobs, longest)
        self.run_for(then)

    @rule(asks=one_of([Asks.OTHER_ARCH, Asks.MISSING_FEATURE, Asks.EXHAUSTED_LIMIT]), then=minutes)
    def submit_many_classes_that_never_run(self, asks, then):
        for _ in range(8):
            self.add_jobs(
                JobKind(f"kind-{next(self.numbers)}", Shape(1, 1024, 1024), asks, submitter="eve"), 1, 30
            )
        self.run_for(then)

    @rule(then=minutes)
    def remove_idle_jobs(self, then):
        for kind, idle in self.world.pool.idle.items():
            self.submitted[kind] -= len(idle)
        self.world.pool.idle.clear()
        self.run_for(then)

    @rule(
        fault_kind=one_of([each for each in FaultKind if each is not FaultKind.RESTART]),
        which=one_of([None, 0, 1]),
        lasts=one_of([500, 50, 1300, FOR_EVER]),
        need=needs,
        then=minutes,
    )
    def begin_a_fault(self, fault_kind, which, lasts, need, then):
        """Jobs come with it, since most faults do nothing to an empty pool."""
        places = SCHEDDS if fault_kind is FaultKind.SCHEDD_UNREAD else PLACES
        where = "" if which is None or fault_kind is FaultKind.COLLECTOR_UNREAD else places[which]
        start = self.world.clock.now - self.world.scenario.start
        end = start + (lasts if where else min(lasts, 1300))
        self.world.faults[fault_kind].append(Fault(fault_kind, start, end, where))
        self.add_jobs(JobKind(f"kind-{next(self.numbers)}", need), 6, 400)
        self.run_for(then)

    @rule(then=minutes)
    def kill_and_restart(self, then):
        """Promise 4: the new process grants only probes where the old one had a pause."""
        before = self.cycle()
        paused = {g for g, row in before.plan.groups.items() if row.why and row.why.reason in PAUSES}
        waiting = {(w.job_class.key, w.group) for w in before.plan.waiting if w.why.reason in PAUSES}
        self.service.restart()
        for pilot in (grant.pilot for grant in self.cycle().plan.grants):
            if pilot.group in paused and (pilot.job_class, pilot.group) in waiting:
                assert pilot.purpose is Purpose.PROBE, "a restart lost a pause"
        self.run_for(then)

    @rule(then=minutes)
    def lose_and_regain_the_lease(self, then):
        term, self.service.term = self.service.term, None
        self.run_for(then)
        self.service.term = term + 1

    @rule(place=one_of(PLACES), quota=quotas, then=minutes)
    def change_a_quota(self, place, quota, then):
        if place in self.tables:
            self.tables[place] = self.tables[place] | {"quota": quota}
        self.service.reload(self.config())
        self.run_for(then)

    @rule(place=one_of(PLACES), restart=st.booleans(), then=minutes)
    def rename_a_backend(self, place, restart, then):
        if place in self.tables:
            name = self.names[place] = f"{place}-{next(self.numbers)}"
            self.world.clusters[name] = self.world.clusters[place]
            self.world.flavors |= {flavor.id: flavor for flavor in flavors_of(self.config())}
        self.service.reload(self.config())
        if restart:
            self.service.restart()
        self.run_for(then)

    def teardown(self):
        """Promises 3 and 5: whatever else is broken, every job that has a way to run does."""
        if not self.service:
            return
        try:
            pool, clock = self.world.pool, self.world.clock
            servable = Counter(
                {kind: n for kind, n in self.submitted.items() if self.service.can_serve(kind)}
            )
            began = clock.now
            while self.is_sound and (left := servable - pool.completed):
                assert clock.now < max(began, pool.progressed) + 3 * 3600, f"these jobs starve: {left}"
                self.run_for(2)
        finally:
            self.service.close()


TestOperation = Operation.TestCase
TestOperation.settings = settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 40)),
    stateful_step_count=10,
    phases=[Phase.generate],  # shrinking would take many minutes, and a run is short anyway
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("fault_kind", FaultKind)
@pytest.mark.parametrize("start", [0, 50, 550])
@pytest.mark.parametrize(
    "places",
    [
        {"a": ({"pilots": 5}, Site())},
        {"a": ({"pilots": 4}, Site(cpus=2))},
        {"a": ({}, Site(cpus=0)), "b": ({}, Site())},
    ],
    ids=["a tight quota", "a small cluster", "a full cluster and a free one"],
)
def test_each_fault_at_the_worst_moments(fault_kind, start, places):
    """A random run seldom has a fault begin just as pilots are launched or queued."""
    tables = {name: {"type": "kubernetes", "quota": quota} for name, (quota, _) in places.items()}
    small, large = JobKind("small", Shape(1, 1024, 1024)), JobKind("large", Shape(4, 1024, 1024))
    jobs = [Job(0, 400, large)] * 4 + [Job(45, 400, small)] * 10
    sites = {name: site for name, (_, site) in places.items()}
    faults = [Fault(fault_kind, start, start + 700)]
    config = settings_for(tables, 20)
    world = World(Scenario(jobs, sites=sites, faults=faults), flavors_of(config), seed=1)
    service = CheckedService(world, config)
    world.can_run, world.give_up_after = service.can_serve, 3 * 3600
    world.run(service)
    assert world.pool.completed == Counter(job.kind for job in jobs if service.can_serve(job.kind))
