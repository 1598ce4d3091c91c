"""The interface to one place that starts pilots. All that a backend author needs is importable from here."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from provisioner import files
from provisioner.config.backends import DEFAULT_FLAVOR, BackendSettings, FlavorSettings, Gpu
from provisioner.config.pilot import PilotSettings
from provisioner.config.settings import Settings
from provisioner.config.values import AnyCase, Count, Duration, FilePath, Name, Size, Table, Text
from provisioner.deadline import CancelToken, Deadline, time_left
from provisioner.errors import CallError
from provisioner.http_client import HttpClient, HttpError, HttpReply, HttpStream
from provisioner.model import (
    Account,
    Cause,
    Ceiling,
    DrainReason,
    Ending,
    Flavor,
    GpuModel,
    Group,
    Launch,
    MadeFor,
    Observation,
    OtherImage,
    Pilot,
    Program,
    Purpose,
    Shape,
    State,
)

__all__ = [
    "DEFAULT_FLAVOR",
    "EXIT_RECORD_PREFIX",
    "METADATA_VERSION",
    "Account",
    "AnyCase",
    "Backend",
    "BackendError",
    "BackendSettings",
    "CancelToken",
    "Cause",
    "Ceiling",
    "Changed",
    "Count",
    "Deadline",
    "DrainReason",
    "Duration",
    "Ending",
    "FilePath",
    "Finding",
    "Flavor",
    "FlavorSettings",
    "Gpu",
    "GpuModel",
    "Group",
    "HttpClient",
    "HttpError",
    "HttpReply",
    "HttpStream",
    "Launch",
    "Lease",
    "MadeFor",
    "Name",
    "NoCapacity",
    "Observation",
    "OtherImage",
    "Pilot",
    "PilotReport",
    "PilotSettings",
    "Program",
    "Purpose",
    "Refusal",
    "Rejected",
    "Shape",
    "Size",
    "State",
    "Table",
    "Text",
    "read_exit_record",
    "read_identity",
    "read_secret",
    "time_left",
    "write_identity",
]  # fmt: skip

ENTRY_POINT_GROUP = "provisioner.backends"
METADATA_VERSION = "1"
EXIT_RECORD_PREFIX = "PILOT-EXIT "


class BackendError(CallError):
    """A call failed. If it was a launch, the pilot may or may not exist. The text is for the operator."""


class Refusal(BackendError):
    """A launch was refused, and certainly made no pilot."""

    reason = "refused"

    def __init__(self, detail: str, *, reason: str | None = None, retry_after: float | None = None) -> None:
        super().__init__(detail)
        self.reason = reason or self.reason
        self.retry_after = retry_after


class NoCapacity(Refusal):
    """The backend is full or busy. It is a reason to wait, not an error."""

    reason = "no_capacity"


class Rejected(Refusal):
    """It will be refused until somebody mends something: rights, billing, settings."""

    reason = "rejected"


class Changed(BackendError):
    """The pilot was not removed, because it is no longer as it was observed."""


@dataclass(frozen=True)
class Finding:
    """One result of `provisioner check`. Without a problem, the subject is in order."""

    subject: str
    problem: str = ""
    remedy: str = ""
    warning: bool = False  # the service works in spite of it


@dataclass(frozen=True)
class PilotReport:
    events: tuple[str, ...] = ()
    log: str = ""  # its last lines


class Lease(Protocol):
    """A lock that expires, for leader election."""

    def hold(self) -> bool:
        """Take or renew it. True means that nobody else can have it for its duration, from this call."""

    def release(self) -> None: ...


S = TypeVar("S", bound=BackendSettings[Any])


class Backend(ABC, Generic[S]):
    """Methods block, run in threads, several at once, and give up after `settings.timeout`.

    The constructor does no I/O. Only `launch`, `remove`, `drain`, `evict` and `maintain` change anything,
    and only this service's pilots. Those that take a pilot may also be given one of `Observation.others`.
    """

    settings_model: ClassVar[type[BackendSettings[Any]]]
    concurrency: ClassVar[int] = 8  # launches and removals under way at once
    other_backends: frozenset[str] = frozenset()  # the names of the service's other backends; it sets this

    def __init__(self, name: str, settings: S, service: str) -> None:
        self.name = name
        self.settings = settings
        self.service = service

    def flavors(self) -> tuple[Flavor, ...]:
        """The flavors that the settings describe, with no I/O. `observe` may know more."""
        tables = self.settings.flavors or {DEFAULT_FLAVOR: FlavorSettings()}
        return tuple(self._flavor(name, table) for name, table in tables.items())

    def _flavor(self, name: str, table: FlavorSettings) -> Flavor:
        gpu = bool(table.gpu)
        shapes = tuple(shape.shape(gpu=gpu) for shape in table.shapes)
        largest = Shape(*map(max, zip(*shapes, strict=True))) if shapes else table.max.shape(gpu=gpu)
        return Flavor(self.name, name, largest, shapes, tuple(model.gpu_model() for model in table.gpu))

    @abstractmethod
    def observe(self) -> Observation:
        """Every pilot of ours, ended or not and of any flavor. Raise rather than return a part.

        This service's pilots that have another backend's name go in `others`, if they can be listed.
        """

    @abstractmethod
    def launch(self, launch: Launch) -> None:
        """Start one pilot. Repeating a launch must not make a second one."""

    @abstractmethod
    def remove(self, pilot: Pilot) -> None:
        """Remove an ended or unstarted pilot. Raise `Changed` if it may have started since it was seen.

        A pilot that is already gone is no error.
        """

    @abstractmethod
    def render(self, launch: Launch) -> str:
        """What `launch` would submit, with no secret in it."""

    @abstractmethod
    def check(self, launches: Sequence[Launch]) -> Iterable[Finding]:
        """Test every connection, credential and right. `launches` has an example of each flavor."""

    def drain(self, pilot: Pilot, reason: str) -> None:
        """Ask a `drainable` pilot to take no new job, and to end when its jobs have.

        Store the reason, report it as `Pilot.drain` from then on, and put it in the file that
        `Program.drain_path_env` names. A pilot that has ended or is gone is no error. A backend that
        has this method reports an empty `Observation.cannot_drain` while it has the right to use it.
        """
        raise Rejected(Observation.cannot_drain)

    def evict(self, pilot: Pilot) -> None:
        """End a pilot now, with SIGTERM and its grace period. Only `provisioner drain --now` calls this."""
        raise Rejected("this type of backend cannot end a running pilot")

    def maintain(self) -> None:
        """Finish or clear half-made launches. Called each cycle, when no launch is under way."""

    def report(self, pilot: Pilot) -> PilotReport:
        """More about one pilot, for `provisioner explain --pilot`."""
        return PilotReport()

    def pilot_token(self) -> str | None:
        """The pilots' token, if it can be read, so that its expiry can be watched."""
        return None

    def lease(self, holder: str, duration: float) -> Lease:
        raise BackendError(f"backend {self.name} cannot hold a lease; name a Kubernetes backend")

    def close(self) -> None:
        """Release connections and threads."""


def backend_types() -> list[str]:
    return sorted({entry.name for entry in entry_points(group=ENTRY_POINT_GROUP)})


def backend_class(type_name: str) -> type[Backend[Any]]:
    found: type[Backend[Any]] = entry_points(group=ENTRY_POINT_GROUP)[type_name].load()
    return found


def make_backend(settings: Settings, name: str) -> Backend[Any]:
    table = settings.backends[name]
    backend = backend_class(table.type)(name, table, settings.service.name)
    backend.other_backends = frozenset(settings.backends) - {name}
    return backend


def read_secret(path: Path) -> str:
    """A token or a key from a file. Call it at each use, so that a rotated one is picked up."""
    try:
        if secret := files.read_text(path).strip():
            return secret
    except files.Unreadable as error:
        raise Rejected(f"{path} {error}") from None
    raise Rejected(f"{path} is empty; put the secret in it")


def write_identity(pilot: Pilot) -> dict[str, str]:
    """What a backend must store with a pilot, beside its name and the service's."""
    return {
        "version": METADATA_VERSION,
        "backend": pilot.group.backend,
        "flavor": pilot.group.flavor,
        "shape": "-".join(map(str, pilot.group.shape)),
        "purpose": pilot.purpose,
        "job-class": pilot.job_class,
        "first-job": pilot.first_job,
        "revision": pilot.revision,
        "gpu-models": json.dumps(pilot.gpu_models) if pilot.gpu_models else "",
        **{f"job-{kind}": name for kind, name in pilot.made_for._asdict().items() if name},
    }


def read_identity(name: str, stored: Mapping[str, str]) -> Pilot:
    """The reverse of `write_identity`. It never fails: a damaged pilot still counts against a quota."""
    try:
        shape = Shape(*(min(int(part), 2**40) for part in stored["shape"].split("-")))
    except (KeyError, ValueError, TypeError):
        shape = Shape()
    try:
        gpu_models = tuple(map(str, json.loads(stored.get("gpu-models") or "[]")))
    except (ValueError, TypeError, RecursionError):
        gpu_models = ()
    return Pilot(
        name,
        Group(stored.get("backend", ""), stored.get("flavor", ""), shape),
        next((purpose for purpose in Purpose if purpose == stored.get("purpose")), Purpose.DEMAND),
        stored.get("job-class", ""),
        stored.get("revision", ""),
        gpu_models,
        first_job=stored.get("first-job", ""),
        made_for=MadeFor(stored.get("job-image", ""), stored.get("job-user", "")),
    )


def read_exit_record(text: str, at: float) -> Ending | None:
    """The exit record in a pilot's termination message, or at the end of its output."""
    for line in reversed(text[-8192:].splitlines()):
        try:
            record = json.loads(line.strip().removeprefix(EXIT_RECORD_PREFIX))
            busy = float(record["busy_seconds"])
            return Ending(
                Cause(record["cause"]),
                at,
                str(record.get("detail", ""))[:500],
                min(max(0, int(record["jobs_run"])), 10**9),
                min(max(0, busy), 1e10) if math.isfinite(busy) else 0,
            )
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            continue
    return None
