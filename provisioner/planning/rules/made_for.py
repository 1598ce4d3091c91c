"""Few pilots for an image or a user that has had no working pilot yet, and only probes after failures.

Anyone can name a thousand images that do not exist. So each submitter has `trial_pilots` probes at a time.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from provisioner.model import FlavorId, MadeFor
from provisioner.planning.limits import Limit, PilotRequest, Scope, Wanted
from provisioner.planning.results import Pause
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why
from provisioner.state.failures import OfMadeFor

_Paused = Sequence[tuple[Pause, Sequence[PilotRequest]]]


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    if not (by_made_for := {key: some for key, some in wanted.by_made_for().items() if any(key)}):
        return
    flavor, paused = wanted.group.flavor_id, []
    unregistered, registered = _pilots(situation, flavor)
    for made_for, requests in by_made_for.items():
        scope = OfMadeFor(flavor, made_for)
        if pause := situation.pauses.on_made_for(scope):
            paused.append((pause, requests))
        elif made_for not in registered and situation.evidence.failures.last_success(scope) < 0:
            amount = situation.settings.scaling.careful_burst - unregistered[made_for]
            why = Why(Reason.FIRST_BURST, f"no pilot for {made_for} has joined the pool yet")
            numbers = {request.number for request in requests if not request.interactive}
            yield Limit(Scope.of(flavor, made_for), amount, why, numbers, wanted.group in situation.slow)
    yield from _probes(situation, flavor, paused)


def _pilots(situation: Situation, flavor: FlavorId) -> tuple[Counter[MadeFor], set[MadeFor]]:
    """How many of the flavor's pilots have not joined the pool, and for what some have."""
    groups = situation.evidence.pilots.current.items()
    pilots = [each for group, members in groups if group.flavor_id == flavor for each in members]
    unregistered = Counter(each.pilot.made_for for each in pilots if not (each.slot or each.is_leaving))
    return unregistered, {each.pilot.made_for for each in pilots if each.slot}


def _probes(situation: Situation, flavor: FlavorId, paused: _Paused) -> Iterator[Limit]:
    """The image or the user that has not been tried for longest goes first."""
    pauses = situation.pauses
    unclaimed = (each.pilot for each in situation.probes.get(flavor, ()) if not each.claimed)
    probes = [(pilot, pause) for pilot in unclaimed if (pause := pauses.on_made_for(OfMadeFor.of(pilot)))]
    probed = {pause.made_for for _, pause in probes}
    under_way = Counter(situation.evidence.submitter_of(pilot.job_class) for pilot, _ in probes)
    chosen: Counter[str] = Counter()

    def own_pause_ends(requests: Sequence[PilotRequest]) -> float:
        own = pauses.of_made_for.get(OfMadeFor(flavor, requests[0].made_for))
        return own.until if own else 0

    for pause, requests in sorted(paused, key=lambda pair: own_pause_ends(pair[1])):
        submitter, numbers = requests[0].submitter, {request.number for request in requests}
        room = situation.settings.scaling.trial_pilots - under_way[submitter]
        if situation.now < pause.until or pause.made_for in probed or chosen[submitter] >= room:
            yield Limit(Scope.of(flavor), 0, pause.why, numbers)
        else:
            probed.add(pause.made_for)
            chosen[submitter] += 1
            yield Limit(Scope.of(flavor, pause.made_for), 1, pause.why, numbers)
            yield Limit(Scope.of(flavor, submitter), room, pause.why, numbers)
