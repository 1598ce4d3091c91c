"""The stage for the Kubernetes backend. The service reaches the API server through the proxy."""

import json
from collections import Counter

from benchmarks.chaos.drains import RandomDrains
from benchmarks.chaos.pod_watch import PodWatch
from benchmarks.chaos.stage import SETTINGS, Stage
from lab import host, node
from lab.host import wait_for
from lab.proxy import Proxy
from lab.sandbox import Sandbox
from lab.service import BACKEND, backend_settings

TABLE = {"memory_headroom": "128Mi", "flavors": {"parked": {"node_selector": {"lab/nowhere": "true"}}}}


class KubernetesStage(Stage):
    watch: PodWatch

    def __init__(self, sandbox: Sandbox, seed: int) -> None:
        super().__init__(sandbox, seed)
        self.service.configure(SETTINGS).configure({"backends": {BACKEND: TABLE}})
        self.proxy, self.watch = Proxy(), PodWatch(self.namespace)
        direct = self.namespace.kubeconfig.with_suffix(".direct")
        host.write_secret(direct, node.kubeconfig(self.namespace.account_token(), self.namespace.name))
        self.drains = RandomDrains(backend_settings(self.namespace) | {"kubeconfig": str(direct)}, seed)
        self.sign_in(self.namespace.account_token())

    def close(self) -> None:
        super().close()
        self.proxy.close()

    def causes(self) -> Counter[str]:
        return self.watch.causes()

    def stored(self) -> str:
        return json.dumps(self.watch.seen)

    def sign_in(self, token: str) -> None:
        self.secrets.append(token)
        text = node.kubeconfig(token, self.namespace.name, self.proxy.url)
        host.write_secret(self.namespace.kubeconfig, text)

    def read_afresh(self) -> None:
        """Waits until a plan uses a reading of the backend that began after now."""
        sent = len(self.proxy.requests)

        def readings() -> int:  # each begins with this request, once the one before it is over
            return sum("/resourcequotas" in request.target for request in self.proxy.requests[sent:])

        wait_for(lambda: readings() > 1, "a whole reading of the backend")
        self.cycles(1)
        wait_for(lambda: self.sources()["backend"], "the backend to be read")
