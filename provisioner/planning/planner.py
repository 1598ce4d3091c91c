"""Puts the rules together: subtract supply, then offer what is left to each flavor in turn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from provisioner.config.settings import Settings
from provisioner.model import Group, Pilot, Purpose, Shape, Snapshot, Verdict
from provisioner.planning import overruns, removal, spares
from provisioner.planning.demand import Demand, Option
from provisioner.planning.evidence import Evidence
from provisioner.planning.limits import Limits
from provisioner.planning.packing import pack
from provisioner.planning.results import Grant, GroupPlan, Plan, Why
from provisioner.planning.schedd_limits import gather
from provisioner.planning.sharing import Bid, Limit, Quotas
from provisioner.planning.supply import Supply


@dataclass(eq=False, kw_only=True)
class _Bid(Bid):
    grant: Grant
    jobs: dict[Demand, int] = field(default_factory=dict)  # in each pilot


def plan(snapshot: Snapshot, settings: Settings, evidence: Evidence) -> Plan:
    return _Planner(snapshot, settings, evidence).plan()


class _Planner:
    def __init__(self, snapshot: Snapshot, settings: Settings, evidence: Evidence) -> None:
        self._snapshot, self._settings, self._evidence = snapshot, settings, evidence
        self._supply = Supply(snapshot, settings, evidence)
        self._limits = Limits(snapshot, settings, evidence, self._supply)
        self._quotas = Quotas(snapshot, settings, evidence)
        self._groups: dict[Group, GroupPlan] = defaultdict(GroupPlan)
        self._grants: list[Grant] = []
        self._had_a_first: set[Group] = set()

    def plan(self) -> Plan:
        demands, unread = gather(self._snapshot, self._settings, self._evidence)
        servable = sorted((demand for demand in demands if demand.options), key=self._place_in_line)
        self._supply.subtract(servable)
        self._supply.subtract(unread)
        for turn in range(max((len(demand.options) for demand in servable), default=0)):
            self._offer([(d, d.options[turn]) for d in servable if d.left and turn < len(d.options)])
        self._grant(list(self._spare_bids()))
        # A shape that is never placed must not keep the quota from those that would be.
        in_the_way = set() if unread else self._quotas.in_the_way(self._supply.long_queued)
        surplus = removal.surplus(self._snapshot, self._evidence, self._supply, in_the_way)
        waiting = (each for demand in demands + unread for each in demand.waiting())
        return Plan(
            dict(self._groups),
            tuple(overruns.noted(waiting, self._evidence)),
            tuple(self._grants),
            tuple(removal.removals(self._snapshot, self._settings, self._evidence, surplus)),
            surplus,
        )

    def _place_in_line(self, demand: Demand) -> tuple[object, ...]:
        """Classes that are sure to start come first; then those with the fewest choices, and the largest."""
        first, key = demand.options[0], demand.job_class.key
        doubtful = first.fit.verdict is not Verdict.YES or bool(
            self._limits.pauses.on(first.group, key, first.fit)
        )
        models = len(first.fit.gpu_models or first.flavor.gpus)
        size = [-size for size in first.fit.need or ()]
        # Others must not be given the pilots that wait for a deferred job, which can count on few.
        return doubtful, not demand.early, len(demand.options), models, size, key

    def _offer(self, offers: Sequence[tuple[Demand, Option]]) -> None:
        """Each demand asks one flavor. What that turns away goes on to the next, unless it is to wait."""
        alike: dict[tuple[object, ...], dict[Demand, tuple[Option, int]]] = defaultdict(dict)
        for demand, option in offers:
            if jobs := self._eligible(demand, option):
                purpose, limits = self._limits.of_launch(option.group, demand.job_class.key, option.fit)
                # Only fixed shapes are shared by classes: a sized pilot is as large as one job.
                sharing = None if option.flavor.shapes and purpose is Purpose.DEMAND else demand
                alike[option.group, purpose, tuple(limits), option.fit.gpu_models, sharing][demand] = (
                    option,
                    jobs,
                )
        bids = [bid for asks in alike.values() for bid in self._bids(asks)]
        self._add_ramp_and_pace(bids, dict(offers))
        self._grant(bids)
        for bid in bids:
            for demand, jobs in bid.jobs.items():
                self._settle(demand, bid, jobs)

    def _eligible(self, demand: Demand, option: Option) -> int:
        """How many of its jobs may have a new pilot of this flavor."""
        if option.fit.learned and not self._limits.retry_is_due(option.flavor.id):
            return 0
        jobs, job_class = demand.left, demand.job_class
        if wait := option.policy.min_job_wait:
            # The jobs that have a pilot are taken to be the oldest.
            jobs = min(jobs, job_class.waited.get(wait, 0) - sum(count for count, _, _ in demand.settled))
            if jobs < demand.left:
                demand.denied = demand.denied or (option.group, Why("min_job_wait", f"{wait:g} s"))
        return max(0, jobs - demand.slow.get(option.flavor.id, (0,))[0])

    def _bids(self, asks: dict[Demand, tuple[Option, int]]) -> Iterator[_Bid]:
        group = next(iter(asks.values()))[0].group
        needs = {demand: (option.fit.need or Shape(1), jobs) for demand, (option, jobs) in asks.items()}
        for pilots, content in pack(group.shape, needs):
            demand = next(iter(content))
            job_class, fit = demand.job_class, asks[demand][0].fit
            purpose, limits = self._limits.of_launch(group, job_class.key, fit)
            pilot = Pilot(
                "", group, purpose, job_class.key, gpu_models=fit.gpu_models, first_job=job_class.first_job
            )
            wait = max(self._wait_for(each, group) for each in content)
            yield _Bid(group, pilots, limits, grant=Grant(pilot, fit.reserve, wait), jobs=content)

    def _wait_for(self, demand: Demand, group: Group) -> float:
        """How long a pilot must wait for a deferred job: also for a later one, as they may swap pilots."""
        if not demand.early:
            return 0
        policy, snapshot = self._settings.policy(group.flavor_id), self._snapshot
        idle_timeout = policy.idle_timeout(snapshot.pool.negotiation_period)
        return demand.early.opens - snapshot.now + max(idle_timeout, demand.early.lead)

    def _add_ramp_and_pace(self, bids: list[_Bid], options: dict[Demand, Option]) -> None:
        by_group = defaultdict(list)
        for bid in bids:
            if bid.grant.pilot.purpose is not Purpose.PROBE:
                by_group[bid.group].append(bid)
        for group, some in by_group.items():
            fits = [options[demand].fit for bid in some for demand in bid.jobs]
            jobs = sum(bid.count * sum(bid.jobs.values()) for bid in some)
            beyond = sum(demand.beyond for demand in {demand for bid in some for demand in bid.jobs})
            pace = self._limits.pace(group, fits, jobs, sum(bid.count for bid in some), beyond)
            for bid in some:
                pilot = bid.grant.pilot
                paced = pilot.purpose is Purpose.DEMAND and self._limits.has_run(pilot.job_class)
                # Deferred jobs must start at their time, and cannot take turns on a few pilots.
                paced = paced and not any(demand.is_deferred for demand in bid.jobs)
                bid.limits += [pace] * paced + self._limits.ramp.limits(pilot)
            if self._limits.ramp.needs_a_first(group) and group not in self._had_a_first:
                self._had_a_first.add(group)
                some[0].exempt_from = some[0].limits[-1]

    def _spare_bids(self) -> Iterator[_Bid]:
        for observation in self._snapshot.backends.values():
            for flavor in observation.flavors:
                policy = self._settings.policy(flavor.id)
                for group, (count, wait) in spares.wanted(self._snapshot.now, flavor, policy.flavor).items():
                    if missing := count - self._supply.keep_spares(group, count):
                        purpose, limits = self._limits.of_launch(group, "", None)
                        yield _Bid(group, missing, limits, grant=Grant(Pilot("", group, purpose), wait=wait))

    def _grant(self, bids: Sequence[_Bid]) -> None:
        pauses = self._limits.pauses
        for bid in bids:
            flavor = bid.group.flavor_id
            bid.grant = replace(
                bid.grant,
                pilot=replace(bid.grant.pilot, revision=self._settings.policy(flavor).revision),
                avoid_nodes=tuple(pauses.avoided.get(flavor, ())),
                suspect_nodes=tuple(pauses.suspect.get(flavor, ())),
            )
        self._grants += [bid.grant for bid in self._quotas.grant(bids)]
        for bid in bids:
            row = self._groups[bid.group]
            row.wanted += bid.count
            row.granted += bid.granted
            row.why = row.why or (bid.stopped_by.why if bid.stopped_by else None)

    def _settle(self, demand: Demand, bid: _Bid, jobs_each: int) -> None:
        trial = bid.grant.pilot.purpose is Purpose.TRIAL
        detail = demand.job_class.fits[bid.group.flavor_id].detail
        demand.settle(
            bid.granted * jobs_each, bid.group, Why("trial", detail) if trial else Why("pilot_on_its_way")
        )
        limit: Limit | None = bid.stopped_by
        if not limit or limit.why.reason == "no_match":
            return
        why = Why("trial", detail) if limit.why.reason == "trial" else limit.why
        if limit.spills:
            demand.denied = demand.denied or (bid.group, why)
        else:
            demand.settle((bid.count - bid.granted) * jobs_each, bid.group, why)
