"""How many queued pilots a submitter may have on a full flavor that others wait for too.

A backend usually starts its queue in order. Without a bound, a new submitter would wait behind hundreds.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from provisioner.accounting import Holding
from provisioner.model import FlavorId, Group, Pilot
from provisioner.planning import holdings, share_tree
from provisioner.planning.holdings import Holdings
from provisioner.planning.share_tree import Bounds


class QueueShare(NamedTuple):
    most: int
    queued: int
    excess: Sequence[Pilot]  # to withdraw


def find(
    queued: Iterable[Pilot], long_queued: Iterable[Pilot], pool: Holdings, total: int
) -> dict[Group, dict[str, QueueShare]]:
    """`queued` is the oldest first. A bound applies where half of a submitter's are long queued."""
    pilots: dict[tuple[Group, str], list[Pilot]] = defaultdict(list)
    waiting: dict[FlavorId, dict[str, list[Pilot]]] = defaultdict(lambda: defaultdict(list))
    for pilot in queued:
        if submitter := pool.started_for(pilot):
            pilots[pilot.group, submitter].append(pilot)
            waiting[pilot.group.flavor_id][submitter].append(pilot)
    long = Counter((pilot.group, pool.started_for(pilot)) for pilot in long_queued)
    full: dict[FlavorId, dict[str, list[Group]]] = defaultdict(lambda: defaultdict(list))
    for (group, submitter), some in pilots.items():
        if 2 * long[group, submitter] >= len(some) and len(waiting[group.flavor_id]) > 1:
            full[group.flavor_id][submitter].append(group)
    shares: dict[Group, dict[str, QueueShare]] = defaultdict(dict)
    for flavor, by_submitter in full.items():
        fair, equal = _fair(pool, waiting[flavor], total), total // len(waiting[flavor])
        for submitter, groups in by_submitter.items():
            most = max(1, fair[submitter] // len(groups))
            # A fair share changes whenever a pilot starts. So no pilot within an equal share is withdrawn.
            kept = max(most, equal // len(groups))
            for group in groups:
                some = pilots[group, submitter]
                shares[group][submitter] = QueueShare(most, len(some), some[kept : long[group, submitter]])
    return dict(shares)


def _fair(pool: Holdings, queued: Mapping[str, Sequence[Pilot]], total: int) -> dict[str, int]:
    """Divides so many queued pilots in proportion to what each submitter would get of their CPUs or GPUs."""
    groups = [pilot.group for some in queued.values() for pilot in some]
    gpus = bool(groups[0].shape.gpus)

    def size(group: Group) -> int:
        return holdings.amount(holdings.of_group(group), gpus=gpus)

    room = total * max(1, sum(map(size, groups)) / len(groups))
    bounds = {}
    for name, some in queued.items():
        held = holdings.amount(pool.in_pool.get(name, Holding()), gpus=gpus) - sum(
            size(p.group) for p in some
        )
        bounds[name] = Bounds(held, held + room)
    tree = share_tree.build(pool.policy, queued, pool.pool_cpus, gpus=gpus)
    shares = share_tree.divide(tree, room + sum(each.least for each in bounds.values()), bounds)
    return {name: math.floor(total * (shares[name] - bounds[name].least) / room + 1e-6) for name in queued}
