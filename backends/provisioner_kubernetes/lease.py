"""Leader election on a coordination Lease."""

import hashlib
import math
import re
import time
from datetime import UTC, datetime

from provisioner.backend import Deadline
from provisioner_kubernetes import identity
from provisioner_kubernetes.api import Api, ApiError, Json


class KubernetesLease:
    """Another holder's lease expires when we have seen no change for its duration. Clocks do not matter."""

    def __init__(self, api: Api, service: str, holder: str, duration: float) -> None:
        self._api, self._service, self._holder, self._duration = api, service, holder, duration
        plain = re.sub(r"[^a-z0-9-]", "-", service.lower())
        suffix = "" if plain == service else "-" + hashlib.sha256(service.encode()).hexdigest()[:8]
        self.name = f"{identity.MANAGER}-{plain}{suffix}"
        self._seen: Json = {}
        self._taken_until = 0.0  # by another holder

    def hold(self) -> bool:
        with Deadline(self._duration / 2):
            lease = self._api.find(self._api.path("leases", self.name))
            spec = (lease or {}).get("spec") or {}
            holder = spec.get("holderIdentity")
            # If the lease was deleted, its holder may not know yet, so keep waiting.
            if lease and spec != self._seen:
                other = holder and holder != self._holder
                duration = spec.get("leaseDurationSeconds") or self._duration
                self._seen, self._taken_until = spec, time.monotonic() + duration if other else 0
            if time.monotonic() < self._taken_until:
                return False
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            if holder != self._holder:
                spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
            mine = {"holderIdentity": self._holder, "leaseDurationSeconds": math.ceil(self._duration)}
            return self._write(lease, spec | mine | {"renewTime": now})

    def release(self) -> None:
        with Deadline(self._duration / 2):
            lease = self._api.find(self._api.path("leases", self.name))
            if lease and lease["spec"].get("holderIdentity") == self._holder:
                self._write(lease, lease["spec"] | {"holderIdentity": ""})

    def _write(self, lease: Json | None, spec: Json) -> bool:
        """False if somebody else wrote first."""
        try:
            if lease:
                self._api.call("PUT", self._api.path("leases", self.name), lease | {"spec": spec})
            else:
                labels = {identity.MANAGED_BY: identity.MANAGER, identity.INSTANCE: self._service}
                new = {"metadata": {"name": self.name, "labels": labels}, "spec": spec}
                self._api.call("POST", self._api.path("leases"), new)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True
