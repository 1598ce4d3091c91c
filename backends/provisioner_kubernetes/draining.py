"""Whether pilots can be asked to drain, and which of them are on a cordoned node."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from provisioner.backend import Deadline, Pilot, time_left
from provisioner_kubernetes.api import Api, ApiError
from provisioner_kubernetes.states import Handle

CHECK_EVERY = 30
GRANT_PATCH = "apply the current deploy/rbac.yaml in the namespace, or upgrade the Helm release"


class PatchRight:
    """It is reviewed again and again, so that a changed Role needs no restart."""

    def __init__(self, api: Api) -> None:
        self._api, self._checked_at = api, -math.inf
        self._problem = "the API server has not said whether this account may patch pods; run `check`"

    def problem(self) -> str:
        """Empty if we have the right. If the review fails, the last answer stands."""
        if time.monotonic() - self._checked_at > CHECK_EVERY:
            self._checked_at = time.monotonic()
            with suppress(ApiError), Deadline(time_left() / 2):
                allowed = self._api.may("patch", "pods")
                self._problem = "" if allowed else f"this account may not patch pods; {GRANT_PATCH}"
        return self._problem

    def doubt(self) -> None:
        self._checked_at = -math.inf


class Cordons:
    def __init__(self, api: Api) -> None:
        self._api, self._checked_at = api, -math.inf
        # Pilots, not nodes: a pod that is placed after the reading shows that its node is open again.
        self._pilots: set[str] = set()

    def mark(self, pilots: Sequence[Pilot]) -> list[Pilot]:
        if time.monotonic() - self._checked_at > CHECK_EVERY and any(map(_obeys_cordon, pilots)):
            self._checked_at = time.monotonic()
            with suppress(ApiError), Deadline(time_left() / 2):
                nodes = self._cordoned_nodes()
                self._pilots = {each.name for each in pilots if each.node in nodes and _obeys_cordon(each)}
        return [replace(each, cordoned=True) if each.name in self._pilots else each for each in pilots]

    def _cordoned_nodes(self) -> set[str]:
        if not self._api.may("list", "nodes"):  # a refused list would show in the cluster's audit log
            return set()
        # With version 0 the API server answers from its cache, and does not read every node from etcd.
        query = {"fieldSelector": "spec.unschedulable=true", "resourceVersion": "0"}
        return set(self._api.list_all("/api/v1/nodes", lambda node: node["metadata"]["name"], **query)[0])


def _obeys_cordon(pilot: Pilot) -> bool:
    """If a pod tolerates the cordon, its replacement could land on the same node, again and again."""
    handle = pilot.handle
    return bool(pilot.node) and not pilot.ending and isinstance(handle, Handle) and not handle.ignores_cordon
