"""One job against one slot, with HTCondor's own evaluator. Runs in a worker."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import classad2

from provisioner import slot_names
from provisioner.expressions import clauses
from provisioner.model import Shape
from provisioner.pool import ads
from provisioner.pool.slots import SIZE_AND_CLOCK

REQUESTS = ("RequestCpus", "RequestMemory", "RequestDisk", "RequestGPUs")
_RESOURCES = ("Cpus", "Memory", "Disk", "GPUs")
_UNITS = (1, 1, 1024, 1)  # HTCondor counts disk in KiB
_LARGEST_REQUEST = 2**50
_LONGEST_CLAUSE = 300

# A job gets these once it has run. Until then they look like attributes of the slot.
_SET_LATER = frozenset({"memoryusage", "residentsetsize", "currenttime", "numjobstarts", "lastremotehost"})

_NO_SLOT = classad2.ClassAd()  # MY means nothing unless there is a TARGET too
_parse = lru_cache(maxsize=4096)(classad2.ExprTree)
_clauses = lru_cache(maxsize=4096)(clauses)


class Unsizable(Exception):
    def __init__(self, detail: str, unknown: tuple[str, ...] = ()) -> None:
        super().__init__(detail)
        self.unknown = unknown


@dataclass(frozen=True)
class Failure:
    """A clause that is not true."""

    detail: str
    unknown: tuple[str, ...]  # slot attributes that it reads and that no pilot has shown
    reads: frozenset[str]  # all slot attributes that it reads


def _value(text: str, my: ads.ClassAd, target: ads.ClassAd) -> Any:
    try:
        return _parse(text).eval(my, target)
    except UnicodeDecodeError:  # a string in Latin-1, say: it is neither true nor a number
        return classad2.Value.Error


def _number(value: Any) -> float | None:
    # Undefined and Error are integers too.
    if isinstance(value, classad2.Value) or not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return value


def _shown(value: Any) -> str:
    if isinstance(value, classad2.Value):
        return "undefined" if value is classad2.Value.Undefined else "an error"
    text = f'the string "{value}"' if isinstance(value, str) else str(value).lower()
    return _short(" ".join(text.split()))  # a reason is one line


def _short(text: str) -> str:
    text = re.sub(r"\b\d\.\d{15}E[+-]\d+", lambda real: str(float(real[0])), text)
    return text if len(text) <= _LONGEST_CLAUSE else text[:_LONGEST_CLAUSE] + "..."


class Job:
    def __init__(self, text: str) -> None:
        self.ad = classad2.ClassAd(text)
        self._names = {name.lower() for name in self.ad}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._names  # the ad's own test decodes the value, which may fail

    def source(self, name: str) -> str | None:
        return ads.source(self.ad, name) if name in self else None

    def slot_references(self, text: str) -> dict[str, str]:
        return {k: v for k, v in ads.reach([text], self.source)[1].items() if k not in _SET_LATER}

    def passes(self, job_filter: str) -> str | None:
        """The clause of a filter that leaves this job out."""
        failed = (clause for clause in _clauses(job_filter) if not _number(_value(clause, self.ad, _NO_SLOT)))
        return next(map(_short, failed), None)

    def request(self, dimension: int, slot: "Slot | None") -> int:
        """What the job would take of a slot. Raises Unsizable."""
        name = REQUESTS[dimension]
        if name not in self:
            return 0
        value = _value(name, self.ad, slot.ad if slot else _NO_SLOT)
        number = _number(value)
        if number is not None and number >= 0:
            return math.ceil(min(number, _LARGEST_REQUEST) / _UNITS[dimension])
        if value is classad2.Value.Undefined and name == "RequestGPUs":
            return 0
        source = _short(self.source(name) or "")
        shown = _shown(value)
        detail = (
            f"{name} is {shown}"
            if shown.lower().endswith(source.lower())
            else f"{name} = {source} is {shown}"
        )
        raise Unsizable(detail, slot.unknown(self.slot_references(name)) if slot else ())


class Slot:
    """A slot ad that can be given any size."""

    def __init__(
        self,
        attributes: Mapping[str, str],
        gpu: Mapping[str, str],
        known: frozenset[str],
        life: tuple[float, float],
    ) -> None:
        self._attributes = {name: text for name, text in attributes.items() if name not in SIZE_AND_CLOCK}
        self._known = known | SIZE_AND_CLOCK
        self._gpu = ads.ad_text(gpu)
        self._shape: Shape | None = None
        self.ad = classad2.ClassAd(ads.ad_text(self._attributes | {f"gpus_{k}": v for k, v in gpu.items()}))
        self.ad[slot_names.RESERVED] = False
        self._life = life
        self.set_clock()

    def set_clock(self) -> None:
        self.ad[slot_names.RETIRES], self.ad[slot_names.DIES] = (int(time.time() + t) + 1 for t in self._life)

    def sized(self, shape: Shape) -> "Slot":
        if shape != self._shape:
            self._shape = shape
            for name, size, unit in zip(_RESOURCES, shape, _UNITS, strict=True):
                self.ad[name] = self.ad[f"Total{name}"] = self.ad[f"TotalSlot{name}"] = size * unit
            self.ad["AvailableGPUs"] = _parse("{" + ",".join([self._gpu] * shape.gpus) + "}")
        return self

    def unknown(self, names: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(sorted(spelling for name, spelling in names.items() if name not in self._known))

    def duration(self, job: Job) -> int:
        declared = _number(_value(slot_names.JOB_DURATION, self.ad, job.ad))
        return max(0, math.ceil(min(declared or 0, _LARGEST_REQUEST)))

    def failures(self, job: Job) -> list[Failure]:
        """Why the two do not match; nothing if they do."""
        found = list(self._gpu_failures(job)) if self._shape and self._shape.gpus else []
        if not found and job.ad.symmetricMatch(self.ad):
            return []
        for clause in _expanded("Requirements", job.source):
            if not _number(value := _value(clause, job.ad, self.ad)):
                found.append(
                    self._failure(f"{_short(clause)} is {_shown(value)}", job.slot_references(clause))
                )
        for clause in _expanded("Requirements", self._attributes.get):
            if not _number(value := _value(clause, self.ad, job.ad)):
                detail = f"the pilot's requirement {_short(clause)} is {_shown(value)}"
                found.append(self._failure(detail, self._own_references(clause, job)))
        return found or [Failure("the job and the pilot do not match", (), frozenset())]

    def _gpu_failures(self, job: Job) -> Iterator[Failure]:
        # The startd applies RequireGPUs even where the job's Requirements do not.
        if (required := job.source("RequireGPUs")) in (None, "undefined"):
            return
        for clause in _clauses(required):
            job.ad["ProvisionerClause"] = _parse(clause)
            if not _number(
                _parse("countMatches(MY.ProvisionerClause, TARGET.AvailableGPUs)").eval(job.ad, self.ad)
            ):
                own = (name for _, name in ads.references(clause) if name in job)
                values = "".join(f", with {name} = {_short(job.source(name) or '')}," for name in own)
                yield self._failure(
                    f"{_short(clause)}{values} is not true of the GPU", job.slot_references(clause)
                )

    def _own_references(self, clause: str, job: Job) -> dict[str, str]:
        own, _ = ads.reach([clause], self._attributes.get)
        texts = (clause, *(self._attributes[name] for name in own))
        return {
            name.lower(): name
            for text in texts
            for scope, name in ads.references(text)
            if scope == "my" or (not scope and name.lower() not in _SET_LATER and name not in job)
        }

    def _failure(self, detail: str, reads: Mapping[str, str]) -> Failure:
        return Failure(detail, self.unknown(reads), frozenset(reads))


def _expanded(text: str, source: Callable[[str], str | None], depth: int = 0) -> Iterator[str]:
    """The clauses of an expression, looking into those that only name another, as START does."""
    for clause in _clauses(text):
        inner = source(clause.lower()) if clause.isidentifier() and depth < 5 else None
        if inner is None or (depth and inner in ("true", "false")):
            yield clause
        else:
            yield from _expanded(inner, source, depth + 1)
