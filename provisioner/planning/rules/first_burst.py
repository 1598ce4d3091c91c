"""Until a flavor has run a job, all its groups share `first_burst` unclaimed pilots.

Beyond that, a group without any may have one, up to one and a half times `first_burst` in all. Then only a
submitter without any may have one, up to twice `first_burst`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why

_WHY = Why(Reason.FIRST_BURST)


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    flavor = wanted.group.flavor_id
    if flavor in situation.evidence.flavors.proven:
        return
    slow, has_no_pilot_yet = flavor in situation.slow, not situation.unclaimed(wanted.group)
    pilots, burst = situation.unclaimed(flavor), situation.first_burst(wanted.group)
    new = situation.just_claimed(flavor) if situation.has_large_burst(wanted.group) else 0
    for models, requests in wanted.by_gpu_models().items():
        numbers = {request.number for request in requests}
        unclaimed, ignored = situation.count_unclaimed(flavor, models)
        amount = situation.first_burst(wanted.group, wanted.group.shape.weight) - unclaimed - new
        yield Limit(Scope.of(flavor, ignored), amount, _WHY, numbers, slow, allows_first=has_no_pilot_yet)

        left, newcomers = math.ceil(1.5 * burst) - len(pilots), defaultdict(set)
        if left <= 0:
            served = {situation.evidence.submitter_of(each.pilot.job_class) for each in pilots}
            for request in requests:
                if request.submitter not in served:
                    newcomers[request.submitter].add(request.number)
        for submitter, own in newcomers.items():
            yield Limit(Scope.of(flavor, ("submitter", submitter)), 1, _WHY, own, slow)
        others = numbers.difference(*newcomers.values())
        yield Limit(Scope.of(flavor, "groups"), left, _WHY, others, slow, withdraws=True)
        yield Limit(Scope.of(flavor, "all"), 2 * burst - len(pilots), _WHY, numbers, slow, withdraws=True)
