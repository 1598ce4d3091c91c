"""Makes the report of a cycle."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from provisioner.engine import Cycle
from provisioner.model import Group, State
from provisioner.planning.results import Waiting
from provisioner.reporting import budgets, causes, drains, jobs
from provisioner.reporting.pilots import PilotTotals, ended_rows, live_rows, pilot_row, pilot_totals
from provisioner.reporting.report import (
    ACTIVE_STATES,
    BackendRow,
    FlavorRow,
    GroupRow,
    JobCount,
    PilotRow,
    RemovalRow,
    Report,
    Size,
    SourceRow,
)
from provisioner.reporting.submitters import submitter_rows

TOKEN_WARNING = 7 * 86400  # before a token is too short for a new pilot's life
# A pilot must see one negotiation cycle. The rest is for joining the pool, and for a cycle that is late.
LEAST_IDLE_PERIODS = 1.5


def make_report(cycle: Cycle, *, all_pilots: bool = False) -> Report:
    snapshot, plan = cycle.snapshot, cycle.plan
    totals = pilot_totals(cycle)
    all_waiting = causes.waiting(cycle)
    waiting, reasons = jobs.by_group(all_waiting), jobs.reason_rows(all_waiting)
    groups = tuple(
        _group_row(group, cycle, waiting.get(group, ()), totals.states.get(group, {}))
        for group in sorted({*plan.groups, *totals.states, *filter(None, waiting)})
    )
    backends = tuple(_backend_row(name, cycle, totals) for name in snapshot.backends)
    budget_rows = tuple(budgets.rows(cycle))
    of_budgets = filter(None, (row.warning for row in budget_rows))
    return Report(
        service=cycle.settings.service.name,
        time=snapshot.now,
        acting=cycle.acted,
        idle_jobs=sum(row.idle_jobs for row in reasons),
        running_jobs=totals.running_jobs,
        pilots={state: sum(row.pilots[state] for row in groups) for state in ACTIVE_STATES},
        reasons=reasons,
        groups=groups,
        unserved=jobs.unserved_rows(waiting.get(None, ())),
        sources=tuple(_source_rows(cycle)),
        flavors=tuple(_flavor_rows(cycle)),
        removals=tuple(RemovalRow(pilot=each.pilot.name, reason=each.reason) for each in plan.removals),
        live=live_rows(cycle, all_pilots=all_pilots),
        ended=ended_rows(cycle.evidence.pilots.ended.values()),
        poll_interval_s=cycle.settings.service.poll_interval,
        negotiation_period_s=snapshot.pool.negotiation_period,
        warnings=(
            *_warnings(cycle, backends),
            *drains.warnings(cycle),
            *of_budgets,
            *plan.warnings,
            *cycle.warnings,
        ),
        pauses=jobs.pause_rows(plan),
        images=drains.image_rows(cycle),
        drains=drains.drain_rows(cycle),
        submitters=submitter_rows(cycle),
        budgets=budget_rows,
        cycle_seconds=cycle.seconds,
        pool_token_expiry=cycle.token_expiry.get(None),
        backends=backends,
        waits=jobs.flavor_waits(all_waiting),
        grants=Counter((grant.pilot.group, grant.pilot.purpose) for grant in plan.grants),
        claimed=totals.claimed,
        just_ended=tuple(pilot_row(PilotRow, p) for p in cycle.evidence.pilots.just_ended if not p.inherited),
    )


def _group_row(
    group: Group, cycle: Cycle, waiting: Sequence[Waiting], states: Mapping[State, int]
) -> GroupRow:
    by_reason = defaultdict(list)
    for each in waiting:
        by_reason[each.why.reason].append(each)
    counts = {
        reason: JobCount(
            jobs=sum(each.jobs for each in some), reason=reason, detail=jobs.detail_of(some) or None
        )
        for reason, some in by_reason.items()
    }
    plan = cycle.plan.groups.get(group)
    why = plan and plan.why and causes.of_limit(plan.why, by_reason)
    # With a reason, the detail is that reason's. Without one, it is about all the jobs.
    detail = jobs.detail_of(by_reason.get(why.reason, ())) or why.detail if why else jobs.detail_of(waiting)
    return GroupRow.of_group(
        group,
        idle_jobs=sum(each.jobs for each in waiting),
        wanted=plan.wanted if plan else 0,
        granted=plan.granted if plan else 0,
        reason=why.reason if why else None,
        detail=detail or None,
        waiting=tuple(counts.values()),
        pilots={state: states.get(state, 0) for state in ACTIVE_STATES},
    )


def _source_rows(cycle: Cycle) -> Iterator[SourceRow]:
    for source in cycle.sources:
        yield SourceRow(
            kind=source.kind,
            name=source.name,
            ok=source.ok,
            error=source.error,
            age_s=round(source.age, 1) if source.ever_read else None,
            age_or_wait=source.age,
        )


def _flavor_rows(cycle: Cycle) -> Iterator[FlavorRow]:
    for flavor in cycle.snapshot.flavors:
        yield FlavorRow(
            backend=flavor.backend,
            flavor=flavor.name,
            max=Size.of(flavor.max),
            note=flavor.note or None,
            proven=flavor.id in cycle.evidence.flavors.proven,
            avoided_nodes=tuple(cycle.plan.avoided_nodes.get(flavor.id, ())),
        )


def _backend_row(name: str, cycle: Cycle, totals: PilotTotals) -> BackendRow:
    pilots = (cycle.settings.policy(flavor.id).pilot for flavor in cycle.snapshot.backends[name].flavors)
    return BackendRow(
        name=name,
        is_read=name not in cycle.snapshot.unread,
        error=cycle.errors.get(name),
        launches=cycle.launches.get(name),
        token_expiry=cycle.token_expiry.get(name),
        longest_pilot_life=max((pilot.lifetime + pilot.retirement for pilot in pilots), default=0),
        held=totals.held[name],
        used=totals.used[name],
        cost_per_hour=totals.cost_per_hour[name],
    )


def _warnings(cycle: Cycle, backends: Sequence[BackendRow]) -> Iterator[str]:
    """What works for now, or in part, but needs the operator."""
    now, period = cycle.snapshot.now, cycle.snapshot.pool.negotiation_period
    if cycle.answered("collector") and not any(source.kind == "schedd" for source in cycle.sources):
        yield "no schedds found: the collector lists none, or the [pool] filters exclude them all"
    if problem := cycle.snapshot.pool.accounting.problem:
        yield problem
    if (at := cycle.token_expiry.get(None)) and at - now < TOKEN_WARNING:
        yield f"the token in [pool] token_file {_expires(at - now)}; replace it"
    for backend in backends:
        name, observation = backend.name, cycle.snapshot.backends[backend.name]
        yield from (f"backend {name}: {text}" for text in observation.warnings if text)
        if backend.error_warning:
            yield backend.error_warning
        if (at := backend.token_expiry) and at - now < backend.longest_pilot_life + TOKEN_WARNING:
            yield f"backend {name}: the pilots' token {_expires(at - now)}; replace it"
        policies = {flavor.name: cycle.settings.policy(flavor.id) for flavor in observation.flavors}
        short = [
            flavor
            for flavor, policy in policies.items()
            if period and not policy.paused and policy.idle_timeout(period) < LEAST_IDLE_PERIODS * period
        ]
        if short:
            yield (
                f"backend {name}: the idle_timeout of {', '.join(short)} is under two negotiation cycles of"
                f' {period:.0f} s, so pilots may leave before their first match; set it to "auto"'
            )


def _expires(seconds: float) -> str:
    return "has expired" if seconds <= 0 else f"expires within {seconds // 86400 + 1:.0f} day(s)"
