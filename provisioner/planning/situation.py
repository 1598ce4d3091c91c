"""The input of one plan, and the facts about it that several steps and rules use."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from provisioner import sizes
from provisioner.config.settings import Settings
from provisioner.model import (
    Flavor,
    FlavorId,
    Group,
    JobClass,
    MadeFor,
    Pilot,
    Purpose,
    Resource,
    Snapshot,
    State,
    Subgroup,
)
from provisioner.planning import budgets, namesakes, pauses, queue_shares
from provisioner.planning.holdings import Holdings
from provisioner.state import Evidence
from provisioner.state.pilots import ActivePilot, cannot_drain
from provisioner.state.run_times import MIN_JOBS

# `first_burst = "auto"`, where a pilot too many costs little because it is asked to leave.
LARGE_BURST_PILOTS, LARGE_BURST_CPUS = 350, 1000
SHORT_RUN_TIME = 30  # a group whose jobs are shorter has no large burst
MOST_INTERACTIVE = 50  # idle jobs of one submitter. Anyone can mark a large batch as interactive


@dataclass(frozen=True)
class Situation:
    snapshot: Snapshot
    settings: Settings
    evidence: Evidence

    @property
    def now(self) -> float:
        return self.snapshot.now

    @cached_property
    def flavors(self) -> Mapping[FlavorId, Flavor]:
        return {flavor.id: flavor for flavor in self.snapshot.flavors}

    @cached_property
    def pauses(self) -> pauses.Pauses:
        return pauses.find(self.now, self.settings.scaling, self.evidence)

    @cached_property
    def holdings(self) -> Holdings:
        return Holdings(self.snapshot, self.evidence)

    @cached_property
    def budgets(self) -> Mapping[str, budgets.Balance]:
        return budgets.find(self.snapshot, self.settings, self.evidence.pilots)

    def is_over_budget(self, group: Group) -> bool:
        """Whether its pilots spend from a budget that is used up."""
        if not (balance := self.budgets.get(group.backend)):
            return False
        per_hour = self.settings.policy(group.flavor_id).price.per_hour(group.shape)
        return any(getattr(per_hour, name) for name in balance.used_up)

    def pilots_of(self, group: Group) -> Sequence[ActivePilot]:
        """The oldest first."""
        return self.evidence.pilots.by_group.get(group, ())

    def pilots_made_for(self, group: Group, made_for: MadeFor) -> Sequence[ActivePilot]:
        return self.evidence.pilots.by_subgroup.get(Subgroup(group, made_for), ())

    @cached_property
    def namesakes(self) -> namesakes.Namesakes:
        return namesakes.find(self.snapshot, self.settings)

    def is_interactive(self, job_class: JobClass) -> bool:
        """Whether its jobs skip the rules that make jobs wait in order to waste less."""
        return job_class.interactive and self._interactive_jobs[job_class.submitter] <= MOST_INTERACTIVE

    @cached_property
    def _interactive_jobs(self) -> Counter[str]:
        jobs: Counter[str] = Counter()
        for each in (each for queue in self.snapshot.queues for each in queue.classes if each.interactive):
            jobs[each.submitter] += each.count + each.unmaterialized
        return jobs

    def idle_timeout(self, flavor: FlavorId) -> float:
        return self.settings.policy(flavor).idle_timeout(self.snapshot.pool.negotiation_period)

    def reserved_until(self, each: ActivePilot) -> float:
        """Until then, a pilot that was sized for a job takes only jobs of its own shape."""
        pilot, slot = each.pilot, each.slot
        if pilot.inherited or pilot.purpose is Purpose.SPARE:
            return 0
        if not (slot and pilot.started):
            return math.inf
        seconds = sizes.reserved_for(self.idle_timeout(pilot.group.flavor_id), after_a_job=each.claimed)
        return 0 if slot.running else (slot.changed if each.claimed else pilot.started) + seconds

    def idle_pilots_leave(self, flavor: FlavorId) -> bool:
        """Whether the service asks the flavor's unneeded pilots to leave before their idle limit."""
        is_auto = self.settings.policy(flavor).pilot.idle_timeout is None
        return is_auto and not self.snapshot.backends[flavor.backend].cannot_drain

    def can_be_drained(self, each: ActivePilot) -> bool:
        """Whether a request to drain would reach it, and change something."""
        pilot = each.pilot
        is_leaving = pilot.drain or pilot.terminating
        return each.listed and not (is_leaving or pilot.inherited or cannot_drain(each, self.snapshot))

    def has_large_burst(self, group: Group) -> bool:
        """Whether `first_burst` is "auto", and a pilot too many would cost little."""
        flavor, work = group.flavor_id, self.evidence.run_times.of(group)
        can_leave = self.snapshot.is_pool_read and flavor not in self.evidence.flavors.old_image
        jobs_end_at_once = work.jobs >= MIN_JOBS and (work.run_time or 0) < SHORT_RUN_TIME
        is_auto = self.settings.scaling.first_burst is None
        return is_auto and can_leave and self.idle_pilots_leave(flavor) and not jobs_end_at_once

    def first_burst(self, group: Group, cpus: int = 1) -> int:
        """In pilots of so many CPUs."""
        large = min(LARGE_BURST_PILOTS, LARGE_BURST_CPUS // cpus) if self.has_large_burst(group) else 0
        return max(self.settings.scaling.careful_burst, large)

    def just_claimed(self, scope: FlavorId | Group) -> int:
        """The pilots whose first job is too new to show whether such jobs end at once."""
        return self._just_claimed[scope]

    @cached_property
    def _just_claimed(self) -> Counter[FlavorId | Group]:
        return Counter(
            scope
            for group, members in self.evidence.pilots.by_group.items()
            for each in members
            if each.state is State.BUSY and not (each.jobs_ended or each.is_working(self.now))
            for scope in (group, group.flavor_id)
        )

    def unclaimed(self, scope: FlavorId | Group) -> Sequence[ActivePilot]:
        """The pilots that were started for jobs, and still wait for their first one."""
        return self._unclaimed.get(scope, ())

    def count_unclaimed(self, scope: FlavorId | Group, models: tuple[str, ...]) -> tuple[int, frozenset[str]]:
        """Their number without those that have long waited for other GPU models, and those by name."""
        pilots = self.unclaimed(scope)
        ignored = frozenset(
            each.pilot.name
            for each in (pilots if scope in self.slow else ())
            if each.pilot.gpu_models != models and self.is_long_queued(each)
        )
        return len(pilots) - len(ignored), ignored

    @cached_property
    def _unclaimed(self) -> Mapping[FlavorId | Group, Sequence[ActivePilot]]:
        found: dict[FlavorId | Group, list[ActivePilot]] = defaultdict(list)
        for each in self.evidence.pilots.active.values():
            pilot = each.pilot
            if each.claimed or each.is_leaving:
                continue
            # A problem of a pilot with older settings must not delay its replacement.
            if not (self.has_outdated_problem(each) or pilot.inherited or pilot.purpose is Purpose.SPARE):
                found[pilot.group.flavor_id].append(each)
                found[pilot.group].append(each)
        return dict(found)

    @cached_property
    def groups_with_unclaimed(self) -> Counter[FlavorId]:
        return Counter(scope.flavor_id for scope in self._unclaimed if isinstance(scope, Group))

    @cached_property
    def probes(self) -> Mapping[FlavorId | Group, Sequence[ActivePilot]]:
        """The probes that are still a test: not those that are leaving, overdue or from older settings."""
        found: dict[FlavorId | Group, list[ActivePilot]] = defaultdict(list)
        for group, members in self.evidence.pilots.current.items():
            for each in members:
                has_left = each.pilot.terminating or (each.is_leaving and not each.slot)
                if each.pilot.purpose is Purpose.PROBE and not (has_left or each.overdue):
                    found[group].append(each)
                    found[group.flavor_id].append(each)
        return dict(found)

    @cached_property
    def on_their_way(self) -> Mapping[str, ActivePilot]:
        """The pilots that are expected to join the pool, by name."""
        return {
            each.pilot.name: each
            for group, members in self.evidence.pilots.by_group.items()
            if group.flavor_id in self.flavors
            for each in members
            if not (each.slot or each.problem or each.is_leaving or self.is_obsolete(each))
        }

    def is_obsolete(self, each: ActivePilot) -> bool:
        """Whether it is still queued, and will be withdrawn: draining, paused, outdated or over budget."""
        if each.state is not State.QUEUED or each.pilot.inherited:
            return False
        policy = self.settings.policy(each.pilot.group.flavor_id)
        is_outdated = each.pilot.revision not in ("", policy.revision)
        is_unwanted = each.is_draining or policy.paused or self.is_over_budget(each.pilot.group)
        return policy.backend.withdraw and (is_unwanted or is_outdated)

    def has_outdated_problem(self, each: ActivePilot) -> bool:
        """Whether it has a problem, and is not like the pilots that its flavor would start now."""
        return bool(each.problem) and not self.evidence.pilots.is_current(each.pilot)

    def is_slow(self, each: ActivePilot) -> bool:
        """Whether a pilot on its way takes so long that its jobs may also ask the next flavor."""
        unread = each.state is State.QUEUED and each.pilot.group.backend in self.snapshot.unread
        return unread or self._is_late(each.pilot)

    def _is_late(self, pilot: Pilot) -> bool:
        return self.now - (pilot.placed or pilot.created) > self.settings.scaling.spill_after

    @cached_property
    def slow(self) -> frozenset[FlavorId | Group]:
        """The groups and the flavors that have a slow pilot."""
        groups = {each.pilot.group for each in self.on_their_way.values() if self.is_slow(each)}
        return frozenset((*groups, *(group.flavor_id for group in groups)))

    @cached_property
    def long_queued(self) -> Sequence[Pilot]:
        """Our pilots that have waited for capacity for longer than `spill_after`, the oldest first."""
        pilots = (each.pilot for each in self.on_their_way.values() if self.is_long_queued(each))
        return sorted(pilots, key=lambda pilot: pilot.created)

    def is_long_queued(self, each: ActivePilot) -> bool:
        queued = each.state is State.QUEUED and each.pilot.name in self.on_their_way
        return queued and not each.pilot.inherited and self._is_late(each.pilot)

    @cached_property
    def queue_shares(self) -> Mapping[Group, Mapping[str, queue_shares.QueueShare]]:
        queued = (each.pilot for each in self.on_their_way.values() if each.state is State.QUEUED)
        total = self.settings.scaling.careful_burst
        return queue_shares.find(queued, self.long_queued, self.holdings, total)

    @cached_property
    def stuck(self) -> Mapping[Group, Sequence[ActivePilot]]:
        """The pilots that cannot start, or do not join the pool, the oldest first."""
        by_group = self.evidence.pilots.by_group.items()
        return {group: some for group, members in by_group if (some := [m for m in members if m.problem])}

    @cached_property
    def usage(self) -> Mapping[FlavorId, Sequence[int]]:
        """What the pilots of each flavor use of each `Resource`."""
        usage: dict[FlavorId, list[int]] = defaultdict(lambda: [0] * len(Resource))
        for group, members in self.evidence.pilots.by_group.items():
            flavors = Counter({group.flavor_id: len(members)})
            if group.flavor_id not in self.flavors:
                flavors = Counter(self.evidence.pilots.flavor_of(each.pilot) for each in members)
            for flavor, pilots in flavors.items():
                for resource, cost in enumerate(group.shape.cost):
                    usage[flavor][resource] += cost * pilots
        return dict(usage)

    def may_retry_match(self, flavor: FlavorId) -> bool:
        """Retry a failed match only if the flavor has started no pilot for `max_pause`."""
        return self.now - self._last_created.get(flavor, 0) >= self.settings.scaling.max_pause

    @cached_property
    def _last_created(self) -> Mapping[FlavorId, float]:
        by_time = sorted(self.evidence.flavors.last_created.items(), key=lambda item: item[1])
        return {group.flavor_id: at for group, at in by_time}
