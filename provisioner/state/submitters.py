"""Whose job class each key is, for as long as the class waits or has pilots.

A restart loses the classes that have no idle job. Their pilots then count for no submitter.
"""

from collections.abc import Mapping

from provisioner.model import Snapshot
from provisioner.state.pilots import PilotInventory


def update(before: Mapping[str, str], snapshot: Snapshot, pilots: PilotInventory) -> dict[str, str]:
    keys = {each.pilot.job_class for each in pilots.active.values()}
    keys.update(pilot.job_class for pilot in pilots.ended.values())
    known = {key: before[key] for key in keys if key in before}
    return known | {each.key: each.submitter for queue in snapshot.queues for each in queue.classes}
