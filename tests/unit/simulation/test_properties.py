"""The planner's promises, over random settings, queues, faults and restarts in the simulated world."""

import os
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from provisioner import sizes
from provisioner.config.loading import validate
from provisioner.model import Purpose, Shape, State, Verdict
from provisioner.reasons import WORDING
from provisioner.simulation.ours import Ours, flavors_of
from provisioner.simulation.scenario import Asks, Fault, Job, Kind, Scenario, Site, Trouble
from provisioner.simulation.world import World, serves
from provisioner.state.failures import Fault as Fault_

FOR_EVER = 10**9
BREAKS_PILOTS = {Trouble.CRASHING_IMAGE, Trouble.MISSING_IMAGE, Trouble.BLACK_HOLE}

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


@st.composite
def worlds(draw):
    names = ["a", "b", "c"][: draw(st.integers(1, 3))]
    config = settings_for({name: draw(backends()) for name in names}, draw(one_of([20, 2])))
    random, jobs = Random(draw(st.integers(0, 9))), []
    for number in range(draw(st.integers(1, 5))):
        cpus, memory, gpus = (
            draw(one_of([1, 2, 7])),
            draw(one_of([1024, 2048, 5000])),
            draw(one_of([0, 0, 1])),
        )
        capability = draw(one_of([0, 8.0])) * gpus
        asks, schedd = draw(one_of([Asks.NOTHING] * 3 + list(Asks))), draw(one_of(["ap1", "ap2"]))
        kind = Kind(f"kind-{number}", Shape(cpus, memory, 1024, gpus), asks, capability, schedd)
        first, spread, longest = draw(one_of([0, 500])), draw(one_of([0, 900])), draw(one_of([400, 30]))
        count = draw(one_of([12, 1, 3, 25]))
        jobs += [
            Job(first + random.uniform(0, spread), random.uniform(5, longest), kind) for _ in range(count)
        ]
    faults = []
    for trouble in draw(st.lists(one_of(Trouble), max_size=4)):
        places = {Trouble.SCHEDD_UNREAD: ["ap1", "ap2"], Trouble.COLLECTOR_UNREAD: [], Trouble.RESTART: []}
        start, where = draw(one_of([60, 0, 250, 700])), draw(one_of(["", *places.get(trouble, names)]))
        lasts = draw(one_of([500, 50, 1300] + [FOR_EVER] * bool(where)))
        faults.append(Fault(trouble, start, start + lasts, where))
    sites = st.builds(
        Site, one_of([45, 200]), cpus=one_of([None, None, 4, 20]), preempted_after=one_of([None, None, 900])
    )
    period = draw(one_of([60, 60, 300]))
    scenario = Scenario(jobs, Site(), {name: draw(sites) for name in names}, period, period, faults, 1500)
    return config, scenario


def excess(quota, pilots):
    used = {
        "pilots": len(pilots),
        "cpus": sum(pilot.group.shape.cpus for pilot in pilots),
        "memory": sum(pilot.group.shape.memory_mib for pilot in pilots),
        "gpus": sum(pilot.group.shape.gpus for pilot in pilots),
        "pilots_per_group": max(Counter(pilot.group for pilot in pilots).values(), default=0),
    }
    return {key: n for key, n in used.items() if getattr(quota, key) is not None and n > getattr(quota, key)}


class Limited(World):
    """Waits only for the jobs that the settings and the lasting faults leave a way to serve."""

    give_up_after = 3 * 3600

    def __init__(self, config, scenario):
        super().__init__(scenario, flavors_of(config), seed=1)
        self.config = config
        lasting = (f for f in scenario.faults if f.end >= FOR_EVER and f.trouble is not Trouble.BLACK_HOLE)
        self.lost = {fault.where for fault in lasting}

    def can_run(self, kind):
        flavors = (flavor for flavor in self.flavors.values() if serves(flavor, kind))
        return (
            kind.matchable and kind.schedd not in self.lost and any(self._has_room(f, kind) for f in flavors)
        )

    def _has_room(self, flavor, kind):
        policy = self.config.policy(flavor.id)
        fixed = [shape for shape in flavor.shapes if shape.holds(kind.need)]
        shape = min(fixed) if fixed else sizes.round_up(kind.need, flavor.max)
        capacity = self.scenario.sites[flavor.backend].cpus
        limits = [policy.backend.quota, policy.flavor.quota]
        # Spares keep what they hold, and so do queued pilots that may not be withdrawn.
        limited = any(quota.model_fields_set for quota in limits)
        spares = any(each.spares for each in policy.backend.flavors.values())
        crowded = (spares and (capacity or limited)) or (capacity and limited and not policy.backend.withdraw)
        fits = shape.cpus <= min(
            99 if capacity is None else capacity, *(quota.cpus or 99 for quota in limits)
        )
        fits &= all(shape.memory_mib <= (quota.memory or 10**9) for quota in limits)
        return fits and not (policy.paused or crowded or flavor.backend in self.lost)


class Watched(Ours):
    """Holds every plan against what is really so."""

    def __init__(self, world, config):
        self.forgotten = set()
        super().__init__(world, config)

    def cycle(self):
        if self.world.suffers(Trouble.RESTART):
            self.forgotten |= {pilot.name for pilot in self._sent.values()} - self.world.live.keys()
        super().cycle()

    def act(self, snapshot):
        self.running_pilots_are_left_alone(snapshot)
        self.unread_is_not_empty(snapshot)
        self.each_job_has_one_reason(snapshot)
        self.no_job_gets_two_pilots(snapshot)
        super().act(snapshot)

    def launch(self, pilot, *arguments):
        super().launch(pilot, *arguments)
        # A killed service may overshoot by its calls in flight.
        live = [worker.pilot for name, worker in self.world.live.items() if name not in self.forgotten]
        policy, group = self.settings.policy(pilot.group.flavor_id), pilot.group
        assert not excess(policy.backend.quota, [p for p in live if p.group.backend == group.backend])
        assert not excess(policy.flavor.quota, [p for p in live if p.group.flavor_id == group.flavor_id])
        assert not policy.paused

    def running_pilots_are_left_alone(self, snapshot):
        for pilot, reason in self.plan.removals:
            backend = self.settings.backends[pilot.group.backend]
            real = self.world.backends[pilot.group.backend].listed[pilot.name].pilot
            if real.ending:
                continue
            assert real.started is None
            if reason == "stuck":
                assert snapshot.now - real.placed > backend.start_timeout
            else:
                assert backend.withdraw
                assert snapshot.now - real.created >= self.settings.scaling.withdraw_after * self.interval

    def unread_is_not_empty(self, snapshot):
        touched = [grant.pilot for grant in self.plan.grants] + [each.pilot for each in self.plan.removals]
        assert not {pilot.group.backend for pilot in touched} & snapshot.unread
        live = self.evidence.pilots.active
        surplus = [live[name].pilot for name in self.plan.surplus]
        if all(queue.ok or not queue.classes for queue in snapshot.queues):
            # Those that find no room may give their quota to another group.
            surplus = [p for p in surplus if snapshot.now - p.created <= self.settings.scaling.spill_after]
        for job_class in (each for queue in snapshot.queues for each in queue.classes):
            for pilot in surplus:
                fit = job_class.fits[pilot.group.flavor_id]
                if fit.verdict is Verdict.YES and is_for(pilot, job_class):
                    room = sum(each.pilot.group.shape.copies_of(fit.need) for each in live.values())
                    assert room > job_class.count, "a pilot that a waiting job needs is surplus"
        assert snapshot.complete or not self.plan.surplus
        if not BREAKS_PILOTS & {fault.trouble for fault in self.world.scenario.faults}:
            assert not [
                strike for strike in self.evidence.failures.by_pilot.values() if strike.fault is Fault_.BROKEN
            ]

    def each_job_has_one_reason(self, snapshot):
        explained = Counter()
        for waiting in self.plan.waiting:
            assert waiting.jobs > 0
            assert waiting.why.reason in WORDING
            explained[waiting.job_class.key] += waiting.jobs
        assert explained == {each.key: each.count for queue in snapshot.queues for each in queue.classes}
        granted = Counter(grant.pilot.group for grant in self.plan.grants)
        for group, row in self.plan.groups.items():
            assert row.granted == granted[group] <= row.wanted
            assert (row.why is None) == (row.granted == row.wanted)

    def no_job_gets_two_pilots(self, snapshot):
        classes = {each.key: each for queue in snapshot.queues if queue.ok for each in queue.classes}
        new = [grant.pilot for grant in self.plan.grants if grant.pilot.job_class]
        coming = [
            live.pilot
            for live in self.evidence.pilots.active.values()
            if live.state in (State.QUEUED, State.STARTING)
            and not (live.problem or live.pilot.group.backend in snapshot.unread)
            and snapshot.now - live.pilot.created < self.settings.scaling.spill_after
        ]
        for key in {pilot.job_class for pilot in new if pilot.purpose is Purpose.DEMAND}:
            theirs = [pilot for pilot in coming + new if is_for(pilot, classes[key])]
            jobs = sum(each.count for each in classes.values() if any(could_use(each, p) for p in theirs))
            assert len(theirs) <= jobs


def is_for(pilot, job_class):
    fit = job_class.fits[pilot.group.flavor_id]
    return fit.verdict is not Verdict.NO and (fit.shape, fit.gpu_models) == (
        pilot.group.shape,
        pilot.gpu_models,
    )


def could_use(job_class, pilot):
    fit = job_class.fits[pilot.group.flavor_id]
    return bool(fit.shape) and pilot.group.shape.holds(fit.need)


def check(config, scenario):
    world = Limited(config, scenario)
    world.run(Watched(world, config))
    left = Counter(job.kind for job in scenario.jobs) - world.pool.completed
    assert not {kind.name: count for kind, count in left.items() if world.can_run(kind)}, "these starved"


@settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 40)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(worlds())
def test_the_promises_hold_and_every_job_that_can_run_does(world):
    check(*world)


@pytest.mark.parametrize("trouble", Trouble)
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
def test_each_fault_where_it_hurts_most(trouble, start, places):
    """Random worlds seldom have a fault strike just as pilots are launched or queued."""
    tables = {name: {"type": "kubernetes", "quota": quota} for name, (quota, _) in places.items()}
    small, large = Kind("small", Shape(1, 1024, 1024)), Kind("large", Shape(4, 1024, 1024))
    jobs = [Job(0, 400, large)] * 4 + [Job(45, 400, small)] * 10
    sites = {name: site for name, (_, site) in places.items()}
    faults = [Fault(trouble, start, start + 700)]
    check(settings_for(tables, 20), Scenario(jobs, sites=sites, faults=faults))
