"""What pilots have cost and done: the counters, and one line in the log for each pilot that ends.

Only the leader counts, and only from its first reading of a backend on. So nothing is counted twice after a
restart or a change of leader.
"""

import json
from logging import INFO, WARNING

from prometheus_client import CollectorRegistry, Counter, Histogram

from provisioner.model import FAILURES, Cause, DrainReason, Purpose
from provisioner.reporting.logs import log_event
from provisioner.reporting.metrics import drain_label
from provisioner.reporting.report import PilotRow, Report, to_json
from provisioner.usage import HOUR

REMEMBERED = 20_000  # ended pilots, in case a backend shows one again
LONGEST_GAP = 600  # beyond the poll interval; what pilots did while the process was frozen is not known
_FIRST_JOB_BUCKETS = (5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 4 * 3600, 24 * 3600)
_RESOURCES = ("cpu", "gpu")


class Accounts:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"provisioner_{name}", text, ("backend", *labels), registry=registry)

        self._ended = counter("pilots_ended", "Pilots that have ended.", "cause")
        self._drained = counter("pilots_drained", "Pilots that ended because they were asked to.", "reason")
        self._overruns = counter("pilot_overruns", "Pilots that ran out of memory or disk.", "resource")
        self._jobs = counter("jobs_run", "Jobs run by pilots that have ended.")
        self._held = counter("held_seconds", "CPU and GPU time held by pilots that have a node.", "resource")
        self._used = counter("used_seconds", "CPU and GPU time claimed by jobs on pilots.", "resource")
        self._cost = counter("cost", "The cost of pilots that have a node, at their prices.")
        self._first_job = Histogram(
            "provisioner_time_to_first_job_seconds",
            "From a pilot's launch to its first job.",
            ("backend",),
            buckets=_FIRST_JOB_BUCKETS,
            registry=registry,
        )
        self._counting_since: dict[str, float] = {}  # by backend
        self._last: Report | None = None
        self._seen_ended: dict[str, None] = {}  # pilot names, the oldest first

    def __call__(self, report: Report) -> None:
        last, self._last = self._last, report
        names = [backend.name for backend in report.backends]
        for name in names:
            self._start_at_zero(name)
        self._counting_since = {
            name: at for name, at in self._counting_since.items() if report.acting and name in names
        }
        for pilot in report.just_ended:
            if pilot.name not in self._seen_ended and pilot.backend in self._counting_since:
                self._count_ending(pilot)
                _log_ending(pilot)
            self._seen_ended[pilot.name] = None
            if len(self._seen_ended) > REMEMBERED:
                del self._seen_ended[next(iter(self._seen_ended))]
        if last and self._counting_since:
            self._count_first_jobs(last, report)
            self._count_time(report.time - last.time, report)
        for backend in report.backends:
            if report.acting and backend.is_read:
                self._counting_since.setdefault(backend.name, report.time)

    def _start_at_zero(self, backend: str) -> None:
        """Prometheus sees no increase in a series that appears at 1."""
        self._jobs.labels(backend)
        self._cost.labels(backend)
        self._first_job.labels(backend)
        for cause in Cause:
            self._ended.labels(backend, cause)
        for reason in DrainReason:
            self._drained.labels(backend, reason)
        for resource in ("memory", "disk"):
            self._overruns.labels(backend, resource)
        for resource in _RESOURCES:
            self._held.labels(backend, resource)
            self._used.labels(backend, resource)

    def _count_first_jobs(self, last: Report, report: Report) -> None:
        for pilot in (pilot for name, pilot in report.claimed.items() if name not in last.claimed):
            since = self._counting_since.get(pilot.group.backend)
            # An older pilot may have run jobs before we counted. Backends give whole seconds.
            is_new = since is not None and pilot.created > since - 1
            if is_new and pilot.purpose is not Purpose.SPARE:  # spares are meant to wait
                self._first_job.labels(pilot.group.backend).observe(max(0, report.time - pilot.created))

    def _count_time(self, seconds: float, report: Report) -> None:
        if not 0 < seconds < report.poll_interval_s + LONGEST_GAP:
            return
        for backend in report.backends:
            if backend.is_read and backend.name in self._counting_since:
                self._cost.labels(backend.name).inc(backend.cost_per_hour * seconds / HOUR)
                for counter, amounts in ((self._held, backend.held), (self._used, backend.used)):
                    for resource, amount in amounts.items():
                        counter.labels(backend.name, resource).inc(amount * seconds)

    def _count_ending(self, pilot: PilotRow) -> None:
        self._ended.labels(pilot.backend, pilot.cause).inc()
        if pilot.cause == Cause.DRAINED:
            self._drained.labels(pilot.backend, drain_label(pilot.drain_reason or "")).inc()
        if pilot.overrun:
            self._overruns.labels(pilot.backend, pilot.overrun).inc()
        self._jobs.labels(pilot.backend).inc(pilot.jobs_run or 0)


def _log_ending(pilot: PilotRow) -> None:
    held = pilot.held_seconds
    fields = {
        "cause": pilot.cause,
        **{key: value for key, value in to_json(pilot).items() if key not in ("name", "state", "detail")},
        "cpu_seconds": held and held * pilot.cpus,
        "gpu_seconds": held and held * pilot.gpus,
        "detail": pilot.detail,
    }
    text = " ".join(f"{key}={_value_text(value)}" for key, value in fields.items() if value is not None)
    level = WARNING if pilot.cause in FAILURES else INFO
    log_event(level, "pilot_ended", f"pilot {pilot.name} ended: {text}", pilot=pilot.name, **fields)


def _value_text(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:.0f}"
    text = str(value)
    return text if text.isascii() and text.replace("_", "").replace("-", "").isalnum() else json.dumps(text)
