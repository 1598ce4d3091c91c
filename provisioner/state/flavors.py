"""Which flavors have run a job, and when each last started a pilot.

A restart rebuilds both from the pilots that the backends still list.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from provisioner.model import FlavorId, Group
from provisioner.state.pilots import MAX_AGE, PilotInventory


@dataclass(frozen=True)
class FlavorHistory:
    proven: frozenset[FlavorId] = frozenset()  # one of its pilots has run a job
    last_created: Mapping[Group, float] = field(default_factory=dict)  # of each group's newest pilot

    def recent(self, now: float, pilots: PilotInventory) -> "FlavorHistory":
        """Without what is too old, or about older settings."""
        times = self.last_created.items()
        return FlavorHistory(
            self.proven & pilots.unchanged,
            {group: at for group, at in times if at > now - MAX_AGE and group.flavor_id in pilots.unchanged},
        )

    def update(self, now: float, pilots: PilotInventory) -> "FlavorHistory":
        proven, last_created = set(self.proven), dict(self.last_created)
        for group, members in pilots.current.items():
            # A claim is not enough. Large pilots would then fill a small cluster just before a fast scale-up.
            if group.flavor_id not in proven and any(m.is_working(now) or m.jobs_ended for m in members):
                proven.add(group.flavor_id)
        for pilot in pilots.just_ended:
            if pilot.ending and pilot.ending.jobs_run and pilots.is_current(pilot):
                proven.add(pilot.group.flavor_id)
        for pilot in (*pilots.just_ended, *(members[-1].pilot for members in pilots.by_group.values())):
            last_created[pilot.group] = max(pilot.created, last_created.get(pilot.group, 0))
        return FlavorHistory(frozenset(proven), last_created)
