"""The real engine keeps its promises through random jobs, faults, restarts and reloads."""

import os
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random

import pytest

from promises import FOR_EVER, CheckedService
from provisioner.config.loading import validate
from provisioner.model import Purpose, Shape
from provisioner.simulation.scenario import Asks, Fault, FaultKind, Job, JobKind, Scenario, Site
from provisioner.simulation.service import flavors_of
from provisioner.simulation.world import World

PLACES, SCHEDDS = ["a", "b"], ["ap1", "ap2"]
FAULTS = [kind for kind in FaultKind if kind is not FaultKind.RESTART]
QUOTAS = {
    "pilots": [1, 2, 3, 5, 12],
    "cpus": [4, 9, 40],
    "memory": ["16Gi", "64Gi"],
    "gpus": [1, 2, 4],
    "pilots_per_group": [1, 2, 6],
}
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


def random_quota(random):
    keys = random.sample(list(QUOTAS), random.choice([0, 1, 1, 2])) + ["pilots"] * random.randint(0, 1)
    return {key: random.choice(QUOTAS[key]) for key in keys}


def random_backend(random):
    def rarely(**options):
        return {key: value for key, value in options.items() if random.random() < 0.15}

    flavors = {
        name: FLAVORS[name] | rarely(spares={"count": 2}, paused=True, quota=random_quota(random))
        for name in dict.fromkeys([random.choice(["sized", "blocks"]), *random.sample(list(FLAVORS), 2)])
    }
    table = {"type": "kubernetes", "flavors": flavors, "quota": random_quota(random), "start_timeout": "6m"}
    return table | rarely(withdraw=False, min_job_wait="3m", pilot={"lifetime": "10m"})


def random_site(random):
    cpus, life = random.choice([None, None, 4, 20]), random.choice([None, None, 900])
    return Site(random.choice([45, 200]), cpus=cpus, preempted_after=life)


def settings_for(tables, first_burst, image="pilot"):
    document = {
        "service": {"poll_interval": "30s"},
        "pool": {"collectors": ["cm"]},
        "pilot": {"image": image},
        "scaling": {"first_burst": first_burst, "max_pause": "8m"},
        "backends": tables,
    }
    return validate(document, Path("test"))


def paused(cycle):
    """The paused jobs. A reason alone is not enough, since stuck pilots that hold a quota give it too."""
    rows = (each for each in cycle.plan.waiting if any(each.why == pause.why for pause in cycle.plan.pauses))
    return {(each.job_class.key, each.group) for each in rows}


def newly_stuck(cycle):
    """The flavors with one or two stuck pilots, none overdue. See "After a restart" in docs/planning.md."""
    stuck = [each for each in cycle.evidence.pilots.active.values() if each.problem]
    signs = [each for each in stuck if each.overdue or each.pilot.purpose is Purpose.PROBE]
    flavors, with_sign = ({each.pilot.group.flavor_id for each in some} for some in (stuck, signs))
    return {
        flavor for flavor in flavors - with_sign if sum(e.pilot.group.flavor_id == flavor for e in stuck) < 3
    }


class Operation:
    """After each step, jobs arrive, a fault may begin, and time passes. Every cycle is checked."""

    def __init__(self, random):
        self.tables = {place: random_backend(random) for place in PLACES[: random.randint(1, 2)]}
        self.names = {place: place for place in self.tables}  # what each place's backend is called now
        self.first_burst, self.image = random.choice(["auto", 2]), "pilot"
        self.numbers, self.submitted = count(), Counter()
        # These jobs are never submitted. They only give the pool its schedds.
        jobs = [Job(0, 1, JobKind(schedd, Shape(1), schedd=schedd)) for schedd in SCHEDDS]
        sites, period = {place: random_site(random) for place in self.tables}, random.choice([60, 60, 300])
        print(f"{self.tables=}, {self.first_burst=}, {sites=}, {period=}")
        self.world = World(Scenario(jobs, Site(), sites, period, period), flavors_of(self.config()), seed=1)
        self.world.pool.negotiate_by(self.world.clock.now)
        self.service = CheckedService(self.world, self.config())

    def config(self):
        tables = {self.names[place]: table for place, table in self.tables.items()}
        return settings_for(tables, self.first_burst, self.image)

    def cycle(self):
        self.service.cycle()
        return self.service.latest

    def run_for(self, seconds):
        for _ in range(int(seconds / self.service.interval)):
            self.cycle()
            self.world.clock.advance(self.service.interval)

    def add_jobs(self, kind, jobs, longest):
        print(f"  {jobs} jobs of {kind}")
        self.submitted[kind] += jobs
        for _ in range(jobs):
            self.world.pool.submit(next(self.numbers), Job(0, self.world.random.uniform(5, longest), kind))

    def add_fault(self, random, kind):
        where = random.choice(["", *(SCHEDDS if kind is FaultKind.SCHEDD_UNREAD else self.tables)])
        where = "" if kind is FaultKind.COLLECTOR_UNREAD else where
        start = self.world.clock.now - self.world.scenario.start
        lasts = random.choice([50, 50, 300, 300, 700, 1300] + [FOR_EVER] * bool(where))
        self.world.faults[kind].append(Fault(kind, start, start + lasts, where))
        print(f"  {self.world.faults[kind][-1]}")

    def go_on(self, random):
        pick = random.choice
        if random.random() < 0.6:
            need = Shape(pick([1, 1, 2, 7]), pick([1024, 2048, 5000]), 1024, pick([0, 0, 0, 1]))
            asks, capability = pick([Asks.NOTHING] * 6 + list(Asks)), pick([0, 8.0]) * need.gpus
            name, submitter = f"kind-{next(self.numbers)}", pick(["alice", "bob"])
            kind = JobKind(name, need, asks, capability, pick(SCHEDDS), submitter)
            self.add_jobs(kind, pick([1, 3, 12, 25]), pick([30, 400]))
        if random.random() < 0.4:
            self.add_fault(random, pick(FAULTS))
        seconds = pick([30, 30, 120, 360, 720])
        print(f"  {seconds} s pass")
        self.run_for(seconds)
        if self.service.term and paused(self.service.latest) and random.random() < 0.5:
            print("  a restart during a pause")
            self.restart()

    def restart(self):
        """Promise 4: the new process grants only probes to the jobs that the old one had paused."""
        last = self.cycle()
        before = {(key, group) for key, group in paused(last) if group.flavor_id not in newly_stuck(last)}
        self.service.restart()
        new = [grant.pilot for grant in self.cycle().plan.grants]
        lost = [p for p in new if (p.job_class, p.group) in before and p.purpose is not Purpose.PROBE]
        assert not lost, "a restart lost a pause"

    def begin_a_fault(self, random):
        self.add_fault(random, random.choice(FAULTS))
        self.go_on(random)

    def submit_many_classes_that_never_run(self, random):
        asks = random.choice([Asks.OTHER_ARCH, Asks.MISSING_FEATURE, Asks.EXHAUSTED_LIMIT])
        for _ in range(5):
            kind = JobKind(f"kind-{next(self.numbers)}", Shape(1, 1024, 1024), asks, submitter="eve")
            self.add_jobs(kind, 1, 30)
        self.go_on(random)

    def remove_idle_jobs(self, random):
        for kind, idle in self.world.pool.idle.items():
            self.submitted[kind] -= len(idle)
        self.world.pool.idle.clear()
        self.go_on(random)

    def kill_and_restart(self, random):
        self.restart()
        self.go_on(random)

    def lose_and_regain_the_lease(self, random):
        term, self.service.term = self.service.term, None
        self.go_on(random)
        self.service.term = term + 1

    def change_a_quota(self, random):
        place, quota = random.choice(list(self.tables)), random_quota(random)
        print(f"  {place}: {quota}")
        self.tables[place] = self.tables[place] | {"quota": quota}
        self.service.reload(self.config())
        self.go_on(random)

    def change_the_image(self, random):
        self.image = f"pilot:{next(self.numbers)}"
        self.service.reload(self.config())
        self.go_on(random)

    def drain_some_pilots(self, random):
        for startd in list(self.world.live.values()):
            if random.random() < 0.3:
                self.world.clusters[startd.pilot.group.backend].drain(startd.pilot.name, "operator")
            elif random.random() < 0.1:
                startd.update(cordoned=True)
        self.go_on(random)

    def drain_a_backend_for_a_while(self, random):
        place = random.choice(list(self.tables))
        for drain in (True, False):
            self.tables[place] = self.tables[place] | {"drain": drain}
            self.service.reload(self.config())
            self.go_on(random)

    def lose_or_regain_the_right_to_drain(self, random):
        cluster = self.world.clusters[random.choice(list(self.tables))]
        cluster.cannot_drain = "" if cluster.cannot_drain else "no right"
        self.go_on(random)

    def rename_a_backend(self, random):
        place = random.choice(list(self.tables))
        name = self.names[place] = f"{place}-{next(self.numbers)}"
        print(f"  {place} is now {name}")
        self.world.clusters[name] = self.world.clusters[place]
        self.world.flavors |= {flavor.id: flavor for flavor in flavors_of(self.config())}
        self.service.reload(self.config())
        if random.random() < 0.5:
            self.service.restart()
        self.go_on(random)

    def finish(self):
        """Promises 3 and 5: whatever else is broken, every job that has a way to run does."""
        pool, clock = self.world.pool, self.world.clock
        servable = Counter({kind: n for kind, n in self.submitted.items() if self.service.can_serve(kind)})
        began = clock.now
        while left := servable - pool.completed:
            assert clock.now < max(began, pool.progressed) + 3 * 3600, f"these jobs starve: {left}"
            self.run_for(120)


STEPS = (
    Operation.begin_a_fault,
    Operation.submit_many_classes_that_never_run,
    Operation.remove_idle_jobs,
    Operation.kill_and_restart,
    Operation.lose_and_regain_the_lease,
    Operation.change_a_quota,
    Operation.change_the_image,
    Operation.rename_a_backend,
    Operation.drain_some_pilots,
    Operation.drain_a_backend_for_a_while,
    Operation.lose_or_regain_the_right_to_drain,
)


# Hypothesis is not used here. It takes values from the loaded modules, so a seed would not fix a run.
@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_EXAMPLES", 30))))
def test_the_promises_hold_through_random_operation(seed):
    random = Random(seed)
    operation = Operation(random)
    try:
        operation.go_on(random)
        for step in random.choices(STEPS, k=15):
            print(step.__name__)
            step(operation, random)
        operation.finish()
    finally:
        operation.service.close()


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
