"""The steps of a plan, in order: demand, less supply, gives requests, which the allocator grants."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set

from provisioner.config.settings import Settings
from provisioner.model import FlavorId, Group, Purpose, Snapshot, Subgroup, Verdict
from provisioner.planning import (
    arrivals,
    drains,
    nodes,
    pool_limits,
    rebalancing,
    removal,
    requests,
    schedd_limits,
    spares,
    submitter_shares,
    supply,
    timing,
    waiting,
)
from provisioner.planning.allocator import Allocator, Outcome
from provisioner.planning.demand import Demand, of_queues
from provisioner.planning.giving_way import GivingWay
from provisioner.planning.limits import Load, Wanted
from provisioner.planning.outcomes import by_group, grants, probes_wanted, stopped_by_quota
from provisioner.planning.results import Plan
from provisioner.planning.rules import RULES
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.state import Evidence


def plan(snapshot: Snapshot, settings: Settings, evidence: Evidence, previous: Plan) -> Plan:
    situation = Situation(snapshot, settings, evidence)
    read, unread = _demands(situation)
    read = pool_limits.apply(situation, read, previous.refused)
    demand_of = submitter_shares.demand(read)
    jobs_of: Counter[str] = Counter()
    for demand in read:
        jobs_of[demand.job_class.submitter] += demand.left
    line = sorted(
        (i for i, each in enumerate(read) if each.flavors), key=lambda i: _place(situation, read[i], jobs_of)
    )
    spares_wanted = spares.wanted(situation)
    # The jobs of an unread schedd get no new pilots, but they keep queued ones from being withdrawn.
    batches = [read[index] for index in line], unread
    coverage = supply.subtract(
        situation, batches, {alike: each.pilots for alike, each in spares_wanted.items()}
    )
    demands, unread = coverage.demands[: len(line)], list(coverage.demands[len(line) :])

    allocator, allocations = Allocator(situation, RULES, previous), []
    making_way = GivingWay(situation, coverage.spares, allocator, previous.gave_way)
    # In each round, every class asks its next flavor for the jobs that are left.
    for choice in range(max((len(each.flavors) for each in demands), default=0)):
        demands, wanted = _ask(situation, demands, choice, allocator.full_flavors(), coverage.jobs)
        allocations.append(allocator.allocate(wanted))
        demands = _after(demands, allocations[-1].outcomes, making_way)
    missing = {
        alike: (pilots - len(coverage.spares[alike]), wait)
        for alike, (pilots, wait) in spares_wanted.items()
        if pilots > len(coverage.spares[alike]) and alike.group.flavor_id not in making_way.flavors
    }
    allocations.append(allocator.allocate(requests.for_spares(situation, missing)))

    granted = grants(situation, allocations)
    rebalanced = rebalancing.find(situation, allocator.shortages, allocator.kept, demands, granted)
    for index, demand in zip(line, rebalanced.demands, strict=True):
        read[index] = demand
    # A shape that is never placed must not keep the quota from shapes that would be.
    for_others = allocator.pilots_to_withdraw(situation.long_queued) | rebalanced.to_withdraw
    surplus, counted_at = removal.surplus(situation, coverage.used, for_others, previous)
    outcomes = [outcome for allocation in allocations for outcome in allocation.outcomes]
    recent = arrivals.update(situation, (*read, *unread), previous.arrivals)
    released = drains.released(situation, coverage.used, previous)
    needed = coverage.used | released.keys()
    drained = drains.find(
        situation, needed, recent, stopped_by_quota(outcomes), making_way.to_drain, rebalanced.to_drain
    )
    return Plan(
        by_group(outcomes, demands),
        tuple(each for demand in (*read, *unread) for each in waiting.of_demand(situation, demand)),
        tuple(granted),
        tuple(removal.removals(situation, surplus, probes_wanted(outcomes), making_way.to_withdraw)),
        surplus,
        tuple(dict.fromkeys(each.request.pause for each in outcomes if each.request.pause)),
        situation.pauses.nodes.avoided,
        (*nodes.warnings(evidence), *filter(None, [situation.namesakes.warning])),
        tuple(drained),
        recent,
        counted_at,
        coverage.used,
        released,
        {
            each.job_class.key: sum(jobs.number for jobs in each.assigned)
            for each in demands
            if each.left and (each.first_rejection or each.slow)
        },
        tuple(each for each in allocator.kept if each[:2] not in rebalanced.beyond_share),
        rebalanced.beyond_share,
        demand_of,
        rebalanced.is_contested,
        tuple(making_way.gave_way),
        situation.budgets,
        frozenset(filter(situation.is_over_budget, evidence.pilots.by_group)),
    )


def _demands(situation: Situation) -> tuple[list[Demand], list[Demand]]:
    """Of the schedds that were read, and of the others."""
    read: list[Demand] = []
    unread: list[Demand] = []
    for queue, demands in of_queues(situation):
        demands = [timing.apply(situation, demand) for demand in demands]
        if queue.ok:
            read += schedd_limits.apply(situation, queue, demands)
        else:
            unread += demands
    return read, unread


def _place(situation: Situation, demand: Demand, jobs_of: Mapping[str, int]) -> tuple[object, ...]:
    """Classes that are sure to start come first. Then come those with the fewest choices, and the largest."""
    flavor, key = demand.flavors[0], demand.job_class.key
    fit = demand.fit(flavor)
    doubtful = fit.verdict is not Verdict.YES or bool(situation.pauses.on(demand.group(flavor), key, fit))
    models = len(fit.gpu_models or situation.flavors[flavor].gpus)
    # A deferred job can count on few pilots, so other jobs must not be given those that wait for it.
    is_batch, size = not situation.is_interactive(demand.job_class), [-each for each in fit.need or ()]
    urgency = doubtful, not demand.early, is_batch, len(demand.flavors), models, size
    # Of equal jobs, those of a small submitter come first. The negotiator will also serve them early.
    return *urgency, jobs_of[demand.job_class.submitter], key


def _ask(
    situation: Situation,
    before: Sequence[Demand],
    choice: int,
    full: Set[FlavorId],
    jobs_covered: Mapping[Subgroup, int],
) -> tuple[list[Demand], list[Wanted]]:
    demands = list(before)
    loads: dict[Group, list[Load]] = defaultdict(list)
    for position, demand in enumerate(before):
        if demand.left and choice < len(demand.flavors):
            flavor = demand.flavors[choice]
            if demand.first_rejection and flavor in full:  # it would only be refused again
                continue
            jobs, why_fewer = requests.eligible(situation, demand, flavor)
            if why_fewer:
                demands[position] = demand.rejected(demand.group(flavor), why_fewer)
            if jobs:
                loads[demand.group(flavor)].append(Load(position, demand, demand.fit(flavor), jobs))
    return demands, [
        Wanted(group, requests.for_jobs(situation, group, some), jobs_covered)
        for group, some in loads.items()
    ]


def _after(before: Sequence[Demand], outcomes: Sequence[Outcome], spares: GivingWay) -> list[Demand]:
    """Without the jobs that got a pilot, and those that wait where they are."""
    demands = list(before)
    for outcome in outcomes:
        group, request, granted, limit = outcome
        after_spares = spares.make_room(outcome)
        for position, _, fit, jobs in request.loads:
            demand = demands[position]
            if granted:
                trial = request.purpose is Purpose.TRIAL
                why = Why(Reason.TRIAL, fit.detail) if trial else Why(Reason.PILOT_ON_ITS_WAY)
                demand = demand.with_assigned(granted * jobs, group, why)
            if after_spares and limit:
                why = Why(limit.why.reason, "a spare is leaving to make room")
                demand = demand.with_assigned(after_spares * jobs, group, why)
            # Without a retry, a learned `no` is explained by the verdicts of all flavors.
            if limit and limit.why.reason != Reason.NO_MATCH:
                why = Why(Reason.TRIAL, fit.detail) if limit.why.reason == Reason.TRIAL else limit.why
                if limit.spills:
                    demand = demand.rejected(group, why)
                else:
                    demand = demand.with_assigned((request.pilots - granted) * jobs, group, why)
            demands[position] = demand
    return demands
