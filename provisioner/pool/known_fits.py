"""The fits that have been computed, and which of them must be computed again. It reads no clock."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from provisioner.backoff import EVALUATIONS
from provisioner.model import Fit, FlavorId, JobClass, Queue
from provisioner.pool.fitting import FlavorDescription
from provisioner.reasons import Reason, Why

REFIT_AFTER = 300  # expressions may read the clock


class _Version(NamedTuple):
    """All that a fit depends on, on the side of the flavor."""

    without_ads: FlavorDescription
    ads: frozenset[str]
    outdated_ads: frozenset[str]


_Versions = Mapping[FlavorId, _Version]


class Evaluation(NamedTuple):
    """A job class, and the flavors on which its fit is missing or out of date."""

    job_class: JobClass
    flavors: tuple[FlavorId, ...]
    is_first: bool
    versions: _Versions


@dataclass
class _Entry:
    made: float  # when it was last evaluated on all flavors, or failed
    fits: Mapping[FlavorId, Fit] = field(default_factory=dict)
    versions: _Versions = field(default_factory=dict)
    problem: str = ""  # why it is set aside
    failures: int = 0  # in a row
    attached: tuple[JobClass, JobClass] | None = None  # the class as it was last read, and with its fits

    def may_retry(self, now: float) -> bool:
        return now - self.made > EVALUATIONS.pause(self.failures - 1)


class KnownFits:
    """A version is replaced only when it changes, so that an entry is checked without reading its fits."""

    def __init__(self) -> None:
        self.flavors: list[FlavorDescription] = []
        self._versions: _Versions = {}
        self._classes: dict[str, JobClass] = {}  # by their ads, as are the entries
        self._entries: dict[str, _Entry] = {}
        self._updated = 0.0

    def update(self, queues: Sequence[Queue], flavors: Iterable[FlavorDescription], now: float) -> None:
        self._updated, self.flavors = now, list(flavors)
        self._classes = {each.ad: each for queue in queues for each in queue.classes if not each.blocked}
        self._entries = {
            ad: entry
            for ad, entry in self._entries.items()
            if ad in self._classes or (entry.problem and not entry.may_retry(now))
        }
        old, new = self._versions, {each.flavor.id: self._version(each) for each in self.flavors}
        if new != old:
            self._versions = new
            if self._changed_since(old):
                for entry in self._entries.values():
                    entry.fits, entry.attached = self._still_valid(entry.fits, old), None

    def _version(self, flavor: FlavorDescription) -> _Version:
        ids = (frozenset(ad.id for ad in ads) for ads in (flavor.ads, flavor.outdated_ads))
        new = _Version(replace(flavor, ads=(), outdated_ads=()), *ids)
        if not (old := self._versions.get(flavor.flavor.id)):
            return new
        if old.without_ads != new.without_ads:
            return new
        return old if old == new else new._replace(without_ads=old.without_ads)

    def _is_same_flavor(self, flavor: FlavorId, versions: _Versions) -> bool:
        current = self._versions.get(flavor)
        return current is not None and current.without_ads is versions[flavor].without_ads

    def _changed_since(self, old: _Versions) -> bool:
        return not all(self._is_same_flavor(flavor, old) for flavor in old)

    def _still_valid(self, fits: Mapping[FlavorId, Fit], versions: _Versions) -> dict[FlavorId, Fit]:
        """A fit to older slot ads is used until it is replaced. One to older settings is not."""
        return {flavor: fit for flavor, fit in fits.items() if self._is_same_flavor(flavor, versions)}

    def due(self) -> Iterator[Evaluation]:
        """As of the last update. So a class that fails is tried once a cycle at most, and `plan` ends."""
        now, versions, everywhere = self._updated, self._versions, tuple(self._versions)
        changed: dict[int, tuple[FlavorId, ...]] = {}  # most entries share their versions
        for ad, job_class in self._classes.items():
            entry = self._entries.get(ad)
            if not entry or (entry.may_retry(now) if entry.problem else now - entry.made > REFIT_AFTER):
                yield Evaluation(job_class, everywhere, not entry, versions)
            elif not entry.problem and entry.versions is not versions:
                if (key := id(entry.versions)) not in changed:
                    changed[key] = tuple(f for f in versions if entry.versions.get(f) is not versions[f])
                if changed[key]:
                    yield Evaluation(job_class, changed[key], False, versions)

    def store(self, evaluation: Evaluation, results: Iterable[Fit], now: float) -> None:
        """`results` are in the order of the evaluation's flavors."""
        ad, versions = evaluation.job_class.ad, evaluation.versions
        fits = dict(zip(evaluation.flavors, results, strict=True))
        if versions is not self._versions:
            fits = self._still_valid(fits, versions)
        if len(evaluation.flavors) == len(versions):
            self._entries[ad] = _Entry(now, fits, versions)
        elif old := self._entries.get(ad):
            self._entries[ad] = _Entry(old.made, {**old.fits, **fits}, versions)

    def set_aside(self, job_class: JobClass, problem: str, now: float) -> None:
        old = self._entries.get(job_class.ad)
        self._entries[job_class.ad] = _Entry(now, problem=problem, failures=old.failures + 1 if old else 1)

    def submitters_set_aside(self) -> set[str]:
        failed = (ad for ad, entry in self._entries.items() if entry.problem)
        return {self._classes[ad].submitter for ad in failed if ad in self._classes}

    def attach(self, queues: Sequence[Queue]) -> tuple[Queue, ...]:
        """The queues, with each class's fits, or the reason why it has none."""
        return tuple(replace(queue, classes=tuple(map(self._with_fits, queue.classes))) for queue in queues)

    def _with_fits(self, job_class: JobClass) -> JobClass:
        if job_class.blocked:
            return job_class
        entry = self._entries.get(job_class.ad)
        if entry and entry.problem:
            return replace(job_class, blocked=Why(Reason.SET_ASIDE, entry.problem))
        if not entry or len(entry.fits) != len(self._versions):
            return replace(job_class, blocked=Why(Reason.NOT_EVALUATED))
        if not entry.attached or (entry.attached[0] is not job_class and entry.attached[0] != job_class):
            entry.attached = job_class, replace(job_class, fits=entry.fits)
        return entry.attached[1]
