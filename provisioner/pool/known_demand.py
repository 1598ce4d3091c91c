"""What is known of the pool's demand when some schedds or collectors cannot be read. Pure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from provisioner.model import COLLECTOR_REFILL, Queue

DEMAND_EXPIRES = 600  # the last demand of a schedd that cannot be read counts for this long


class LastReading(NamedTuple):
    """What the service has of one schedd."""

    queue: Queue | None  # None if it has never been read
    age: float  # since that reading, or else since the schedd was first listed
    ok: bool  # the latest attempt to read it succeeded


class KnownDemand(NamedTuple):
    queues: tuple[Queue, ...]
    complete: bool  # False while there may be demand that has not been seen; no pilot is then surplus


def known_demand(schedds: Sequence[LastReading], collector_uptime: float | None) -> KnownDemand:
    """`collector_uptime` is the longest among the collectors that answer, or None if none does."""
    queues = tuple(
        each.queue if each.ok else replace(each.queue, ok=False)
        for each in schedds
        if each.queue and (each.ok or each.age < DEMAND_EXPIRES)
    )
    if schedds:
        return KnownDemand(queues, all(each.queue or each.age > DEMAND_EXPIRES for each in schedds))
    # Only a collector that has had time to hear from every schedd shows that there is none.
    return KnownDemand((), collector_uptime is not None and collector_uptime >= COLLECTOR_REFILL)
