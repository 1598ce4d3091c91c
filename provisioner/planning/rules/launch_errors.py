"""After a failed launch, a group waits, and then tries one launch at a time."""

from collections.abc import Iterator

from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    group = wanted.group
    if not (errors := situation.evidence.launch_errors).latest:
        return
    is_trying = any(not each.listed for each in situation.pilots_of(group))
    for made_for, requests in wanted.by_made_for().items():
        if error := errors.of(group, made_for):
            scope = Scope.of(group, "" if error is errors.of(group) else made_for)
            amount = int(situation.now >= error.until and not is_trying)
            yield Limit(scope, amount, error.why, {request.number for request in requests})
