"""The settings that a reload cannot change.

A signal has no reply. So the service leaves their values in its unit's runtime directory, where the `check`
that `systemctl reload` runs first finds them.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from provisioner.config.loading import SettingsError
from provisioner.config.settings import Settings


def fixed(settings: Settings) -> dict[str, object]:
    return settings.service.model_dump(include={"name", "listen", "log_format", "leader_election"})


def publish(settings: Settings) -> None:
    if file := _file():
        with suppress(OSError):  # the service still refuses such a change
            file.write_text(json.dumps(fixed(settings)))


def published() -> Mapping[str, object]:
    """Empty outside the unit."""
    if file := _file():
        with suppress(OSError, ValueError):
            return dict(json.loads(file.read_text()))
    return {}


def refuse_changes(path: Path, settings: Settings, running: Mapping[str, object]) -> None:
    if changed := [key for key, value in fixed(settings).items() if running.get(key, value) != value]:
        raise SettingsError(path, [f"[service] {key}: changing it takes a restart" for key in changed])


def _file() -> Path | None:
    directory = os.environ.get("RUNTIME_DIRECTORY", "").partition(":")[0]  # systemd may list several
    return Path(directory, "fixed-settings.json") if directory else None
