"""A flavor's revision: a digest of the settings that decide what its pilots are like.

When it changes, the service withdraws the flavor's queued pilots and forgets its failures. So it must not
change at an upgrade, or with the place from which the settings file is read.
"""

import hashlib
import json

from provisioner.config.backends import Policy
from provisioner.config.pilot import PilotSettings
from provisioner.config.values import LOCAL_PATH


def revision(
    pilot: PilotSettings, job_filter: str, backend: Policy, flavor: Policy, *, with_paths: bool = False
) -> str:
    """`with_paths` gives the digest of version 0.1.0, which included the paths of local files."""
    # Defaults are left out, so that an upgrade which adds a key changes no revision.
    context = None if with_paths else LOCAL_PATH
    tables = [
        table.model_dump(exclude_defaults=True, exclude={"pilot", *table.planning_keys}, context=context)
        for table in (backend, flavor)
    ]
    # The list of job images decides which pilots are started, and changes none of them.
    content = [
        pilot.model_dump(exclude_defaults=True, exclude={"job_images"}),
        job_filter,
        *map(_without_paths, tables),
    ]
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:8]


def _without_paths(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if not _has_only_paths(item)}
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value if not _has_only_paths(item)]
    return value


def _has_only_paths(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return bool(value) and all(map(_has_only_paths, value))
    return value is LOCAL_PATH
