"""No pilots during a pause. After it, one probe at a time tests whether the fault is gone."""

from collections import defaultdict
from collections.abc import Iterator

from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.results import Pause
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    paused: dict[tuple[Pause, tuple[str, ...]], set[int]] = defaultdict(set)
    for request in wanted.requests:
        if request.pause:
            paused[request.pause, request.gpu_models].add(request.number)
    for (pause, models), numbers in paused.items():
        # One probe tests all the classes of a group whose pilots left unclaimed.
        own_probe = bool(pause.job_class) and pause.why.reason != Reason.PILOTS_UNCLAIMED
        probes = situation.probes.get(pause.where, ())
        if own_probe:  # the job is under suspicion, so its probe is a test until the job has ended
            probes = [each for each in probes if each.pilot.job_class == pause.job_class]
        else:
            probes = [each for each in probes if not each.claimed]
        # A probe that finds no room must not keep other shapes, or other GPU models, from their turn.
        is_probed = any(
            (each.pilot.group, each.pilot.gpu_models) == (wanted.group, models)
            or not situation.is_long_queued(each)
            for each in probes
        )
        scope = Scope.of(pause.where, pause.job_class if own_probe else pause.why.reason)
        yield Limit(scope, int(situation.now >= pause.until and not is_probed), pause.why, numbers)
