"""The pilots that the negotiator can give to a job once a claim ends, so that none has to be replaced."""

from collections.abc import Iterator

from provisioner.model import Fit, Group
from provisioner.planning.situation import Situation
from provisioner.state.pilots import ActivePilot


def fitting(situation: Situation, group: Group, fit: Fit) -> Iterator[ActivePilot]:
    """Only those of the job's own group: any other is reserved for jobs of its shape when it comes free."""
    pilots = situation.pilots_made_for(group, fit.made_for)
    staying = (each for each in pilots if not (each.is_leaving or each.problem))
    return (each for each in staying if _fits(situation, each, fit))


def _fits(situation: Situation, each: ActivePilot, fit: Fit) -> bool:
    pilot, slot = each.pilot, each.slot
    if not slot:
        return not fit.gpu_models or (bool(pilot.gpu_models) and set(pilot.gpu_models) <= set(fit.gpu_models))
    if slot.ad.id in fit.refused_by or not fit.avoids.isdisjoint(slot.names) or fit.learned:
        return False
    # Smaller jobs take each part that comes free, so the parts are never joined.
    places = (
        (slot.free.minus(size, -1) for _, size in slot.claims) if slot.running > 1 else [pilot.group.shape]
    )
    return slot.dies - situation.now >= fit.duration and any(fit.need and p.holds(fit.need) for p in places)
