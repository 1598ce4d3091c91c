"""A cycle as JSON: what `plan --json` prints and `/status` serves."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from provisioner.engine import Cycle
from provisioner.model import Group, Pilot, State
from provisioner.planning.backoff import Pauses
from provisioner.planning.evidence import Live
from provisioner.planning.results import GroupPlan, Waiting
from provisioner.reasons import Why, wording_of

Json = dict[str, Any]
MOST_ROWS = 200  # of unserved jobs; the rest are summed by reason
MOST_PILOTS = 50
TOKEN_WARNING = 7 * 86400  # before a token is too short for a new pilot's life


def report(cycle: Cycle) -> Json:
    by_group: dict[Group | None, list[Waiting]] = defaultdict(list)
    for waiting in cycle.plan.waiting:
        by_group[waiting.group].append(waiting)
    states: dict[Group, Counter[str]] = defaultdict(Counter)
    for live in cycle.evidence.live.values():
        states[live.pilot.group][live.state] += 1
    groups = sorted({*cycle.plan.groups, *states, *filter(None, by_group)})
    ended = heapq.nlargest(MOST_PILOTS, cycle.evidence.ended.values(), key=lambda pilot: pilot.created)
    pauses = Pauses(cycle.snapshot.now, cycle.settings.scaling, cycle.evidence)
    return {
        "service": cycle.settings.service.name,
        "time": cycle.snapshot.now,
        "acting": cycle.acted,
        "idle_jobs": sum(waiting.jobs for waiting in cycle.plan.waiting),
        "running_jobs": sum(live.slot.running for live in cycle.evidence.live.values() if live.slot),
        "pilots": _states(sum(states.values(), Counter())),
        "reasons": _reasons(cycle.plan.waiting),
        "groups": [_group(g, cycle.plan.groups.get(g, GroupPlan()), by_group[g], states[g]) for g in groups],
        "unserved": _unserved(by_group[None]),
        "sources": [
            {
                "kind": s.kind,
                "name": s.name,
                "ok": s.ok,
                "error": s.error,
                "age_s": round(s.age, 1) if s.ever_read else None,
            }
            for s in cycle.sources
        ],
        "flavors": [
            {"backend": f.backend, "flavor": f.name, "max": f.max._asdict(), "note": f.note or None}
            | {"proven": f.id in cycle.evidence.proven, "avoided_nodes": pauses.avoided.get(f.id, [])}
            for observation in cycle.snapshot.backends.values()
            for f in observation.flavors
        ],
        "removals": [{"pilot": each.pilot.name, "reason": each.reason} for each in cycle.plan.removals],
        "live": [
            pilot_json(live.pilot, live.state)
            | {"problem": live.problem or None, "running_jobs": live.slot.running if live.slot else 0}
            for live in heapq.nsmallest(MOST_PILOTS, cycle.evidence.live.values(), key=_troubled_first)
        ],
        "ended": [pilot_json(pilot) for pilot in ended],
        "poll_interval_s": cycle.settings.service.poll_interval,
        "negotiation_period_s": cycle.snapshot.pool.negotiation_period,
        "warnings": list(warnings(cycle)),
    }


def example(waiting: Waiting) -> str | None:
    """A job to give to `provisioner explain`."""
    job_class = waiting.job_class
    return f"{job_class.schedd}#{job_class.first_job}" if job_class.first_job else None


def _reasons(waiting: Iterable[Waiting]) -> list[Json]:
    by_reason = defaultdict(list)
    for each in waiting:
        by_reason[each.why.reason].append(each)
    rows: list[Json] = []
    for reason, some in by_reason.items():
        largest, words = max(some, key=lambda each: each.jobs), wording_of(reason)
        rows.append(
            {
                "reason": reason,
                "kind": words.kind,
                "idle_jobs": sum(each.jobs for each in some),
                "meaning": words.meaning,
                "remedy": words.operator or None,
                "detail": largest.why.detail or None,
                "example": example(largest),
            }
        )
    return sorted(rows, key=lambda row: (row["kind"] != "fault", -row["idle_jobs"]))


def _troubled_first(live: Live) -> tuple[bool, float, str]:
    return not live.problem, -live.pilot.created, live.pilot.name


def group_json(group: Group) -> Json:
    return {"backend": group.backend, "flavor": group.flavor, **group.shape._asdict()}


def pilot_json(pilot: Pilot, state: State | None = None) -> Json:
    ending = pilot.ending
    return {
        "name": pilot.name,
        **group_json(pilot.group),
        "purpose": pilot.purpose,
        "state": state or pilot.state,
        "node": pilot.node or None,
        "created": pilot.created,
        "started": pilot.started,
        "ended": ending and ending.at,
        "cause": ending and ending.cause,
        "detail": (ending.detail if ending else pilot.detail) or None,
        "overrun": (ending and ending.overrun) or None,
        "jobs_run": ending and ending.jobs_run,
        "busy_seconds": ending and ending.busy_seconds,
    }


def _states(counts: Counter[str]) -> Json:
    return {state: counts[state] for state in State if state is not State.ENDED}


def _group(group: Group, plan: GroupPlan, waiting: list[Waiting], states: Counter[str]) -> Json:
    jobs: Counter[str] = Counter()
    for each in waiting:
        jobs[each.why.reason] += each.jobs
    details = (each.why.detail for each in waiting if each.why.detail)
    return {
        **group_json(group),
        "idle_jobs": jobs.total(),
        "wanted": plan.wanted,
        "granted": plan.granted,
        "reason": plan.why and plan.why.reason,
        "detail": (plan.why and plan.why.detail) or next(details, None),
        "waiting": [{"jobs": count, "reason": reason} for reason, count in jobs.items()],
        "pilots": _states(states),
    }


def _unserved(waiting: Iterable[Waiting]) -> list[Json]:
    jobs: Counter[Why] = Counter()
    examples: dict[Why, str] = {}
    for each in waiting:
        jobs[each.why] += each.jobs
        if job := example(each):
            examples.setdefault(each.why, job)
    for why, _ in jobs.most_common()[MOST_ROWS:]:
        count = jobs.pop(why)
        jobs[Why(why.reason, "various")] += count
    return [
        {"idle_jobs": count, "reason": why.reason, "detail": why.detail, "example": examples.get(why)}
        for why, count in jobs.most_common()
    ]


def warnings(cycle: Cycle) -> Iterator[str]:
    """What works for now, or in part, but needs the operator."""
    snapshot, settings = cycle.snapshot, cycle.settings
    period = snapshot.pool.negotiation_period
    if cycle.answered("collector") and not any(source.kind == "schedd" for source in cycle.sources):
        yield "no schedd is read: the collector lists none, or [pool] schedds and its like leave all out"
    if (at := cycle.token_expiry.get(None)) and at - snapshot.now < TOKEN_WARNING:
        yield f"the token in [pool] token_file {_expires(at - snapshot.now)}; replace it"
    for name, observation in snapshot.backends.items():
        yield from (
            f"backend {name}: {text}" for text in (*observation.warnings, cycle.errors.get(name)) if text
        )
        policies = [settings.policy(flavor.id) for flavor in observation.flavors]
        life = longest_life(cycle, name)
        if (at := cycle.token_expiry.get(name)) and at - snapshot.now < life + TOKEN_WARNING:
            yield f"backend {name}: the pilots' token {_expires(at - snapshot.now)}; replace it"
        if period and any(policy.idle_timeout(period) < 2 * period for policy in policies):
            yield (
                f"backend {name}: idle_timeout is under two negotiation cycles of {period:.0f} s,"
                ' so pilots may leave before their first match; set it to "auto"'
            )


def longest_life(cycle: Cycle, backend: str) -> float:
    pilots = (cycle.settings.policy(flavor.id).pilot for flavor in cycle.snapshot.backends[backend].flavors)
    return max((pilot.lifetime + pilot.retirement for pilot in pilots), default=0)


def _expires(seconds: float) -> str:
    return "has expired" if seconds <= 0 else f"expires within {seconds // 86400 + 1:.0f} day(s)"
