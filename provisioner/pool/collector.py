"""Queries to the collector and the negotiator. Runs in a worker."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import htcondor2

from provisioner.accounting import Holding
from provisioner.pool import ads, claims, slots
from provisioner.pool.access import PoolError, diagnosed

LOCATION = ["Name", "Machine", "MyAddress", "AddressV1", "CondorVersion", "CondorPlatform"]
_SCHEDD = ["AuthenticatedIdentity", "CollectorHost", "MaxJobsRunning", "TotalRunningJobs", "CurbMatchmaking"]


@dataclass(frozen=True)
class Schedd:
    name: str
    identity: str
    ad: str
    # If it flocks here: the submitters whose jobs reach this pool now, each with the schedd's name for it.
    submitters: Mapping[str, str] | None
    version: tuple[int, ...] = ()


@dataclass(frozen=True)
class Listing:
    collector: str
    started: float  # 0 while it has no ad of its own, as in its first moments
    schedds: tuple[Schedd, ...]
    request: slots.Request
    changes: slots.Changes


def query(collector: str, kind: str, projection: list[str], constraint: str = "true") -> list[Any]:
    ad_type = getattr(htcondor2.AdType, kind)
    try:
        return list(htcondor2.Collector(collector).query(ad_type, constraint, projection))
    except htcondor2.HTCondorException as error:
        raise diagnosed(error, collector) from None


def _hosts(addresses: str) -> set[str]:
    bare = (address.strip("<>").split("?")[0] for address in re.split(r"[,\s]+", addresses.lower()))
    return {address.removesuffix(":9618") for address in bare if address}


def read_pool(
    collector: str, all_collectors: list[str], request: slots.Request, known: Mapping[str, float]
) -> Listing:
    """The pool's schedds, and the changes to our pilots' slots."""
    own = query(collector, "Collector", ["StatsLastUpdateTime", "StatsLifetime", "MyAddress", "Machine"])
    # Unlike other daemons, a collector has no DaemonStartTime.
    ages = [
        (ads.number(each.get("statslastupdatetime")), ads.number(each.get("statslifetime")))
        for each in map(ads.lines, own)
    ]
    started = max((at - age for at, age in ages), default=0)
    names = [ads.string(ad, name) for ad in own for name in ("MyAddress", "Machine")]
    here = _hosts(",".join([*all_collectors, *names]))
    changes = slots.read(partial(query, collector, "Startd"), request, known)
    return Listing(collector, started, _schedds(collector, here), request, changes)


def _schedds(collector: str, here: set[str]) -> tuple[Schedd, ...]:
    found = {ads.string(ad, "Name"): ad for ad in query(collector, "Schedd", LOCATION + _SCHEDD)}
    found.pop("", None)
    # A schedd that uses an alias of the collector seems to flock here. Its submitter ads then decide.
    homes = {name: _hosts(ads.string(ad, "CollectorHost")) for name, ad in found.items()}
    flocking = {name for name, home in homes.items() if home and not home & here}
    submitters: dict[str, dict[str, str]] = defaultdict(dict)
    if flocking:
        for ad in query(collector, "Submitter", ["Name", "ScheddName", "SubmitterTag"], "IdleJobs > 0"):
            submitter = ads.string(ad, "Name").rsplit("@", 1)[0].lower()
            submitters[ads.string(ad, "ScheddName")][submitter] = ads.string(ad, "SubmitterTag")
    return tuple(
        Schedd(
            name,
            ads.string(ad, "AuthenticatedIdentity"),
            repr(ad),
            submitters[name] if name in flocking else None,
            _version(ads.string(ad, "CondorVersion")),
        )
        for name, ad in sorted(found.items())
    )


def _version(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", text)
    return tuple(map(int, found.groups())) if found else ()


def other_slots(collector: str, ours: slots.Request) -> tuple[int, dict[str, Holding]]:
    """The CPUs of the slots that are not our pilots', and what each submitter holds on them."""
    constraint = f"DynamicSlot =!= true && !({ours.constraint})"
    return claims.of_slots(query(collector, "Startd", list(claims.ATTRIBUTES), constraint))


def limits_in_use(collector: str) -> dict[str, float]:
    """The negotiator also counts them from the ads of claimed slots."""
    constraint = 'isString(ConcurrencyLimits) && PartitionableSlot =!= true && State =!= "Unclaimed"'
    return claims.limits_in_use(query(collector, "Startd", ["ConcurrencyLimits"], constraint))


def may_advertise(collector: str) -> None:
    """Raises unless a pilot with this worker's credentials could join the pool."""
    for location in query(collector, "Collector", ["MyType", *LOCATION])[:1]:
        for right in ("ADVERTISE_STARTD", "ADVERTISE_MASTER"):
            try:
                granted = htcondor2.ping(location, right).get("AuthorizationSucceeded") is True
            except htcondor2.HTCondorException:
                granted = False
            if not granted:
                raise PoolError(f"the collector does not grant it {right}")
