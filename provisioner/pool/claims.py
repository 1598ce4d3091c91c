"""Who has claimed what, as slot ads show it. Runs in a worker."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import zip_longest

import classad2

from provisioner.accounting import Holding
from provisioner.pool import ads
from provisioner.pool.syntax import parses

_OF_A_CLAIM = ("accountinggroup", "remoteuser", "cpus", "gpus")
_OF_CHILDREN = tuple(f"child{name}" for name in _OF_A_CLAIM)
ATTRIBUTES = ("partitionableslot", *_OF_A_CLAIM, *_OF_CHILDREN)
MOST_LIMITS = 100  # concurrency limits of one job. Any others bound nothing

_ITEM = re.compile(r'"(?:[^"\\]|\\.)*"|[^\s,{}"]+')
_LIMIT = re.compile(r"([a-z_]\w*(?:\.[a-z_]\w*)?)(?::(.*))?", re.ASCII)

Held = tuple[tuple[str, Holding], ...]


def held(lines: Mapping[str, str]) -> Held:
    """By submitter: the claims on a static slot, or on the children of a partitionable one."""
    names = _OF_CHILDREN if lines.get("partitionableslot") == "true" else _OF_A_CLAIM
    return _held(*[lines.get(name, "") for name in names])


@lru_cache(maxsize=4096)
def _held(*columns: str) -> Held:
    found: dict[str, Holding] = defaultdict(Holding)
    for group, user, cpus, gpus in zip_longest(*map(_ITEM.findall, columns), fillvalue=""):
        if submitter := _string(group) or _string(user):
            size = (max(0, int(ads.number(text))) for text in (cpus, gpus))
            found[submitter] = found[submitter].plus(Holding.of(*size))
    return tuple(found.items())


def _string(text: str) -> str:
    if not text.startswith('"'):
        return ""
    if "\\" in text and parses(text):
        return ads.string(classad2.ClassAd(f"[value = {text}]"), "value")
    return text[1:-1]


def of_slots(slots: Iterable[ads.ClassAd]) -> tuple[int, dict[str, Holding]]:
    """The CPUs of these slots, claimed or not, and what each submitter holds on them."""
    cpus, holdings = 0, defaultdict[str, Holding](Holding)
    for lines in map(ads.lines, slots):
        cpus += max(0, int(ads.number(lines.get("cpus"))))
        for submitter, holding in held(lines):
            holdings[submitter] = holdings[submitter].plus(holding)
            cpus += holding.all_cpus if lines.get("partitionableslot") == "true" else 0
    return cpus, dict(holdings)


def concurrency_limits(ad: ads.ClassAd) -> tuple[tuple[str, float], ...]:
    """Of a job or a claimed slot: each limit's name, and how much one job takes of it."""
    found = []
    for item in re.split(r"[,\s]+", ads.string(ad, "ConcurrencyLimits").lower(), maxsplit=MOST_LIMITS):
        if limit := _LIMIT.fullmatch(item):
            amount = ads.number(limit[2])
            found.append((limit[1], min(max(amount, 1e-6), 1e12) if amount > 0 else 1))
    return tuple(dict(found).items())


def limits_in_use(slots: Iterable[ads.ClassAd]) -> dict[str, float]:
    used: dict[str, float] = defaultdict(float)
    for slot in slots:
        for name, amount in concurrency_limits(slot):
            used[name] += amount
    return dict(used)
