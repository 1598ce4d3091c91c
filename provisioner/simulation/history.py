"""Reads a file of past jobs, in any of the formats, into a scenario's jobs."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from random import Random
from statistics import median_high
from typing import TypeVar

from provisioner import files, sizes
from provisioner.model import Shape
from provisioner.simulation.scenario import Job, JobKind
from provisioner.simulation.traces import job_ads, swf
from provisioner.simulation.traces.records import BadHistory, Record, Unusable

LARGEST_FILE = 512 * 2**20
MOST_JOBS = 200_000
LONGEST_SPAN = 366 * 86400

_UNBOUNDED = Shape(*[2**60] * 4)
_FIRST_CHARACTER = re.compile(r"^[ \t]*([^\s#])", re.MULTILINE)  # that is not in a comment
_SHORTEN = "keep a part of it, or export less with -limit or -since"

_Entry = TypeVar("_Entry")


@dataclass
class Skipped:
    """The jobs that are left out, by reason."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)  # the place in the file

    def add(self, why: str, where: str) -> None:
        self.counts[why] += 1
        self.first.setdefault(why, where)

    def lines(self) -> list[str]:
        return [
            f"jobs left out, as each {why}: {count} (first: {self.first[why]})"
            for why, count in self.counts.most_common()
        ]


@dataclass(frozen=True)
class History:
    jobs: list[Job]
    start: float
    skipped: Skipped


def read_history(path: Path) -> History:
    text, skipped = _read(path), Skipped()
    first = match[1] if (match := _FIRST_CHARACTER.search(text)) else ""
    if first == ";" or first.isdigit():
        found = _records(swf.lines(text), partial(swf.record, start=swf.start_of(text)), skipped)
        remedy = swf.REMEDY
    else:
        ads = job_ads.json_ads(text) if first in ("[", "{") else job_ads.long_ads(text)
        found = _records(ads, job_ads.record, skipped)
        remedy = f"{job_ads.REMEDY}, with QDate and RemoteWallClockTime"
    if not found:
        raise BadHistory("; ".join(["has no job that ran on a slot", *skipped.lines(), remedy]))
    records = _without_far_dates(found, skipped)
    start = min(record.submitted for record in records)
    if max(record.submitted for record in records) - start > LONGEST_SPAN:
        raise BadHistory(f"spans more than a year; {_SHORTEN}")
    return History(_jobs(records, start), start, skipped)


def _read(path: Path) -> str:
    too_large = "is larger than the limit of 512 MiB; export fewer jobs, or fewer attributes with -attributes"
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise BadHistory(too_large)
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)  # a pipe has no size
    except OSError as error:
        raise BadHistory(f"cannot be read: {error.strerror}; check the path and its rights") from None
    if len(data) > LARGEST_FILE:
        raise BadHistory(too_large)
    if data.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise BadHistory("is compressed; unpack it first")
    # Users' arguments and paths come in any encoding, and are not needed.
    return files.decode(data, errors="replace").replace("\xa0", " ").rstrip("\x1a\0")


def _records(
    entries: Iterable[tuple[str, _Entry]], parse: Callable[[_Entry], Record], skipped: Skipped
) -> dict[str, Record]:
    """By their place in the file."""
    found = {}
    for where, entry in entries:
        try:
            record = parse(entry)
            if record.seconds > LONGEST_SPAN:
                raise Unusable("ran for more than a year")
            found[where] = record
        except Unusable as why:
            skipped.add(str(why), where)
        if len(found) > MOST_JOBS:
            raise BadHistory(f"has more than {MOST_JOBS:,} jobs; {_SHORTEN}")
    return found


def _without_far_dates(found: Mapping[str, Record], skipped: Skipped) -> list[Record]:
    middle, near = median_high(record.submitted for record in found.values()), []
    for where, record in found.items():
        if abs(record.submitted - middle) <= LONGEST_SPAN:
            near.append(record)
        else:
            skipped.add("was submitted more than a year from most others", where)
    return near


def _jobs(records: Iterable[Record], start: float) -> list[Job]:
    kinds: dict[tuple[str, Shape], JobKind] = {}
    jobs = []
    # The order in the file must not matter, nor the run time: short jobs first would shorten the mean wait.
    shuffled = sorted(records)
    Random(0).shuffle(shuffled)
    for submitted, seconds, submitter, asked, _ in sorted(shuffled, key=attrgetter("submitted", "id")):
        need = _rounded(asked)
        if (submitter, need) not in kinds:
            kinds[submitter, need] = JobKind(f"class-{len(kinds)}", need, submitter=submitter)
        jobs.append(Job(submitted - start, seconds, kinds[submitter, need]))
    return jobs


def _rounded(need: Shape) -> Shape:
    """Requests that follow each job's own usage would make a class of every job."""
    memory = -(-max(1, need.memory_mib) // 128) * 128
    disk = sizes.round_up(sizes.FLOOR._replace(disk_mib=need.disk_mib), _UNBOUNDED).disk_mib
    return Shape(max(1, need.cpus), memory, disk, need.gpus)
