"""How the negotiator shares the pool, as plain frozen data: priorities, accounting groups and limits."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

NO_GROUP = ""  # the root of the tree of groups, which HTCondor calls <none>
NEW_REAL_PRIORITY = 0.5  # of a submitter who has used nothing


class Account(NamedTuple):
    """The negotiator's record of one submitter. The floor and the ceiling are in CPUs."""

    priority: float  # the effective one. Shares are in inverse proportion to it
    floor: float = 0
    ceiling: float = math.inf


class AccountingGroup(NamedTuple):
    name: str  # as the pool spells it
    quota: float = 0  # in CPUs; if it is dynamic, a fraction of what static quotas leave of the parent's
    dynamic: bool = False
    surplus: bool = False  # it may use quota that other groups leave
    regroup: bool = False  # its submitters also compete with those who are in no group
    factor: float | None = None  # the priority factor of its new submitters


class Holding(NamedTuple):
    """What one submitter has claimed."""

    cpus: int = 0  # for jobs without GPUs
    gpus: int = 0
    all_cpus: int = 0  # for all jobs. This is what a ceiling or a group's quota counts

    @classmethod
    def of(cls, cpus: int, gpus: int) -> "Holding":
        return cls(0 if gpus else cpus, gpus, cpus)

    def plus(self, other: "Holding", times: int = 1) -> "Holding":
        return Holding(self[0] + other[0] * times, self[1] + other[1] * times, self[2] + other[2] * times)


@dataclass(frozen=True)
class Policy:
    """The defaults make all submitters equal, and limit nothing."""

    accounts: Mapping[str, Account] = field(default_factory=dict)  # by submitter, with the domain
    groups: Mapping[str, AccountingGroup] = field(default_factory=dict)  # by the name in lower case
    default_factor: float = 1000
    nice_factor: float | None = None
    remote_factor: float | None = None
    local_domain: str = ""  # submitters of other domains are remote; empty if none is
    oversubscribed: bool = True  # a group's own submitters may use the quota that its subgroups also have
    # The negotiator's settings for concurrency limits, by their names in lower case.
    limit_settings: Mapping[str, float] = field(default_factory=dict)

    def account(self, submitter: str) -> Account:
        """Without a record: the one that the negotiator will make."""
        found = self.accounts.get(submitter) or ("@" not in submitter and self._without_domain.get(submitter))
        return found or Account(NEW_REAL_PRIORITY * self._factor(submitter))

    @cached_property
    def _without_domain(self) -> Mapping[str, Account]:
        """For a schedd that does not tell its domain: the names that only one account has."""
        pairs = [(name.rpartition("@")[0], account) for name, account in self.accounts.items()]
        counts = Counter(name for name, _ in pairs)
        return {name: account for name, account in pairs if name and counts[name] == 1}

    def _factor(self, submitter: str) -> float:
        if self.nice_factor and submitter.startswith("nice-user"):
            return self.nice_factor
        if (group := self.groups.get(self.group_of(submitter))) and group.factor:
            return group.factor
        is_remote = self.local_domain and "@" in submitter and not submitter.endswith(f"@{self.local_domain}")
        return (is_remote and self.remote_factor) or self.default_factor

    def group_of(self, submitter: str) -> str:
        """The name before its last dot, or else the nearest known ancestor of that."""
        group = NO_GROUP
        for part in submitter.rsplit("@", 1)[0].lower().split(".")[:-1] if self.groups else ():
            if (child := f"{group}.{part}" if group else part) not in self.groups:
                break
            group = child
        return group

    def concurrency_limit(self, name: str) -> float:
        names = (f"{name}_limit", f"concurrency_limit_default_{parent_of(name)}", "concurrency_limit_default")
        return next((self.limit_settings[each] for each in names if each in self.limit_settings), math.inf)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


@dataclass(frozen=True)
class Accounting:
    """The pool's policy, and the use of the pool that our own slots do not show."""

    policy: Policy = Policy()
    other_cpus: int = 0  # of all slots that are not our pilots', claimed or not
    held_elsewhere: Mapping[str, Holding] = field(default_factory=dict)  # on those, by submitter
    limits_in_use: Mapping[str, float] = field(default_factory=dict)  # by concurrency limit
    problem: str = ""  # what is not known, why, and what follows from that
