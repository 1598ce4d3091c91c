"""Reads the Standard Workload Format of the Parallel Workloads Archive: 18 numbers for each job."""

import math
import re
from collections.abc import Iterator

from provisioner.model import Shape
from provisioner.simulation.scenario import MONDAY_MORNING
from provisioner.simulation.traces.records import LARGEST_NUMBER, Record, Unusable

REMEDY = "the Standard Workload Format has 18 numbers on each line, separated by spaces"

_FIELDS = 18
_NUMBER, _SUBMITTED, _RUN_TIME, _STATUS, _USER = 0, 1, 3, 10, 11
_CPUS, _KIB_PER_CPU = (7, 4), (9, 6)  # requested, and used
_PARTS_OF_A_RUN = {2, 3, 4}  # statuses; the whole job has a line too
_START = re.compile(r"^[ \t]*;[ \t]*UnixStartTime:[ \t]*(\d{1,11})\b", re.MULTILINE | re.IGNORECASE)


def start_of(text: str) -> float:
    """The time that submission times count from."""
    return int(match[1]) if (match := _START.search(text)) else MONDAY_MORNING


def lines(text: str) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if fields := re.split("[;#]", line, maxsplit=1)[0].split():
            yield f"line {number}", fields


def record(fields: list[str], start: float) -> Record:
    try:
        numbers = [float(field) for field in fields]
    except ValueError:
        numbers = []
    if len(numbers) != _FIELDS or not all(abs(number) < LARGEST_NUMBER for number in numbers):
        raise Unusable(f"is not a line of {_FIELDS} numbers")
    # -1 stands for a value that is not known.
    cpus, kib = (next((numbers[i] for i in some if numbers[i] > 0), 0) for some in (_CPUS, _KIB_PER_CPU))
    if numbers[_STATUS] in _PARTS_OF_A_RUN:
        raise Unusable("is a part of another job")
    if numbers[_SUBMITTED] < 0:
        raise Unusable("has no submission time")
    if numbers[_RUN_TIME] <= 0:
        raise Unusable("never ran" if numbers[_RUN_TIME] == 0 else "has no run time")
    if not cpus:
        raise Unusable("has no number of processors")
    need = Shape(math.ceil(cpus), math.ceil(cpus * kib / 1024), 0, 0)
    submitter = f"user-{numbers[_USER]:.0f}"
    return Record(start + numbers[_SUBMITTED], numbers[_RUN_TIME], submitter, need, (numbers[_NUMBER],))
