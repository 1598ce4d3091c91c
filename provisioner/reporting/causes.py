"""Why jobs wait, as people are told. The limit that the plan names may be only an effect of the cause."""

from collections.abc import Container, Mapping, Sequence

from provisioner.engine import Cycle
from provisioner.model import Group, MadeFor, Pilot, State
from provisioner.planning.results import Waiting
from provisioner.reasons import Reason, Why

QUEUED = "their pilots are queued: "
# While the pilots that exist get no node, it would not help to raise one of these limits.
_LIMITS = (
    *(Reason.FIRST_BURST, Reason.RAMP, Reason.RESOURCE_QUOTA, Reason.QUOTA_PILOTS_PER_GROUP),
    *(Reason.QUOTA_PILOTS, Reason.QUOTA_CPUS, Reason.QUOTA_MEMORY, Reason.QUOTA_GPUS),
)
_WITH_DETAIL = (Reason.PILOT_ON_ITS_WAY, Reason.FIRST_BURST, Reason.RAMP)

_Alike = tuple[Group, MadeFor, tuple[str, ...]]  # pilots that need the same nodes


def waiting(cycle: Cycle) -> Sequence[Waiting]:
    """The plan's rows, with what the backend says of pilots that get no node."""
    if not (unplaced := _unplaced(cycle)):
        return cycle.plan.waiting
    return [_with_cause(row, unplaced, cycle) for row in cycle.plan.waiting]


def of_limit(why: Why, reasons: Container[str]) -> Why:
    """Why a group got fewer pilots than it wanted. Its jobs have these `reasons` in `waiting`."""
    is_replaced = why.reason in _LIMITS and why.reason not in reasons and Reason.PILOT_QUEUED in reasons
    return Why(Reason.PILOT_QUEUED) if is_replaced else why


def _unplaced(cycle: Cycle) -> dict[_Alike, Pilot]:
    """The oldest queued pilot of each kind, unless another of that kind has a node and no job yet."""
    queued: dict[_Alike, Pilot] = {}
    placed = set()
    for group, members in cycle.evidence.pilots.current.items():
        for each in members if group.backend not in cycle.snapshot.unread else ():
            if not (each.claimed or each.is_leaving):
                alike = (group, each.pilot.made_for, each.pilot.gpu_models)
                if each.state is not State.QUEUED:
                    placed.add(alike)
                elif each.pilot.detail:
                    queued.setdefault(alike, each.pilot)
    return {alike: pilot for alike, pilot in queued.items() if alike not in placed}


def _with_cause(row: Waiting, unplaced: Mapping[_Alike, Pilot], cycle: Cycle) -> Waiting:
    fit = row.job_class.fits.get(row.group.flavor_id) if row.group else None
    if not (row.group and fit and (pilot := unplaced.get((row.group, fit.made_for, fit.gpu_models)))):
        return row
    # Until `spill_after`, an autoscaler may still be adding a node.
    if row.why.reason in _LIMITS and cycle.snapshot.now - pilot.created > cycle.settings.scaling.spill_after:
        return row._replace(why=Why(Reason.PILOT_QUEUED, pilot.detail))
    if row.why.reason in _WITH_DETAIL and not row.why.detail:
        return row._replace(why=Why(row.why.reason, QUEUED + pilot.detail))
    return row
