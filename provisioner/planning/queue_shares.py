"""How many queued pilots a submitter may have on a full flavor that others wait for too.

A backend usually starts its queue in order. Without a bound, a new submitter would wait behind hundreds.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from provisioner.model import FlavorId, Group, Pilot


class QueueShare(NamedTuple):
    most: int
    queued: int
    excess: Sequence[Pilot]  # to withdraw


def find(
    queued: Iterable[Pilot], long_queued: Iterable[Pilot], submitters: Mapping[str, str], total: int
) -> dict[Group, dict[str, QueueShare]]:
    """`queued` is the oldest first. A bound applies where half of a submitter's are long queued."""
    pilots: dict[tuple[Group, str], list[Pilot]] = defaultdict(list)
    waiting: dict[FlavorId, set[str]] = defaultdict(set)
    for pilot in queued:
        if submitter := submitters.get(pilot.job_class):
            pilots[pilot.group, submitter].append(pilot)
            waiting[pilot.group.flavor_id].add(submitter)
    long = Counter((pilot.group, submitters.get(pilot.job_class)) for pilot in long_queued)
    full: dict[tuple[FlavorId, str], list[Group]] = defaultdict(list)
    for (group, submitter), some in pilots.items():
        if 2 * long[group, submitter] >= len(some) and len(waiting[group.flavor_id]) > 1:
            full[group.flavor_id, submitter].append(group)
    shares: dict[Group, dict[str, QueueShare]] = defaultdict(dict)
    for (flavor, submitter), groups in full.items():
        most = max(1, total // len(waiting[flavor]) // len(groups))
        for group in groups:
            some = pilots[group, submitter]
            shares[group][submitter] = QueueShare(most, len(some), some[most : long[group, submitter]])
    return dict(shares)
