"""What past pilots have shown. It is a cache: a restart rebuilds it from the pilots that backends list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from provisioner.model import FlavorId, Group, Pilot, Slot, SlotAd, State

LASTING = 10  # seconds
CLOCK_SLACK = 5  # backends round a pilot's creation time


class Live(NamedTuple):
    """A pilot that has not ended, as its backend and the collector show it together."""

    pilot: Pilot
    state: State
    slot: Slot | None = None
    claimed: bool = False  # it has had a job
    problem: str = ""  # it is stuck, or has not registered in time
    listed: bool = True  # False while only its launch is known
    missing_since: float | None = None  # from the collector
    claimed_at: float = 0  # when it first was; 0 if that was before it was first seen

    @property
    def jobs_ended(self) -> int:
        # A claim can show before its job is counted as started.
        return max(0, self.slot.jobs_started - self.slot.running) if self.slot else 0

    def has_lasted(self, now: float) -> bool:
        """Whether its first job has run long enough not to be one of a batch that fails at once."""
        return self.claimed and now - self.claimed_at >= LASTING


class Strike(NamedTuple):
    """A pilot that failed, or left unclaimed while its job class waited."""

    pilot: Pilot
    at: float
    detail: str
    failed: bool
    overrun: bool = False  # neither: a job of its class ran it out of memory or disk


class Wait(NamedTuple):
    """How a job class has been waiting."""

    since: float
    jobs: int
    first_jobs: frozenset[str]
    moved: float  # when some of its jobs last left the queue
    opened: float = 0  # if they are all deferred or had a cool-down: since when one of them can be matched

    @property
    def has_moved(self) -> bool:
        return self.moved > self.since


class Work(NamedTuple):
    """Recent work in a group."""

    busy_seconds: float = 0
    jobs: float = 0  # that ended in that time
    start_up: float = 60  # from getting a node to joining the pool


@dataclass(frozen=True)
class Overruns:
    """A job class in one group, as the cause of overruns."""

    group: Group
    job_class: str


Scope = FlavorId | Group | tuple[FlavorId, str] | tuple[Group, str] | Overruns
"""A flavor, a group, a flavor on one node, or a job class in one group."""


@dataclass(frozen=True)
class Evidence:
    at: float = 0
    live: Mapping[str, Live] = field(default_factory=dict)
    groups: Mapping[Group, Sequence[Live]] = field(default_factory=dict)  # the same, the oldest first
    ended: Mapping[str, Pilot] = field(default_factory=dict)  # those that backends still list
    just_ended: tuple[Pilot, ...] = ()  # since the last cycle
    revisions: Mapping[FlavorId, str] = field(default_factory=dict)  # what all below is evidence about
    proven: frozenset[FlavorId] = frozenset()  # one of its pilots has run a job, or has for `LASTING`
    ads: Mapping[FlavorId, Mapping[str, tuple[SlotAd, float]]] = field(default_factory=dict)  # and when seen
    strikes: Mapping[str, Strike] = field(default_factory=dict)
    successes: Mapping[Scope, float] = field(default_factory=dict)  # when the latest good pilot was created
    launched: Mapping[FlavorId | Group, float] = field(default_factory=dict)  # when the latest was created
    waits: Mapping[str, Wait] = field(default_factory=dict)
    work: Mapping[Group, Work] = field(default_factory=dict)
    surplus: Mapping[str, int] = field(default_factory=dict)

    def start_up(self, group: Group) -> float:
        return self.work.get(group, Work()).start_up

    def is_current(self, pilot: Pilot) -> bool:
        """Whether a pilot is like those that its flavor would start now."""
        return self.revisions.get(pilot.group.flavor_id) == pilot.revision and not pilot.inherited

    def current(self, group: Group) -> list[Live]:
        """The live pilots of a group that are current."""
        revision = self.revisions.get(group.flavor_id)
        return [
            live
            for live in self.groups[group]
            if live.pilot.revision == revision and not live.pilot.inherited
        ]
