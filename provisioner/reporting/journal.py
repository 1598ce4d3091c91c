"""Tells the log what has changed: each trouble when it begins and when it is over, and each launch."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import NamedTuple

from provisioner.engine import Cycle
from provisioner.model import FlavorId, Group, Purpose
from provisioner.planning.results import Waiting
from provisioner.reasons import wording_of
from provisioner.reporting.logs import tell
from provisioner.reporting.report import Json, example, group_json, warnings

CALM_CYCLES = 3  # a condition is over when it has been absent for so many, so that flapping makes no flood
RETELL_AFTER = 3600  # a condition whose detail has changed is told again, but no sooner than this
DRY_RUN_INTERVAL = 60  # between lines about one group
MOST_CONDITIONS = 50  # of one event, other than unread sources
_NEVER_READ = "no answer yet"  # the first reading's deadline will bring an answer or the real error


class _Condition(NamedTuple):
    event: str
    key: Hashable  # what stays the same while it lasts
    level: int
    begins: str | None  # None if it has been told elsewhere
    ends: str
    fields: Json
    detail: str = ""


@dataclass
class _Told:
    condition: _Condition
    at: float
    absent: int = 0


class Journal:
    def __init__(self, *, dry_run: bool = False) -> None:
        self._dry_run = dry_run
        self._told: dict[tuple[str, Hashable], _Told] = {}
        self._would_launch: dict[tuple[Group, Purpose], tuple[int, float]] = {}  # how many, and when told

    def __call__(self, cycle: Cycle) -> None:
        conditions = [*_unread(cycle), *_warnings(cycle)]
        if cycle.acted or self._dry_run:  # a standby leaves the jobs to the leader
            conditions += _waits(cycle)
        self._begin(conditions, cycle.snapshot.now)
        self._end({(each.event, each.key) for each in conditions}, cycle)
        grants = Counter((grant.pilot.group, grant.pilot.purpose) for grant in cycle.plan.grants)
        if cycle.acted:
            for (group, purpose), count in grants.items():
                _tell_launch("launching", group, purpose, count)
        elif self._dry_run:
            self._tell_dry_run(grants, cycle.snapshot.now)

    def _begin(self, conditions: list[_Condition], now: float) -> None:
        standing = Counter(event for event, _ in self._told)
        for each in conditions:
            if told := self._told.get((each.event, each.key)):
                told.absent = 0
                if each.detail == told.condition.detail or now - told.at < RETELL_AFTER:
                    continue
            elif standing[each.event] >= MOST_CONDITIONS and each.event != "unread":
                continue
            standing[each.event] += not told
            self._told[each.event, each.key] = _Told(each, now)
            if each.begins:
                tell(each.level, each.event, each.begins, **each.fields, detail=each.detail)

    def _end(self, present: set[tuple[str, Hashable]], cycle: Cycle) -> None:
        for key, told in list(self._told.items()):
            told.absent += key not in present
            if told.absent < CALM_CYCLES:
                continue
            del self._told[key]
            each, message = told.condition, told.condition.ends
            if each.event == "unread" and not any((s.kind, s.name) == each.key for s in cycle.sources):
                message = "{kind} {name} is no longer watched".format(**each.fields)
            if each.event != "waiting" or cycle.acted or self._dry_run:
                tell(INFO, f"{each.event}_over", message, **each.fields)

    def _tell_dry_run(self, grants: Counter[tuple[Group, Purpose]], now: float) -> None:
        """No pilot comes of a dry run's grants, so each cycle makes them again."""
        for key in grants.keys() | self._would_launch.keys():
            count, at = self._would_launch.get(key, (0, -float("inf")))
            if now - at < DRY_RUN_INTERVAL:
                continue
            if grants[key] != count:
                _tell_launch("would launch", *key, grants[key])
                self._would_launch[key] = (grants[key], now)
            elif not count:
                del self._would_launch[key]


def _tell_launch(verb: str, group: Group, purpose: Purpose, count: int) -> None:
    message = f"{verb} {count} for {purpose}: {group}"
    tell(INFO, verb.replace(" ", "_"), message, **group_json(group), purpose=purpose, pilots=count)


def _unread(cycle: Cycle) -> Iterator[_Condition]:
    for source in cycle.sources:
        if not source.ok and source.error != _NEVER_READ:
            subject = f"{source.kind} {source.name}"
            yield _Condition(
                "unread",
                (source.kind, source.name),
                WARNING,
                f"{subject} cannot be read: {source.error}",
                f"{subject} is read again",
                {"kind": source.kind, "name": source.name},
                source.error or "",
            )


def _warnings(cycle: Cycle) -> Iterator[_Condition]:
    errors = {f"backend {name}: {text}": name for name, text in cycle.errors.items()}
    for text in warnings(cycle):
        if name := errors.get(text):  # the actor has told it, when the call failed
            yield _Condition("failing", name, WARNING, None, f"backend {name} works again", {"backend": name})
        else:
            subject, colon, rest = text.partition(":")  # the digits of a backend's name do matter
            key = (subject if colon else "", re.sub(r"\d+", "", rest if colon else text))
            yield _Condition("warning", key, WARNING, text, f"no longer so: {text}", {}, text)


def _waits(cycle: Cycle) -> Iterator[_Condition]:
    jobs: Counter[tuple[FlavorId | None, str]] = Counter()
    first: dict[tuple[FlavorId | None, str], Waiting] = {}
    for waiting in cycle.plan.waiting:
        key = (waiting.group.flavor_id if waiting.group else None, waiting.why.reason)
        jobs[key] += waiting.jobs
        first.setdefault(key, waiting)
    for (flavor, reason), count in jobs.most_common():
        if (kind := wording_of(reason).kind) == "coming":
            continue
        waiting = first[flavor, reason]
        where, job, detail = f" for {flavor}" if flavor else "", example(waiting), waiting.why.detail
        yield _Condition(
            "waiting",
            (flavor, reason),
            WARNING if kind == "fault" else INFO,
            f"{count} job(s) wait{where}: {reason}"
            + (f", such as {job}" if job else "")
            + (f" ({detail})" if detail else ""),
            f"no more jobs wait{where}: {reason}",
            {"reason": reason, **(flavor._asdict() if flavor else {})},
            detail,
        )
