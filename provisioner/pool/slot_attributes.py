"""Chooses the slot attributes that the collector is asked for, from those that idle jobs read."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from provisioner.model import Queue
from provisioner.pool.turns import in_turns

MOST_ASKED = 300


def read_by_jobs(queues: Iterable[Queue]) -> frozenset[str]:
    """Submitters take turns. Each names first the attributes that most of its classes read."""
    alike = Counter((each.submitter, each.slot_attributes) for queue in queues for each in queue.classes)
    readers: dict[str, Counter[str]] = defaultdict(Counter)
    for (submitter, names), classes in alike.items():
        for name in names:
            readers[submitter][name] += classes
    chosen: set[str] = set()
    for name in in_turns(map(_most_read_first, readers.values())):
        chosen.add(name)
        if len(chosen) == MOST_ASKED:
            break
    return frozenset(chosen)


def _most_read_first(readers: Counter[str]) -> list[str]:
    return sorted(readers, key=lambda name: (-readers[name], name))
