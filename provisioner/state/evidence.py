"""All the evidence together, and the step that adds a snapshot to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from provisioner.config.settings import Settings
from provisioner.model import Pilot, Snapshot
from provisioner.state import progress, submitters
from provisioner.state.black_holes import BlackHoles
from provisioner.state.failures import FailureHistory
from provisioner.state.flavors import FlavorHistory
from provisioner.state.launch_errors import LaunchErrors
from provisioner.state.pilots import PilotInventory
from provisioner.state.progress import QueueProgress
from provisioner.state.run_times import RunTimes
from provisioner.state.slot_ads import SeenSlotAds


@dataclass(frozen=True)
class Evidence:
    """A cache of what the backends and the pool have shown. Each part says what a restart loses."""

    at: float = 0
    pilots: PilotInventory = field(default_factory=PilotInventory)
    flavors: FlavorHistory = field(default_factory=FlavorHistory)
    progress: Mapping[str, QueueProgress] = field(default_factory=dict)  # by job class
    submitters: Mapping[str, str] = field(default_factory=dict)  # by job class
    failures: FailureHistory = field(default_factory=FailureHistory)
    launch_errors: LaunchErrors = field(default_factory=LaunchErrors)
    black_holes: BlackHoles = field(default_factory=BlackHoles)
    run_times: RunTimes = field(default_factory=RunTimes)
    slot_ads: SeenSlotAds = field(default_factory=SeenSlotAds)

    def submitter_of(self, job_class: str) -> str:
        """Empty if it is not known."""
        return self.submitters.get(job_class, "")

    def owner_of(self, pilot: Pilot) -> str:
        """Whom a pilot for one image or user was started for, as far as is known."""
        return pilot.made_for.user or self.submitter_of(pilot.job_class) or pilot.made_for.image


def learn(snapshot: Snapshot, settings: Settings, before: Evidence) -> Evidence:
    """It needs no fits, so it runs first, and fitting can use the slot ads that it has just seen."""
    now = snapshot.now
    pilots = before.pilots.update(snapshot, settings)
    flavors = before.flavors.recent(now, pilots)
    queues = progress.update(before.progress, snapshot)
    black_holes = before.black_holes.update(now, before.pilots, pilots, settings.scaling.max_pause)
    return Evidence(
        now,
        pilots,
        flavors.update(now, pilots),
        queues,
        submitters.update(before.submitters, snapshot, pilots),
        before.failures.update(snapshot, settings.scaling, pilots, queues),
        before.launch_errors.update(snapshot, settings),
        black_holes,
        before.run_times.update(now, before.pilots, pilots, flavors.last_created, black_holes.found),
        before.slot_ads.update(now, pilots, settings),
    )
