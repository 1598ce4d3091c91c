"""Turns jobs into pilots of one shape."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from provisioner.model import Shape

K = TypeVar("K")
LOOKAHEAD = 50  # classes tried for the rest of a pilot, which keeps packing linear


def pack(shape: Shape, jobs: Mapping[K, tuple[Shape, int]]) -> Iterator[tuple[int, dict[K, int]]]:
    """First fit, largest first. Yields how many pilots, and the jobs of each key in each of them."""
    left = {key: count for key, (_, count) in jobs.items()}
    keys = sorted(jobs, key=lambda key: -shape.copies_of(jobs[key][0]))
    while keys:
        free, content = shape, {}
        for key in reversed(keys[-LOOKAHEAD:]):
            if taken := min(left[key], free.copies_of(jobs[key][0])):
                content[key] = taken
                free = free.minus(jobs[key][0], taken)
            if not free.cpus:
                break
        pilots = min(left[key] // taken for key, taken in content.items())
        for key, taken in content.items():
            left[key] -= pilots * taken
        keys[-LOOKAHEAD:] = [key for key in keys[-LOOKAHEAD:] if left[key]]
        yield pilots, content
