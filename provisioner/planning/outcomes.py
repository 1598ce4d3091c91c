"""Turns the allocator's outcomes into the grants and the figures of a plan."""

import math
from collections import defaultdict
from collections.abc import Sequence

from provisioner.model import FlavorId, Group, Pilot, Purpose, Subgroup
from provisioner.planning.allocator import Allocation, Outcome
from provisioner.planning.demand import Demand
from provisioner.planning.limits import PilotRequest
from provisioner.planning.results import Grant, GroupPlan
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason


def grants(situation: Situation, allocations: Sequence[Allocation]) -> list[Grant]:
    errors = situation.evidence.launch_errors.latest
    order = [each for allocation in allocations for each in allocation.order]
    # A launcher stops at an error of the whole backend. So the group that failed last must try last.
    if errors:
        at = {scope: error.at for scope, error in errors.items()}
        order.sort(key=lambda e: max(at.get(Subgroup(e[0]), 0), at.get(Subgroup(e[0], e[1].made_for), 0)))
    return [_grant(situation, group, request) for group, request in order]


def _grant(situation: Situation, group: Group, request: PilotRequest) -> Grant:
    flavor, first = group.flavor_id, request.loads[0] if request.loads else None
    pilot = Pilot(
        "",
        group,
        request.purpose if situation.snapshot.pool.ok or not first else Purpose.PROBE,
        request.job_class,
        situation.settings.policy(flavor).revision,
        request.gpu_models,
        first_job=first.demand.job_class.first_job if first else "",
        made_for=request.made_for,
    )
    nodes = situation.pauses.nodes.avoided.get(flavor, ()), situation.pauses.nodes.suspect.get(flavor, ())
    return Grant(pilot, bool(first and first.fit.reserve), request.wait, *nodes, first and first.fit.account)


def by_group(outcomes: Sequence[Outcome], demands: Sequence[Demand]) -> dict[Group, GroupPlan]:
    """A job counts once: where it got a pilot or waits for one, or else where it was first refused."""
    left = [demand.left for demand in demands]
    groups: dict[Group, GroupPlan] = {}
    for group, request, granted, limit in outcomes:
        refused = request.pilots - granted
        if limit and limit.why.reason == Reason.NO_MATCH:
            refused = 0
        elif limit and limit.spills and request.loads:
            refused = min(refused, max(math.ceil(left[load.position] / load.jobs) for load in request.loads))
            for load in request.loads:
                left[load.position] = max(0, left[load.position] - refused * load.jobs)
        if granted or refused:
            last = groups.get(group, GroupPlan())
            why = last.why or (limit.why if limit and refused else None)
            groups[group] = GroupPlan(last.wanted + granted + refused, last.granted + granted, why)
    return groups


def probes_wanted(outcomes: Sequence[Outcome]) -> dict[FlavorId | Group, bool]:
    """Where a probe is wanted, and whether a quota stops it there."""
    probes: dict[FlavorId | Group, bool] = defaultdict(bool)
    for _, request, _, limit in outcomes:
        if request.pause and not any(request.pause.made_for):
            probes[request.pause.where] |= bool(limit and limit.quota is not None)
    return dict(probes)


def stopped_by_quota(outcomes: Sequence[Outcome]) -> set[Group]:
    """The groups that a quota stops, on flavors that get no pilot at all."""
    served = {each.group.flavor_id for each in outcomes if each.granted}
    stopped = (group for group, _, _, limit in outcomes if limit and limit.quota is not None)
    return {group for group in stopped if group.flavor_id not in served}
