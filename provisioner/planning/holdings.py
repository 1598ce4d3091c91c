"""What each submitter holds in the pool, and how large the pool is."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from provisioner.accounting import Holding
from provisioner.model import Group, Pilot, Snapshot
from provisioner.state import Evidence
from provisioner.state.pilots import ActivePilot

Held = Sequence[tuple[str, Holding]]


def amount(holding: Holding, *, gpus: bool) -> int:
    """CPUs and GPUs are shared each on their own."""
    return holding.gpus if gpus else holding.cpus


def of_group(group: Group) -> Holding:
    return Holding.of(group.shape.cpus, group.shape.gpus)


def total(held: Iterable[tuple[str, Holding]]) -> dict[str, Holding]:
    """By submitter."""
    sums: dict[str, Holding] = defaultdict(Holding)
    for (submitter, holding), times in Counter(held).items():
        sums[submitter] = sums[submitter].plus(holding, times)
    return sums


class Holdings:
    """Each figure is worked out when it is first needed. With one submitter, none usually is."""

    def __init__(self, snapshot: Snapshot, evidence: Evidence) -> None:
        self._snapshot, self._evidence = snapshot, evidence
        self.accounting = snapshot.pool.accounting
        self.policy = self.accounting.policy

    def started_for(self, pilot: Pilot) -> str:
        return self._evidence.submitter_of(pilot.job_class)

    def on(self, each: ActivePilot) -> Held:
        """A pilot's claims. If it shows none, all of it counts for the submitter that it was started for."""
        if each.slot and each.slot.held:
            return self._renamed(each.slot.held) if self._has_other_names else each.slot.held
        return ((self.started_for(each.pilot), of_group(each.pilot.group)),)

    @cached_property
    def elsewhere(self) -> Mapping[str, Holding]:
        return total(self._renamed(self.accounting.held_elsewhere.items()))

    @cached_property
    def in_pool(self) -> Mapping[str, Holding]:
        """With the pilots that have no job yet."""
        return self._with(self._evidence.pilots.active.values())

    @cached_property
    def claimed(self) -> Mapping[str, Holding]:
        """What the negotiator counts."""
        return self._with(
            each for each in self._evidence.pilots.active.values() if each.slot and each.slot.running
        )

    def _with(self, pilots: Iterable[ActivePilot]) -> dict[str, Holding]:
        return dict(total([*self.elsewhere.items(), *(held for each in pilots for held in self.on(each))]))

    @cached_property
    def pool_cpus(self) -> int:
        groups = self._evidence.pilots.by_group.items()
        return self.accounting.other_cpus + sum(group.shape.cpus * len(pilots) for group, pilots in groups)

    @cached_property
    def _known(self) -> frozenset[str]:
        return frozenset(self._evidence.submitters.values())

    @cached_property
    def _domains(self) -> Mapping[str, str]:
        return dict(queue.domains for queue in self._snapshot.queues if len({*queue.domains}) > 1)

    @cached_property
    def _has_other_names(self) -> bool:
        return bool(self._domains) or any(name and "@" not in name for name in self._known)

    def _renamed(self, held: Iterable[tuple[str, Holding]]) -> Held:
        """Slots name a submitter with the UID_DOMAIN. Their schedd may have another domain, or tell none."""
        found = []
        for name, holding in held:
            bare, _, domain = name.rpartition("@")
            other = f"{bare}@{self._domains[domain]}" if domain in self._domains else name
            found.append((next((n for n in (name, bare) if n and n in self._known), other), holding))
        return found
