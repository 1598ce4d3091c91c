"""The ladder of sizes. Requests are rounded up to it, so that jobs of nearly one size share pilots."""

import math
from bisect import bisect_left

from provisioner.model import Shape

FLOOR = Shape(cpus=1, memory_mib=1024, disk_mib=1024, gpus=0)
_LONGEST_RESERVATION_AFTER_A_JOB = 120

# 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32...: no step adds more than a third to a request.
_RUNGS = sorted({(quarters << power) // 4 for power in range(62) for quarters in (4, 5, 6)})


def ladder(dimension: int, largest: int) -> list[int]:
    """Every size of one dimension of a shape, up to `largest`. GPUs are never rounded."""
    if Shape._fields[dimension] == "gpus":
        return list(range(largest + 1))
    return [rung for rung in _RUNGS[: bisect_left(_RUNGS, largest)] if rung >= FLOOR[dimension]] + [largest]


def round_up(need: Shape, largest: Shape) -> Shape:
    """The pilot for a job that `largest` holds."""
    sizes = zip(need[:3], FLOOR, largest, strict=False)
    cpus, memory, disk = (min(top, _RUNGS[bisect_left(_RUNGS, max(size, low))]) for size, low, top in sizes)
    return Shape(cpus, memory, disk, need.gpus)


def rung_below(shape: Shape) -> Shape:
    """Jobs that ask for more than this in every dimension are given `shape`. 0 is no bound."""
    return Shape(*([0, *ladder(dimension, size)][-2] for dimension, size in enumerate(shape)))


def reserved_for(idle_timeout: float, *, after_a_job: bool) -> int:
    """For how many seconds an empty pilot takes only jobs of its own shape.

    Without this, small jobs would keep a large pilot alive and mostly empty.
    """
    seconds = math.ceil(idle_timeout / 2)
    return min(seconds, _LONGEST_RESERVATION_AFTER_A_JOB) if after_a_job else seconds
