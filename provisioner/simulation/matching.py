"""Gives simulated jobs and pilots their ClassAds, and fits them with the service's own code."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from provisioner.expressions import literal
from provisioner.model import Fit, FlavorId, GpuModel, SlotAd, SlotTemplate
from provisioner.pool.fitting import FlavorDescription, fit_all
from provisioner.simulation.pool import UNDECLARED_CAPABILITY
from provisioner.simulation.scenario import Asks, JobKind

# A simulated job has none of the attributes that an operator's filters and START read, so those are left out.
_TEMPLATE = SlotTemplate({"requirements": "true", "arch": '"X86_64"'})
_REQUIREMENTS = {
    Asks.FEATURE: "TARGET.HasFeature =?= true",
    Asks.MISSING_FEATURE: "TARGET.HasMissingFeature =?= true",
    Asks.OTHER_ARCH: 'TARGET.Arch == "aarch64"',
}


@lru_cache(maxsize=4096)
def _job_ad(kind: JobKind) -> str:
    cpus, memory, disk, gpus = kind.need
    gpu = f"; RequireGPUs = Capability >= {kind.capability}" if kind.capability else ""
    return (
        f"[RequestCpus = {cpus}; RequestMemory = {memory}; RequestDisk = {disk * 1024}; RequestGPUs = {gpus};"
        f" Requirements = {_REQUIREMENTS.get(kind.asks, 'true')}{gpu}]"
    )


@cache
def slot_ad(gpu: GpuModel | None) -> SlotAd:
    attributes = {**_TEMPLATE.attributes, "hasfeature": "true"}
    if gpu:
        attributes["gpus_devicename"] = literal(gpu.name or "any")
        attributes["gpus_capability"] = literal(gpu.capability or UNDECLARED_CAPABILITY)
    return SlotAd(repr(gpu), attributes, frozenset({*attributes, "hasmissingfeature", "capability"}))


class SimulatedMatching:
    """Remembers the fits until a flavor or its real slot ads change."""

    def __init__(self) -> None:
        self._known: dict[str, dict[FlavorId, Fit]] = {}  # by job ad
        self._made_for: object = None

    def fits(
        self, kinds: Sequence[JobKind], flavors: Sequence[FlavorDescription]
    ) -> Mapping[JobKind, Mapping[FlavorId, Fit]]:
        version = [
            (each.flavor, each.lifetime, each.retirement, {ad.id for ad in each.ads}) for each in flavors
        ]
        if version != self._made_for:
            self._made_for, self._known = version, {}
        if new := [ad for ad in dict.fromkeys(map(_job_ad, kinds)) if ad not in self._known]:
            plain = [
                replace(each, template=_TEMPLATE, job_filter="true", outdated_ads=(), as_user=False)
                for each in flavors
            ]
            ids = [each.flavor.id for each in flavors]
            self._known.update(zip(new, fit_all([(ad, ids) for ad in new], plain), strict=True))
        return {kind: self._known[_job_ad(kind)] for kind in kinds}
