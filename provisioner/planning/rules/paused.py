"""No pilots where the operator has set `paused` or `drain`."""

from collections.abc import Iterator

from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    flavor = wanted.group.flavor_id
    if (policy := situation.settings.policy(flavor)).paused:
        detail = f"{flavor} has `drain = true`" if policy.drain else str(flavor)
        yield Limit(Scope.of(flavor), 0, Why(Reason.PAUSED, detail), everywhere=True)
