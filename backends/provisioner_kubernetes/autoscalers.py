"""What pilots' pods must be like where Karpenter or Cluster Autoscaler adds and removes nodes."""

import math
import time
from contextlib import suppress
from dataclasses import replace

from provisioner.backend import Deadline, Launch, time_left
from provisioner_kubernetes.api import Api, ApiError

# A pilot ends itself when it is idle, so its node is never held for long without work.
NO_SCALE_DOWN = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
CHECK_EVERY = 60
WARN_FOR = 600  # after the last launch that could not exclude a node


class Karpenter:
    """It adds no node for a pod that excludes a node by name, so a bad node can only be the last choice."""

    def __init__(self, api: Api) -> None:
        self._api, self._checked_at, self._installed = api, -math.inf, False
        self._not_excluded: dict[str, float] = {}  # node -> when

    def is_installed(self) -> bool:
        """Every account may read this path. If the request fails, the last answer stands."""
        if time.monotonic() - self._checked_at > CHECK_EVERY:
            with suppress(ApiError), Deadline(time_left() / 2):
                self._installed = self._api.find("/apis/karpenter.sh") is not None
                self._checked_at = time.monotonic()
        return self._installed

    def without_exclusions(self, launch: Launch) -> Launch:
        now = time.monotonic()
        recent = {node: at for node, at in self._not_excluded.items() if now - at < WARN_FOR}
        self._not_excluded = recent | dict.fromkeys(launch.avoid_nodes, now)
        return replace(launch, avoid_nodes=(), suspect_nodes=(*launch.avoid_nodes, *launch.suspect_nodes))

    def warnings(self) -> list[str]:
        return [
            f"node {node} is bad for pilots, but they may still go there, because Karpenter adds no node"
            " for a pod that excludes one; cordon or delete the node"
            for node, at in self._not_excluded.items()
            if time.monotonic() - at < WARN_FOR
        ]
