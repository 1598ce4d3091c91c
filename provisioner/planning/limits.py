"""What the rules and the allocator exchange: requests for pilots, and limits on them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import NamedTuple

from provisioner.model import ANY_JOB, Fit, FlavorId, Group, MadeFor, Purpose, Resource, Shape, Subgroup
from provisioner.planning.demand import Demand
from provisioner.planning.results import Pause
from provisioner.reasons import Why


class Load(NamedTuple):
    """The jobs of one class in one pilot."""

    position: int  # of the demand in the planner's list
    demand: Demand
    fit: Fit
    jobs: int


class PilotRequest(NamedTuple):
    """Identical pilots that are wanted."""

    number: int  # among the requests of its group
    pilots: int
    purpose: Purpose
    pause: Pause | None  # set for a probe
    loads: Sequence[Load] = ()  # empty for a spare. Only a fixed shape has more than one
    wait: float = 0  # for a spare, or a deferred job: how long a pilot waits for its first job
    made_for: MadeFor = ANY_JOB
    interactive: bool = False

    @property
    def job_class(self) -> str:
        return self.loads[0].demand.job_class.key if self.loads else ""

    @property
    def submitter(self) -> str:
        return self.loads[0].demand.job_class.submitter if self.loads else ""

    @property
    def gpu_models(self) -> tuple[str, ...]:
        return self.loads[0].fit.gpu_models if self.loads else ()


class Wanted(NamedTuple):
    """All that is asked of one group in one round. A rule is called once for each."""

    group: Group
    requests: Sequence[PilotRequest]
    jobs_covered: Mapping[Subgroup, int] = {}  # waiting jobs that existing pilots will take

    def by_made_for(self) -> dict[MadeFor, list[PilotRequest]]:
        found = defaultdict(list)
        for request in self.requests:
            found[request.made_for].append(request)
        return dict(found)

    def by_gpu_models(self) -> dict[tuple[str, ...], list[PilotRequest]]:
        """The requests for batch jobs and their trials, by the GPU models that their jobs accept."""
        found = defaultdict(list)
        for request in self.requests:
            if request.purpose in (Purpose.DEMAND, Purpose.TRIAL) and not request.interactive:
                found[request.gpu_models].append(request)
        return dict(found)


class Scope(NamedTuple):
    """The pilots that count against a limit. An empty field matches all."""

    backend: str = ""
    flavors: frozenset[str] = frozenset()
    shape: Shape | None = None
    name: Hashable = ""  # tells apart a rule's limits on the same pilots

    @classmethod
    def of(cls, where: FlavorId | Group, name: Hashable = "") -> "Scope":
        return cls(
            where.backend, frozenset([where.flavor]), where.shape if isinstance(where, Group) else None, name
        )

    def covers(self, where: FlavorId | Group) -> bool:
        """Whether all pilots of the flavor, or of the group, are in this scope."""
        shape = where.shape if isinstance(where, Group) else None
        return (
            self.backend in ("", where.backend)
            and (not self.flavors or where.flavor in self.flavors)
            and self.shape in (None, shape)
        )


class Limit(NamedTuple):
    """How much more a rule allows. A rule's limits with the same scope and resource share one count."""

    scope: Scope
    amount: int
    why: Why
    only: Set[int] | None = None  # the numbers of the requests that it applies to; None for all
    spills: bool = True  # the jobs may ask the next flavor. If False they wait, as pilots will soon follow
    resource: Resource = Resource.PILOTS
    quota: int | None = None  # the whole of a quota, which is shared fairly. `amount` is the unused part
    everywhere: bool = False  # the rule returns it for every group in the scope. This only saves time
    allows_first: bool = False  # it does not stop the first pilot that the plan grants to the group
    withdraws: bool = False  # pilots that have long been queued make room in it for a group that has none
    each: int | None = None  # what one of the group's pilots takes of `amount`, if that is not `resource`

    def taken(self, cost: Sequence[int]) -> int:
        """By one pilot that has this `Shape.cost`."""
        return cost[self.resource] if self.each is None else self.each
