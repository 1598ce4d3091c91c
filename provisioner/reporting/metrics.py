"""Prometheus metrics. Gauges are worked out from the latest cycle at each scrape, so none goes stale."""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from provisioner.engine import Cycle
from provisioner.model import FlavorId, State
from provisioner.reasons import WORDING
from provisioner.reporting.report import longest_life, warnings
from provisioner.service.daemon import Daemon
from provisioner.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_SCHEDDS = 500
MOST_FLAVORS = 200
MOST_OWN_REASONS = 20  # of backends, beyond the vocabulary
OTHER = "other"

Labels = tuple[str, ...]


class _Bounded:
    """The first so many values that a label takes in the life of the process keep their names."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: dict[str, str] = {}

    def __call__(self, value: str) -> str:
        if value not in self._known and len(self._known) < self._most:
            self._known[value] = printable(value)[:200]
        return self._known.get(value, OTHER)


def _gauge(name: str, text: str, labels: Sequence[str], values: Mapping[Labels, float]) -> Metric:
    family = GaugeMetricFamily(f"provisioner_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _one(name: str, text: str, value: float) -> Metric:
    return _gauge(name, text, (), {(): value})


class Metrics:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._version = version("pilot-provisioner")
        self._lock = threading.Lock()
        self._schedd, self._flavor = _Bounded(MOST_SCHEDDS), _Bounded(MOST_FLAVORS)
        self._own_reason = _Bounded(MOST_OWN_REASONS)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def text(self) -> bytes:
        with self._lock:
            return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        daemon, cycle = self._daemon, self._daemon.latest
        identity = (daemon.provisioner.settings.service.name, self._version)
        yield _gauge("info", "The service's name and version.", ("name", "version"), {identity: 1})
        yield _one("healthy", "1 while cycles complete.", daemon.is_healthy())
        yield _one("dry_run", "1 in a dry run.", daemon.dry_run)
        yield _one("acting", "1 if this replica launched in its last cycle, or could have.", _acts(cycle))
        yield _one("settings_refused", "1 if the last reload was refused.", bool(daemon.reload_error))
        if cycle:
            yield _one("last_cycle_timestamp_seconds", "When the last cycle planned.", cycle.snapshot.now)
            yield _one("cycle_duration_seconds", "How long the last cycle took.", cycle.seconds)
            lease = bool(daemon.election and daemon.election.error)
            count = sum(1 for _ in warnings(cycle)) - len(cycle.errors) + lease
            yield _one("warnings", "Warnings in the status that have no metric of their own.", max(0, count))
            yield from self._demand(cycle)
            yield from self._sources(cycle)
            yield from _backends(cycle)

    def _labels(self, flavor: FlavorId) -> Labels:
        return flavor.backend, self._flavor(flavor.flavor)

    def _reason(self, reason: str) -> str:
        if reason in WORDING:
            return reason
        return self._own_reason(reason) if re.fullmatch(r"[a-z][a-z0-9_.]{0,39}", reason) else OTHER

    def _demand(self, cycle: Cycle) -> Iterator[Metric]:
        idle: Counter[Labels] = Counter()
        wanted: Counter[Labels] = Counter()
        granted: Counter[Labels] = Counter()
        pilots: Counter[Labels] = Counter()
        for flavor in (each for seen in cycle.snapshot.backends.values() for each in seen.flavors):
            labels = self._labels(flavor.id)  # zeros, so that a quiet flavor shows as quiet
            idle[*labels, "pilot_on_its_way"] = wanted[*labels, "none"] = granted[*labels, "none"] = 0
            pilots.update({(*labels, state): 0 for state in State if state is not State.ENDED})
        for waiting in cycle.plan.waiting:
            labels = self._labels(waiting.group.flavor_id) if waiting.group else ("", "")
            idle[*labels, self._reason(waiting.why.reason)] += waiting.jobs
        for group, plan in cycle.plan.groups.items():
            labels = (*self._labels(group.flavor_id), self._reason(plan.why.reason) if plan.why else "none")
            wanted[labels] += plan.wanted
            granted[labels] += plan.granted
        states = Counter((live.pilot.group, live.state) for live in cycle.evidence.live.values())
        for (group, state), count in states.items():
            pilots[*self._labels(group.flavor_id), state] += count
        by_reason = ("backend", "flavor", "reason")
        yield _gauge("idle_jobs", "Idle jobs, by why they wait.", by_reason, idle)
        yield _gauge(
            "pilots_wanted", "New pilots wanted, by the reason for any shortfall.", by_reason, wanted
        )
        yield _gauge("pilots_granted", "New pilots granted in the last cycle.", by_reason, granted)
        yield _gauge("pilots", "Live pilots.", ("backend", "flavor", "state"), pilots)

    def _sources(self, cycle: Cycle) -> Iterator[Metric]:
        up: dict[Labels, float] = {}
        ages: dict[Labels, float] = {}
        since = max(0, time.time() - cycle.snapshot.now)  # ages go on growing if the loop stalls
        for source in cycle.sources:
            key = (source.kind, self._schedd(source.name) if source.kind == "schedd" else source.name)
            up[key] = min(up.get(key, 1), source.ok)  # "other" is as bad as the worst of its schedds
            ages[key] = max(ages.get(key, 0), source.age + since)
        yield _gauge("source_up", "1 if the last reading was good.", ("kind", "name"), up)
        yield _gauge("source_age_seconds", "Since the last good reading.", ("kind", "name"), ages)


def _acts(cycle: Cycle | None) -> bool:
    return bool(cycle and cycle.acted)


def _backends(cycle: Cycle) -> Iterator[Metric]:
    launches = CounterMetricFamily("provisioner_launches", "Launches accepted.", labels=("backend",))
    for backend, count in cycle.launches.items():
        launches.add_metric((backend,), count)
    yield launches
    failing: dict[Labels, float] = {(name,): name in cycle.errors for name in cycle.snapshot.backends}
    yield _gauge("backend_failing", "1 if the latest launch or removal failed.", ("backend",), failing)
    expiry: dict[Labels, float] = {}
    needed: dict[Labels, float] = {}
    for owner, at in cycle.token_expiry.items():
        key = ("pilot", owner) if owner else ("pool", "")
        expiry[key], needed[key] = at, longest_life(cycle, owner) if owner else 0
    labels = ("token", "backend")
    yield _gauge("token_expiry_timestamp_seconds", "When a token expires, if ever.", labels, expiry)
    yield _gauge("token_needed_seconds", "For how long a new pilot needs its token.", labels, needed)
