"""The lab's Kubernetes cluster, as its administrator sees it. Objects are plain dicts."""

import functools
import os
from pathlib import Path
from typing import Any

import requests
import yaml

from lab import host, node, recipe
from lab.host import CHECKOUT, LabError, wait_for

Object = dict[str, Any]

ACCOUNT = "pilot-provisioner"
TOKEN_SECRET = "pilot-token"
RBAC = CHECKOUT / "deploy" / "rbac.yaml"
MADE_UP_TAINT = "lab/made-up"
API_VERSIONS = (
    "v1",
    "batch/v1",
    "apps/v1",
    "rbac.authorization.k8s.io/v1",
    "scheduling.k8s.io/v1",
    "coordination.k8s.io/v1",
    "node.k8s.io/v1",
    "policy/v1",
    "networking.k8s.io/v1",
    "storage.k8s.io/v1",
    "admissionregistration.k8s.io/v1",
)


class ApiError(LabError):
    def __init__(self, reply: requests.Response) -> None:
        super().__init__(f"{reply.request.method} {reply.url}: {reply.status_code} {reply.text}")
        self.status = reply.status_code


@functools.cache
def _session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # the host's proxy and CA settings would override ours
    session.verify = str(node.CA_FILE)
    session.headers["Authorization"] = f"Bearer {node.ADMIN_TOKEN_FILE.read_text()}"
    return session


def request(method: str, path: str, timeout: float | None = 60, **options: Any) -> requests.Response:
    reply = _session().request(method, node.API_SERVER + path, timeout=timeout, **options)
    if not reply.ok:
        raise ApiError(reply)
    return reply


@functools.cache
def _resource(kind: str) -> tuple[str, str, bool]:
    for version in API_VERSIONS:
        prefix = "/api/v1" if version == "v1" else f"/apis/{version}"
        for resource in request("GET", prefix).json()["resources"]:
            if resource["kind"] == kind and "/" not in resource["name"]:
                return prefix, resource["name"], resource["namespaced"]
    raise LabError(f"no such kind of object: {kind!r}. Spell it as a manifest does, such as 'Pod'")


class Cluster:
    """Reads and changes objects. Those that have a namespace are taken to be in this one."""

    def __init__(self, name: str = "default") -> None:
        self.name = name
        self._cluster_wide: set[tuple[str, str]] = set()

    def path(self, kind: str, name: str = "") -> str:
        prefix, plural, namespaced = _resource(kind)
        scope = f"/namespaces/{self.name}" if namespaced else ""
        return f"{prefix}{scope}/{plural}/{name}".rstrip("/")

    def get(self, kind: str, name: str) -> Object | None:
        try:
            return dict(request("GET", self.path(kind, name)).json())
        except ApiError as error:
            if error.status == requests.codes.not_found:
                return None
            raise

    def apply(self, manifest: Object | str) -> None:
        """Create or update a dict, or every document of a YAML text."""
        for item in filter(None, yaml.safe_load_all(manifest) if isinstance(manifest, str) else [manifest]):
            kind, name = item["kind"], item["metadata"]["name"]
            request(
                "PATCH",
                self.path(kind, name),
                params={"fieldManager": "lab", "force": "true"},
                headers={"Content-Type": "application/apply-patch+yaml"},
                json=item,
            )
            if not _resource(kind)[2]:
                self._cluster_wide.add((kind, name))

    def patch(self, kind: str, name: str, changes: Object) -> None:
        """A JSON merge patch. The name may go on to a subresource, as in "lab/status"."""
        headers = {"Content-Type": "application/merge-patch+json"}
        request("PATCH", self.path(kind, name), headers=headers, json=changes)

    def delete(self, kind: str, name: str = "", grace: int | None = None) -> None:
        """Delete an object if it exists, or with no name all of its kind."""
        options = {"gracePeriodSeconds": grace, "propagationPolicy": "Background"}
        try:
            request("DELETE", self.path(kind, name), json=options)
        except ApiError as error:
            if error.status != requests.codes.not_found:
                raise

    def pods(self, selector: str = "", phase: str = "") -> list[Object]:
        return [pod for pod in self.list("Pod", selector) if phase in ("", pod["status"]["phase"])]

    def logs(self, pod: str, container: str | None = None) -> str:
        reply = request("GET", self.path("Pod", f"{pod}/log"), params={"container": container})
        return reply.content.decode(errors="replace")

    def kubectl(self, *arguments: str | Path, **options: Any) -> str:
        program = recipe.KUBERNETES.path() / "bin/kubectl"
        scope = (f"--kubeconfig={node.KUBECONFIG}", f"--namespace={self.name}")
        return host.run(program, *scope, f"--cache-dir={host.RUN}/kubectl", *arguments, **options)

    def add_resource(self, resource: str = "nvidia.com/gpu", count: int = 64) -> None:
        """Give the real node an extended resource. It is shared, and stays until the lab ends."""
        amount = {resource: str(count)}
        self.patch("Node", f"{node.NAME}/status", {"status": {"capacity": amount}})
        wait_for(  # the kubelet turns pods away until it has seen the change
            lambda: (self.get("Node", node.NAME) or {})["status"]["allocatable"].get(resource) == str(count),
            f"the node to offer {resource}",
        )

    def add_node(
        self,
        name: str,
        labels: dict[str, str] | None = None,
        taints: list[Object] | None = None,
        capacity: dict[str, str] | None = None,
    ) -> str:
        """Add a Ready node with no kubelet: the scheduler binds pods to it, and they never start.

        Only pods with `self.toleration` land there. Returns the node's full name.
        """
        name = f"{self.name}-{name}"
        taint = {"key": MADE_UP_TAINT, "value": self.name, "effect": "NoSchedule"}
        labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **(labels or {})}
        self.apply(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": labels},
                "spec": {"taints": [taint, *(taints or [])]},
            }
        )
        room = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "250"}
        room |= capacity or {}
        ready = [{"type": "Ready", "status": "True"}]
        status = {"capacity": room, "allocatable": room, "conditions": ready}
        self.patch("Node", f"{name}/status", {"status": status})
        return name

    @property
    def toleration(self) -> Object:
        return {"key": MADE_UP_TAINT, "operator": "Equal", "value": self.name, "effect": "NoSchedule"}

    def list(self, kind: str, selector: str = "") -> list[Object]:
        reply = request("GET", self.path(kind), params={"labelSelector": selector})
        return list(reply.json()["items"])


class Namespace(Cluster):
    """A namespace set up as an operator would: a token Secret and a least-privilege account."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self.kubeconfig = folder / f"{name}.kubeconfig"

    def create(self, pilot_token: str, security: str = "restricted") -> None:
        self.enforce(security)
        self.set_token(pilot_token)
        self.apply(RBAC.read_text())
        # Pods are refused until this account exists, and its controller may be slow.
        self.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})
        host.write_secret(self.kubeconfig, node.kubeconfig(self.account_token(), self.name))

    def enforce(self, security: str) -> None:
        """Set the Pod Security Standard: "restricted", "baseline" or "privileged"."""
        metadata = {"name": self.name, "labels": {"pod-security.kubernetes.io/enforce": security}}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def allow_nodes(self) -> None:
        """Give the account the optional rights of deploy/rbac-cluster.yaml."""
        role = yaml.safe_load(RBAC.with_name("rbac-cluster.yaml").read_text())
        named = {"apiVersion": role["apiVersion"], "metadata": {"name": self.name}}
        self.apply(role | named)
        granted = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": self.name}
        account = {"kind": "ServiceAccount", "name": ACCOUNT, "namespace": self.name}
        self.apply({**named, "kind": "ClusterRoleBinding", "roleRef": granted, "subjects": [account]})

    def add_homes(self, claim: str = "homes") -> Path:
        """Make a claim for a volume with a private home for each of the node's users. Returns its folder."""
        folder = self.kubeconfig.with_name(f"{self.name}-{claim}")
        for user, uid in recipe.USERS.items():
            (folder / user).mkdir(mode=0o700, parents=True)
            os.chown(folder / user, uid, uid)
        size, common = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = {"capacity": size, "hostPath": {"path": str(folder)}}
        request = {"resources": {"requests": size}, "volumeName": folder.name}
        for kind, name, spec in (("", folder.name, volume), ("Claim", claim, request)):
            named = {"apiVersion": "v1", "kind": f"PersistentVolume{kind}", "metadata": {"name": name}}
            self.apply({**named, "spec": common | spec})
        wait_for(
            lambda: (self.get("PersistentVolumeClaim", claim) or {})["status"]["phase"] == "Bound",
            "the claim to be bound",
        )
        return folder

    def set_token(self, token: str, secret: str = TOKEN_SECRET) -> None:
        body = {"metadata": {"name": secret}, "stringData": {"token": token}}
        self.apply({"apiVersion": "v1", "kind": "Secret", **body})

    def account_token(self, account: str = ACCOUNT) -> str:
        body = {"spec": {"expirationSeconds": 30 * 86400}}
        reply = request("POST", self.path("ServiceAccount", f"{account}/token"), json=body)
        return str(reply.json()["status"]["token"])

    def report(self) -> str:
        """The pods, their logs and the warnings, for the reader of a failed test."""
        pods = self.pods()
        parts = [self.kubectl("get", "pods,jobs", "--output=wide", check=False)]
        warnings = [event for event in self.list("Event") if event["type"] == "Warning"]
        parts += [f"{e['involvedObject']['name']}: {e.get('message')}" for e in warnings[-10:]]
        for pod in [pod for pod in pods if pod["status"].get("containerStatuses")][-5:]:
            name, state = pod["metadata"]["name"], pod["status"]["containerStatuses"][0]["state"]
            log = self.kubectl("logs", "--tail=40", "--all-containers", "--ignore-errors", name, check=False)
            parts.append(f"--- {name}: {state}\n{log}")
        return "\n".join(parts)

    def close(self) -> None:
        """Delete the namespace, and the cluster-wide objects that were applied through it."""
        self.delete("Namespace", self.name)
        # Its controller waits some seconds, and for ever for a pod on a made-up node.
        self.delete("Job")
        self.delete("Pod", grace=0)
        for kind, name in self._cluster_wide:
            self.delete(kind, name)
