"""What the planner returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from provisioner.accounting import Holding
from provisioner.model import (
    ANY_JOB,
    Account,
    DrainReason,
    FlavorId,
    Group,
    JobClass,
    MadeFor,
    Pilot,
    Subgroup,
)
from provisioner.planning.budgets import Balance
from provisioner.reasons import Why


class Waiting(NamedTuple):
    """Some jobs of a class, and why they wait. Each idle job is in exactly one."""

    job_class: JobClass
    jobs: int
    group: Group | None  # None: no flavor serves them
    why: Why


class GroupPlan(NamedTuple):
    wanted: int = 0  # new pilots, after supply and before limits
    granted: int = 0
    why: Why | None = None  # for the difference


class Grant(NamedTuple):
    """A pilot to launch. It has no name yet."""

    pilot: Pilot
    reserve: bool = False  # it waits for a job of its own shape
    wait: float = 0  # for a spare, or a deferred job: how long it waits for a first job
    avoid_nodes: tuple[str, ...] = ()
    suspect_nodes: tuple[str, ...] = ()
    account: Account | None = None


class Removal(NamedTuple):
    pilot: Pilot
    reason: Literal["ended", "surplus", "stuck"]


class Drain(NamedTuple):
    pilot: Pilot
    reason: DrainReason


class Arrivals(NamedTuple):
    """The jobs that were submitted for a pilot group, in periods as long as a pilot's start-up."""

    since: float  # when the present period began
    period: float
    idle: int  # jobs in the last cycle
    jobs: int  # that have arrived in the present period
    past: tuple[int, ...]  # the arrivals in each earlier period, the latest last


class Pause(NamedTuple):
    """No pilot is started before `until`. After that, one probe at a time is."""

    where: FlavorId | Group
    why: Why
    until: float
    ends_when: str
    job_class: str = ""  # if it is for one class only
    submitter: str = ""  # if it is for one submitter only
    made_for: MadeFor = ANY_JOB  # if it is only for the pilots of one image or user


class KeptQuota(NamedTuple):
    """A pilot whose turn has come, and that does not fit a quota yet."""

    group: Group
    submitter: str
    others: frozenset[str]  # the submitters whose turn came later. They wait until it has started


class GaveWay(NamedTuple):
    """A spare that was asked to leave its place to a pilot which is still on its way."""

    spare: str
    to: Subgroup
    at: float


@dataclass(frozen=True)
class Plan:
    groups: Mapping[Group, GroupPlan] = field(default_factory=dict)
    waiting: tuple[Waiting, ...] = ()
    grants: tuple[Grant, ...] = ()  # in the order in which to launch them
    removals: tuple[Removal, ...] = ()
    surplus: Mapping[str, int] = field(default_factory=dict)  # pilot -> cycles in which nothing needed it
    pauses: tuple[Pause, ...] = ()  # those that hold back a pilot that is wanted
    avoided_nodes: Mapping[FlavorId, Sequence[str]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    drains: tuple[Drain, ...] = ()
    arrivals: Mapping[Subgroup, Arrivals] = field(default_factory=dict)
    counted_at: float = 0  # the last cycle that counted for `surplus`
    needed: frozenset[str] = frozenset()  # the pilots that waiting jobs or spares need
    released: Mapping[str, float] = field(default_factory=dict)  # those needed until just now, and when
    # The job classes that no flavor had enough pilots for, with the number of their jobs that have one.
    refused: Mapping[str, int] = field(default_factory=dict)
    kept: tuple[KeptQuota, ...] = ()
    beyond_share: frozenset[tuple[Group, str]] = frozenset()  # no quota is kept for these submitters' pilots
    demand: Mapping[str, Holding] = field(default_factory=dict)  # by submitter: the jobs that could start now
    is_contested: bool = False  # a submitter who waits for a quota has less than their share
    gave_way: tuple[GaveWay, ...] = ()
    budgets: Mapping[str, Balance] = field(default_factory=dict)  # before this plan's grants
    over_budget: frozenset[Group] = frozenset()  # those with pilots that spend from a used-up budget
