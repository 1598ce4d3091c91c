"""The parts of a report that are about draining, and about the pilots that it replaces."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from provisioner.engine import Cycle
from provisioner.model import FlavorId
from provisioner.reporting.report import DrainRow, ImageRow
from provisioner.state.pilots import ActivePilot, cannot_drain


def obstacle(active: ActivePilot, cycle: Cycle) -> str:
    """Why the pilot cannot drain. Empty if it can, or if that is not known."""
    is_known = active.listed and active.pilot.group.backend not in cycle.snapshot.unread
    return cannot_drain(active, cycle.snapshot) if is_known and not active.is_draining else ""


def drain_rows(cycle: Cycle) -> tuple[DrainRow, ...]:
    return tuple(
        DrainRow(backend=pilot.group.backend, flavor=pilot.group.flavor, pilot=pilot.name, reason=reason)
        for pilot, reason in cycle.plan.drains
    )


def image_rows(cycle: Cycle) -> tuple[ImageRow, ...]:
    """A pilot that its backend has not listed yet has no image, and is left out."""
    inventory = cycle.evidence.pilots
    alike: dict[tuple[FlavorId, str], list[ActivePilot]] = defaultdict(list)
    for group, members in inventory.by_group.items():
        flavor = group.flavor_id
        for each in members:
            if each.listed:
                alike[flavor, each.pilot.image].append(each)
    return tuple(
        ImageRow(
            backend=flavor.backend,
            flavor=flavor.flavor,
            image=image or None,
            pilots=len(pilots),
            running_jobs=sum(each.slot.running for each in pilots if each.slot),
            outdated=sum(inventory.is_outdated(each.pilot) for each in pilots),
            draining=dict(Counter(each.pilot.drain for each in pilots if each.is_draining)),
            cannot_drain=sum(bool(obstacle(each, cycle)) for each in pilots),
        )
        for (flavor, image), pilots in sorted(alike.items())
    )


def warnings(cycle: Cycle) -> Iterator[str]:
    """Of pilots that someone wants to be gone, and that still take jobs."""
    staying: Counter[tuple[FlavorId, str]] = Counter()
    for group, members in cycle.evidence.pilots.by_group.items():
        by_setting = cycle.settings.policy(group.flavor_id).drain
        by_budget = group in cycle.plan.over_budget
        for each in members:
            is_unwanted = by_setting or by_budget or each.pilot.cordoned or each.pilot.drain
            if is_unwanted and not each.is_leaving and (cause := obstacle(each, cycle)):
                staying[group.flavor_id, cause] += 1
    for (flavor, cause), count in staying.items():
        yield f"flavor {flavor}: {count} pilot(s) should drain, but cannot be asked: {cause}"
