"""Planning rule 2: the verdict for a job class on a flavor, and the clause that fails. Runs in a worker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from provisioner import image_names, sizes, slot_names
from provisioner.model import (
    ANY_JOB,
    Fit,
    Flavor,
    FlavorId,
    GpuModel,
    MadeFor,
    Shape,
    SlotAd,
    SlotTemplate,
    Verdict,
)
from provisioner.pool import gpus, hints, names, sizing
from provisioner.pool.matching import REQUESTS, Failure, JobAd, ResizableSlot, Unsizable
from provisioner.reasons import Reason, Why

_PARALLEL_UNIVERSE = "11"
_BEST_FIRST = (Verdict.YES, Verdict.UNKNOWN, Verdict.NO)
_LEARNED = "real pilots show that "


@dataclass(frozen=True)
class FlavorDescription:
    """A flavor's predicted slot ad, its real slot ads, and the settings that affect a match."""

    flavor: Flavor
    template: SlotTemplate
    job_filter: str = "true"
    lifetime: float = 86400
    retirement: float = 86400
    ads: tuple[SlotAd, ...] = ()  # of pilots like those that would be started now, the latest first
    outdated_ads: tuple[SlotAd, ...] = ()  # of other live pilots, which say nothing about new ones
    job_images: tuple[str, ...] = ()  # patterns
    in_job_image: SlotTemplate | None = None  # the slot of a pilot inside one of those images
    as_user: bool = False


def fit_all(
    jobs: Sequence[tuple[str, Sequence[FlavorId]]], flavors: Sequence[FlavorDescription]
) -> Iterator[dict[FlavorId, Fit]]:
    """For each job ad in turn, its fits on the flavors listed with it."""
    fitters = {each.flavor.id: _FlavorFitter(each) for each in flavors}

    def fits(job: JobAd, wanted: Sequence[FlavorId]) -> dict[FlavorId, Fit]:
        return {flavor: fitters[flavor].fit(job) for flavor in wanted}

    return (fits(JobAd(text), wanted) for text, wanted in jobs)


class _FlavorFitter:
    """Chooses between a pilot inside the job's image and an ordinary one."""

    def __init__(self, description: FlavorDescription) -> None:
        self._description = description
        self._ordinary = _Fitter(_with_ads(description, in_job_image=False))

    @cached_property
    def _in_job_image(self) -> "_Fitter":
        template = self._description.in_job_image
        assert template
        return _Fitter(replace(_with_ads(self._description, in_job_image=True), template=template))

    def fit(self, job: JobAd) -> Fit:
        patterns, user = self._description.job_images, job.string("User") if self._description.as_user else ""
        if self._description.as_user and not user:
            return Fit(Verdict.NO, Reason.USER_NOT_ALLOWED, "its schedd does not tell the job's User")
        if not (patterns and (text := job.image())):
            return self._ordinary.fit(job, MadeFor(user=user))
        name = image_names.parse(text)
        own = None
        if name and name.is_allowed(patterns):
            own = self._in_job_image.fit(job, MadeFor(str(name), user))
            if own.verdict is not Verdict.NO:
                return own
        ordinary = self._ordinary.fit(job, MadeFor(user=user))  # with Apptainer
        if own:
            return own if ordinary.verdict is Verdict.NO else ordinary
        if ordinary.reason == Reason.NO_MATCH and not ordinary.learned and self._ordinary.has_no_runtime(job):
            detail = (
                f"{name} is not in `job_images`" if name else f"{text[:300]!a} is not the name of an image"
            )
            return replace(ordinary, reason=Reason.IMAGE_NOT_ALLOWED, detail=detail)
        return ordinary


def _with_ads(description: FlavorDescription, *, in_job_image: bool) -> FlavorDescription:
    """With the real slot ads of only one of the two kinds of pilot."""

    def of_kind(ads: Sequence[SlotAd]) -> tuple[SlotAd, ...]:
        name = slot_names.JOB_IMAGES
        return tuple(ad for ad in ads if (name in ad.attributes.get("start", "")) == in_job_image)

    return replace(description, ads=of_kind(description.ads), outdated_ads=of_kind(description.outdated_ads))


class _Attempt(NamedTuple):
    """A job against one slot."""

    fit: Fit
    slot: ResizableSlot
    failures: tuple[Failure, ...] = ()  # the clauses that are certain to fail, with their remedies

    def with_fit(self, fit: Fit) -> "_Attempt":
        return self._replace(fit=fit)


class _Fitter:
    def __init__(self, description: FlavorDescription) -> None:
        self._description = description
        self._flavor = description.flavor
        self._template = {name.lower(): text for name, text in description.template.attributes.items()}
        self._certain = frozenset(
            self._template.keys() - {name.lower() for name in description.template.assumed}
        )
        # A pilot has used up some of its life by the time that it is matched.
        total = description.lifetime + description.retirement
        self._life = (description.lifetime, total - min(60, total / 20))
        self._models = description.flavor.gpus or (GpuModel(),)
        predicted = names.OF_NEW_PILOT | self._template
        self._predicted = [
            self._slot(predicted, gpus.declared(model), self._certain) for model in self._models
        ]
        self._real = {ad.id: self._real_slot(ad) for ad in (*description.ads, *description.outdated_ads)}
        self._ads_of = [
            [ad.id for ad in description.ads if model in gpus.models_of(ad, self._models)]
            for model in self._models
        ]

    def _slot(
        self, attributes: Mapping[str, str], gpu: Mapping[str, str], known: frozenset[str]
    ) -> ResizableSlot:
        known |= {*gpu, *(f"gpus_{name}" for name in gpu)}
        device = {**gpus.SOME_DEVICE, **gpu} if self._flavor.gpus else {}
        return ResizableSlot(attributes, device, known, self._life, self._certain)

    def _real_slot(self, ad: SlotAd) -> ResizableSlot:
        assumed = names.OF_NEW_PILOT | self._template
        unasked = {name: text for name, text in assumed.items() if name not in ad.asked}
        declared_names = {name: self._template[name] for name in self._certain & names.ATTRIBUTES}
        known = self._certain | ad.asked | set(ad.attributes) | {f"gpus_{n}" for n in gpus.asked_of(ad)}
        return self._slot({**unasked, **ad.attributes, **declared_names}, gpus.shown(ad, self._models), known)

    def has_no_runtime(self, job: JobAd) -> bool:
        """Whether the settings rule out a container for the job inside these pilots."""
        return self._template.get("hascontainer") == "false" or job.source("WantDocker") == "true"

    def fit(self, job: JobAd, made_for: MadeFor) -> Fit:
        if clause := job.passes(self._description.job_filter):
            return Fit(Verdict.NO, Reason.FILTERED, f"the job filter {clause} is not true")
        if job.source("JobUniverse") == _PARALLEL_UNIVERSE and "dedicatedscheduler" not in self._template:
            return Fit(
                Verdict.NO,
                Reason.NO_MATCH,
                "a parallel-universe job needs a dedicated slot, and there is none",
            )
        for each in (*self._predicted, *self._real.values()) if made_for != ANY_JOB else ():
            each.make_for(made_for)
        real = {key: self._attempt(job, slot) for key, slot in self._real.items()}
        attempts = [
            _combined(self._attempt(job, slot), [real[key] for key in keys])
            for slot, keys in zip(self._predicted, self._ads_of, strict=True)
        ]
        best, slot, _ = _best(attempts, [model.name or model.id or "another GPU" for model in self._models])
        serving = [
            model.id
            for model, (fit, _, _) in zip(self._models, attempts, strict=True)
            if (fit.verdict, fit.learned, fit.shape) == (best.verdict, best.learned, best.shape)
        ]
        shape = best.shape if best.verdict is Verdict.YES else None
        return replace(
            best,
            gpu_models=tuple(serving) if len(serving) < len(attempts) else (),
            refused_by=frozenset(key for key, each in real.items() if each.fit.verdict is Verdict.NO),
            avoids=slot.sized(shape).avoided(job) if shape else frozenset(),
            exact=shape is not None and not slot.sized(self._flavor.max).matches(job),
            made_for=made_for,
        )

    def _attempt(self, job: JobAd, slot: ResizableSlot) -> _Attempt:
        slot.set_clock()
        if shapes := sorted(self._flavor.shapes, key=lambda shape: (shape.gpus, shape)):
            attempts = [self._at(job, slot, shape, adjust=False) for shape in shapes]
            return _best(attempts, [f"shape ({shape})" for shape in shapes])
        own = sizing.own_shape(job, slot, self._flavor.max)
        attempt = self._at(job, slot, own, adjust=True)
        if attempt.fit.reason in (Reason.UNSIZABLE, Reason.TOO_LONG):
            for shape, dimension, size in sizing.larger_shapes(job, slot, own, self._flavor.max):
                fit = self._at(job, slot, shape, adjust=False).fit
                if fit.need and fit.verdict is not Verdict.NO:
                    return _Attempt(replace(fit, need=sizing.resized(fit.need, dimension, size)), slot)
        return attempt

    def _at(self, job: JobAd, slot: ResizableSlot, shape: Shape, *, adjust: bool) -> _Attempt:
        try:
            asked = sizing.requests(job, slot, shape)
        except Unsizable as error:
            if error.unknown:
                return _Attempt(_unknown(str(error), error.unknown, shape, shape), slot)
            return _Attempt(Fit(Verdict.NO, Reason.UNSIZABLE, str(error)), slot)
        memory = max(1, -(-asked.memory_mib // sizing.MEMORY_STEP)) * sizing.MEMORY_STEP
        need = Shape(max(1, asked.cpus), max(asked.memory_mib, min(memory, shape.memory_mib)), *asked[2:])
        duration = slot.duration(job)
        if refusal := self._exceeds_flavor(job, need, shape, duration):
            return _Attempt(Fit(Verdict.NO, *refusal, need=need, duration=duration), slot)
        reserve = adjust and shape == sizes.round_up(asked, self._flavor.max)
        failures = slot.failures(job)
        if failures and adjust:
            other, failures = sizing.within_bounds(job, slot, shape, self._flavor.max, failures)
            if other != shape:
                # A job may request less than its Requirements demand, but needs that much free to match.
                sides = zip(other, shape, need, strict=True)
                need = Shape(*(new if new > old else min(new, taken) for new, old, taken in sides))
                shape, reserve = other, False
        if not failures:
            return _Attempt(
                Fit(Verdict.YES, need=need, shape=shape, duration=duration, reserve=reserve), slot
            )
        if certain := tuple(
            replace(failure, detail=hints.explained(failure, job, slot, self._template))
            for failure in failures
            if not failure.unknown
        ):
            return _Attempt(
                Fit(Verdict.NO, Reason.NO_MATCH, certain[0].detail, need, shape, duration), slot, certain
            )
        unknown = _unknown(failures[0].detail, failures[0].unknown, need, shape)
        return _Attempt(replace(unknown, duration=duration), slot)

    def _exceeds_flavor(self, job: JobAd, need: Shape, shape: Shape, duration: int) -> Why | None:
        if need.gpus and not self._flavor.gpus:
            return Why(Reason.OTHER_KIND, f"the job needs {need.gpus} GPU, and pilots have none")
        if self._flavor.gpus and not need.gpus:
            return Why(Reason.OTHER_KIND, "the job needs no GPU, and GPU pilots start only GPU jobs")
        units = ("", " MiB", " MiB", "")
        for name, unit, asked, has, most in zip(REQUESTS, units, need, shape, self._flavor.max, strict=True):
            if asked > has:
                limit = f"at most {most}{unit}" if asked > most else f"{has}{unit}"
                return Why(Reason.TOO_LARGE, f"{name} is {asked}{unit}, and a pilot has {limit}")
        if duration > self._life[1]:
            wait = " with its wait for DeferralTime" if "DeferralTime" in job else ""
            left = f"a new pilot has {self._life[1]:.0f} s left"
            return Why(Reason.TOO_LONG, f"the job declares {duration} s{wait}, and {left}")
        return None


def _unknown(detail: str, attributes: Sequence[str], need: Shape, shape: Shape) -> Fit:
    detail = f"{detail} in the predicted slot ad; no pilot has advertised {', '.join(attributes[:5])} yet"
    return Fit(Verdict.UNKNOWN, Reason.TRIAL, detail, need, shape)


def _combined(predicted: _Attempt, real: list[_Attempt]) -> _Attempt:
    """Nodes differ, so one real pilot that matches is enough. A learned no needs all to agree."""
    # The settings decide these on every node, although a pilot of an earlier release may accept the job.
    if predicted.fit.reason == Reason.TOO_LONG or any(
        each.of_pilot and not each.reads for each in predicted.failures
    ):
        return predicted
    if accepted := next((each for each in real if each.fit.verdict is Verdict.YES), None):
        return accepted.with_fit(
            replace(accepted.fit, duration=max(accepted.fit.duration, predicted.fit.duration))
        )
    if predicted.fit.verdict is Verdict.NO or not real or real[0].fit.verdict is Verdict.UNKNOWN:
        return predicted
    reason, detail = real[0].fit.reason, _LEARNED + real[0].fit.detail
    return real[0].with_fit(
        replace(predicted.fit, verdict=Verdict.NO, reason=reason, detail=detail, learned=True)
    )


def _best(attempts: Sequence[_Attempt], labels: Sequence[str]) -> _Attempt:
    """The best of a job's attempts on several GPU models or shapes.

    If none matches, it names a clause that fails on all of them, or else one clause for each.
    """

    def order(each: _Attempt) -> tuple[int, bool, bool]:
        return _BEST_FIRST.index(each.fit.verdict), not each.fit.learned, each.fit.reason == Reason.TOO_LARGE

    best = min(attempts, key=order)
    alike = [pair for pair in zip(labels, attempts, strict=True) if order(pair[1]) == order(best)]
    if len(alike) == 1 or not all(each.failures for _, each in alike):
        return best
    everywhere = set.intersection(*({failure.clause for failure in each.failures} for _, each in alike))
    detail = next((failure.detail for failure in best.failures if failure.clause in everywhere), None)
    detail = detail or ", and ".join(f"for {label}, {each.failures[0].detail}" for label, each in alike[:3])
    return best.with_fit(replace(best.fit, detail=_LEARNED * best.fit.learned + detail))
