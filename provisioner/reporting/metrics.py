"""Prometheus metrics. The gauges are made from the latest report at each scrape, so none is left over."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from provisioner.model import DrainReason, FlavorId
from provisioner.reasons import DRAIN_REASONS, WORDING, Reason
from provisioner.reporting.report import ACTIVE_STATES, Report, ServiceState
from provisioner.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_SCHEDDS = 500
MOST_FLAVORS = 200
MOST_SUBMITTERS = 200
MOST_OWN_REASONS = 20  # that backends give, and reasons.py does not list
OTHER = "other"

Labels = tuple[str, ...]


class _LabelValues:
    """Bounds the values of a label. The first ones that the process sees are kept; the rest are "other"."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: dict[str, str] = {}

    def __call__(self, value: str) -> str:
        if value not in self._known and len(self._known) < self._most:
            self._known[value] = printable(value)[:200]
        return self._known.get(value, OTHER)


def drain_label(reason: str) -> str:
    """Whoever may change a pilot on its backend can store any text as the reason."""
    return reason if reason in DRAIN_REASONS else OTHER


def _gauge(name: str, text: str, labels: Sequence[str], values: Mapping[Labels, float]) -> Metric:
    family = GaugeMetricFamily(f"provisioner_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _one(name: str, text: str, value: float) -> Metric:
    return _gauge(name, text, (), {(): value})


class _Chosen(NamedTuple):
    families: Sequence[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Metrics:
    def __init__(self, current: Callable[[], tuple[ServiceState, Report | None]]) -> None:
        self._current = current
        self._version = version("pilot-provisioner")
        self._lock = threading.Lock()
        self._schedd, self._flavor = _LabelValues(MOST_SCHEDDS), _LabelValues(MOST_FLAVORS)
        self._own_reason, self._submitter = _LabelValues(MOST_OWN_REASONS), _LabelValues(MOST_SUBMITTERS)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def text(self, choose: Callable[[Iterable[Metric]], Iterable[Metric]] = list) -> bytes:
        with self._lock:
            return generate_latest(_Chosen(list(choose(self.registry.collect()))))

    def collect(self) -> Iterator[Metric]:
        service, report = self._current()
        identity, acting = (service.name, self._version), bool(report and report.acting)
        yield _gauge("info", "The service's name and version.", ("name", "version"), {identity: 1})
        yield _one("healthy", "1 while cycles complete.", service.healthy)
        yield _one("dry_run", "1 in a dry run.", service.dry_run)
        yield _one("acting", "1 if this replica launched in its last cycle, or could have.", acting)
        yield _one("settings_refused", "1 if the last reload was refused.", bool(service.reload_error))
        if report:
            yield _one("last_cycle_timestamp_seconds", "When the last cycle planned.", report.time)
            yield _one("cycle_duration_seconds", "How long the last cycle took.", report.cycle_seconds)
            errors = sum(bool(backend.error) for backend in report.backends)
            of_budgets = sum(bool(row.warning) for row in report.budgets)
            count = len(report.warnings) - errors - of_budgets + bool(service.lease_error)
            yield _one("warnings", "Warnings in the status that have no metric of their own.", count)
            yield from self._demand(report)
            yield from self._draining(report)
            yield from self._submitters(report)
            yield from self._sources(report, service.now)
            yield from _backends(report)
            yield from _costs(report)

    def _labels(self, flavor: FlavorId) -> Labels:
        return flavor.backend, self._flavor(flavor.flavor)

    def _reason(self, reason: str) -> str:
        if reason in WORDING:
            return reason
        return self._own_reason(reason) if re.fullmatch(r"[a-z][a-z0-9_.]{0,39}", reason) else OTHER

    def _demand(self, report: Report) -> Iterator[Metric]:
        idle: Counter[Labels] = Counter()
        wanted: Counter[Labels] = Counter()
        granted: Counter[Labels] = Counter()
        pilots: Counter[Labels] = Counter()
        for flavor in report.flavors:
            labels = self._labels(flavor.flavor_id)  # a flavor with no jobs or pilots shows zeros
            idle[*labels, Reason.PILOT_ON_ITS_WAY] = wanted[*labels, "none"] = granted[*labels, "none"] = 0
            pilots.update({(*labels, state): 0 for state in ACTIVE_STATES})
        for wait in report.waits:
            labels = self._labels(wait.flavor) if wait.flavor else ("", "")
            idle[*labels, self._reason(wait.reason)] += wait.jobs
        for row in report.groups:
            labels, reason = self._labels(row.flavor_id), self._reason(row.reason) if row.reason else "none"
            wanted[*labels, reason] += row.wanted
            granted[*labels, reason] += row.granted
            pilots.update({(*labels, state): count for state, count in row.pilots.items() if count})
        by_reason = ("backend", "flavor", "reason")
        yield _gauge("idle_jobs", "Idle jobs, by why they wait.", by_reason, idle)
        yield _gauge(
            "pilots_wanted", "New pilots wanted, by the reason if fewer were granted.", by_reason, wanted
        )
        yield _gauge("pilots_granted", "New pilots granted in the last cycle.", by_reason, granted)
        yield _gauge("pilots", "Live pilots.", ("backend", "flavor", "state"), pilots)

    def _draining(self, report: Report) -> Iterator[Metric]:
        draining: Counter[Labels] = Counter()
        outdated: Counter[Labels] = Counter()
        cannot: Counter[Labels] = Counter()
        for flavor in report.flavors:
            labels = self._labels(flavor.flavor_id)
            outdated[labels] = cannot[labels] = draining[*labels, DrainReason.OPERATOR] = 0
        for row in report.images:
            labels = self._labels(row.flavor_id)
            outdated[labels] += row.outdated
            cannot[labels] += row.cannot_drain
            for reason, count in row.draining.items():
                draining[*labels, drain_label(reason)] += count
        by_flavor = ("backend", "flavor")
        yield _gauge(
            "pilots_draining", "Live pilots that were asked to drain.", (*by_flavor, "reason"), draining
        )
        yield _gauge("pilots_outdated", "Live pilots made from older settings.", by_flavor, outdated)
        yield _gauge("pilots_undrainable", "Live pilots that cannot be asked to drain.", by_flavor, cannot)

    def _submitters(self, report: Report) -> Iterator[Metric]:
        texts = {
            "demand": "CPUs or GPUs of a submitter's idle jobs that could start.",
            "held": "CPUs or GPUs that a submitter holds in the pool.",
            "share": "A submitter's fair share of the CPUs or GPUs that all hold.",
        }
        for figure, text in texts.items():
            values: dict[Labels, float] = defaultdict(float)
            for row in report.submitters:
                for resource, each in (("cpu", row.cpus), ("gpu", row.gpus)):
                    if each.demand or each.held or each.share:
                        values[self._submitter(row.name), resource] += getattr(each, figure)
            yield _gauge(f"submitter_{figure}", text, ("submitter", "resource"), values)

    def _sources(self, report: Report, now: float) -> Iterator[Metric]:
        up: dict[Labels, float] = {}
        ages: dict[Labels, float] = {}
        since = max(0, now - report.time)  # ages keep growing if the loop stalls
        for source in report.sources:
            key = (source.kind, self._schedd(source.name) if source.kind == "schedd" else source.name)
            up[key] = min(up.get(key, 1), source.ok)  # "other" is as bad as the worst of its schedds
            ages[key] = max(ages.get(key, 0), source.age_or_wait + since)
        yield _gauge("source_up", "1 if the last reading was good.", ("kind", "name"), up)
        yield _gauge("source_age_seconds", "Since the last good reading.", ("kind", "name"), ages)


def _costs(report: Report) -> Iterator[Metric]:
    rates: dict[Labels, float] = {(backend.name,): backend.cost_per_hour for backend in report.backends}
    yield _gauge("cost_per_hour", "The cost of the pilots that have a node now.", ("backend",), rates)
    for name, field, text in (
        ("limit", "limit", "A budget's limit for one period."),
        ("spent", "spent", "What is spent of it in this period."),
        ("reserved", "reserved", "The most that the existing pilots can still spend in this period."),
        ("per_hour", "per_hour", "What the pilots that have a node spend in an hour."),
        ("end_timestamp_seconds", "end", "When this period ends."),
    ):
        values = {(row.backend, row.kind): getattr(row, field) for row in report.budgets}
        known: dict[Labels, float] = {key: value for key, value in values.items() if value is not None}
        yield _gauge(f"budget_{name}", text, ("backend", "kind"), known)


def _backends(report: Report) -> Iterator[Metric]:
    launches = CounterMetricFamily("provisioner_launches", "Launches accepted.", labels=("backend",))
    failing: dict[Labels, float] = {}
    expiry: dict[Labels, float] = {}
    needed: dict[Labels, float] = {}
    if report.pool_token_expiry:
        expiry["pool", ""], needed["pool", ""] = report.pool_token_expiry, 0
    for backend in report.backends:
        failing[(backend.name,)] = bool(backend.error)
        if backend.launches is not None:
            launches.add_metric((backend.name,), backend.launches)
        if backend.token_expiry:
            expiry["pilot", backend.name] = backend.token_expiry
            needed["pilot", backend.name] = backend.longest_pilot_life
    yield launches
    yield _gauge("backend_failing", "1 if the latest launch, removal or drain failed.", ("backend",), failing)
    labels = ("token", "backend")
    yield _gauge("token_expiry_timestamp_seconds", "When a token expires, if ever.", labels, expiry)
    yield _gauge("token_needed_seconds", "For how long a new pilot needs its token.", labels, needed)
