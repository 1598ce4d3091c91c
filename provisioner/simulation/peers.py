"""Models of other provisioners' rules for how many pilots to start. None of their code runs here."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from provisioner.model import Cause, Group, Pilot, Shape
from provisioner.simulation.pool import PilotRules, Startd
from provisioner.simulation.scenario import Asks, JobKind
from provisioner.simulation.world import World, serves

DEFAULT_IDLE_TIMEOUT = 1200  # the original's, and GlideinWMS's


@dataclass
class _Group:
    """The jobs of one size, and their pilots."""

    kinds: set[JobKind] = field(default_factory=set)
    live: list[Startd] = field(default_factory=list)
    failed: int = 0
    unclaimed_exits: int = 0  # in a row
    pauses: int = 0
    paused_until: float = 0

    @property
    def pending(self) -> int:
        """A pilot that has not yet joined the pool counts as pending, so the peer does not overshoot."""
        return sum(not startd.registered for startd in self.live)

    @property
    def claimed(self) -> int:
        return sum(bool(startd.running) for startd in self.live)


class Peer(ABC):
    interval: float
    static_slots = False

    def __init__(self, world: World, idle_timeout: float) -> None:
        self._world, self._idle_timeout = world, idle_timeout
        self._names = (f"pilot-{number}" for number in count())
        self._groups: dict[Group, _Group] = defaultdict(_Group)
        for kind in dict.fromkeys(job.kind for job in world.scenario.jobs):
            flavor = next((flavor for flavor in world.flavors.values() if serves(flavor, kind)), None)
            if flavor and self.counts(kind):
                self._groups[Group(*flavor.id, self.shape(kind.need))].kinds.add(kind)

    def shape(self, need: Shape) -> Shape:
        return need

    def counts(self, kind: JobKind) -> bool:
        return True

    @abstractmethod
    def wanted(self, idle: int, group: _Group) -> int:
        """New pilots, for a group that has idle jobs."""

    def close(self) -> None:
        self._groups.clear()

    def observe(self, group: _Group) -> None:
        group.live = [startd for startd in group.live if not startd.pilot.ending]

    def cycle(self) -> None:
        world = self._world
        for key, group in self._groups.items():
            self.observe(group)
            if idle := sum(len(world.pool.idle.get(kind, ())) for kind in group.kinds):
                rules = PilotRules(
                    self._idle_timeout, only=frozenset(group.kinds) if self.static_slots else None
                )
                for _ in range(self.wanted(idle, group)):
                    pilot = Pilot(next(self._names), key, created=world.clock.now)
                    group.live.append(world.launch(pilot, rules))


class Original(Peer):
    """The provisioner of Sfiligoi et al. (2023), at its defaults."""

    interval = 120
    static_slots = True
    most_unclaimed = 20
    most_pilots = 1000

    def shape(self, need: Shape) -> Shape:
        return need._replace(memory_mib=max(4096, need.memory_mib), disk_mib=max(7813, need.disk_mib))

    def target(self, idle: int, group: _Group) -> int:
        target = 1 + idle // 4
        target = min(target, 20 + (target - 20) // 4) if target > 20 else target
        return min(target, self.most_unclaimed) if len(group.live) + group.failed < self.most_pilots else 0

    def wanted(self, idle: int, group: _Group) -> int:
        return self.target(idle, group) - (len(group.live) - group.claimed)


class Successor(Original):
    """Its successor on the National Research Platform: trial pods, and a pause after unclaimed exits."""

    trial_pods = 2

    def shape(self, need: Shape) -> Shape:
        shape = super().shape(need)
        return shape._replace(memory_mib=-(-shape.memory_mib // 1024) * 1024)

    def observe(self, group: _Group) -> None:
        now = self._world.clock.now
        for startd in group.live:
            if ending := startd.pilot.ending:
                group.failed += ending.cause is Cause.FAILED
                if startd.jobs_run:
                    group.unclaimed_exits = group.pauses = 0
                elif ending.cause is Cause.IDLE and now >= group.paused_until:
                    group.unclaimed_exits += 1
        super().observe(group)
        if group.claimed:
            group.unclaimed_exits = group.pauses = 0
            group.paused_until = 0
        elif group.unclaimed_exits >= 2:
            group.paused_until = now + min(8, 2**group.pauses) * 3600
            group.unclaimed_exits, group.pauses = 0, group.pauses + 1

    def target(self, idle: int, group: _Group) -> int:
        if self._world.clock.now < group.paused_until:
            return 0
        target = super().target(idle, group)
        return target if group.claimed else min(target, self.trial_pods)


class GlideinWMS(Peer):
    """Keeps a third of the shortfall queued, at most 100. Its frontend matches on declared attributes."""

    interval = 60

    def counts(self, kind: JobKind) -> bool:
        return kind.asks is not Asks.OTHER_ARCH

    def wanted(self, idle: int, group: _Group) -> int:
        shortfall = idle - (len(group.live) - group.pending - group.claimed)
        return min(100, max(1, shortfall // 3)) - group.pending if shortfall > 0 else 0


class Keda(Peer):
    """One ScaledJob for each size, with the `accurate` strategy and no `maxReplicaCount`."""

    interval = 30

    def wanted(self, idle: int, group: _Group) -> int:
        return idle - group.pending


PEERS: dict[str, type[Peer]] = {
    "original": Original,
    "successor": Successor,
    "glideinwms": GlideinWMS,
    "keda": Keda,
}
