"""One pilot at a time while no collector answers, since new pilots could not join the pool."""

from collections.abc import Iterator

from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    if not situation.snapshot.pool.ok:
        yield Limit(Scope(), 1 - len(situation.on_their_way), Why(Reason.COLLECTOR_UNREAD), everywhere=True)
