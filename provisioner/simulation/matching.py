"""Gives simulated jobs and pilots their ClassAds, and fits them with the service's own code."""

from collections.abc import Mapping, Sequence
from functools import cache

from provisioner.config.settings import Settings
from provisioner.expressions import literal
from provisioner.model import Fit, Flavor, FlavorId, GpuModel, SlotAd, SlotTemplate
from provisioner.pool.fitting import FlavorDescription, fit_all
from provisioner.simulation.pool import UNDECLARED_CAPABILITY
from provisioner.simulation.scenario import Asks, Kind
from provisioner.state import Evidence

# A simulated job has none of the attributes that an operator's filters and START read, so those are left out.
_TEMPLATE = SlotTemplate({"requirements": "true", "arch": '"X86_64"'})
_REQUIREMENTS = {
    Asks.FEATURE: "TARGET.HasFeature =?= true",
    Asks.MISSING_FEATURE: "TARGET.HasMissingFeature =?= true",
    Asks.OTHER_ARCH: 'TARGET.Arch == "aarch64"',
}


def _job_ad(kind: Kind) -> str:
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


class Fits:
    def __init__(self, settings: Settings, flavors: Sequence[Flavor]) -> None:
        self._settings, self._flavors = settings, flavors
        self._known: dict[Kind, dict[FlavorId, Fit]] = {}
        self._ads: object = None

    def of(self, kinds: Sequence[Kind], evidence: Evidence) -> Mapping[Kind, Mapping[FlavorId, Fit]]:
        if (ads := {flavor: set(known) for flavor, known in evidence.slot_ads.seen.items()}) != self._ads:
            self._ads, self._known = ads, {}
        if new := [kind for kind in kinds if kind not in self._known]:
            offers = [self._offer(flavor, evidence) for flavor in self._flavors]
            ids = [flavor.id for flavor in self._flavors]
            self._known.update(zip(new, fit_all([(_job_ad(kind), ids) for kind in new], offers), strict=True))
        return self._known

    def _offer(self, flavor: Flavor, evidence: Evidence) -> FlavorDescription:
        pilot = self._settings.policy(flavor.id).pilot
        ads = evidence.slot_ads.of(flavor.id)
        return FlavorDescription(flavor, _TEMPLATE, "true", pilot.lifetime, pilot.retirement, ads)
