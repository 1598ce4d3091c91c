"""The jobs of each class that need a pilot, and the flavors that could serve them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from provisioner.model import Fit, FlavorId, Group, JobClass, Queue, Verdict
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why


class Jobs(NamedTuple):
    """Some jobs of a class that have their reason."""

    number: int
    group: Group | None
    why: Why
    example: str = ""  # a job's id, if the first job of the class may have another reason


class Early(NamedTuple):
    """Deferred jobs that need a pilot now, although they cannot be matched yet."""

    jobs: int
    opens: float  # when the last of them can be matched
    lead: float  # the time that is allowed for getting a pilot
    why: Why


class Demand(NamedTuple):
    """A job class during planning. Each step returns a new value, with fewer jobs `left`."""

    job_class: JobClass
    read_at: float
    flavors: Sequence[FlavorId]  # that may serve it, the most preferred first
    left: int  # jobs with no pilot and no reason yet, unmaterialized ones included
    ineligible: tuple[Jobs, ...] = ()  # they get no pilot, even if one is free
    assigned: tuple[Jobs, ...] = ()  # they have a pilot, or wait for one in their group
    slow: Mapping[FlavorId, Jobs] = {}  # of those `left`, the jobs that a slow pilot would fit
    first_rejection: tuple[Group, Why] | None = None
    early: Early | None = None
    later: int = 0  # jobs that get no pilot now, but that its pilots will run after their first ones

    def fit(self, flavor: FlavorId) -> Fit:
        return self.job_class.fits[flavor]

    def group(self, flavor: FlavorId) -> Group:
        shape = self.job_class.fits[flavor].shape
        assert shape
        return Group(*flavor, shape)

    @property
    def first_group(self) -> Group | None:
        return self.group(self.flavors[0]) if self.flavors else None

    @property
    def is_servable(self) -> bool:
        return any(not self.fit(flavor).learned for flavor in self.flavors)

    @property
    def is_deferred(self) -> bool:
        return any(each.start is not None for each in self.job_class.timings)

    def capped(self, most: int, group: Group | None, why: Why) -> "Demand":
        """With at most so many jobs left."""
        if most >= self.left:
            return self
        idle = self.job_class.count - sum(jobs.number for jobs in self.ineligible)
        ineligible = (*self.ineligible, Jobs(max(0, idle - most), group, why))
        return self._replace(left=most, ineligible=ineligible, later=self.later + self.left - most)

    def with_assigned(self, number: int, group: Group | None, why: Why) -> "Demand":
        if not (number := min(number, self.left)):
            return self
        return self._replace(left=self.left - number, assigned=(*self.assigned, Jobs(number, group, why)))

    def rejected(self, group: Group, why: Why) -> "Demand":
        return self if self.first_rejection else self._replace(first_rejection=(group, why))


def of_queues(situation: Situation) -> Iterator[tuple[Queue, list[Demand]]]:
    flavors_for = _preferences(situation)
    for queue in situation.snapshot.queues:
        demands = []
        for each in queue.classes:
            jobs = each.count + each.unmaterialized
            demand = Demand(each, each.read_at or queue.read_at, flavors_for(each.fits), jobs)
            if each.blocked:
                demand = demand.with_assigned(jobs, None, each.blocked)
            elif not queue.ok:
                demand = demand._replace(
                    ineligible=(Jobs(jobs, None, Why(Reason.SCHEDD_UNREAD, queue.schedd)),)
                )
            demands.append(demand)
        yield queue, demands


def _preferences(situation: Situation) -> Callable[[Mapping[FlavorId, Fit]], list[FlavorId]]:
    """A function that gives the flavors which may serve a class, the most preferred first."""
    settings = situation.settings
    backends = {
        name: (each.preference, index) for index, (name, each) in enumerate(settings.backends.items())
    }
    positions = {flavor: index for index, flavor in enumerate(situation.flavors)}
    ranks: dict[tuple[FlavorId, tuple[str, ...]], tuple[object, ...]] = {}

    def rank(key: FlavorId, models: tuple[str, ...] = ()) -> tuple[object, ...]:
        """The operator's preferences come first, then the smallest GPU that serves the job."""
        if (key, models) not in ranks:
            flavor = situation.flavors[key]
            gpus = (gpu for gpu in flavor.gpus if not models or gpu.id in models)
            gpu = min(((each.memory_mib or float("inf"), each.capability or 0) for each in gpus), default=())
            preference = backends[key.backend], settings.policy(key).flavor.preference
            ranks[key, models] = preference, gpu, flavor.rank, positions[key]
        return ranks[key, models]

    # Sorting for each class would take most of the time of a plan. Only a choice of GPUs changes the order.
    usual_order = sorted(situation.flavors, key=rank)
    has_choice = {key for key, flavor in situation.flavors.items() if len(flavor.gpus) > 1}
    no = Verdict.NO

    def flavors_for(fits: Mapping[FlavorId, Fit]) -> list[FlavorId]:
        found = [
            key
            for key in usual_order
            if (fit := fits.get(key)) and fit.shape and (fit.verdict is not no or fit.learned)
        ]
        if any(fits[key].gpu_models for key in has_choice.intersection(found)):
            found.sort(key=lambda key: rank(key, fits[key].gpu_models))
        return found

    return flavors_for
