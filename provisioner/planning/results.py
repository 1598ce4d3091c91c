"""What the planner returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from provisioner.model import Group, JobClass, Pilot
from provisioner.reasons import Why as Why


class Waiting(NamedTuple):
    """Some jobs of a class, and why they wait. Each idle job is in exactly one."""

    job_class: JobClass
    jobs: int
    group: Group | None  # None: no flavor serves them
    why: Why


@dataclass
class GroupPlan:
    wanted: int = 0  # new pilots, after supply and before limits
    granted: int = 0
    why: Why | None = None  # for the difference


@dataclass(frozen=True)
class Grant:
    """A pilot to launch, which has no name yet."""

    pilot: Pilot
    reserve: bool = False  # it waits for a job of its own shape
    wait: float = 0  # for a spare, or a deferred job: how long it waits for a first job
    avoid_nodes: tuple[str, ...] = ()
    suspect_nodes: tuple[str, ...] = ()


class Removal(NamedTuple):
    pilot: Pilot
    reason: str  # "ended", "surplus" or "stuck"


@dataclass(frozen=True)
class Plan:
    groups: Mapping[Group, GroupPlan] = field(default_factory=dict)
    waiting: tuple[Waiting, ...] = ()
    grants: tuple[Grant, ...] = ()
    removals: tuple[Removal, ...] = ()
    surplus: Mapping[str, int] = field(default_factory=dict)  # pilot -> cycles that nothing has needed it
