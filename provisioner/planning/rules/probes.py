"""No pilots during a pause. After it, one probe at a time tests whether the fault is gone."""

from collections import defaultdict
from collections.abc import Iterator

from provisioner.model import FlavorId, Group, Purpose
from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.results import Pause
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    paused: dict[Pause, set[int]] = defaultdict(set)
    for request in wanted.requests:
        if request.pause:
            paused[request.pause].add(request.number)
    for pause, numbers in paused.items():
        # One probe tests all the classes of a group whose pilots left unclaimed.
        shared = not pause.job_class or pause.why.reason == Reason.PILOTS_UNCLAIMED
        scope = Scope.of(pause.where, pause.why.reason if shared else pause.job_class)
        is_due = situation.now >= pause.until and not _is_probed(situation, wanted.group, pause)
        yield Limit(scope, int(is_due), pause.why, numbers)


def _is_probed(situation: Situation, group: Group, pause: Pause) -> bool:
    if pause.job_class and pause.why.reason != Reason.PILOTS_UNCLAIMED:
        # The job is under suspicion, so its probe is a test until the job has ended.
        pilots = [each for each in situation.pilots_of(group) if each.pilot.job_class == pause.job_class]
    else:
        pilots = list(situation.unclaimed(pause.where))
    if isinstance(pause.where, FlavorId):  # a shape that finds no room must not keep others from their turn
        pilots = [each for each in pilots if each.pilot.group not in situation.slow]
    return any(each.pilot.purpose is Purpose.PROBE and not each.overdue for each in pilots)
