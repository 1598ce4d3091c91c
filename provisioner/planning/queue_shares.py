"""How many queued pilots a submitter may have on a full backend that others wait for too.

A backend usually starts its queue in order. Without a bound, a new submitter would wait behind hundreds.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from provisioner.model import Group, Pilot


class QueueShare(NamedTuple):
    most: int
    pilots: Sequence[Pilot]  # those that are queued now, the oldest first


def find(
    queued: Iterable[Pilot], long_queued: Iterable[Pilot], submitters: Mapping[str, str], total: int
) -> dict[Group, dict[str, QueueShare]]:
    """By group and submitter. A bound applies only where the submitter's pilots have long been queued."""
    pilots: dict[tuple[Group, str], list[Pilot]] = defaultdict(list)
    waiting: dict[str, set[str]] = defaultdict(set)
    for pilot in queued:
        if submitter := submitters.get(pilot.job_class):
            pilots[pilot.group, submitter].append(pilot)
            waiting[pilot.group.backend].add(submitter)
    full: dict[tuple[str, str], set[Group]] = defaultdict(set)
    for pilot in long_queued:
        if submitter := submitters.get(pilot.job_class):
            full[pilot.group.backend, submitter].add(pilot.group)
    shares: dict[Group, dict[str, QueueShare]] = defaultdict(dict)
    for (backend, submitter), groups in full.items():
        if len(waiting[backend]) > 1:
            most = max(1, total // len(waiting[backend]) // len(groups))
            for group in groups:
                shares[group][submitter] = QueueShare(most, pilots[group, submitter])
    return dict(shares)
