"""The namespace's ResourceQuotas, as ceilings on our own pilots."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from provisioner.backend import Ceiling, Group, Pilot
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.pod_flavors import PodFlavor
from provisioner_kubernetes.quantities import MIB, amount
from provisioner_kubernetes.states import Handle

REASON = "resource_quota"


def ceilings(
    quotas: Sequence[Json], pod_flavors: Mapping[str, PodFlavor], pilots: Sequence[Pilot]
) -> list[Ceiling]:
    """What our pods use now, plus what is left of the quota.

    If that cannot be exact, it is too high, and the API server refuses the extra pods.
    """
    if not quotas:
        return []
    charged = Counter(
        pilot.group
        for pilot in pilots
        if not pilot.ending and isinstance(pilot.handle, Handle) and pilot.handle.pod
    )
    return [ceiling for quota in quotas for ceiling in _ceilings(quota, pod_flavors, charged)]


def _ceilings(
    quota: Json, pod_flavors: Mapping[str, PodFlavor], charged: Counter[Group]
) -> Iterator[Ceiling]:
    status = quota.get("status") or {}
    covered = {
        name: pod_flavor for name, pod_flavor in pod_flavors.items() if _in_scope(quota["spec"], pod_flavor)
    }
    for resource, hard in (status.get("hard") or {}).items():
        used = (status.get("used") or {}).get(resource, "0")
        usages = {
            name: usage
            for name, pod_flavor in covered.items()
            if (usage := _usage_per_unit(resource, pod_flavor))
        }
        if not usages:
            continue
        dimension, smallest = min(usages.values())
        everything = len(usages) == len(pod_flavors)
        held = sum(
            count * (1 if dimension == "pilots" else getattr(group.shape, dimension))
            for group, count in charged.items()
            if everything or group.flavor in usages
        )
        limit = held + max(0, math.floor((amount(hard) - amount(used)) / smallest))
        detail = f"ResourceQuota {quota['metadata']['name']}: {resource} is at {used} of {hard}"
        yield Ceiling(REASON, detail, frozenset(() if everything else usages), **{dimension: limit})


def _usage_per_unit(resource: str, pod_flavor: PodFlavor) -> tuple[str, Fraction] | None:
    """The part of a ceiling that a resource limits, and how much of the resource one unit takes."""
    if resource in ("cpu", "requests.cpu"):
        return "cpus", Fraction(str(pod_flavor.pod.cpu_request_fraction))
    if resource in ("memory", "requests.memory", "limits.memory"):
        return "memory_mib", Fraction(MIB)
    dimension = {"pods": "pilots", "limits.cpu": "cpus", f"requests.{pod_flavor.gpu_resource}": "gpus"}.get(
        resource
    )
    return (dimension, Fraction(1)) if dimension else None


def _in_scope(spec: Json, pod_flavor: PodFlavor) -> bool:
    scopes = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes") or ()]
    scopes += (spec.get("scopeSelector") or {}).get("matchExpressions") or ()
    for scope in scopes:
        if scope["scopeName"] == "PriorityClass":
            if not pod_flavor.pod.priority_class:  # the cluster's default class applies, and we cannot see it
                return False
            listed = pod_flavor.pod.priority_class in (scope.get("values") or ())
            if not {"In": listed, "NotIn": not listed, "Exists": True}.get(scope["operator"]):
                return False
        elif scope["scopeName"] not in ("Terminating", "NotBestEffort"):
            return False
    return True
