"""On a full backend, each submitter may have only a share of the queued pilots."""

from collections.abc import Iterator

from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    for submitter, share in situation.queue_shares.get(wanted.group, {}).items():
        numbers = {request.number for request in wanted.requests if request.submitter == submitter}
        why = Why(Reason.NO_CAPACITY, f"others wait too, so {submitter} may have {share.most} queued pilots")
        yield Limit(Scope.of(wanted.group, submitter), share.most - share.queued, why, numbers)
