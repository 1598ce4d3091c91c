"""Separates a job's deferral time and cool-down from the rest of its ad. Runs in a worker.

Jobs that differ only in those times are then one class, which is fitted once, as if its time had come.
"""

import math
import re
from collections.abc import Mapping

import classad2

from provisioner.model import Timing
from provisioner.pool import ads

COOL_DOWN = "JobCoolDownExpiration"
_TIMES = ("deferraltime", "deferralpreptime", "deferralwindow", "scheddinterval")
_OPENS = "DeferralTime - DeferralPrepTime - ScheddInterval"
_CLOSES = "DeferralTime + DeferralWindow"
# What condor_submit adds to the Requirements of a deferred job, as HTCondor prints it.
_CLAUSE = (
    "((time() + ScheddInterval) >= (DeferralTime - DeferralPrepTime))"
    " && (time() < (DeferralTime + DeferralWindow))"
)
_FAR_AHEAD = str(2**40)
_SHORT_WAIT = 3600
_ARITHMETIC = re.compile(r"[\w\s.+*/()-]{1,200}", re.ASCII)
_CALL = re.compile(r"\w\s*\(")


def opens_after(time: float) -> str:
    """A constraint for deferred jobs that cannot be matched by then. A grouped ad may give undefined."""
    return f"{_OPENS} > {time:.0f}"


def closed_by(time: float) -> str:
    """Likewise, for those that can no longer be matched then."""
    return f"{_CLOSES} <= {time:.0f}"


def split(lines: dict[str, str], jobs: int, now: float) -> tuple[Timing | None, dict[str, str]]:
    """Takes the times out of `lines`. Returns them, and the attributes that were taken out."""
    taken = {name: lines.pop(name) for name in [COOL_DOWN.lower()] if name in lines}
    cool_down = ads.number(taken.get(COOL_DOWN.lower()))
    timing = Timing(jobs, cool_down=cool_down) if cool_down >= now else None
    if _CLAUSE not in lines.get("requirements", ""):
        return timing, taken
    start, prep, window, interval = (_seconds(lines.get(name), lines) for name in _TIMES)
    if "deferraltime" not in lines:  # a cron job, until its schedd has worked out the next start
        start = math.inf
    if start is None or prep is None or window is None or interval is None:
        return timing, taken  # such as `time() + 60`: the clause is then evaluated like any other
    read = {name.lower() for each in _TIMES for _, name in ads.references(lines.get(each, ""))}
    taken |= {name: lines.pop(name) for name in (*_TIMES, *read) if name in lines}
    for name, seconds in zip(_TIMES, (start, prep, window, interval), strict=True):
        if name in taken:
            taken[name] = f"{seconds:.0f}"
    lines["requirements"] = lines["requirements"].replace(_CLAUSE, "true")
    cool_down = timing.cool_down if timing else 0
    return Timing(jobs, start - prep - interval, start + window, start, prep, cool_down), taken


def for_pilots(taken: Mapping[str, str], times: Timing | None, now: float) -> dict[str, str]:
    """The values that a pilot's expressions see for the attributes that were taken out.

    A pilot adds a job's wait for its DeferralTime to its run time. A time in the far future gives every job
    of a class its longest possible wait. A job keeps its real time only if that wait would be much too long.
    """
    if not times or times.start is None or (times.opens <= now and times.start - times.opens > _SHORT_WAIT):
        return dict(taken)
    return {**taken, "deferraltime": _FAR_AHEAD}


def _seconds(text: str | None, lines: Mapping[str, str]) -> float | None:
    """The value of a number, or of arithmetic such as `QDate + 3600`. Anything else could be slow."""
    if not text or not _ARITHMETIC.fullmatch(text) or _CALL.search(text):
        return None
    if not math.isnan(number := ads.number(text, math.nan)):
        return number
    values = {name.lower(): lines.get(name.lower(), "") for _, name in ads.references(text)}
    if any(math.isnan(ads.number(value, math.nan)) for value in values.values()):
        return None
    value = classad2.ExprTree(ads.parsable(text)).eval(classad2.ClassAd(ads.ad_text(values)))
    return float(value) if type(value) in (int, float) and math.isfinite(value) else None
