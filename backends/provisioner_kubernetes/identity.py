"""The labels and annotations that mark a pod or a Job as one of our pilots."""

from provisioner.backend import Launch, Pilot, read_identity, write_identity
from provisioner_kubernetes.api import Json

CONTAINER = "htcondor"
INSTALLER = "install-htcondor"  # the init container of a pilot that runs in another image
PREFIX = "pilot-provisioner/"
MANAGED_BY = "app.kubernetes.io/managed-by"
INSTANCE = "app.kubernetes.io/instance"
MANAGER = "pilot-provisioner"
NO_RECORD = PREFIX + "no-exit-record"
DRAIN = PREFIX + "drain"  # the reason. The pod sees it as a file in this volume:
DRAIN_VOLUME = "pilot-drain"
TREE_VOLUME = "pilot-tree"


def is_reserved(key: str) -> bool:
    return key in (MANAGED_BY, INSTANCE) or key.startswith(PREFIX)


def selector(service: str) -> str:
    """Matches the pilots of all the service's backends, so that those of a renamed one are found too."""
    return f"{MANAGED_BY}={MANAGER},{INSTANCE}={service}"


def metadata(launch: Launch, service: str) -> Json:
    stored = write_identity(launch.pilot)
    labels = {MANAGED_BY: MANAGER, INSTANCE: service, PREFIX + "metadata-version": stored.pop("version")}
    labels |= {PREFIX + key: stored.pop(key) for key in ("backend", "flavor")}
    # A Job's pod has a name of its own.
    annotations = {PREFIX + key: text for key, text in {"name": launch.pilot.name, **stored}.items() if text}
    if not launch.program.leaves_record:
        annotations[NO_RECORD] = "true"
    return {"labels": labels, "annotations": annotations}


def read(item: Json) -> Pilot:
    meta = item["metadata"]
    entries = {**(meta.get("annotations") or {}), **(meta.get("labels") or {})}
    stored = {key.removeprefix(PREFIX): text for key, text in entries.items() if key.startswith(PREFIX)}
    return read_identity(stored.get("name") or meta["name"], stored)
