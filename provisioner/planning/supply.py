"""Subtracts supply from demand: the pilots on their way, and the free resources of running ones."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from provisioner.model import (
    Fit,
    FlavorId,
    Group,
    MadeFor,
    Purpose,
    Shape,
    Slot,
    State,
    Subgroup,
    Verdict,
)
from provisioner.planning.demand import Demand, Jobs
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.state.pilots import ActivePilot

CLAIM_TO_START = 2  # seconds for which a job may still show as idle after its slot shows the claim
SLOW_CLAIM_TO_START = 15  # the same, if the slot shows that a job has not started yet
MAX_CLOCK_SKEW = 60  # a claim that is dated further in the future is ignored


class Coverage(NamedTuple):
    demands: Sequence[Demand]  # in the order given, less the jobs that have a pilot
    used: frozenset[str]  # the pilots that a job or a spare needs
    jobs: Mapping[Subgroup, int]  # that have a pilot
    spares: Mapping[Subgroup, Sequence[str]]  # those that exist, by name


class _Stage(IntEnum):
    READY = auto()
    PLACED = auto()
    QUEUED = auto()
    SLOW = auto()


class _Kind(NamedTuple):
    """What decides whether a job can use free resources, apart from their size."""

    group: Group
    stage: _Stage
    ad: str
    gpu_models: tuple[str, ...]
    reserved: bool  # the pilot takes only jobs of its own shape
    trial: bool
    made_for: MadeFor


class _FreeResources(NamedTuple):
    owner: ActivePilot
    size: Shape
    # Set for a new claim, whose job still shows as idle on a schedd that was read before this time.
    job_started: float | None = None


_OfFlavor = dict[MadeFor, dict[_Kind, deque[_FreeResources]]]


class _Best(NamedTuple):
    """The most that any of some free resources offers."""

    sizes: Sequence[Shape]  # each of them is held by one of these
    dies: float
    job_started: float


def subtract(
    situation: Situation, batches: Sequence[Sequence[Demand]], spares: Mapping[Subgroup, int]
) -> Coverage:
    """Earlier batches choose first, and so do the earlier demands of a batch. Spares choose last."""
    if not (any(batches) or spares):
        return Coverage([], frozenset(), {}, {})
    supply = _Supply(situation)
    demands = [demand for batch in batches for demand in supply.cover(batch)]
    kept = {alike: supply.keep_spares(*alike, count) for alike, count in spares.items()}
    jobs = dict(supply.jobs)
    # Jobs that their schedd will start later get no new pilot, but an idle one stays for them.
    supply.assign([each._replace(left=each.later) for each in demands if each.later], _Stage.READY)
    # A job that was counted against a new claim may still be waiting. The next reading will show it.
    unsure = (each.pilot.name for group in supply.unsure for each in situation.pilots_of(group) if each.slot)
    return Coverage(demands, frozenset((*supply.used, *unsure)), jobs, kept)


class _Supply:
    """Counts down the free resources, during one call of `subtract`."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._free: dict[_Stage, dict[FlavorId, _OfFlavor]] = defaultdict(dict)
        self._best: dict[_Kind, _Best] = {}  # known after a search that found nothing
        self.used: set[str] = set()
        self.unsure: set[Group] = set()  # in which jobs were counted against new claims
        self.jobs: Counter[Subgroup] = Counter()
        for kind, free in _free_resources(situation):
            of_flavor = self._free[kind.stage].setdefault(kind.group.flavor_id, {})
            of_flavor.setdefault(kind.made_for, {}).setdefault(kind, deque()).extend(free)

    def cover(self, batch: Sequence[Demand]) -> list[Demand]:
        not_ready = self.assign(batch, _Stage.READY)
        self._keep_unclaimed(not_ready)
        unplaced = self.assign(not_ready, _Stage.PLACED)
        demands = self.assign(unplaced, _Stage.QUEUED)
        return [self._with_slow(*pair) for pair in zip(unplaced, demands, strict=True)]

    def _keep_unclaimed(self, demands: Sequence[Demand]) -> None:
        """A pilot that its own jobs cannot use stays until its idle limit, which then causes a pause.

        If it were asked to leave, it would be replaced at once, and perhaps for ever. A pilot that has come
        too early for its deferred job stays too.
        """
        waiting = {each.job_class.key for each in demands if each.left or each.is_deferred}
        for each in self._situation.evidence.pilots.active.values() if waiting else ():
            if each.slot and not each.claimed and each.pilot.job_class in waiting:
                self.used.add(each.pilot.name)

    def assign(self, batch: Sequence[Demand], stage: _Stage) -> list[Demand]:
        """Each demand first takes the pilots of its own shape, and only then larger ones."""
        demands, available = list(batch), self._free[stage]
        covered = Why(Reason.PILOT_READY if stage is _Stage.READY else Reason.PILOT_ON_ITS_WAY)
        for own_shape in (True, False):
            for index, demand in enumerate(demands):
                for flavor in filter(available.__contains__, demand.flavors if available else ()):
                    fit = demand.fit(flavor)
                    why = covered if fit.verdict is Verdict.YES else Why(Reason.TRIAL, fit.detail)
                    for owner, jobs in self._take(demand, flavor, demand.left, stage, own_shape=own_shape):
                        demands[index] = demand = demand.with_assigned(jobs, owner.pilot.group, why)
                        self.jobs[Subgroup(owner.pilot.group, fit.made_for)] += jobs
        return demands

    def _with_slow(self, unplaced: Demand, demand: Demand) -> Demand:
        """Jobs with a slow pilot may ask the next flavor. The pilot stays, as it may still start first."""
        available, slow = self._free[_Stage.SLOW], {}
        for flavor in filter(available.__contains__, demand.flavors if available else ()):
            queued = demand.assigned[len(unplaced.assigned) :]
            left = unplaced.left - sum(
                jobs.number for jobs in queued if jobs.group and jobs.group[:2] == flavor
            )
            if taken := list(self._take(demand, flavor, left, _Stage.SLOW, own_shape=False)):
                pilot = taken[0][0].pilot
                why = Why(Reason.PILOT_QUEUED, pilot.detail)
                slow[flavor] = Jobs(sum(jobs for _, jobs in taken), pilot.group, why)
        return demand._replace(slow=slow) if slow else demand

    def _take(
        self, demand: Demand, flavor: FlavorId, jobs: int, stage: _Stage, *, own_shape: bool
    ) -> Iterator[tuple[ActivePilot, int]]:
        """For each kind of pilot that takes some of the jobs: the first such pilot, and how many in all."""
        fit, of_flavor = demand.fit(flavor), self._free[stage][flavor]
        if not (kinds := of_flavor.get(fit.made_for)):
            return
        for kind in list(kinds) if jobs else ():
            if not (_serves(kind, fit, own_shape=own_shape) and self._may_fit(kind, demand, fit)):
                continue
            if taken := self._take_of_kind(kind, kinds[kind], demand, fit, jobs):
                yield taken
                jobs -= taken[1]
            if not kinds[kind]:
                del kinds[kind]
            if not jobs:
                break
        if not kinds:
            del of_flavor[fit.made_for]
        if not of_flavor:
            del self._free[stage][flavor]

    def _may_fit(self, kind: _Kind, demand: Demand, fit: Fit) -> bool:
        """Without this test, each of many classes would search all of many pilots in vain."""
        if not (fit.need and (best := self._best.get(kind))):
            return True
        in_time = best.dies - self._situation.now >= fit.duration or demand.read_at < best.job_started
        return in_time and any(size.holds(fit.need) for size in best.sizes)

    def _take_of_kind(
        self, kind: _Kind, resources: deque[_FreeResources], demand: Demand, fit: Fit, jobs: int
    ) -> tuple[ActivePilot, int] | None:
        need, first, left, kept = fit.need, None, jobs, []
        assert need
        while resources and left:
            free = resources.popleft()
            usable = free.size.holds(need) and not _is_avoided(free.owner, fit)
            if usable and _is_in_time(self._situation, free, demand, fit):
                taken = min(left, free.size.copies_of(need))
                first, left = first or free.owner, left - taken
                self.used.add(free.owner.pilot.name)
                if free.job_started:
                    self.unsure.add(kind.group)
                free = free._replace(size=free.size.minus(need, taken))
            if free.size.cpus:
                kept.append(free)
        resources.extendleft(reversed(kept))
        if left and kept:
            self._best[kind] = _best_of(kept)
        return (first, jobs - left) if first else None

    def keep_spares(self, group: Group, made_for: MadeFor, count: int) -> list[str]:
        """Sets unused pilots aside as spares, the idle ones first."""
        unused = {
            free.owner.pilot.name: (kind.stage, not _is_new_spare(free.owner), free.owner.pilot.created)
            for by_flavor in self._free.values()
            for kind, resources in by_flavor.get(group.flavor_id, {}).get(made_for, {}).items()
            if kind.group == group
            for free in resources
            if free.owner.state is not State.BUSY and free.owner.pilot.name not in self.used
        }
        spares = sorted(unused, key=unused.__getitem__)[:count]
        self.used.update(spares)
        return spares


def _is_new_spare(each: ActivePilot) -> bool:
    """Only such a pilot waits longer than its idle limit."""
    return each.pilot.purpose is Purpose.SPARE and not each.claimed


def _best_of(resources: Sequence[_FreeResources]) -> _Best:
    sizes: list[Shape] = []
    for size in sorted({free.size for free in resources}, reverse=True):
        if not any(larger.holds(size) for larger in sizes):
            sizes.append(size)
    dies = (
        free.owner.slot.dies if free.owner.slot else math.inf for free in resources if not free.job_started
    )
    return _Best(sizes, max(dies, default=0), max(free.job_started or 0 for free in resources))


def _free_resources(situation: Situation) -> Iterator[tuple[_Kind, list[_FreeResources]]]:
    now = situation.now
    oldest_reading = min((queue.read_at for queue in situation.snapshot.queues if queue.ok), default=now)
    for group, members in situation.evidence.pilots.by_group.items():
        if not (flavor := situation.flavors.get(group.flavor_id)):
            continue
        for each in members:
            pilot, slot = each.pilot, each.slot
            if slot and not slot.free.cpus and slot.newest_claim < oldest_reading - SLOW_CLAIM_TO_START:
                continue  # most pilots, in most cycles
            if slot and not (pilot.terminating or each.is_draining):
                stage, free = _Stage.READY, _free_in_slot(each, slot, now, oldest_reading)
            elif pilot.name in situation.on_their_way:
                stage = _Stage.QUEUED if each.state is State.QUEUED else _Stage.PLACED
                stage, free = (
                    _Stage.SLOW if situation.is_slow(each) else stage,
                    [_FreeResources(each, group.shape)],
                )
            else:
                continue
            if free:
                reserved = not flavor.shapes and now < situation.reserved_until(each)
                trial, ad = pilot.purpose is Purpose.TRIAL, slot.ad.id if slot else ""
                yield _Kind(group, stage, ad, pilot.gpu_models, reserved, trial, pilot.made_for), free


def _free_in_slot(owner: ActivePilot, slot: Slot, now: float, oldest_reading: float) -> list[_FreeResources]:
    found = []
    if slot.free.cpus and slot.free.memory_mib and now < slot.retires:
        found.append(_FreeResources(owner, slot.free))
    unstarted = slot.running - slot.jobs_started
    for index, (at, size) in enumerate(sorted(slot.claims, reverse=True)):
        started = at + (SLOW_CLAIM_TO_START if index < unstarted else CLAIM_TO_START)
        if oldest_reading < started and at < now + MAX_CLOCK_SKEW:
            found.append(_FreeResources(owner, size, started))
    return found


def _serves(kind: _Kind, fit: Fit, *, own_shape: bool) -> bool:
    if kind.group.shape != fit.shape and (own_shape or kind.reserved or fit.exact):
        return False
    if kind.ad:
        # A new pilot's ad may not have been fitted yet. That is no reason to start another pilot.
        return not fit.learned and kind.ad not in fit.refused_by
    if fit.learned and not kind.trial:
        return False
    if kind.stage is _Stage.SLOW:  # it may wait for scarcer GPUs than others that the job accepts
        return kind.gpu_models == fit.gpu_models
    return not fit.gpu_models or (bool(kind.gpu_models) and set(kind.gpu_models) <= set(fit.gpu_models))


def _is_avoided(each: ActivePilot, fit: Fit) -> bool:
    return each.slot is not None and not fit.avoids.isdisjoint(each.slot.names)


def _is_in_time(situation: Situation, free: _FreeResources, demand: Demand, fit: Fit) -> bool:
    if demand.early and not _will_wait(situation, free.owner, demand.job_class.key, demand.early.opens):
        return False
    if free.job_started is not None:
        return demand.read_at < free.job_started
    return not free.owner.slot or free.owner.slot.dies - situation.now >= fit.duration


def _will_wait(situation: Situation, each: ActivePilot, job_class: str, opens: float) -> bool:
    """Whether a pilot will still take jobs when the deferred ones of a class can be matched."""
    pilot, slot, needed_until = each.pilot, each.slot, opens + situation.snapshot.pool.period
    if pilot.job_class == job_class and not each.claimed:
        return True  # it was told to wait
    if slot and slot.retires < needed_until:
        return False
    idle_since = situation.now if not slot or slot.running else each.idle_since
    return idle_since + situation.idle_timeout(pilot.group.flavor_id) >= needed_until
