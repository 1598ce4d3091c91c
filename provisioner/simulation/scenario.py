"""What is simulated: the jobs, the places where pilots run, and what goes wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from provisioner.model import Shape

MONDAY_MORNING = 1767600000  # 08:00 UTC; the time of day matters only to spares


class Asks(StrEnum):
    """What a job asks for, besides its size."""

    NOTHING = "nothing"
    FEATURE = "feature"  # an attribute that pilots have, and the settings do not declare
    MISSING_FEATURE = "missing_feature"  # likewise, but no pilot has it
    OTHER_ARCH = "other_arch"
    EXHAUSTED_LIMIT = "exhausted_limit"  # it matches, but a concurrency limit of 0 never lets it start


@dataclass(frozen=True, eq=False)
class JobKind:
    """Jobs of one submitter that differ only in their run time."""

    name: str
    need: Shape
    asks: Asks = Asks.NOTHING
    capability: float = 0  # the least that its GPU must have
    schedd: str = "ap1"
    submitter: str = "user"  # all have the same priority, and each has its own match limit

    @property
    def matchable(self) -> bool:
        return self.asks in (Asks.NOTHING, Asks.FEATURE)


class Job(NamedTuple):
    submitted: float  # seconds from the start
    seconds: float
    kind: JobKind


@dataclass(frozen=True)
class Site:
    """What is behind a backend."""

    start_up: float = 45  # mean time from getting a node to a running container
    registration: float = 15  # and from then to a slot in the collector
    cpus: int | None = None  # capacity; None is no limit
    preempted_after: float | None = None  # a pilot's mean life
    is_quota: bool = False  # the backend tells the service of `cpus`, as it would of a ResourceQuota


class FaultKind(StrEnum):
    SCHEDD_UNREAD = "schedd_unread"
    COLLECTOR_UNREAD = "collector_unread"
    BACKEND_UNREAD = "backend_unread"
    REFUSALS = "refusals"  # every launch is refused
    LOST_REPLIES = "lost_replies"  # launches get no answer; half of them make a pilot a little later
    CRASHING_IMAGE = "crashing_image"
    MISSING_IMAGE = "missing_image"  # pilots get a node, and never start
    BLACK_HOLE = "black_hole"  # pilots crash on the node that the scheduler prefers
    RESTART = "restart"  # the service is dead, and then starts with no memory


class Fault(NamedTuple):
    kind: FaultKind
    start: float
    end: float
    where: str = ""  # a backend or a schedd; empty for all


@dataclass(frozen=True)
class Scenario:
    jobs: Sequence[Job]
    site: Site = Site()
    sites: Mapping[str, Site] = field(default_factory=dict)  # for backends that differ from `site`
    negotiation_period: float = 60
    negotiation_delay: float = 20  # a submission starts a cycle, but no sooner than this after the last
    faults: Sequence[Fault] = ()
    lasts: float = 0  # jobs that can never run are removed after this, or when the others are done
    start: float = MONDAY_MORNING
    match_limit: int | None = None  # the jobs of a submitter that a schedd offers in one negotiation cycle
