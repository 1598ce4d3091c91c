"""The namespace's ResourceQuotas, as ceilings on our own pilots."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from provisioner.backend import Ceiling, Group, Pilot
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.offers import Offer
from provisioner_kubernetes.quantities import MIB, amount
from provisioner_kubernetes.states import Handle

REASON = "resource_quota"


def ceilings(quotas: Sequence[Json], offers: Mapping[str, Offer], pilots: Sequence[Pilot]) -> list[Ceiling]:
    """What our pods hold now, plus what is left. Where that cannot be exact it errs high, and the API
    server refuses the excess."""
    if not quotas:
        return []
    charged = Counter(
        pilot.group
        for pilot in pilots
        if not pilot.ending and isinstance(pilot.handle, Handle) and pilot.handle.pod
    )
    return [ceiling for quota in quotas for ceiling in _ceilings(quota, offers, charged)]


def _ceilings(quota: Json, offers: Mapping[str, Offer], charged: Counter[Group]) -> Iterator[Ceiling]:
    status = quota.get("status") or {}
    covered = {name: offer for name, offer in offers.items() if _in_scope(quota["spec"], offer)}
    for resource, hard in (status.get("hard") or {}).items():
        used = (status.get("used") or {}).get(resource, "0")
        prices = {name: price for name, offer in covered.items() if (price := _price(resource, offer))}
        if not prices:
            continue
        dimension, cheapest = min(prices.values())
        everything = len(prices) == len(offers)
        held = sum(
            count * (1 if dimension == "pilots" else getattr(group.shape, dimension))
            for group, count in charged.items()
            if everything or group.flavor in prices
        )
        limit = held + max(0, math.floor((amount(hard) - amount(used)) / cheapest))
        detail = f"ResourceQuota {quota['metadata']['name']}: {resource} is at {used} of {hard}"
        yield Ceiling(REASON, detail, frozenset(() if everything else prices), **{dimension: limit})


def _price(resource: str, offer: Offer) -> tuple[str, Fraction] | None:
    """The part of a ceiling that a resource limits, and how much of the resource one unit takes."""
    if resource in ("cpu", "requests.cpu"):
        return "cpus", Fraction(str(offer.pod.cpu_request_fraction))
    if resource in ("memory", "requests.memory", "limits.memory"):
        return "memory_mib", Fraction(MIB)
    dimension = {"pods": "pilots", "limits.cpu": "cpus", f"requests.{offer.gpu_resource}": "gpus"}.get(
        resource
    )
    return (dimension, Fraction(1)) if dimension else None


def _in_scope(spec: Json, offer: Offer) -> bool:
    scopes = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes") or ()]
    scopes += (spec.get("scopeSelector") or {}).get("matchExpressions") or ()
    for scope in scopes:
        if scope["scopeName"] == "PriorityClass":
            if not offer.pod.priority_class:  # the cluster's default class applies, and we cannot see it
                return False
            listed = offer.pod.priority_class in (scope.get("values") or ())
            if not {"In": listed, "NotIn": not listed, "Exists": True}.get(scope["operator"]):
                return False
        elif scope["scopeName"] not in ("Terminating", "NotBestEffort"):
            return False
    return True
