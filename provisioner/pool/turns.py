"""Shares a limited number of places among submitters, so that one of them cannot take them all."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


def in_turns(lists: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first item of each list, then the second of each, and so on."""
    waiting = deque(map(iter, lists))
    while waiting:
        items = waiting.popleft()
        for item in items:
            yield item
            waiting.append(items)
            break
