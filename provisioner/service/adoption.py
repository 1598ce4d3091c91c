"""Pilots that carry the old name of a backend count on the backend that now lists them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from provisioner.model import Observation, Pilot
from provisioner.service.pending import on_backend


def adopt(
    observations: Mapping[str, Observation], has_owner: Callable[[Pilot], bool]
) -> dict[str, Observation]:
    """Moves each pilot in `others` that no backend owns into the `pilots` of the first that lists it.

    `has_owner` tells whether a pilot may belong to a backend whose latest reading lacks it.
    """
    result = dict(observations)
    if not any(observation.others for observation in observations.values()):
        return result
    counted = {pilot.name for observation in observations.values() for pilot in observation.pilots}
    for backend, observation in observations.items():
        orphans = [
            pilot for pilot in observation.others if pilot.name not in counted and not has_owner(pilot)
        ]
        counted.update(pilot.name for pilot in orphans)
        old_names = sorted({pilot.group.backend for pilot in orphans if not pilot.ending})
        result[backend] = replace(
            observation,
            pilots=(*observation.pilots, *(on_backend(pilot, backend) for pilot in orphans)),
            warnings=(*observation.warnings, *map(_warning, old_names)),
            others=(),
        )
    return result


def _warning(old_name: str) -> str:
    return (
        f'some of its pilots were started under the backend name "{old_name}". They count against this'
        " backend's quota until they end. If you did not rename a backend, another service has the same"
        " [service] name"
    )
