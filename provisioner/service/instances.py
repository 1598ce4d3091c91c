"""Compares a service's settings with those of the other instances of the systemd unit on this host."""

from collections.abc import Iterator
from pathlib import Path

from provisioner.backend import Finding
from provisioner.config.loading import SettingsError, load
from provisioner.config.settings import UNIT, Settings

_EVERY_ADDRESS = {"0.0.0.0", "[::]"}


def clashes(path: Path, settings: Settings) -> Iterator[Finding]:
    """They are warnings, because the two services may never run at the same time."""
    folder = path.absolute().parent
    if folder.name != settings.unit:
        return
    for other in sorted([folder.with_name(UNIT), *folder.parent.glob(f"{UNIT}@*")]):
        if other == folder:
            continue
        file = other / "provisioner.toml"
        try:
            theirs = load(file).service
        except SettingsError:
            continue
        if theirs.name == settings.service.name:
            yield Finding(
                "[service] name",
                f"{file} has it too, so each service can take the other's pilots for its own",
                "give each service a name of its own",
                warning=True,
            )
        if _overlap(theirs.listen, settings.service.listen):
            yield Finding(
                "[service] listen",
                f"{file} has this port too. Only one service can start, and `status` shows that one",
                "give each service a port of its own",
                warning=True,
            )


def _overlap(one: str, other: str) -> bool:
    hosts, _, ports = zip(
        *(each.replace("localhost", "127.0.0.1").rpartition(":") for each in (one, other)), strict=True
    )
    return bool(one) and ports[0] == ports[1] and (hosts[0] == hosts[1] or bool(_EVERY_ADDRESS & set(hosts)))
