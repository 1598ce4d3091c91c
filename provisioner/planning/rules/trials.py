"""Few pilots for jobs that may not match them."""

from collections import defaultdict
from collections.abc import Iterator

from provisioner.model import Pilot, Purpose
from provisioner.planning.limits import Limit, PilotRequest, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    group, unclaimed = wanted.group, situation.unclaimed(wanted.group)
    retries: set[int] = set()
    unknown: dict[tuple[tuple[str, ...], bool], list[PilotRequest]] = defaultdict(list)
    for request in wanted.requests:
        if request.purpose is Purpose.TRIAL:
            if request.loads[0].fit.learned:
                retries.add(request.number)
            else:
                unknown[_slot_kind(request)].append(request)
    if retries:  # of a learned `no`: one for the flavor, unless a pilot on its way will test it anyway
        amount = int(all(each.slot for each in unclaimed))
        yield Limit(Scope.of(group.flavor_id), amount, Why(Reason.NO_MATCH), retries)
    for kind, requests in unknown.items():
        # A trial that has registered still counts, since its ad may not have been fitted yet.
        testing = sum(
            _slot_kind(each.pilot) == kind and (not each.slot or each.pilot.purpose is Purpose.TRIAL)
            for each in unclaimed
        )
        yield Limit(
            Scope.of(group, kind),
            situation.settings.scaling.trial_pilots - testing,
            Why(Reason.TRIAL, requests[0].loads[0].fit.detail),
            {request.number for request in requests},
            spills=group in situation.slow,
        )


def _slot_kind(pilot: Pilot | PilotRequest) -> tuple[tuple[str, ...], bool]:
    """Pilots that differ in this advertise different slots."""
    return pilot.gpu_models, bool(pilot.made_for.image)
