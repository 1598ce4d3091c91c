"""Which flavors have run a job, which ignore requests to drain, and when each last started a pilot.

A restart rebuilds this from the pilots that the backends still list.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from provisioner.model import FlavorId, Group
from provisioner.state.pilots import MAX_AGE, PilotInventory


@dataclass(frozen=True)
class FlavorHistory:
    proven: frozenset[FlavorId] = frozenset()  # one of its pilots has run a job
    last_created: Mapping[Group, float] = field(default_factory=dict)  # of each group's newest pilot
    old_image: frozenset[FlavorId] = frozenset()  # its newest pilot in the pool could not drain

    def recent(self, now: float, pilots: PilotInventory) -> "FlavorHistory":
        """Without what is too old, or about older settings."""
        times = self.last_created.items()
        return FlavorHistory(
            self.proven & pilots.unchanged,
            {group: at for group, at in times if at > now - MAX_AGE and group.flavor_id in pilots.unchanged},
            self.old_image & pilots.unchanged,
        )

    def update(self, now: float, pilots: PilotInventory) -> "FlavorHistory":
        proven, last_created = set(self.proven), dict(self.last_created)
        can_drain: list[tuple[float, FlavorId, bool]] = []
        for group, members in pilots.current.items():
            if newest := next((each for each in reversed(members) if each.slot), None):
                can_drain.append(
                    (newest.pilot.created, group.flavor_id, bool(newest.slot and newest.slot.can_drain))
                )
            # A claim is not enough. Large pilots would then fill a small cluster just before a fast scale-up.
            if group.flavor_id not in proven and any(m.is_working(now) or m.jobs_ended for m in members):
                proven.add(group.flavor_id)
        for pilot in pilots.just_ended:
            if pilot.ending and pilot.ending.jobs_run and pilots.is_current(pilot):
                proven.add(pilot.group.flavor_id)
        for pilot in (*pilots.just_ended, *(members[-1].pilot for members in pilots.by_group.values())):
            last_created[pilot.group] = max(pilot.created, last_created.get(pilot.group, 0))
        latest = dict.fromkeys(self.old_image, False) | {flavor: can for _, flavor, can in sorted(can_drain)}
        old_image = frozenset(flavor for flavor, can in latest.items() if not can)
        return FlavorHistory(frozenset(proven), last_created, old_image)
