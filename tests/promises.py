"""A simulated service that checks the promises of docs/architecture.md against the truth, in every cycle."""

from collections import Counter
from functools import partial

from provisioner import sizes
from provisioner.model import DrainReason, Purpose, State, Verdict
from provisioner.reasons import WORDING
from provisioner.service import second_instance
from provisioner.simulation.scenario import FaultKind
from provisioner.simulation.service import SimulatedService, flavors_of
from provisioner.simulation.world import LATE_LAUNCH, serves
from provisioner.state.faults import Fault

FOR_EVER = 10**9
BREAKS_PILOTS = {FaultKind.CRASHING_IMAGE, FaultKind.MISSING_IMAGE, FaultKind.BLACK_HOLE}


class CheckedService(SimulatedService):
    def __init__(self, world, settings):
        super().__init__(world, settings, skip_quiet_cycles=False)
        self.broken, self._collector_read_at = None, 0
        for cluster in set(world.clusters.values()):
            cluster.intercept = partial(self._check_call, cluster, cluster.intercept)

    def _start(self):
        super()._start()
        self._unanswered = []  # a killed process may exceed a quota by these, so a restart forgets them
        self._last_demand = {}  # schedd -> when it was last read, and its idle jobs then

    async def _step(self):
        now = self.world.clock.now
        unanswered = {pilot.name for pilot in self._unanswered if now - pilot.created < LATE_LAUNCH}
        cycle = await super()._step()
        self.unanswered_launches_count(cycle, unanswered)
        self.unread_is_not_empty(cycle)
        self.an_unread_collector_proves_nothing(cycle)
        self.a_fault_costs_only_its_source(cycle)
        self.each_job_has_one_reason(cycle)
        self.no_job_gets_two_pilots(cycle)
        self.every_pilot_is_counted_once(cycle)
        self.pilots_are_asked_to_leave_only_for_cause(cycle)
        return cycle

    def _check_call(self, cluster, fail_by_scenario, method, argument):
        """The launcher would take a failed assertion for the backend's error, so it is kept for later."""
        try:
            assert method != "evict"
            if method in ("launch", "remove", "drain"):
                assert not self.world.has_fault(FaultKind.BACKEND_UNREAD, cluster.name)
                assert self.term
            if method in ("launch", "remove"):
                (self.quotas_hold if method == "launch" else self.running_pilots_stay)(cluster, argument)
        except Exception as error:
            self.broken = error
        fail_by_scenario(method, argument)

    def cycle(self):
        super().cycle()
        if self.broken:
            raise self.broken

    def running_pilots_stay(self, cluster, pilot):
        """Promise 1."""
        real, now = cluster.stored[pilot.name].pilot, self.world.clock.now
        if real.ending:
            return
        assert real.started is None
        backend = self.settings.backends[pilot.group.backend]
        if not (real.stuck and now - real.placed > backend.start_timeout):
            assert backend.withdraw

    def pilots_are_asked_to_leave_only_for_cause(self, cycle):
        """Promises 1 and 3."""
        world = self.world
        unread = world.has_fault(FaultKind.COLLECTOR_UNREAD) or any(
            world.has_fault(FaultKind.SCHEDD_UNREAD, schedd)
            for schedd in {job.kind.schedd for job in world.scenario.jobs}
        )
        for pilot, reason in cycle.plan.drains:
            policy = self.settings.policy(pilot.group.flavor_id)
            assert {
                DrainReason.SETTING: policy.drain,
                DrainReason.CORDONED: pilot.cordoned,
                DrainReason.OUTDATED: pilot.revision != policy.revision and not unread,
                DrainReason.UNNEEDED: not (unread or world.live[pilot.name].running),
                DrainReason.FAIR_SHARE: not unread and self.another_waits_for_quota(cycle, pilot),
            }[reason]
            for job_class, _, _, why in cycle.plan.waiting if reason is DrainReason.UNNEEDED else ():
                fit = job_class.fits[pilot.group.flavor_id]
                if fit.verdict is Verdict.YES and is_for(pilot, job_class) and not fit.refused_by:
                    assert why.reason in ("pilot_ready", "trial"), "a waiting job needs this pilot"

    def another_waits_for_quota(self, cycle, pilot):
        """Whether a submitter who has no job on the pilot needs its quota."""
        place = self.world.clusters[pilot.group.backend]
        live = self.world.live.get(pilot.name)
        holders = {entry.job.kind.submitter for entry in live.running} if live else set()
        # The reason that is shown is that of the job's first flavor, which may be elsewhere.
        return any(
            fit.shape and self.world.clusters[flavor.backend] is place
            for job_class, *_ in cycle.plan.waiting
            if job_class.submitter not in holders and job_class.key in cycle.plan.refused
            for flavor, fit in job_class.fits.items()
        )

    def quotas_hold(self, cluster, launch):
        """Promise 2: for all pilots in the place, whatever their backend was called."""
        world, new = self.world, launch.pilot
        self._unanswered = [each for each in self._unanswered if world.clock.now - each.created < LATE_LAUNCH]
        possible = [startd.pilot for startd in world.live.values()]
        possible += [each for each in self._unanswered if each.name not in cluster.stored]
        here = [each for each in (*possible, new) if world.clusters[each.group.backend] is cluster]
        policy = self.settings.policy(new.group.flavor_id)
        assert not policy.paused
        assert not excess(policy.backend.quota, here, new)
        assert not excess(policy.flavor.quota, [p for p in here if p.group.flavor == new.group.flavor], new)
        refused = world.has_fault(FaultKind.REFUSALS, cluster.name)
        if world.has_fault(FaultKind.LOST_REPLIES, cluster.name) and not refused:
            self._unanswered.append(new)

    def unanswered_launches_count(self, cycle, unanswered):
        """Promise 2: as long as they may still make a pilot, and not for ever."""
        snapshot = cycle.snapshot
        stored = {name for cluster in self.world.clusters.values() for name in cluster.stored}
        assert unanswered <= cycle.evidence.pilots.active.keys() | stored
        for pilot in snapshot.launching:
            assert pilot.group.backend in snapshot.unread or snapshot.now - pilot.created < 120

    def unread_is_not_empty(self, cycle):
        """Promise 3, for schedds. `_check_call` has it for backends."""
        snapshot, world = cycle.snapshot, self.world
        known = {queue.schedd: sum(each.count for each in queue.classes) for queue in snapshot.queues}
        for schedd in {job.kind.schedd for job in world.scenario.jobs}:
            if not world.has_fault(FaultKind.SCHEDD_UNREAD, schedd):
                self._last_demand[schedd] = snapshot.now, known[schedd]
            elif schedd in self._last_demand and snapshot.now - self._last_demand[schedd][0] < 600:
                assert known[schedd] == self._last_demand[schedd][1]
        if not snapshot.complete:
            assert "surplus" not in {reason for _, reason in cycle.plan.removals}
            return
        active = cycle.evidence.pilots.active
        surplus = [active[name].pilot for name in cycle.plan.surplus]
        if all(queue.ok or not queue.classes for queue in snapshot.queues):
            # Where pilots find no room, they may give their place to another group or submitter.
            queued = (each.pilot for each in active.values() if each.state is State.QUEUED)
            full = {p.group for p in queued if snapshot.now - p.created > self.settings.scaling.spill_after}
            surplus = [pilot for pilot in surplus if pilot.group not in full]
            if cycle.plan.is_contested:
                surplus = [pilot for pilot in surplus if not self.another_waits_for_quota(cycle, pilot)]
        surplus = [pilot for pilot in surplus if cycle.evidence.pilots.is_current(pilot) and not pilot.drain]
        surplus = [pilot for pilot in surplus if not self.settings.policy(pilot.group.flavor_id).drain]
        for job_class in (each for queue in snapshot.queues for each in queue.classes):
            for pilot in surplus:
                fit = job_class.fits[pilot.group.flavor_id]
                if fit.verdict is Verdict.YES and is_for(pilot, job_class):
                    room = sum(each.pilot.group.shape.copies_of(fit.need) for each in active.values())
                    assert room > job_class.count, "a pilot that a waiting job needs is surplus"
        for pilot, reason in cycle.plan.removals:
            if reason == "surplus":
                assert cycle.plan.surplus[pilot.name] >= self.settings.scaling.withdraw_after

    def an_unread_collector_proves_nothing(self, cycle):
        """Promise 3, for the collector. While it is unread, one new pilot at a time tests the pool."""
        snapshot, pilots = cycle.snapshot, cycle.evidence.pilots
        if snapshot.pool.ok:
            self._collector_read_at = snapshot.now
        elif cycle.plan.grants:
            probes = [
                each
                for each in pilots.active.values()
                if each.pilot.created > self._collector_read_at
                and pilots.is_current(each.pilot)
                and not (each.problem or each.pilot.drain)
            ]
            assert len(probes) + len(cycle.plan.grants) == 1
        if not BREAKS_PILOTS & self.world.faults.keys():
            failures = cycle.evidence.failures.by_pilot.values()
            assert not [each for each in failures if each.fault is Fault.BROKEN]

    def a_fault_costs_only_its_source(self, cycle):
        """Promise 5. That the sound ones' jobs also run is checked at the end of a run."""
        world = self.world
        names = self.settings.backends
        down = {
            name for name in names if world.has_fault(FaultKind.BACKEND_UNREAD, world.clusters[name].name)
        }
        assert cycle.snapshot.unread == down
        read = {each.key: each.count for queue in cycle.snapshot.queues if queue.ok for each in queue.classes}
        for kind, idle in world.pool.idle.items():
            assert world.has_fault(FaultKind.SCHEDD_UNREAD, kind.schedd) or read[kind.name] == len(idle)

    def each_job_has_one_reason(self, cycle):
        """Promise 6."""
        explained = Counter()
        for waiting in cycle.plan.waiting:
            assert waiting.jobs > 0
            assert waiting.why.reason in WORDING
            explained[waiting.job_class.key] += waiting.jobs
        assert explained == {
            each.key: each.count for queue in cycle.snapshot.queues for each in queue.classes
        }
        granted = Counter(grant.pilot.group for grant in cycle.plan.grants)
        for group, row in cycle.plan.groups.items():
            assert row.granted == granted[group] <= row.wanted
            assert (row.why is None) == (row.granted == row.wanted)

    def no_job_gets_two_pilots(self, cycle):
        snapshot, pilots = cycle.snapshot, cycle.evidence.pilots
        classes = {each.key: each for queue in snapshot.queues if queue.ok for each in queue.classes}
        new = [grant.pilot for grant in cycle.plan.grants if grant.pilot.job_class]
        coming = [
            each.pilot
            for each in pilots.active.values()
            if each.state in (State.QUEUED, State.STARTING)
            and pilots.is_current(each.pilot)
            and not (each.problem or each.pilot.drain or each.pilot.group.backend in snapshot.unread)
            and snapshot.now - each.pilot.created < self.settings.scaling.spill_after
        ]
        for key in {pilot.job_class for pilot in new if pilot.purpose is Purpose.DEMAND}:
            theirs = [pilot for pilot in coming + new if is_for(pilot, classes[key])]
            jobs = sum(each.count for each in classes.values() if any(could_use(each, p) for p in theirs))
            assert len(theirs) <= jobs

    def every_pilot_is_counted_once(self, cycle):
        observations = cycle.snapshot.backends.values()
        names = [pilot.name for each in observations for pilot in each.pilots]
        names += [pilot.name for pilot in cycle.snapshot.launching]
        assert len(names) == len(set(names))
        assert not any(second_instance.WARNING in each.warnings for each in observations)

    def can_serve(self, kind):
        """Whether the settings, and the faults that never end, leave a way to run such a job."""
        world = self.world
        faults = (fault for some in world.faults.values() for fault in some)
        lost = {f.where for f in faults if f.end >= FOR_EVER and f.kind is not FaultKind.BLACK_HOLE}
        flavors = (f for f in flavors_of(self.settings) if world.clusters[f.backend].name not in lost)
        has_room = any(serves(flavor, kind) and self._has_room(flavor, kind) for flavor in flavors)
        return kind.matchable and kind.schedd not in lost and has_room

    def _has_room(self, flavor, kind):
        policy = self.settings.policy(flavor.id)
        fixed = [shape for shape in flavor.shapes if shape.holds(kind.need)]
        shape = min(fixed) if fixed else sizes.round_up(kind.need, flavor.max)
        capacity = self.world.clusters[flavor.backend].site.cpus
        quotas = [policy.backend.quota, policy.flavor.quota]
        # Spares keep what they hold, and so do queued pilots that may not be withdrawn.
        limited = any(quota.model_fields_set for quota in quotas)
        spares = any(each.spares for each in policy.backend.flavors.values())
        crowded = (spares and (capacity or limited)) or (capacity and limited and not policy.backend.withdraw)
        most_cpus = min(99 if capacity is None else capacity, *(quota.cpus or 99 for quota in quotas))
        fits = shape.cpus <= most_cpus and all(shape.memory_mib <= (q.memory or 10**9) for q in quotas)
        return fits and not (policy.paused or crowded)


def excess(quota, pilots, new):
    """The limits that the new pilot adds to and that are exceeded. A reload may have lowered others."""
    used = {
        "pilots": len(pilots),
        "cpus": sum(pilot.group.shape.cpus for pilot in pilots),
        "memory": sum(pilot.group.shape.memory_mib for pilot in pilots),
        "gpus": sum(pilot.group.shape.gpus for pilot in pilots) if new.group.shape.gpus else 0,
        "pilots_per_group": sum(pilot.group[1:] == new.group[1:] for pilot in pilots),
    }
    return {key: n for key, n in used.items() if getattr(quota, key) is not None and n > getattr(quota, key)}


def is_for(pilot, job_class):
    fit = job_class.fits[pilot.group.flavor_id]
    return fit.verdict is not Verdict.NO and (fit.shape, fit.gpu_models) == (
        pilot.group.shape,
        pilot.gpu_models,
    )


def could_use(job_class, pilot):
    fit = job_class.fits[pilot.group.flavor_id]
    return bool(fit.shape) and pilot.group.shape.holds(fit.need)
