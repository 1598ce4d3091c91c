"""Logs what has changed: the start and the end of each problem, and each launch."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import NamedTuple

from provisioner.model import Group, Purpose
from provisioner.reasons import Kind, wording_of
from provisioner.reporting.logs import log_event
from provisioner.reporting.report import PilotType, Report, to_json

CYCLES_TO_END = 3  # a condition has ended when it is absent for so many, so that flapping cannot fill the log
REPEAT_AFTER = 3600  # a condition whose detail has changed is logged again, but no sooner than this
DRY_RUN_INTERVAL = 60  # between lines about one flavor and shape
MOST_CONDITIONS = 50  # of one event, other than unread sources
_NEVER_READ = "no answer yet"  # not logged: an answer or the real error comes by the first reading's deadline


class _Condition(NamedTuple):
    event: str
    key: Hashable  # what stays the same while it lasts
    level: int
    start_message: str | None  # None if its start is logged elsewhere
    end_message: str
    fields: Mapping[str, str]
    detail: str = ""


@dataclass
class _Logged:
    condition: _Condition
    at: float
    cycles_absent: int = 0


class Journal:
    def __init__(self, *, dry_run: bool = False) -> None:
        self._dry_run = dry_run
        self._logged: dict[tuple[str, Hashable], _Logged] = {}
        self._would_launch: dict[tuple[Group, Purpose], tuple[int, float]] = {}  # how many, and when logged

    def __call__(self, report: Report) -> None:
        conditions = [*_unread(report), *_warnings(report)]
        if report.acting or self._dry_run:  # a standby does not log waiting jobs, since the leader does
            conditions += _waits(report)
        self._log_new(conditions, report.time)
        self._log_ended({(each.event, each.key) for each in conditions}, report)
        if report.acting:
            for (group, purpose), count in report.grants.items():
                _log_launch("launching", group, purpose, count)
        elif self._dry_run:
            self._log_dry_run(report.grants, report.time)

    def _log_new(self, conditions: list[_Condition], now: float) -> None:
        counts = Counter(event for event, _ in self._logged)
        for each in conditions:
            if logged := self._logged.get((each.event, each.key)):
                logged.cycles_absent = 0
                if each.detail == logged.condition.detail or now - logged.at < REPEAT_AFTER:
                    continue
            elif counts[each.event] >= MOST_CONDITIONS and each.event != "unread":
                continue
            counts[each.event] += not logged
            self._logged[each.event, each.key] = _Logged(each, now)
            if each.start_message:
                log_event(each.level, each.event, each.start_message, **each.fields, detail=each.detail)

    def _log_ended(self, present: set[tuple[str, Hashable]], report: Report) -> None:
        for key, logged in list(self._logged.items()):
            logged.cycles_absent += key not in present
            if logged.cycles_absent < CYCLES_TO_END:
                continue
            del self._logged[key]
            each, message = logged.condition, logged.condition.end_message
            if each.event == "unread" and not any((s.kind, s.name) == each.key for s in report.sources):
                message = "{kind} {name} is no longer watched".format(**each.fields)
            if each.event != "waiting" or report.acting or self._dry_run:
                log_event(INFO, f"{each.event}_over", message, **each.fields)

    def _log_dry_run(self, grants: Mapping[tuple[Group, Purpose], int], now: float) -> None:
        """A dry run starts no pilots, so each cycle grants the same ones again. Only changes are logged."""
        for key in grants.keys() | self._would_launch.keys():
            before, at = self._would_launch.get(key, (0, -float("inf")))
            if now - at < DRY_RUN_INTERVAL:
                continue
            if (count := grants.get(key, 0)) != before:
                _log_launch("would launch", *key, count)
                self._would_launch[key] = (count, now)
            elif not count:
                del self._would_launch[key]


def _log_launch(verb: str, group: Group, purpose: Purpose, count: int) -> None:
    message, fields = f"{verb} {count} for {purpose}: {group}", to_json(PilotType.of_group(group))
    log_event(INFO, verb.replace(" ", "_"), message, **fields, purpose=purpose, pilots=count)


def _unread(report: Report) -> Iterator[_Condition]:
    for source in report.sources:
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


def _warnings(report: Report) -> Iterator[_Condition]:
    errors = {backend.error_warning: backend.name for backend in report.backends}
    for text in report.warnings:
        if name := errors.get(text):  # the failed call was logged when it happened
            yield _Condition("failing", name, WARNING, None, f"backend {name} works again", {"backend": name})
        else:
            # A warning stays the same when its figures change, but not when a backend's name does.
            subject, colon, rest = text.partition(":")
            key = (subject if colon else "", re.sub(r"\d+", "", rest if colon else text))
            yield _Condition("warning", key, WARNING, text, f"resolved: {text}", {}, text)


def _waits(report: Report) -> Iterator[_Condition]:
    for wait in report.waits:
        if (kind := wording_of(wait.reason).kind) is Kind.COMING:
            continue
        where = f" for {wait.flavor}" if wait.flavor else ""
        yield _Condition(
            "waiting",
            (wait.flavor, wait.reason),
            WARNING if kind is Kind.FAULT else INFO,
            f"{wait.jobs} job(s) wait{where}: {wait.reason}"
            + (f", such as {wait.example}" if wait.example else "")
            + (f" ({wait.detail})" if wait.detail else ""),
            f"no more jobs wait{where}: {wait.reason}",
            {"reason": wait.reason, **(wait.flavor._asdict() if wait.flavor else {})},
            wait.detail,
        )
