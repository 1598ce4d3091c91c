"""Planning rules 1 and 2: the size of a job class on a flavor, and the verdict. Runs in a worker."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from provisioner import sizes
from provisioner.expressions import literal
from provisioner.model import Fit, Flavor, FlavorId, GpuModel, Shape, SlotAd, SlotTemplate, Verdict
from provisioner.pool.ads import number
from provisioner.pool.matching import REQUESTS, Failure, Job, Slot, Unsizable

_DIMENSIONS = ("cpus", "memory", "disk", "gpus")
_MEMORY_STEP = 128  # the startd may round a request up to this
# Each card has its own, so no ad speaks for another; a job that shuns one card gets any other.
_SOME_DEVICE = dict.fromkeys(("id", "deviceuuid", "devicepcibusid"), '"unknown"')
_PARALLEL_UNIVERSE = "11"
_BEST_FIRST = (Verdict.YES, Verdict.UNKNOWN, Verdict.NO)


@dataclass(frozen=True)
class Offer:
    """All that is known of a flavor's pilots."""

    flavor: Flavor
    template: SlotTemplate
    job_filter: str = "true"
    lifetime: float = 86400
    retirement: float = 86400
    ads: tuple[SlotAd, ...] = ()  # of pilots like those that would be started now, the latest first
    outdated_ads: tuple[SlotAd, ...] = ()  # of other live pilots, which say nothing about new ones


def fit_all(
    jobs: Sequence[tuple[str, Sequence[FlavorId]]], offers: Sequence[Offer]
) -> Iterator[dict[FlavorId, Fit]]:
    """For each job ad in turn, its fits on the flavors listed with it."""
    fitters = {offer.flavor.id: _Fitter(offer) for offer in offers}
    for text, flavors in jobs:
        job = Job(text)
        yield {flavor: fitters[flavor].fit(job) for flavor in flavors}


def _gpu_properties(model: GpuModel) -> dict[str, str]:
    values = {
        "devicename": model.name,
        "capability": model.capability,
        "globalmemorymb": model.memory_mib,
        "maxsupportedversion": model.runtime,
    }
    return {name: literal(value) for name, value in values.items() if value is not None}


def _device(name: str | None) -> str:
    """Node labels have dashes where the driver has spaces."""
    return re.sub(r"[^a-z0-9]", "", (name or "").lower().removesuffix("-shared"))


class _Fitter:
    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._flavor = offer.flavor
        self._template = {name.lower(): text for name, text in offer.template.attributes.items()}
        self._certain = frozenset(self._template.keys() - {name.lower() for name in offer.template.assumed})
        # A pilot has used up some of its life by the time that it is matched.
        total = offer.lifetime + offer.retirement
        self._life = (offer.lifetime, total - min(60, total / 20))
        self._models = offer.flavor.gpus or (GpuModel(),)
        self._paper = [self._slot(self._template, _gpu_properties(m), self._certain) for m in self._models]
        self._real = {ad.id: self._real_slot(ad) for ad in (*offer.ads, *offer.outdated_ads)}

    def _slot(self, attributes: Mapping[str, str], gpu: Mapping[str, str], known: frozenset[str]) -> Slot:
        known |= {*gpu, *(f"gpus_{name}" for name in gpu)}
        return Slot(attributes, {**_SOME_DEVICE, **gpu} if self._flavor.gpus else {}, known, self._life)

    def _real_slot(self, ad: SlotAd) -> Slot:
        unasked = {name: text for name, text in self._template.items() if name not in ad.asked}
        shown = {name[5:]: text for name, text in ad.attributes.items() if name.startswith("gpus_")}
        gpu = _gpu_properties(next(iter(self._models_of(ad)), GpuModel())) | shown
        return self._slot(unasked | dict(ad.attributes), gpu, self._certain | ad.asked | set(ad.attributes))

    def _models_of(self, ad: SlotAd) -> Sequence[GpuModel]:
        """The models that a real ad speaks for: by name, or else by properties. It may be none."""
        if len(self._models) == 1:
            return self._models
        device = _device(ad.attributes.get("gpus_devicename"))
        capability, memory = (
            number(ad.attributes.get(f"gpus_{name}")) for name in ("capability", "globalmemorymb")
        )
        return [model for model in self._models if _device(model.name or model.id) == device] or [
            model
            for model in self._models
            if model.capability == capability and abs((model.memory_mib or memory) - memory) <= memory / 5
        ]

    def fit(self, job: Job) -> Fit:
        if clause := job.passes(self._offer.job_filter):
            return Fit(Verdict.NO, "filtered", f"the job filter {clause} is not true")
        if job.source("JobUniverse") == _PARALLEL_UNIVERSE and "dedicatedscheduler" not in self._template:
            return Fit(
                Verdict.NO, "no_match", "a parallel-universe job needs a dedicated slot, and there is none"
            )
        real = {key: self._attempt(job, slot) for key, slot in self._real.items()}
        fits = [
            _combined(
                self._attempt(job, slot),
                [real[ad.id] for ad in self._offer.ads if model in self._models_of(ad)],
            )
            for model, slot in zip(self._models, self._paper, strict=True)
        ]
        best = min(fits, key=lambda fit: (_BEST_FIRST.index(fit.verdict), not fit.learned))
        serving = [
            model.id
            for model, fit in zip(self._models, fits, strict=True)
            if (fit.verdict, fit.learned, fit.shape) == (best.verdict, best.learned, best.shape)
        ]
        return replace(
            best,
            gpu_models=tuple(serving) if len(serving) < len(fits) else (),
            refused_by=frozenset(key for key, fit in real.items() if fit.verdict is Verdict.NO),
        )

    def _attempt(self, job: Job, slot: Slot) -> Fit:
        slot.set_clock()
        shapes = sorted(self._flavor.shapes, key=lambda shape: (shape.gpus, shape))
        if not shapes:
            own = self._own_shape(job, slot)
            fit = self._at(job, slot, own, grow=True)
            if fit.reason in ("unsizable", "too_long"):
                return next(self._stretched(job, slot, own), fit)
            if fit.reason == "no_match" and fit.need and fit.shape and fit.need.cpus < fit.shape.cpus:
                exact = self._at(job, slot, fit.shape._replace(cpus=fit.need.cpus), grow=False)  # Cpus == 7
                return exact if exact.verdict is not Verdict.NO else fit
            return fit
        fits = [self._at(job, slot, shape, grow=False) for shape in shapes]
        return min(fits, key=lambda fit: (_BEST_FIRST.index(fit.verdict), fit.reason == "too_large"))

    def _own_shape(self, job: Job, slot: Slot) -> Shape:
        """A shape that holds what the job asks of a slot of that shape, from what it asks of none."""
        largest = self._flavor.max

        def asked_of(against: Slot | None) -> Shape:
            need = [0, 0, 0, 0]
            for dimension in range(len(need)):
                with contextlib.suppress(Unsizable):
                    need[dimension] = min(job.request(dimension, against), largest[dimension])
            return sizes.round_up(Shape(*need)._replace(gpus=need[3] or min(1, largest.gpus)), largest)

        shapes = [asked_of(None)]
        while len(shapes) < 6 and (shape := asked_of(slot.sized(shapes[-1]))) not in shapes:
            shapes.append(shape)
        # A request that swings with the slot's size gets the largest that it asked for.
        return shapes[-1] if shape == shapes[-1] else Shape(*map(max, *shapes, shape))

    def _stretched(self, job: Job, slot: Slot, own: Shape) -> Iterator[Fit]:
        """Fits in larger slots, for a job that takes more of one: `TARGET.Memory - 2000`, or a resizable job
        that would then end in time."""
        largest = self._flavor.max
        for dimension, name in enumerate(_DIMENSIONS):
            if not any(read.endswith(name) for read in job.slot_references(REQUESTS[dimension])):
                continue
            for rung in sizes.ladder(dimension, largest[dimension]):
                if rung <= own[dimension]:
                    continue
                shape = _with(own, dimension, rung)
                try:
                    asked = _asked(job, slot, shape)
                except Unsizable:
                    continue
                shape = Shape(*map(max, shape, sizes.round_up(Shape(*map(min, asked, largest)), largest)))
                fit = self._at(job, slot, shape, grow=False)
                # A job that takes what is left over should be left a useful amount.
                if fit.need and fit.verdict is not Verdict.NO and asked[dimension] >= sizes.FLOOR[dimension]:
                    yield replace(fit, need=_with(fit.need, dimension, rung))

    def _at(self, job: Job, slot: Slot, shape: Shape, *, grow: bool) -> Fit:
        try:
            asked = _asked(job, slot, shape)
        except Unsizable as error:
            if error.unknown:
                return _unknown(Failure(str(error), error.unknown, frozenset()), shape, shape)
            return Fit(Verdict.NO, "unsizable", str(error))
        memory = max(1, -(-asked.memory_mib // _MEMORY_STEP)) * _MEMORY_STEP
        need = Shape(max(1, asked.cpus), max(asked.memory_mib, min(memory, shape.memory_mib)), *asked[2:])
        duration = slot.duration(job)
        if refusal := self._beyond(need, shape, duration):
            return Fit(Verdict.NO, *refusal, need=need, duration=duration)
        reserve = grow and shape == sizes.round_up(asked, self._flavor.max)
        failures = slot.failures(job)
        if failures and grow:
            larger, failures = self._grown(job, slot, shape, failures)
            if larger != shape:
                # It takes less than it insists on, but only a slot with that much free will match.
                need = Shape(
                    *(big if big > old else n for big, old, n in zip(larger, shape, need, strict=True))
                )
                shape, reserve = larger, False
        if not failures:
            return Fit(Verdict.YES, need=need, shape=shape, duration=duration, reserve=reserve)
        if certain := next((failure for failure in failures if not failure.unknown), None):
            return Fit(Verdict.NO, "no_match", certain.detail + _hint(certain), need, shape, duration)
        return replace(_unknown(failures[0], need, shape), duration=duration)

    def _beyond(self, need: Shape, shape: Shape, duration: int) -> tuple[str, str] | None:
        if need.gpus and not self._flavor.gpus:
            return "other_kind", f"the job needs {need.gpus} GPU, and pilots have none"
        if self._flavor.gpus and not need.gpus:
            return "other_kind", "the job needs no GPU, and GPU pilots start only GPU jobs"
        units = ("", " MiB", " MiB", "")
        for name, unit, asked, has, most in zip(REQUESTS, units, need, shape, self._flavor.max, strict=True):
            if asked > has:
                limit = f"at most {most}{unit}" if asked > most else f"{has}{unit}"
                return "too_large", f"{name} is {asked}{unit}, and a pilot has {limit}"
        if duration > self._life[1]:
            return (
                "too_long",
                f"the job declares {duration} s, and a new pilot has {self._life[1]:.0f} s left",
            )
        return None

    def _grown(
        self, job: Job, slot: Slot, shape: Shape, failures: list[Failure]
    ) -> tuple[Shape, list[Failure]]:
        """For Requirements such as `TARGET.Cpus >= 8`, which ask for more than the requests do."""

        def about_size(found: list[Failure], names: Sequence[str]) -> int:
            return sum(any(read.endswith(tuple(names)) for read in failure.reads) for failure in found)

        for dimension, name in enumerate(_DIMENSIONS):
            if not (before := about_size(failures, [name])):
                continue
            for rung in sizes.ladder(dimension, self._flavor.max[dimension]):
                if rung > shape[dimension]:
                    larger = _with(shape, dimension, rung)
                    if about_size(found := slot.sized(larger).failures(job), [name]) < before:
                        shape, failures = larger, found
                        break
        if about_size(failures, _DIMENSIONS) and not slot.sized(self._flavor.max).failures(job):
            return _shrunk(job, slot, self._flavor.max, shape), []
        return shape, failures


def _with(shape: Shape, dimension: int, size: int) -> Shape:
    return shape._replace(**{Shape._fields[dimension]: size})


def _asked(job: Job, slot: Slot, shape: Shape) -> Shape:
    return Shape(*(job.request(dimension, slot.sized(shape)) for dimension in range(len(shape))))


def _shrunk(job: Job, slot: Slot, shape: Shape, least: Shape) -> Shape:
    """A shape that matches, made as small as it can be in each dimension in turn."""
    for dimension in reversed(range(len(shape))):  # GPUs are the dearest
        rungs = (rung for rung in sizes.ladder(dimension, shape[dimension]) if rung >= least[dimension])
        smaller = [_with(shape, dimension, rung) for rung in rungs]
        shape = next((each for each in smaller if not slot.sized(each).failures(job)), shape)
    return shape


def _hint(failure: Failure) -> str:
    """The remedy, for clauses that condor_submit writes and that mean little to the job's owner."""
    if failure.reads & {"hascontainer", "hassingularity", "has_singularity", "hassif", "hasdockerurl"}:
        return ' (container jobs need the setting containers = "auto")'
    if "hasdocker" in failure.reads:
        return " (use the container universe)"
    return " (set should_transfer_files = yes)" if "filesystemdomain" in failure.reads else ""


def _unknown(failure: Failure, need: Shape, shape: Shape) -> Fit:
    detail = f"{failure.detail} on paper, but no pilot has shown {', '.join(failure.unknown[:5])}"
    return Fit(Verdict.UNKNOWN, "trial", detail, need, shape)


def _combined(paper: Fit, real: list[Fit]) -> Fit:
    """Nodes differ, so one real yes is enough, and a real no stands only while all agree."""
    if accepted := next((fit for fit in real if fit.verdict is Verdict.YES), None):
        return accepted
    if paper.verdict is Verdict.NO or not real or real[0].verdict is Verdict.UNKNOWN:
        return paper
    detail = f"real pilots show that {real[0].detail}"
    return replace(paper, verdict=Verdict.NO, reason=real[0].reason, detail=detail, learned=True)
