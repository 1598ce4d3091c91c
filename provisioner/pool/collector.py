"""Queries to the collector and the negotiator. Runs in a worker."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import htcondor2

from provisioner import slot_names
from provisioner.expressions import literal
from provisioner.model import Shape, Slot, SlotAd
from provisioner.pool import ads
from provisioner.pool.access import PoolError, diagnosed

_LOCATION = ["Name", "Machine", "MyAddress", "AddressV1", "CondorVersion", "CondorPlatform"]
_SCHEDD = ["AuthenticatedIdentity", "CollectorHost", "MaxJobsRunning", "TotalRunningJobs", "CurbMatchmaking"]
_RESOURCES = ("cpus", "memory", "disk", "gpus")

# The matcher sets these itself, which lets pilots of every size and age share one ad.
SIZE_AND_CLOCK = frozenset(
    {prefix + name for name in _RESOURCES for prefix in ("", "total", "totalslot")}
    | {name.lower() for name in (slot_names.RETIRES, slot_names.DIES, slot_names.RESERVED)}
    | {"availablegpus"}
)
_STATE = [
    *(slot_names.NAME, slot_names.LEGACY_NAME, slot_names.RETIRES, slot_names.DIES),
    *("State", "PartitionableSlot", "NumDynamicSlots", "JobStarts", "DaemonStartTime"),
    *("ChildEnteredCurrentState", *_RESOURCES, *(f"child{name}" for name in _RESOURCES)),
]


@dataclass(frozen=True)
class Schedd:
    name: str
    identity: str
    ad: str
    submitters: frozenset[str] | None  # if it flocks here: those whose jobs reach this pool now


@dataclass(frozen=True)
class Listing:
    collector: str
    started: float
    schedds: tuple[Schedd, ...]
    slots: dict[str, Slot]


def _query(collector: str, kind: str, projection: list[str], constraint: str = "true") -> list[Any]:
    ad_type = getattr(htcondor2.AdType, kind)
    try:
        return list(htcondor2.Collector(collector).query(ad_type, constraint, projection))
    except htcondor2.HTCondorException as error:
        raise diagnosed(error, collector) from None


def _hosts(addresses: str) -> set[str]:
    bare = (address.strip("<>").split("?")[0] for address in re.split(r"[,\s]+", addresses.lower()))
    return {address.removesuffix(":9618") for address in bare if address}


def read_pool(
    collector: str, replicas: list[str], service: str, asked: frozenset[str], legacy: bool
) -> Listing:
    """The pool's schedds, and our pilots' slots with the attributes that are `asked` for."""
    own = _query(collector, "Collector", ["DaemonStartTime", "MyAddress", "Machine"])
    started = max((ads.number(ads.lines(ad).get("daemonstarttime")) for ad in own), default=0)
    names = [ads.string(ad, name) for ad in own for name in ("MyAddress", "Machine")]
    here = _hosts(",".join([*replicas, *names]))
    return Listing(collector, started, _schedds(collector, here), _slots(collector, service, asked, legacy))


def _schedds(collector: str, here: set[str]) -> tuple[Schedd, ...]:
    found = {ads.string(ad, "Name"): ad for ad in _query(collector, "Schedd", _LOCATION + _SCHEDD)}
    found.pop("", None)
    # A schedd that only seems to flock here, under an alias of the collector, waits for its submitter ads.
    homes = {name: _hosts(ads.string(ad, "CollectorHost")) for name, ad in found.items()}
    flocking = {name for name, home in homes.items() if home and not home & here}
    submitters = defaultdict(set)
    if flocking:
        for ad in _query(collector, "Submitter", ["Name", "ScheddName"], "IdleJobs > 0"):
            submitters[ads.string(ad, "ScheddName")].add(ads.string(ad, "Name").rsplit("@", 1)[0].lower())
    return tuple(
        Schedd(
            name,
            ads.string(ad, "AuthenticatedIdentity"),
            repr(ad),
            frozenset(submitters[name]) if name in flocking else None,
        )
        for name, ad in sorted(found.items())
    )


def slot_query(service: str, asked: frozenset[str], legacy: bool = False) -> tuple[str, list[str]]:
    """The constraint and the projection."""
    ours = f"{slot_names.SERVICE} =?= {literal(service)}"
    if legacy:
        ours += f" || {slot_names.LEGACY_NAME} isnt undefined"
    projection = [*_STATE, "Requirements", "START", "WithinResourceLimits", *_with_gpus(asked)]
    return f"DynamicSlot =!= true && ({ours})", projection


def _with_gpus(asked: frozenset[str]) -> frozenset[str]:
    asked -= SIZE_AND_CLOCK
    return asked | {f"gpus_{name}" for name in (*asked, "devicename")}


def _slots(collector: str, service: str, asked: frozenset[str], legacy: bool) -> dict[str, Slot]:
    constraint, projection = slot_query(service, asked, legacy)
    reader = _AdReader(asked - SIZE_AND_CLOCK, _with_gpus(asked))
    slots = {}
    for ad in _query(collector, "Startd", projection, constraint):
        lines = ads.lines(ad)
        name = lines.get(slot_names.NAME.lower()) or lines.get(slot_names.LEGACY_NAME.lower(), "")
        slots[name.strip('"')] = _slot(lines, reader.shared_ad(lines))
    return slots


class _AdReader:
    """Finds the part of each slot ad that matters to matching. Most slots repeat an earlier one."""

    def __init__(self, asked: frozenset[str], wanted: frozenset[str]) -> None:
        self._asked = asked
        self._wanted = wanted
        self._names: dict[object, list[str]] = {}
        self._ads: dict[object, SlotAd] = {}

    def shared_ad(self, lines: dict[str, str]) -> SlotAd:
        layout = (lines.get("start"), lines.get("requirements"), *lines)
        if (names := self._names.get(layout)) is None:
            roots = ["Requirements", "START", *(name for name in self._wanted if name in lines)]
            own, _ = ads.reach(roots, lambda name: None if name in SIZE_AND_CLOCK else lines.get(name))
            names = self._names[layout] = sorted(own)
        content = (*names, *[lines[name] for name in names])
        if content not in self._ads:
            attributes = {name: ads.parsable(lines[name]) for name in names}
            key = ads.digest(ads.ad_text(attributes) + " ".join(sorted(self._asked)))
            self._ads[content] = SlotAd(key, attributes, self._asked)
        return self._ads[content]


def _shape(cpus: float, memory: float, disk_kib: float, gpus: float) -> Shape:
    return Shape(max(0, int(cpus)), max(0, int(memory)), max(0, int(disk_kib // 1024)), max(0, int(gpus)))


def _slot(lines: dict[str, str], ad: SlotAd) -> Slot:
    free = _shape(*[ads.number(lines.get(name)) for name in _RESOURCES])
    running = max(0, int(ads.number(lines.get("numdynamicslots"))))
    if lines.get("partitionableslot") != "true" and lines.get("state", '"Unclaimed"') != '"Unclaimed"':
        free, running = Shape(), 1
    return Slot(
        ad,
        free,
        running,
        max(0, int(ads.number(lines.get("jobstarts")))),
        ads.number(lines.get(slot_names.RETIRES.lower()), float("inf")),
        ads.number(lines.get(slot_names.DIES.lower()), float("inf")),
        _claims(lines) if running else (),
    )


def _claims(lines: dict[str, str]) -> tuple[tuple[float, Shape], ...]:
    def column(name: str) -> list[float]:
        return [ads.number(item) for item in lines.get(f"child{name}", "").strip("{ }").split(",")]

    times = column("enteredcurrentstate")
    columns = [column(name) + [0] * len(times) for name in _RESOURCES]
    return tuple((at, _shape(*sizes)) for at, *sizes in zip(times, *columns, strict=False) if at)


def negotiation_period(collector: str) -> float | None:
    """The longest time between two negotiation cycles, or None if the pool does not tell."""
    history = [f"LastNegotiationCyclePeriod{index}" for index in range(3)]
    periods = []
    for ad in _query(collector, "Negotiator", _LOCATION + history):
        lines = ads.lines(ad)
        periods += [ads.number(lines.get(name.lower())) for name in history]
        # The ad is minutes old, and shows only the cycles that submissions happened to set off.
        try:
            periods.append(ads.number(htcondor2.RemoteParam(ad)["NEGOTIATOR_INTERVAL"]))
        except (htcondor2.HTCondorException, KeyError, OSError):
            continue
    return min(max(periods, default=0), 86400) or None


def may_advertise(collector: str) -> None:
    """Raises unless a pilot with this worker's credentials could join the pool."""
    for location in _query(collector, "Collector", ["MyType", *_LOCATION])[:1]:
        for right in ("ADVERTISE_STARTD", "ADVERTISE_MASTER"):
            try:
                granted = htcondor2.ping(location, right).get("AuthorizationSucceeded") is True
            except htcondor2.HTCondorException:
                granted = False
            if not granted:
                raise PoolError(f"the collector does not grant it {right}")
