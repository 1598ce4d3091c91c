"""Planning rule 1: the shapes to try for a job, on a flavor that has no fixed ones. Runs in a worker."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from provisioner import sizes
from provisioner.model import Shape
from provisioner.pool.matching import REQUESTS, UNITS, Failure, JobAd, ResizableSlot, Unsizable

_DIMENSIONS = ("cpus", "memory", "disk", "gpus")
MEMORY_STEP = 128  # the startd may round a request up to this
_SMALLEST = Shape(1, MEMORY_STEP, 1, 0)  # the least that a job is given


def requests(job: JobAd, slot: ResizableSlot, shape: Shape) -> Shape:
    """What the job asks of a slot of this shape. Raises Unsizable."""
    return Shape(*(job.request(dimension, slot.sized(shape)) for dimension in range(len(shape))))


def resized(shape: Shape, dimension: int, size: int) -> Shape:
    return shape._replace(**{Shape._fields[dimension]: size})


def own_shape(job: JobAd, slot: ResizableSlot, largest: Shape) -> Shape:
    """A shape that holds the job's requests. They may depend on the slot, so this takes several rounds."""

    def asked_of(against: ResizableSlot | None) -> Shape:
        need = [0, 0, 0, 0]
        for dimension in range(len(need)):
            with contextlib.suppress(Unsizable):
                need[dimension] = min(job.request(dimension, against), largest[dimension])
        return sizes.round_up(Shape(*need)._replace(gpus=need[3] or min(1, largest.gpus)), largest)

    shapes = [asked_of(None)]
    while len(shapes) < 6 and (shape := asked_of(slot.sized(shapes[-1]))) not in shapes:
        shapes.append(shape)
    # A request that changes with the slot's size, and keeps changing, gets its largest value.
    return shapes[-1] if shape == shapes[-1] else Shape(*map(max, *shapes, shape))


def larger_shapes(
    job: JobAd, slot: ResizableSlot, own: Shape, largest: Shape
) -> Iterator[tuple[Shape, int, int]]:
    """For a job that takes more of a larger slot: `TARGET.Memory - 2000`, or a resizable job that would
    then end in time. Yields a shape, the dimension that was raised, and the size it was raised to."""
    for dimension, name in enumerate(_DIMENSIONS):
        if not any(read.endswith(name) for read in job.slot_references(REQUESTS[dimension])):
            continue
        for step in sizes.ladder(dimension, largest[dimension]):
            if step <= own[dimension]:
                continue
            shape = resized(own, dimension, step)
            try:
                asked = requests(job, slot, shape)
            except Unsizable:
                continue
            # A job that takes what is left over should be left a useful amount.
            if asked[dimension] >= sizes.FLOOR[dimension]:
                rounded = sizes.round_up(Shape(*map(min, asked, largest)), largest)
                yield Shape(*map(max, shape, rounded)), dimension, step


def within_bounds(
    job: JobAd, slot: ResizableSlot, shape: Shape, largest: Shape, failures: list[Failure]
) -> tuple[Shape, list[Failure]]:
    """For clauses about the slot's size, such as `TARGET.Cpus >= 8` or `TARGET.Memory <= 5000`: the
    shape that meets the most of them, and the failures that remain."""
    if not _about(failures, _DIMENSIONS):
        return shape, failures
    least = Shape(*map(min, shape, map(max, requests(job, slot, shape), _SMALLEST)))
    for grow in (False, True):  # a smaller pilot is cheaper, so it is tried first
        for dimension, name in enumerate(_DIMENSIONS):
            if not (unmet := _about(failures, [name])):
                continue
            now = shape[dimension]
            low, high = (now + 1, largest[dimension]) if grow else (least[dimension], now - 1)
            for size in _sizes(job, slot.sized(shape), unmet, dimension, low, high):
                other = resized(shape, dimension, size)
                found = slot.sized(other).failures(job)
                if len(_about(found, [name])) < len(unmet):
                    shape, failures, unmet = other, found, _about(found, [name])
                if not unmet:
                    break
    if _about(failures, _DIMENSIONS):  # a clause about several dimensions may need them all changed
        sides = zip(_DIMENSIONS, least, shape, strict=True)
        exact = Shape(*(asked if _about(failures, [name]) else size for name, asked, size in sides))
        if not slot.sized(exact).failures(job):
            return exact, []
        if not slot.sized(largest).failures(job):
            return _shrunk(job, slot, largest, shape), []
    return shape, failures


def _about(failures: Sequence[Failure], dimensions: Sequence[str]) -> list[Failure]:
    return [each for each in failures if any(read.endswith(tuple(dimensions)) for read in each.reads)]


def _sizes(
    job: JobAd, slot: ResizableSlot, unmet: Sequence[Failure], dimension: int, low: int, high: int
) -> list[int]:
    """Sizes worth trying: each step of the ladder, and after it the numbers in the clauses that would be
    rounded up to that step."""
    if low > high:
        return []
    steps = sizes.ladder(dimension, high)
    numbers = {number / UNITS[dimension] for each in unmet for number in slot.operands(job, each)}
    named = sorted({math.floor(number) for number in numbers}, reverse=True)
    near = (size + offset for offset in (0, -1, 1) for size in named)
    found = dict.fromkeys(size for size in (*steps[:-1], *near, low, high) if low <= size <= high)
    return sorted(found, key=lambda size: min(step for step in steps if step >= size))


def _shrunk(job: JobAd, slot: ResizableSlot, shape: Shape, least: Shape) -> Shape:
    """A shape that matches, made as small as it can be in each dimension in turn."""
    for dimension in reversed(range(len(shape))):  # GPUs cost the most
        steps = (step for step in sizes.ladder(dimension, shape[dimension]) if step >= least[dimension])
        smaller = [resized(shape, dimension, step) for step in steps]
        shape = next((each for each in smaller if not slot.sized(each).failures(job)), shape)
    return shape
