"""What pilots have cost and done: the counters, and one line in the log for each that ends.

Only the replica that acts keeps accounts, and only from its first reading of a backend on. So nothing is
counted twice after a restart or a change of leader.
"""

import json
from collections import Counter as Sums
from logging import INFO, WARNING

from prometheus_client import CollectorRegistry, Counter, Histogram

from provisioner.engine import Cycle
from provisioner.model import FAILURES, Cause, Pilot, Purpose, State
from provisioner.reporting.logs import tell
from provisioner.reporting.report import pilot_json

REMEMBERED = 20_000  # ended pilots, in case a backend shows one again
LONGEST_GAP = 600  # beyond the poll interval; what pilots did while the process was frozen is not known
_FIRST_JOB_BUCKETS = (5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 4 * 3600, 24 * 3600)
_RESOURCES = ("cpu", "gpu")


class Accounts:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"provisioner_{name}", text, ("backend", *labels), registry=registry)

        self._ended = counter("pilots_ended", "Pilots that have ended.", "cause")
        self._overruns = counter("pilot_overruns", "Pilots that ran out of memory or disk.", "resource")
        self._jobs = counter("jobs_run", "Jobs run by pilots that have ended.")
        self._held = counter("held_seconds", "CPU and GPU time held by pilots that have a node.", "resource")
        self._used = counter("used_seconds", "CPU and GPU time claimed by jobs on pilots.", "resource")
        self._first_job = Histogram(
            "provisioner_time_to_first_job_seconds",
            "From a pilot's launch to its first job.",
            ("backend",),
            buckets=_FIRST_JOB_BUCKETS,
            registry=registry,
        )
        self._since: dict[str, float] = {}  # backend -> when its accounts were opened
        self._last: Cycle | None = None
        self._told: dict[str, None] = {}  # oldest first

    def __call__(self, cycle: Cycle) -> None:
        last, self._last, snapshot = self._last, cycle, cycle.snapshot
        for backend in snapshot.backends:
            self._start_at_zero(backend)
        self._since = {b: at for b, at in self._since.items() if cycle.acted and b in snapshot.backends}
        for pilot in cycle.evidence.just_ended:
            if pilot.name not in self._told and self._is_ours(pilot):
                self._end(pilot)
            self._told[pilot.name] = None
            if len(self._told) > REMEMBERED:
                del self._told[next(iter(self._told))]
        if last and self._since:
            self._follow(last, cycle)
        if cycle.acted:
            for backend in snapshot.backends.keys() - snapshot.unread:
                self._since.setdefault(backend, snapshot.now)

    def _is_ours(self, pilot: Pilot) -> bool:
        return pilot.group.backend in self._since and not pilot.inherited

    def _start_at_zero(self, backend: str) -> None:
        """Prometheus sees no increase in a series that appears at 1."""
        self._jobs.labels(backend)
        self._first_job.labels(backend)
        for cause in Cause:
            self._ended.labels(backend, cause)
        for resource in ("memory", "disk"):
            self._overruns.labels(backend, resource)
        for resource in _RESOURCES:
            self._held.labels(backend, resource)
            self._used.labels(backend, resource)

    def _follow(self, last: Cycle, cycle: Cycle) -> None:
        now, before = cycle.snapshot.now, last.evidence.live
        held: Sums[tuple[str, str]] = Sums()
        used: Sums[tuple[str, str]] = Sums()
        for name, live in cycle.evidence.live.items():
            pilot, (backend, _, shape) = live.pilot, live.pilot.group
            if live.state is State.QUEUED or not self._is_ours(pilot):
                continue
            # Backends give whole seconds. Older pilots may have had jobs unseen; spares are meant to wait.
            is_new = pilot.created > self._since[backend] - 1 and pilot.purpose is not Purpose.SPARE
            if live.claimed and is_new and not (name in before and before[name].claimed):
                self._first_job.labels(backend).observe(max(0, now - pilot.created))
            if backend not in cycle.snapshot.unread:
                held[backend, "cpu"] += shape.cpus
                held[backend, "gpu"] += shape.gpus
                if live.slot and live.slot.running:
                    used[backend, "cpu"] += min(shape.cpus, max(0, shape.cpus - live.slot.free.cpus))
                    used[backend, "gpu"] += min(shape.gpus, max(0, shape.gpus - live.slot.free.gpus))
        seconds = now - last.snapshot.now
        if 0 < seconds < cycle.settings.service.poll_interval + LONGEST_GAP:
            for counter, sums in ((self._held, held), (self._used, used)):
                for labels, amount in sums.items():
                    counter.labels(*labels).inc(amount * seconds)

    def _end(self, pilot: Pilot) -> None:
        ending, (backend, _, shape) = pilot.ending, pilot.group
        assert ending
        self._ended.labels(backend, ending.cause).inc()
        if ending.overrun:
            self._overruns.labels(backend, ending.overrun).inc()
        self._jobs.labels(backend).inc(ending.jobs_run or 0)
        held = round(max(0, ending.at - (pilot.placed or pilot.started or ending.at)))
        fields = pilot_json(pilot)
        name, detail = fields.pop("name"), fields.pop("detail")
        del fields["state"]
        fields = {"cause": ending.cause, **fields, "held_seconds": held}
        fields |= {"cpu_seconds": held * shape.cpus, "gpu_seconds": held * shape.gpus, "detail": detail}
        text = " ".join(f"{key}={_word(value)}" for key, value in fields.items() if value is not None)
        level = WARNING if ending.cause in FAILURES else INFO
        tell(level, "pilot_ended", f"pilot {name} ended: {text}", pilot=name, **fields)


def _word(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:.0f}"
    text = str(value)
    return text if text.isascii() and text.replace("_", "").replace("-", "").isalnum() else json.dumps(text)
