"""No pilots on a backend that cannot be read, since we do not know how much of its quota is free."""

from collections.abc import Iterator

from provisioner.planning.limits import Limit, Scope, Wanted
from provisioner.planning.situation import Situation
from provisioner.reasons import Reason, Why


def limits(situation: Situation, wanted: Wanted) -> Iterator[Limit]:
    backend = wanted.group.backend
    if backend in situation.snapshot.unread:
        yield Limit(Scope(backend), 0, Why(Reason.BACKEND_UNREAD, backend), everywhere=True)
