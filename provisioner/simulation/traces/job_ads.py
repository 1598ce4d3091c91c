"""Reads what `condor_history` prints, with -json, -jsonl or -long."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from provisioner.model import Shape
from provisioner.pool import ads, matching
from provisioner.simulation.traces.records import LARGEST_NUMBER, BadHistory, Record, Unusable

REMEDY = "save the output of `condor_history -json` or `condor_history -long`"

_UNIVERSES_WITHOUT_A_SLOT = {7, 9, 12}  # scheduler, grid and local
_RUN_TIMES = ("CommittedTime", "LastRemoteWallClockTime", "RemoteWallClockTime")
_PROVISIONED = ("CpusProvisioned", "MemoryProvisioned", "DiskProvisioned", "GPUsProvisioned")
_ASSIGNMENT = re.compile(r"([A-Za-z_'][^\s=]*)\s*=\s*(.*)")
_BETWEEN_ADS = re.compile(r"[\s\[\],]*")

_Ad = Mapping[str, object]  # by lower-case name: a JSON value, or ClassAd text wrapped as JSON has it


def record(ad: _Ad) -> Record:
    if _number(ad, "JobUniverse") in _UNIVERSES_WITHOUT_A_SLOT:
        raise Unusable("needed no slot")
    if not (submitted := _number(ad, "JobMaterializeDate") or _number(ad, "QDate")):
        raise Unusable("has no QDate")
    if not (seconds := _run_time(ad)):
        raise Unusable("never ran")
    job_id = tuple(ads.number(_text(ad.get(name))) for name in ("clusterid", "procid"))
    return Record(submitted, seconds, _text(ad.get("owner")), _need(ad), job_id)


def json_ads(text: str) -> Iterator[tuple[str, _Ad]]:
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


def long_ads(text: str) -> Iterator[tuple[str, _Ad]]:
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
                yield f"line {first}", ad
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
    text = _text(ad.get(name.lower()))
    if text.lower() == "undefined":
        return None
    number = ads.number(text, math.nan)
    if not 0 <= number < LARGEST_NUMBER:
        raise Unusable(f"has a {name} that is negative, too large or no number")
    return number


def _run_time(ad: _Ad) -> float:
    """The run time of the job's last run, if that is known."""
    if seconds := next(filter(None, (_number(ad, name) for name in _RUN_TIMES)), None):
        return seconds
    started, completed = _number(ad, "JobCurrentStartDate"), _number(ad, "CompletionDate")
    if not (started and completed):
        return 0
    if completed < started:
        raise Unusable("ended before it started")
    return max(1, completed - started)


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
                raise Unusable("has a request that is negative or no number") from None
            asked.append(_request(dimension, f"[{request} = {given}]"))
    return Shape(*asked)


@lru_cache(maxsize=4096)
def _request(dimension: int, text: str) -> int:
    try:
        job = matching.JobAd(text)
    except Exception:  # the bindings raise a different class in each release
        raise Unusable(f"has a {matching.REQUESTS[dimension]} that is no ClassAd expression") from None
    return job.request(dimension, None)
