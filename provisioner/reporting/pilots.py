"""The parts of a report that are about pilots."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from provisioner.engine import Cycle
from provisioner.model import Cause, Group, Pilot, State
from provisioner.reporting import drains
from provisioner.reporting.report import LivePilotRow, PilotRow
from provisioner.state.pilots import ActivePilot

MOST_PILOTS = 50  # in each list
Row = TypeVar("Row", bound=PilotRow)


def pilot_row(kind: type[Row], pilot: Pilot, **changes: Any) -> Row:
    ending = pilot.ending
    has_exit_record = ending is not None and ending.jobs_run is not None
    fields = {
        "name": pilot.name,
        "purpose": pilot.purpose,
        "state": pilot.state,
        "node": pilot.node or None,
        "created": pilot.created or None,
        "started": pilot.started,
        "ended": ending and ending.at,
        "cause": ending and ending.cause,
        "detail": (ending.detail if ending else pilot.detail) or None,
        "overrun": (ending and ending.overrun) or None,
        "jobs_run": ending and ending.jobs_run,
        "busy_seconds": ending.busy_seconds if ending and has_exit_record else None,
        "held_seconds": _held_seconds(pilot),
        "image": pilot.image or None,
        "drain_reason": pilot.drain or None,
        "job_image": pilot.made_for.image or None,
        "user": pilot.made_for.user or None,
    }
    return kind.of_group(pilot.group, **fields | changes)


def _held_seconds(pilot: Pilot) -> int | None:
    if not pilot.ending:
        return None
    if since := pilot.placed or pilot.started:
        return round(max(0, pilot.ending.at - since))
    # With any other cause, it may have had a node that its backend never showed.
    return 0 if pilot.ending.cause is Cause.WITHDRAWN else None


def live_row(active: ActivePilot, cycle: Cycle) -> LivePilotRow:
    is_known = cycle.snapshot.pool.ok or active.pilot.started is None
    return pilot_row(
        LivePilotRow,
        active.pilot,
        state=active.state,
        problem=active.problem or None,
        running_jobs=active.slot.running if active.slot else 0 if is_known else None,
        outdated=cycle.evidence.pilots.is_outdated(active.pilot),
        draining=active.is_draining,
        cannot_drain=drains.obstacle(active, cycle) or None,
    )


def live_rows(cycle: Cycle, *, all_pilots: bool = False) -> tuple[LivePilotRow, ...]:
    """Those with a problem first, then the draining ones, the outdated ones, and the newest."""
    inventory = cycle.evidence.pilots

    def rank(active: ActivePilot) -> tuple[bool, bool, bool, float, str]:
        pilot, is_outdated = active.pilot, inventory.is_outdated(active.pilot)
        return not active.problem, not active.is_draining, not is_outdated, -pilot.created, pilot.name

    most = len(inventory.active) if all_pilots else MOST_PILOTS
    return tuple(live_row(each, cycle) for each in heapq.nsmallest(most, inventory.active.values(), key=rank))


def ended_rows(pilots: Iterable[Pilot]) -> tuple[PilotRow, ...]:
    newest = heapq.nlargest(MOST_PILOTS, pilots, key=lambda pilot: pilot.created)
    return tuple(pilot_row(PilotRow, pilot) for pilot in newest)


class PilotTotals(NamedTuple):
    states: dict[Group, Counter[State]]
    running_jobs: int
    held: dict[str, Counter[str]]  # backend -> "cpu" or "gpu" -> how many
    used: dict[str, Counter[str]]
    claimed: dict[str, Pilot]
    cost_per_hour: dict[str, float]


def pilot_totals(cycle: Cycle) -> PilotTotals:
    """Inherited pilots count only in `states` and `running_jobs`."""
    states, claimed, running_jobs = {}, {}, 0
    held: dict[str, Counter[str]] = defaultdict(Counter)
    used: dict[str, Counter[str]] = defaultdict(Counter)
    cost: dict[str, float] = defaultdict(float)
    for group, pilots in cycle.evidence.pilots.by_group.items():
        states[group] = Counter(active.state for active in pilots)
        running_jobs += sum(active.slot.running for active in pilots if active.slot)
        placed = [each for each in pilots if each.state is not State.QUEUED and not each.pilot.inherited]
        claimed.update({active.pilot.name: active.pilot for active in placed if active.claimed})
        cpus, gpus = group.shape.cpus, group.shape.gpus
        held[group.backend].update(cpu=cpus * len(placed), gpu=gpus * len(placed))
        price = cycle.settings.policy(group.flavor_id).price
        cost[group.backend] += len(placed) * price.per_hour(group.shape).cost
        busy = Counter(active.slot.free for active in placed if active.slot and active.slot.running)
        for free, count in busy.items():
            used[group.backend]["cpu"] += count * min(cpus, max(0, cpus - free.cpus))
            used[group.backend]["gpu"] += count * min(gpus, max(0, gpus - free.gpus))
    return PilotTotals(states, running_jobs, held, used, claimed, cost)
