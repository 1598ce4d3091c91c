"""Pilots that carry a backend's old name, or an older version's revision, are given the present one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from provisioner.config.backends import Quota
from provisioner.config.settings import Settings
from provisioner.model import Ceiling, FlavorId, Observation, Pilot
from provisioner.reasons import Reason
from provisioner.service.pending import on_backend


def with_present_revisions(observation: Observation, settings: Settings) -> Observation:
    """So that an upgrade makes no pilot outdated."""
    policies = [settings.policy(flavor.id) for flavor in observation.flavors]
    present = {each.old_revision: each.revision for each in policies if each.old_revision != each.revision}
    if not present:
        return observation

    def renewed(pilots: Sequence[Pilot]) -> tuple[Pilot, ...]:
        return tuple(replace(p, revision=present[p.revision]) if p.revision in present else p for p in pilots)

    return replace(observation, pilots=renewed(observation.pilots), others=renewed(observation.others))


def adopt(
    observations: Mapping[str, Observation], settings: Settings, has_owner: Callable[[Pilot], bool]
) -> dict[str, Observation]:
    """Moves each pilot in `others` that no backend owns into the `pilots` of its most likely successor.

    `has_owner` tells whether a pilot may belong to a backend whose latest reading lacks it.
    """
    if not any(observation.others for observation in observations.values()):
        return dict(observations)
    counted = {pilot.name for observation in observations.values() for pilot in observation.pilots}
    orphans: dict[str, dict[str, list[Pilot]]] = defaultdict(dict)  # by old name, and by who lists them
    for backend, observation in observations.items():
        for pilot in observation.others:
            if pilot.name not in counted and not has_owner(pilot):
                orphans[pilot.group.backend].setdefault(backend, []).append(pilot)
    result = {backend: replace(observation, others=()) for backend, observation in observations.items()}
    for old_name, listed in sorted(orphans.items()):
        likeness = {
            name: _likeness(settings, name, observations[name], some) for name, some in listed.items()
        }
        best = max(likeness.values())
        for backend in sorted(listed, key=likeness.__getitem__, reverse=True):
            pilots = [on_backend(pilot, backend) for pilot in listed[backend] if pilot.name not in counted]
            # If we cannot tell which backend was renamed, the pilots count against the quota of each.
            shared = [
                p for p in listed[backend] if p.name in counted and not p.ending and likeness[backend] == best
            ]
            counted.update(pilot.name for pilot in pilots)
            is_affected = shared or any(not pilot.ending for pilot in pilots)
            last = result[backend]
            result[backend] = replace(
                last,
                pilots=(*last.pilots, *pilots),
                ceilings=(*last.ceilings, *_quota_without(settings.backends[backend].quota, shared)),
                warnings=(*last.warnings, _warning(old_name)) if is_affected else last.warnings,
            )
    return result


def _likeness(
    settings: Settings, backend: str, own: Observation, orphans: Sequence[Pilot]
) -> tuple[bool, ...]:
    """A renamed backend has the same flavors and revisions, and has started its own pilots only since."""
    flavors = {flavor.name for flavor in own.flavors}
    known = {(pilot.group.flavor, pilot.revision) for pilot in orphans if pilot.group.flavor in flavors}
    same_revision = any(settings.policy(FlavorId(backend, name)).revision == old for name, old in known)
    renamed_at = max(pilot.created for pilot in orphans)
    return all(pilot.created > renamed_at for pilot in own.pilots), same_revision, bool(known)


def _quota_without(quota: Quota, pilots: Sequence[Pilot]) -> Iterator[Ceiling]:
    detail = "pilots of a renamed backend hold a part"
    held = [sum(amounts) for amounts in zip(*(pilot.group.shape.cost for pilot in pilots), strict=True)]
    if held and quota.pilots is not None:
        yield Ceiling(Reason.QUOTA_PILOTS, detail, pilots=quota.pilots - held[0])
    if held and quota.cpus is not None:
        yield Ceiling(Reason.QUOTA_CPUS, detail, cpus=quota.cpus - held[1])
    if held and quota.memory is not None:
        yield Ceiling(Reason.QUOTA_MEMORY, detail, memory_mib=quota.memory - held[2])
    if held and quota.gpus is not None:
        yield Ceiling(Reason.QUOTA_GPUS, detail, gpus=quota.gpus - held[3])


def successor(old: str, before: Settings, after: Settings) -> str | None:
    """Of the backends that a reload adds, the one whose settings are most like those of a removed one."""
    table = dict(before.backends[old])

    def equal_settings(name: str) -> int:
        return sum(table.get(key) == value for key, value in after.backends[name])

    return max(
        (name for name in after.backends if name not in before.backends), key=equal_settings, default=None
    )


def _warning(old_name: str) -> str:
    return (
        f'some of its pilots were started under the backend name "{old_name}". They count against this'
        " backend's quota until they end. If you did not rename a backend, another service has the same"
        " [service] name"
    )
