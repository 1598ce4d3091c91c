"""Rule 4: start on evidence."""

from collections.abc import Mapping, Sequence
from functools import cache

from provisioner.config.settings import ScalingSettings
from provisioner.model import FlavorId, Group, Pilot, Snapshot, State
from provisioner.planning import pace
from provisioner.planning.backoff import Pauses
from provisioner.planning.evidence import CLOCK_SLACK, Evidence, Live, Scope, Work
from provisioner.planning.results import Why
from provisioner.planning.sharing import Limit
from provisioner.planning.supply import Supply

GROWTH = 4  # unclaimed pilots that each busy one earns
LEAP = 60  # times `first_burst`, over `work_per_pilot`: the CPUs that a leap adds
CPUS_PER_GPU = 8  # what a GPU weighs in a leap


class Ramp:
    def __init__(
        self,
        snapshot: Snapshot,
        scaling: ScalingSettings,
        evidence: Evidence,
        supply: Supply,
        pauses: Pauses,
        unclaimed: Mapping[Scope, Sequence[Live]],
    ) -> None:
        self._snapshot, self._burst, self._evidence = snapshot, scaling.first_burst, evidence
        self._supply, self._pauses, self._unclaimed = supply, pauses, unclaimed
        self._leap = int(LEAP * scaling.first_burst / max(1, scaling.work_per_pilot))
        self._slow = {pilot.name for pilot in supply.long_queued}
        # Bids that share a limit must get the same object, and none of these changes within a plan.
        self._limit, self._others = cache(self._make_limit), cache(self._find_others)
        self._may_leap = cache(self._shows_room_to_leap)

    def limits(self, pilot: Pilot) -> list[Limit]:
        """On pilots like this one."""
        group = pilot.group
        scope = group if group.flavor_id in self._evidence.proven else group.flavor_id
        others = self._others(scope, pilot.gpu_models)
        if isinstance(scope, FlavorId):
            return [self._limit(scope, others, 0)]
        weight = max(1, group.shape.cpus, CPUS_PER_GPU * group.shape.gpus)
        leap = self._limit(group, others, self._leap // weight)
        if self._has_had_a_job(pilot) and self._may_leap(group):
            return [leap]
        return list(dict.fromkeys([self._limit(group, others, 0), leap]))

    def needs_a_first(self, group: Group) -> bool:
        """A group with no pilot may always have one."""
        return group.flavor_id not in self._evidence.proven and not self._unclaimed[group]

    def _find_others(self, scope: FlavorId | Group, gpu_models: tuple[str, ...]) -> frozenset[str]:
        """Pilots that have long waited for other GPUs than these, and so hold nothing back."""
        pilots = (live.pilot for live in self._unclaimed[scope])
        return frozenset(p.name for p in pilots if p.gpu_models != gpu_models and p.name in self._slow)

    def _make_limit(self, scope: FlavorId | Group, others: frozenset[str], more: int) -> Limit:
        left, slow = self._burst + more + len(others) - len(self._unclaimed[scope]), self._supply.slow_groups
        if isinstance(scope, FlavorId):
            return Limit(Why("first_burst"), left, any(group.flavor_id == scope for group in slow))
        return Limit(Why("ramp"), left + GROWTH * len(self._busy(scope)), scope in slow)

    def _busy(self, group: Group) -> list[Live]:
        # An unread collector does not show that pilots still get jobs.
        members = self._evidence.groups.get(group, ()) if self._snapshot.pool.ok else ()
        return [live for live in members if live.state is State.BUSY]

    def _has_had_a_job(self, pilot: Pilot) -> bool:
        """Whether a pilot that was started for these very jobs has had one, since the last restart."""
        wait = self._evidence.waits.get(pilot.job_class)
        created = self._evidence.successes.get((pilot.group, pilot.job_class))
        return bool(wait and created and wait.has_moved and created > wait.since - CLOCK_SLACK)

    def _shows_room_to_leap(self, group: Group) -> bool:
        # Pilots that left unclaimed, or find no room, show a limit that a leap would run into.
        if self._pauses.has_left_unclaimed(group) or group in self._supply.slow_groups:
            return False
        timed = pace.run_time(self._evidence.work.get(group, Work())) is not None  # so rule 5 has its say
        return any(
            timed or (live.has_lasted(self._snapshot.now) and not live.jobs_ended)
            for live in self._busy(group)
        )
