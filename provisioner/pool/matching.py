"""One job against one slot, with HTCondor's own evaluator. Runs in a worker."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import classad2

from provisioner import image_names, slot_names
from provisioner.expressions import clauses, list_literal, literal
from provisioner.model import MadeFor, Shape
from provisioner.pool import ads, names
from provisioner.pool.slots import SET_BY_MATCHER

REQUESTS = ("RequestCpus", "RequestMemory", "RequestDisk", "RequestGPUs")
_RESOURCES = ("Cpus", "Memory", "Disk", "GPUs")
UNITS = (1, 1, 1024, 1)  # HTCondor counts disk in KiB
_LARGEST_REQUEST = 2**50
_LONGEST_CLAUSE = 300

# A job gets these once it has run. Until then they look like attributes of the slot.
_SET_LATER = re.compile(
    r"machineattr\w+\d|lastmatch(name\d+|time)|lastremote(host|pool|wallclocktime)|match_\w+"
    r"|num(job(starts|matches|completions|reconnects)|shadow(starts|exceptions)|restarts|(system)?holds)"
    r"|num(holds|vacates)byreason|numvacates|(last)?(hold|vacate)reason(code|subcode)?|lastvacatetime"
    r"|exit(code|signal|bysignal)|jobruncount|remotewallclocktime|memoryusage|residentsetsize|currenttime"
)
# Where an expression can be cut into the values that it compares.
_OPERATORS = re.compile(r"&&|\|\||=[?!]=|[<>=!]=|[<>?:,{}]|\bis(?:nt)?\b", re.IGNORECASE)
_MOST_OPERANDS = 50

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
    unknown: tuple[str, ...]  # slot attributes that it reads and that no pilot has advertised
    reads: frozenset[str]  # all slot attributes that it reads
    clause: str = ""
    of_pilot: bool = False  # the clause is the pilot's, not the job's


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


def _decoded(escapes: re.Match[str]) -> str:
    """HTCondor writes each byte of a character beyond ASCII in octal."""
    text = bytes(int(code, 8) for code in re.findall(r"\d+", escapes[0])).decode(errors="surrogateescape")
    return text if text and text.isprintable() else escapes[0]


def _short(text: str) -> str:
    text = re.sub(r"\\\\|(?:\\[23][0-7]{2})+", _decoded, text)
    text = re.sub(r"\b\d\.\d{15}E[+-]\d+", lambda real: str(float(real[0])), text)
    return text if len(text) <= _LONGEST_CLAUSE else text[:_LONGEST_CLAUSE] + "..."


class JobAd:
    def __init__(self, text: str) -> None:
        self.text = text
        self.ad = classad2.ClassAd(text)
        self._names = {name.lower() for name in self.ad}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._names  # the ad's own test decodes the value, which may fail

    def source(self, name: str) -> str | None:
        return ads.source(self.ad, name) if name in self else None

    def string(self, name: str) -> str:
        """An attribute's value, or nothing if that is not a string."""
        value = _value(name, self.ad, _NO_SLOT) if name in self else None
        return value if isinstance(value, str) else ""

    def image(self) -> str:
        """The registry image that it asks for, as it is written. Empty for none, or for a file."""
        if self.passes("WantDocker =?= true || WantContainer =?= true"):
            return ""
        if "ContainerImage" not in self:
            return self.string("DockerImage")
        name = self.string("ContainerImage")
        return name if name.startswith(image_names.PREFIX) else ""

    def slot_references(self, text: str) -> dict[str, str]:
        return {k: v for k, v in ads.reach([text], self.source)[1].items() if not _SET_LATER.fullmatch(k)}

    def passes(self, job_filter: str) -> str | None:
        """The clause of a filter that leaves this job out."""
        failed = (clause for clause in _clauses(job_filter) if not _number(_value(clause, self.ad, _NO_SLOT)))
        return next(map(_short, failed), None)

    def request(self, dimension: int, slot: "ResizableSlot | None") -> int:
        """What the job would take of a slot. Raises Unsizable."""
        name = REQUESTS[dimension]
        if name not in self:
            return 0
        value = _value(name, self.ad, slot.ad if slot else _NO_SLOT)
        number = _number(value)
        if number is not None and number >= 0:
            return math.ceil(min(number, _LARGEST_REQUEST) / UNITS[dimension])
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


class ResizableSlot:
    """A slot ad that can be given any size."""

    def __init__(
        self,
        attributes: Mapping[str, str],
        gpu: Mapping[str, str],
        known: frozenset[str],
        life: tuple[float, float],
        declared: frozenset[str],
    ) -> None:
        """`known` attributes need no trial pilot. `declared` ones are the same on every pilot."""
        self._attributes = {name: text for name, text in attributes.items() if name not in SET_BY_MATCHER}
        self._known = known | SET_BY_MATCHER
        self._unique = names.ATTRIBUTES.intersection(attributes) - declared
        self._reads_names = any(map(names.are_read_by, self._attributes.values()))
        self._gpu = ads.ad_text(gpu)
        self._shape: Shape | None = None
        self.ad = classad2.ClassAd(ads.ad_text(self._attributes | {f"gpus_{k}": v for k, v in gpu.items()}))
        self.ad[slot_names.RESERVED] = False
        self.ad["MyCurrentTime"] = _parse("time()")
        self._life = life
        self.set_clock()

    def set_clock(self) -> None:
        self.ad[slot_names.RETIRES], self.ad[slot_names.DIES] = (int(time.time() + t) + 1 for t in self._life)

    def make_for(self, made_for: MadeFor) -> None:
        name = image_names.parse(made_for.image)
        self.ad[slot_names.JOB_IMAGES] = _parse(list_literal(name.spellings()) if name else "undefined")
        self.ad[slot_names.USER] = _parse(literal(made_for.user) if made_for.user else "undefined")

    def sized(self, shape: Shape) -> "ResizableSlot":
        if shape != self._shape:
            self._shape = shape
            for name, size, unit in zip(_RESOURCES, shape, UNITS, strict=True):
                self.ad[name] = self.ad[f"Total{name}"] = self.ad[f"TotalSlot{name}"] = size * unit
            self.ad["AvailableGPUs"] = _parse("{" + ",".join([self._gpu] * shape.gpus) + "}")
        return self

    def unknown(self, reads: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(sorted(spelling for name, spelling in reads.items() if name not in self._known))

    def source(self, name: str) -> str | None:
        return self._attributes.get(name.lower())

    def duration(self, job: JobAd) -> int:
        declared = _number(_value(slot_names.JOB_DURATION, self.ad, job.ad))
        return max(0, math.ceil(min(declared or 0, _LARGEST_REQUEST)))

    def matches(self, job: JobAd) -> bool:
        return bool(job.ad.symmetricMatch(self.ad))

    def failures(self, job: JobAd) -> list[Failure]:
        """Why the two do not match; nothing if they do."""
        of_gpu = list(self._gpu_failures(job)) if self._shape and self._shape.gpus else []
        if not of_gpu and self.matches(job):
            return []
        found = list(of_gpu)
        for clause in _expanded("Requirements", job.source):
            if of_gpu and clause.lower().startswith("countmatches(my.requiregpus,"):
                continue  # it only repeats them
            if not _number(value := _value(clause, job.ad, self.ad)):
                found.append(self._job_failure(f"{_short(clause)} is {_shown(value)}", clause, job))
        for clause in _expanded("Requirements", self._attributes.get):
            if not _number(value := _value(clause, self.ad, job.ad)):
                detail = f"the pilot's requirement {_short(clause)} is {_shown(value)}"
                reads = self._own_references(clause, job)
                found.append(Failure(detail, self.unknown(reads), frozenset(reads), clause, of_pilot=True))
        return found or [Failure("the job and the pilot do not match", (), frozenset())]

    def avoided(self, job: JobAd) -> frozenset[str]:
        """The names with which this slot would no longer match the job. Only those in the job's ad are
        tried, so the cost does not depend on the number of pilots."""
        if not (self._reads_names or names.are_read_by(job.text)):
            return frozenset()
        found = set()
        for name, values in names.in_job(ads.lines(job.ad)):
            for attribute in self._unique:
                self.ad[attribute] = values[attribute]
            if not self.matches(job):
                found.add(name)
        for attribute in self._unique:
            self.ad[attribute] = _parse(self._attributes[attribute])
        return frozenset(found)

    def operands(self, job: JobAd, failure: Failure) -> set[float]:
        """The numbers that a clause compares, such as 5120 in `TARGET.Memory <= 5 * 1024`."""
        my, target = (self, job) if failure.of_pilot else (job, self)
        own, _ = ads.reach([failure.clause], my.source)
        texts = (failure.clause, *(my.source(name) or "" for name in sorted(own)))
        parts = [part for text in texts for part in _OPERATORS.split(text)][:_MOST_OPERANDS]
        values = (_number(_value(ads.parsable(_balanced(part)), my.ad, target.ad)) for part in parts)
        return {value for value in values if value}

    def _gpu_failures(self, job: JobAd) -> Iterator[Failure]:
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
                yield self._job_failure(f"{_short(clause)}{values} is not true of the GPU", clause, job)

    def _own_references(self, clause: str, job: JobAd) -> dict[str, str]:
        own, _ = ads.reach([clause], self._attributes.get)
        texts = (clause, *(self._attributes[name] for name in own))
        return {
            name.lower(): name
            for text in texts
            for scope, name in ads.references(text)
            if scope == "my" or (not scope and not _SET_LATER.fullmatch(name.lower()) and name not in job)
        }

    def _job_failure(self, detail: str, clause: str, job: JobAd) -> Failure:
        reads = job.slot_references(clause)
        for name in reads.keys() & self._attributes.keys():  # CUDACapability reads GPUs_Capability
            reads |= self._own_references(self._attributes[name], job)
        # A new pilot's name equals none that the job has, but only a real name can be tested for a pattern.
        compared = self._unique if names.are_only_compared(clause, job.source) else frozenset()
        unknown = self.unknown({name: spelling for name, spelling in reads.items() if name not in compared})
        return Failure(detail, unknown, frozenset(reads), clause)


def _balanced(text: str) -> str:
    """A piece of an expression, without the brackets that open or close outside it."""
    opened = []
    for index, character in enumerate(text):
        if character == "(":
            opened.append(index)
        elif character == ")" and not opened:
            return text[:index]
        elif character == ")":
            opened.pop()
    return text[opened[-1] + 1 :] if opened else text


def _expanded(text: str, source: Callable[[str], str | None], depth: int = 0) -> Iterator[str]:
    """The clauses of an expression, with those of any attribute that a clause only names, such as START."""
    for clause in _clauses(text):
        inner = source(clause.lower()) if clause.isidentifier() and depth < 5 else None
        if inner is None or (depth and inner in ("true", "false")):
            yield clause
        else:
            yield from _expanded(inner, source, depth + 1)
