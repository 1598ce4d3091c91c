"""After a failed launch, a group waits, and then tries one launch at a time."""

from collections.abc import Iterator

from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    group = wanted.group
    if error := situation.evidence.launch_errors.of(group):
        is_trying = any(not each.listed for each in situation.pilots_of(group))
        yield Limit(Scope.of(group), int(situation.now >= error.until and not is_trying), error.why)
