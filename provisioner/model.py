"""The words of the glossary (docs/architecture.md), as plain frozen data.

Times are epoch seconds and durations are seconds.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from functools import cached_property, lru_cache
from typing import NamedTuple

from provisioner.accounting import Accounting, Holding
from provisioner.reasons import Why
from provisioner.usage import Spent

CPUS_PER_GPU = 8  # where sizes are compared
COLLECTOR_REFILL = 300  # a restarted collector has heard from every daemon after this long


class Resource(IntEnum):
    """What a quota can limit."""

    PILOTS = 0
    CPUS = 1
    MEMORY = 2
    GPUS = 3


class Shape(NamedTuple):
    """What a pilot offers to jobs, or a job needs."""

    cpus: int = 0
    memory_mib: int = 0
    disk_mib: int = 0
    gpus: int = 0

    def holds(self, other: "Shape") -> bool:
        return all(map(operator.ge, self, other))

    def minus(self, other: "Shape", times: int = 1) -> "Shape":
        return Shape(*[mine - theirs * times for mine, theirs in zip(self, other, strict=True)])

    def copies_of(self, other: "Shape") -> int:
        """How many of `other` fit in this shape at once."""
        return max(0, min(mine // theirs for mine, theirs in zip(self, other, strict=True) if theirs))

    @property
    def cost(self) -> tuple[int, int, int, int]:
        """What a pilot of this shape uses of each `Resource`."""
        return 1, self.cpus, self.memory_mib, self.gpus

    @property
    def weight(self) -> int:
        """Its size as one number, in CPUs."""
        return max(1, self.cpus, CPUS_PER_GPU * self.gpus)

    def __str__(self) -> str:
        text = f"{self.cpus} CPU, {self.memory_mib} MiB memory, {self.disk_mib} MiB disk"
        return f"{text}, {self.gpus} GPU" if self.gpus else text


class FlavorId(NamedTuple):
    backend: str
    flavor: str

    def __str__(self) -> str:
        return f"{self.backend}/{self.flavor}"


class Group(NamedTuple):
    """The unit of counting."""

    backend: str
    flavor: str
    shape: Shape

    @property
    @lru_cache(maxsize=4096)  # noqa: B019 - it is read for every pilot, many times in a cycle
    def flavor_id(self) -> FlavorId:
        return FlavorId(self.backend, self.flavor)

    def __str__(self) -> str:
        return f"{self.flavor_id} ({self.shape})"


@dataclass(frozen=True)
class GpuModel:
    """One kind of GPU. What is None is not known, and a trial pilot finds it out."""

    id: str = ""  # what the backend narrows a launch by; empty for "any GPU"
    name: str | None = None  # HTCondor's DeviceName
    capability: float | None = None
    memory_mib: int | None = None
    runtime: int | None = None  # newest CUDA version as HTCondor writes it: 12.4 is 12040


@dataclass(frozen=True)
class Flavor:
    """One kind of pilot that a backend can start. Its quota and other policy are in the settings."""

    backend: str
    name: str
    max: Shape  # `gpus` is 0 for a CPU flavor
    shapes: tuple[Shape, ...] = ()  # if any, pilots come in these shapes only, and jobs are packed
    gpus: tuple[GpuModel, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)  # known slot attributes, as ClassAd text
    rank: int = 0  # the backend's own order among equally preferred flavors, lowest first
    note: str = ""  # shown to the operator

    @cached_property
    def id(self) -> FlavorId:
        return FlavorId(self.backend, self.name)


class MadeFor(NamedTuple):
    """The only jobs that a pilot starts. Both fields are empty for an ordinary pilot."""

    image: str = ""  # the jobs' container image, by its full name. The pilot runs inside it
    user: str = ""  # the jobs' `User`. They run with that user's uid

    def __str__(self) -> str:
        return " and ".join(f"{kind} {name}" for kind, name in zip(self._fields, self, strict=True) if name)


ANY_JOB = MadeFor()


class Subgroup(NamedTuple):
    """The pilots of a group that can take each other's jobs."""

    group: Group
    made_for: MadeFor = ANY_JOB


@dataclass(frozen=True)
class Account:
    """A user's Unix account. The name and the home are safe as a path, and as a word in a shell."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()  # the supplementary ones
    home: str = ""


class Purpose(StrEnum):
    DEMAND = "demand"
    TRIAL = "trial"
    PROBE = "probe"
    SPARE = "spare"


class State(StrEnum):
    """Backends report queued, starting or ended. The collector refines starting."""

    QUEUED = "queued"
    STARTING = "starting"
    IDLE = "idle"
    BUSY = "busy"
    RETIRING = "retiring"
    ENDED = "ended"


class Cause(StrEnum):
    """Why a pilot ended."""

    IDLE = "idle"
    LIFETIME = "lifetime"
    DRAINED = "drained"  # it was asked to take no new job, and has finished those that it had
    SIGTERM = "sigterm"  # told to stop, by whom is not known
    PREEMPTED = "preempted"
    DEADLINE = "deadline"  # the backend's backstop
    WITHDRAWN = "withdrawn"
    VANISHED = "vanished"  # gone from its backend with no record
    NO_COLLECTOR = "no_collector"
    STUCK = "stuck"
    FAILED = "failed"


class DrainReason(StrEnum):
    """Why a pilot was asked to drain."""

    OPERATOR = "operator"  # `provisioner drain`
    SETTING = "setting"  # `drain = true`
    OUTDATED = "outdated"
    FAIR_SHARE = "fair_share"  # its quota is needed for a submitter who has less than their share
    CORDONED = "cordoned"
    BUDGET = "budget"
    UNNEEDED = "unneeded"  # it is idle, and no job is likely to need it
    SPARE = "spare"  # it is a spare, and a pilot for one image or user needs its place
    UNTRUSTED_SCHEDD = "untrusted_schedd"  # it runs as a user, and that schedd's users have the same names


FAILURES = frozenset({Cause.NO_COLLECTOR, Cause.STUCK, Cause.FAILED})


@dataclass(frozen=True)
class Ending:
    cause: Cause
    at: float
    detail: str = ""
    jobs_run: int | None = None  # None: the pilot left no exit record
    busy_seconds: float = 0
    overrun: str = ""  # "memory" or "disk", if it failed because it used more than it was given


@dataclass(frozen=True)
class Pilot:
    name: str
    group: Group
    purpose: Purpose = Purpose.DEMAND
    job_class: str = ""  # key of the class that it was started for
    revision: str = ""  # digest of the settings that it was started with; empty if not known
    gpu_models: tuple[str, ...] = ()  # ids that it is narrowed to; empty for any of the flavor's
    state: State = State.QUEUED
    created: float = 0
    placed: float | None = None  # when it got a node
    started: float | None = None  # when its container began to run; from then on it is never removed
    node: str = ""
    detail: str = ""  # why it is queued or stuck, in the backend's words
    stuck: bool = False  # placed, but cannot start: a bad image, a missing volume
    terminating: bool = False  # on its way out: counts against quotas, is no supply
    inherited: bool = False  # another provisioner's: counted, but never removed or blamed
    ending: Ending | None = None  # set exactly when the state is ended
    first_job: str = ""  # the first job of its class at its launch, as "cluster.proc"
    handle: object = field(default=None, compare=False)  # whatever the backend needs to remove it
    image: str = ""  # empty if the backend does not tell
    drainable: bool = False  # the backend started it with a way to pass on a request to drain
    drain: str = ""  # the reason of the request that is stored with it, if any; see `DrainReason`
    cordoned: bool = False  # its node takes no new work
    made_for: MadeFor = ANY_JOB
    pilot_image_failed: bool = False  # so the image or the user that it is made for is not to blame
    holds_resources: bool = False  # it has ended, but frees its resources only when it is removed


@dataclass(frozen=True)
class Ceiling:
    """A limit on the total of this service's pilots that have not ended. None is no limit."""

    reason: str
    detail: str = ""
    flavors: frozenset[str] = frozenset()  # those that share the limit; empty for the whole backend
    pilots: int | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    gpus: int | None = None

    @property
    def totals(self) -> tuple[int | None, ...]:
        """By `Resource`."""
        return self.pilots, self.cpus, self.memory_mib, self.gpus


@dataclass(frozen=True)
class Observation:
    """One reading of a backend."""

    flavors: tuple[Flavor, ...] = ()
    pilots: tuple[Pilot, ...] = ()
    ceilings: tuple[Ceiling, ...] = ()
    warnings: tuple[str, ...] = ()
    others: tuple[Pilot, ...] = ()  # this service's pilots in the same place that have another backend's name
    cannot_drain: str = "this type of backend cannot drain pilots"  # the cause; empty if it can


@dataclass(frozen=True)
class OtherImage:
    """The image that a pilot runs in, if that is not the pilot image."""

    image: str
    tree_path: str  # a new directory is mounted here: first writable for `install`, and then read-only
    install: tuple[str, ...]  # a command in the pilot image, which copies HTCondor into that directory
    # A variable for `install`. It names a directory with the registries' credentials, as files of the form
    # of Docker's config.json. The pilot itself must not see them. Empty if it needs none.
    credentials_env: str = ""
    files: Mapping[str, str] = field(default_factory=dict)  # path in the image -> that of a file in the tree


@dataclass(frozen=True)
class Program:
    """How to run one pilot, whatever the backend. It holds no secret."""

    image: str
    env: Mapping[str, str]
    token_path: str  # where the image reads the pilots' token, unless `token_path_env` says otherwise
    scratch_path: str  # the directory that it writes to
    deadline: int  # run time after which the backend should end it by force
    grace: int  # time that it needs between SIGTERM and SIGKILL
    user: int | None  # the uid that it must run as; None for the image's own
    command: tuple[str, ...] = ()  # the image's entry point, for backends that must name it
    token_path_env: str = ""  # variable that moves the token, for backends that cannot mount it
    files: Mapping[str, str] = field(default_factory=dict)  # path in the container -> text
    containers: bool = False  # jobs run in nested containers, which need user namespaces
    leaves_record: bool = True  # it writes an exit record
    separate_users: bool = False  # it starts as root, and runs each job under an account of its own
    drain_path_env: str = ""  # variable that names a file. When that file holds a reason, the pilot drains
    inside: OtherImage | None = None  # if set, `command` runs there
    account: Account | None = None  # whose jobs it runs. Without `separate_users`, it starts with these ids


@dataclass(frozen=True)
class Launch:
    """A pilot to start. The backend stores its identity, and reports it back from then on."""

    pilot: Pilot
    program: Program
    avoid_nodes: tuple[str, ...] = ()  # never these
    suspect_nodes: tuple[str, ...] = ()  # these only if there is no other


@dataclass(frozen=True)
class SlotTemplate:
    """The slot ad that a flavor's pilots would advertise, less its size and its clock."""

    attributes: Mapping[str, str]  # name -> ClassAd text
    assumed: frozenset[str] = frozenset()  # those that an image or a node may contradict


class Verdict(StrEnum):
    YES = "yes"
    NO = "no"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Fit:
    """A job class against a flavor."""

    verdict: Verdict
    reason: str = ""  # for a verdict other than yes
    detail: str = ""  # the clause that failed
    need: Shape | None = None  # what one job takes from a slot
    shape: Shape | None = None  # the pilot to start for it
    duration: int = 0  # as the job declares it
    gpu_models: tuple[str, ...] = ()  # ids of those that serve; empty if all do
    reserve: bool = False  # the shape is just the job's requests, rounded up
    learned: bool = False  # a no that is based on real slot ads, so it is tried again from time to time
    refused_by: frozenset[str] = frozenset()  # ids of the real slot ads that do not match
    avoids: frozenset[str] = frozenset()  # the job does not match a pilot that has one of these names
    exact: bool = False  # the job may not match a pilot of a larger shape
    made_for: MadeFor = ANY_JOB  # the job needs such a pilot, and no other
    account: Account | None = None  # of the user in `made_for`; None until it has been looked up


class Timing(NamedTuple):
    """When some jobs that are deferred, or in a cool-down, can be matched."""

    jobs: int
    opens: float = 0
    closes: float = float("inf")
    start: float | None = None  # their deferral time; infinite for a cron job that has none yet
    prep: float = 0  # they want their slot for this long before it
    cool_down: float = 0  # their schedd asks for no match until then
    first_job: str = ""


Place = tuple[int, ...]
"""Sorts a submitter's jobs into the order in which their schedd asks for matches."""


@dataclass(frozen=True)
class JobClass:
    """Idle jobs of one schedd that matchmaking cannot tell apart."""

    key: str  # from the content, so equal on every schedd and after every restart
    count: int
    schedd: str = ""
    ad: str = ""  # ClassAd text
    first_job: str = ""  # "cluster.proc"
    submitter: str = ""  # as the negotiator names them. Without the domain if the schedd does not tell it
    slot_attributes: frozenset[str] = frozenset()  # what it may ask of a slot, in lower case
    waited: Mapping[float, int] = field(default_factory=dict)  # seconds -> jobs idle at least so long
    unmaterialized: int = 0  # more of its kind, which the schedd makes as these start
    fits: Mapping[FlavorId, Fit] = field(default_factory=dict)
    blocked: Why | None = None  # if no pilot could help it now
    read_at: float | None = None  # if that was later than the rest of its queue
    timings: tuple[Timing, ...] = ()  # its other jobs can be matched at any time
    running_limits: tuple[str, ...] = ()  # those of its queue that it counts against
    places: tuple[Place, Place] | None = None  # of its first and last job, if its queue has a match limit
    concurrency_limits: tuple[tuple[str, float], ...] = ()  # each with what one job takes of it
    interactive: bool = False  # a person waits for each of its jobs


class RunningLimit(NamedTuple):
    """A schedd's limit on the running jobs of a user or a project."""

    most: int
    running: int

    @property
    def room(self) -> int:
        return max(0, self.most - self.running)


@dataclass(frozen=True)
class Queue:
    """One reading of a schedd."""

    schedd: str
    read_at: float
    classes: tuple[JobClass, ...] = ()
    ok: bool = True  # False: the schedd cannot be read now, and this is its last known demand
    headroom: int | None = None  # how many more jobs it will start; None if that is no limit
    took: float = 0
    running_limits: Mapping[str, RunningLimit] = field(default_factory=dict)  # by a name such as "user a@b"
    match_limit: int | None = None  # the matches that it asks for, for a submitter in a negotiation cycle
    domains: tuple[str, str] = ("", "")  # of its submitters: as slots show them, and for the negotiator


@dataclass(frozen=True)
class SlotAd:
    """What real pilots advertise, less size and clock, so that many pilots share one."""

    id: str
    attributes: Mapping[str, str]  # lower-case name -> ClassAd text
    asked: frozenset[str]  # attributes that were asked for: only of these does absence prove anything


@dataclass(frozen=True)
class Slot:
    """A registered pilot, as the collector shows it."""

    ad: SlotAd
    free: Shape
    running: int = 0  # jobs now
    jobs_started: int = 0
    retires: float = float("inf")  # takes no job after this
    dies: float = float("inf")
    claims: tuple[tuple[float, Shape], ...] = ()  # recent ones: when, and how much
    changed: float = 0  # when a claim last began or ended; 0 if it does not say
    names: tuple[str, ...] = ()  # its own and its host's, in lower case
    image_version: int = 0  # of the native image; 0 if it does not say
    can_drain: bool = False  # it looks for a request to drain
    held: tuple[tuple[str, Holding], ...] = ()  # its claims, by submitter; empty if it does not say

    @cached_property
    def newest_claim(self) -> float:
        return max((at for at, _ in self.claims), default=0)


@dataclass(frozen=True)
class PoolView:
    """One reading of the collector."""

    slots: Mapping[str, Slot] = field(default_factory=dict)  # by pilot name
    ok: bool = True
    steady_since: float = 0  # the collector has had no known outage since then
    negotiation_period: float | None = None
    accounting: Accounting = field(default_factory=Accounting)
    uid_domains: Mapping[str, str] = field(default_factory=dict)  # of every listed schedd; empty if not known

    @property
    def period(self) -> float:
        """The negotiation period, or HTCondor's default if the pool does not tell."""
        return self.negotiation_period or 60


class LaunchResult(NamedTuple):
    """What a backend answered to one launch."""

    group: Group
    at: float
    error: Why | None = None
    retry_after: float = 0  # if the backend asked for a pause
    whole_backend: bool = False  # the launches of other groups would fail too
    made_for: MadeFor = ANY_JOB


@dataclass(frozen=True)
class Snapshot:
    """All that one cycle knows."""

    now: float
    queues: tuple[Queue, ...] = ()
    pool: PoolView = PoolView()
    backends: Mapping[str, Observation] = field(default_factory=dict)  # the last reading of each
    unread: frozenset[str] = frozenset()  # backends that cannot be read now
    launching: tuple[Pilot, ...] = ()  # sent, and neither seen nor known to have failed
    launch_results: tuple[LaunchResult, ...] = ()  # since the last snapshot, in order
    complete: bool = True  # False while the demand of some schedd has never been seen
    has_unread_schedd: bool = False  # even one whose last demand has expired
    spent: Mapping[str, Spent] = field(default_factory=dict)  # by backend; empty if the ledger cannot be read

    @property
    def is_pool_read(self) -> bool:
        """Whether all jobs and all slots are known."""
        schedds_read = not self.has_unread_schedd and all(queue.ok for queue in self.queues)
        return self.complete and self.pool.ok and schedds_read

    @cached_property
    def flavors(self) -> list[Flavor]:
        return [flavor for observation in self.backends.values() for flavor in observation.flavors]
