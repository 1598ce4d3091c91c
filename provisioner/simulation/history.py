"""Reads what `condor_history` prints, with -json, -jsonl or -long, into a scenario's jobs."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from provisioner import files, sizes
from provisioner.model import Shape
from provisioner.pool import ads, matching
from provisioner.simulation.scenario import Job, JobKind

LARGEST_FILE = 512 * 2**20
MOST_JOBS = 200_000
LONGEST_SPAN = 366 * 86400
REMEDY = "save the output of `condor_history -json` or `condor_history -long`"

_UNIVERSES_WITHOUT_A_SLOT = {7, 9, 12}  # scheduler, grid and local
_RUN_TIMES = ("committedtime", "lastremotewallclocktime", "remotewallclocktime")
_PROVISIONED = ("cpusprovisioned", "memoryprovisioned", "diskprovisioned", "gpusprovisioned")
_UNBOUNDED = Shape(*[2**60] * 4)
_ASSIGNMENT = re.compile(r"([A-Za-z_'][^\s=]*)\s*=\s*(.*)")
_BETWEEN_ADS = re.compile(r"[\s\[\],]*")

_Ad = Mapping[str, object]  # by lower-case name: a JSON value, or ClassAd text wrapped as JSON has it


class BadHistory(Exception):
    """The text names the fault and its remedy."""


@dataclass(frozen=True)
class History:
    jobs: list[Job]
    start: float
    skipped: Mapping[str, int]  # why -> how many


def read_history(path: Path) -> History:
    text = _read(path)
    found: list[tuple[float, float, JobKind]] = []
    kinds: dict[tuple[str, Shape], JobKind] = {}
    skipped: Counter[str] = Counter()
    for where, ad in _json_ads(text) if text.lstrip()[:1] in ("[", "{") else _long_ads(text):
        try:
            submitted, seconds = _submitted(ad), _run_time(ad)
            if _number(ad, "jobuniverse") in _UNIVERSES_WITHOUT_A_SLOT:
                skipped["needed no slot"] += 1
            elif not seconds:
                skipped["never ran"] += 1
            else:
                key = (_text(ad.get("owner")), _need(ad))
                kind = kinds.setdefault(
                    key, JobKind(f"class-{len(kinds)}", key[1], submitter=key[0] or "user")
                )
                found.append((submitted, seconds, kind))
        except matching.Unsizable:
            skipped["has a request that is no number"] += 1
        except BadHistory as error:
            raise BadHistory(f"{where}: {error}") from None
        if len(found) > MOST_JOBS:
            raise BadHistory(f"has more than {MOST_JOBS:,} jobs; export fewer, with -limit or -since")
    if not found:
        raise BadHistory(f"has no job that ran on a slot; {REMEDY}, with RemoteWallClockTime")
    start = min(submitted for submitted, _, _ in found)
    jobs = [Job(submitted - start, seconds, kind) for submitted, seconds, kind in found]
    if max(job.submitted + job.seconds for job in jobs) > LONGEST_SPAN:
        raise BadHistory("spans more than a year; export a shorter period, with -since or -constraint")
    # The newest job comes first in a history, and its order should not matter.
    return History(sorted(jobs, key=lambda job: (job.submitted, job.seconds, job.kind.need)), start, skipped)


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


def _json_ads(text: str) -> Iterator[tuple[str, _Ad]]:
    """One ad at a time, so that an array, several arrays and one ad a line all read alike."""
    decoder, position, number = json.JSONDecoder(strict=False), 0, 0
    while (gap := _BETWEEN_ADS.match(text, position)) and gap.end() < len(text):
        number += 1
        try:
            ad, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise BadHistory(f"job {number} is not valid JSON ({error}); {REMEDY}") from None
        if not isinstance(ad, dict):
            raise BadHistory(f"item {number} is not a job; {REMEDY}")
        yield f"job {number}", {name.strip().lower(): value for name, value in ad.items()}
    if text.lstrip().startswith("[") and not text.rstrip().endswith("]"):
        raise BadHistory(f"is cut short after job {number}; export it again")


def _long_ads(text: str) -> Iterator[tuple[str, _Ad]]:
    """An empty line ends an ad, as does the banner in a schedd's own history file."""
    ad: dict[str, object] = {}
    first = 0
    for number, line in enumerate(map(str.strip, [*text.split("\n"), ""]), 1):
        if match := _ASSIGNMENT.fullmatch(line):
            name = match[1].lower()
            if name == "qdate" and name in ad:
                raise BadHistory(f"line {number}: a second QDate in one job; keep an empty line between jobs")
            first = first if ad else number
            ad[name] = f"/Expr({match[2]})/"
        elif not line or line.startswith(("***", "-- ")):
            if ad:
                yield f"the job at line {first}", ad
            ad = {}
        elif not line.startswith("#"):
            raise BadHistory(f"line {number} is not of the form `Name = value`; {REMEDY}")


def _text(value: object) -> str:
    """As ClassAd text."""
    if isinstance(value, str) and value.startswith("/Expr(") and value.endswith(")/"):
        return value[6:-2]
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?\s*", value):
        return value  # a tool that wrote every number as a string
    return "undefined" if value is None else json.dumps(value)


def _number(ad: _Ad, name: str) -> float | None:
    text = _text(ad.get(name))
    if text.lower() == "undefined":
        return None
    number = ads.number(text, math.nan)
    if not 0 <= number < 1e11:
        raise BadHistory(f"{name} is {text[:40]}, which is no time in seconds or size; {REMEDY}")
    return number


def _submitted(ad: _Ad) -> float:
    if (submitted := _number(ad, "jobmaterializedate") or _number(ad, "qdate")) is None:
        raise BadHistory(f"it has no QDate; {REMEDY}, and name QDate if you use -attributes")
    return submitted


def _run_time(ad: _Ad) -> float:
    """The run time of the job's last run, if that is known."""
    if seconds := next(filter(None, (_number(ad, name) for name in _RUN_TIMES)), None):
        return seconds
    started, completed = _number(ad, "jobcurrentstartdate"), _number(ad, "completiondate")
    return max(1, completed - started) if started and completed else 0


def _need(ad: _Ad) -> Shape:
    asked = []
    for dimension, request in enumerate(map(str.lower, matching.REQUESTS)):
        text = _text(ad.get(request)) if request in ad else "0"
        # The default requests are expressions over what the job used.
        names, _ = ads.reach([text], lambda name: _text(ad[name]) if name in ad else None)
        try:
            asked.append(_request(dimension, ads.ad_text({n: _text(ad[n]) for n in names} | {request: text})))
        except matching.Unsizable:
            if (given := _number(ad, _PROVISIONED[dimension])) is None:
                raise
            asked.append(_request(dimension, f"[{request} = {given}]"))
    need = Shape(*asked)
    # Requests that follow each job's own usage would make a class of every job.
    memory, disk = -(-max(1, need.memory_mib) // 128) * 128, sizes.round_up(need, _UNBOUNDED).disk_mib
    return Shape(max(1, need.cpus), memory, disk, need.gpus)


@lru_cache(maxsize=4096)
def _request(dimension: int, text: str) -> int:
    try:
        job = matching.JobAd(text)
    except Exception:  # the bindings raise a different class in each release
        raise BadHistory(f"{matching.REQUESTS[dimension]} is not a ClassAd expression; {REMEDY}") from None
    return job.request(dimension, None)
