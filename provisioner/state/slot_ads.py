"""The slot ads that real pilots of each flavor have advertised.

A restart loses those of pilots that have ended. A trial pilot then shows them again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from provisioner.config.settings import Settings
from provisioner.model import FlavorId, SlotAd
from provisioner.state.pilots import MAX_AGE, PilotInventory

MAX_ADS = 100  # of a flavor. It bounds the cost of fitting if an attribute differs on every pilot


@dataclass(frozen=True)
class SeenSlotAds:
    seen: Mapping[FlavorId, Mapping[str, tuple[SlotAd, float]]] = field(default_factory=dict)  # and when

    def of(self, flavor: FlavorId) -> tuple[SlotAd, ...]:
        return tuple(ad for ad, _ in self.seen.get(flavor, {}).values())

    def update(self, now: float, pilots: PilotInventory, settings: Settings) -> "SeenSlotAds":
        seen = {flavor: dict(ads) for flavor, ads in self.seen.items() if flavor in pilots.unchanged}
        for group, members in pilots.current.items():
            if members and settings.policy(group.flavor_id).flavor.as_user:
                members = [each for each in members if each.pilot.made_for.user]  # a spare starts no job
            if ads := {each.slot.ad.id: (each.slot.ad, now) for each in members if each.slot}:
                seen.setdefault(group.flavor_id, {}).update(ads)
        for flavor, ads in seen.items():
            latest = sorted(ads.values(), key=lambda item: (-item[1], item[0].id))[:MAX_ADS]
            seen[flavor] = {ad.id: (ad, at) for ad, at in latest if now - at < MAX_AGE}
        return SeenSlotAds(seen)
