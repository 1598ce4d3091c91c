"""No pilots during a pause. After it, one probe at a time tests whether the fault is gone."""

from collections import defaultdict
from collections.abc import Iterator

from provisioner.model import MadeFor
from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.results import Pause
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason
from provisioner.state.failures import OfMadeFor
from provisioner.state.pilots import ActivePilot


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    paused: dict[tuple[Pause, tuple[str, ...], MadeFor], set[int]] = defaultdict(set)
    for request in wanted.requests:
        if request.pause and not any(request.pause.made_for):  # the rule `made_for` has those
            paused[request.pause, request.gpu_models, request.made_for].add(request.number)
    if not paused:
        return
    group, alike = wanted.group, defaultdict(list)
    for each in situation.probes.get(group, ()):
        alike[each.pilot.made_for].append(each)
    ordinary = {
        where: [each for each in situation.probes.get(where, ()) if _tests_flavor(situation, each)]
        for where in (group, group.flavor_id)
    }
    for (pause, models, made_for), numbers in paused.items():
        # One probe tests all the classes of a group whose pilots left unclaimed.
        own_probe = bool(pause.job_class) and pause.why.reason != Reason.PILOTS_UNCLAIMED
        name: object = pause.job_class if own_probe else pause.why.reason
        if own_probe:  # the job is under suspicion, so its probe is a test until the job has ended
            probes = [each for each in alike[made_for] if each.pilot.job_class == pause.job_class]
        elif pause.job_class:
            probes, name = [each for each in alike[made_for] if not each.claimed], (name, made_for)
        else:
            probes = ordinary[pause.where]
        # A probe that finds no room must not keep other shapes, or other GPU models, from their turn.
        is_probed = any(
            (each.pilot.group, each.pilot.gpu_models) == (wanted.group, models)
            or not situation.is_long_queued(each)
            for each in probes
        )
        scope = Scope.of(pause.where, name)
        yield Limit(scope, int(situation.now >= pause.until and not is_probed), pause.why, numbers)


def _tests_flavor(situation: Situation, probe: ActivePilot) -> bool:
    pilot = probe.pilot
    return not (probe.claimed or pilot.made_for.image or situation.pauses.on_made_for(OfMadeFor.of(pilot)))
