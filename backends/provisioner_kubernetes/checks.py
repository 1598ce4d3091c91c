"""`provisioner check`. All of it works with the rights of deploy/rbac.yaml, and changes nothing."""

import base64
from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

from provisioner.backend import BackendError, Finding
from provisioner_kubernetes import refusals
from provisioner_kubernetes.api import Api, ApiError, Json
from provisioner_kubernetes.manifests import Settings

_OWN = ("create", "get", "list", "watch", "delete")


class _Need(NamedTuple):
    resource: str
    verbs: tuple[str, ...]
    group: str = ""
    loss: str = ""  # without it; empty if the service cannot work at all


def findings(api: Api, settings: Settings, pods: Mapping[str, Json]) -> Iterator[Finding]:
    """`pods` has a pod of each flavor."""
    try:
        server = api.credentials.access().server
    except BackendError as error:
        yield Finding("credentials", str(error), "correct `kubeconfig` and `context`, or the file itself")
        return
    try:
        missing = {need: _missing(api, need) for need in _needs(settings)}
        yield Finding(f"API server {server}")
        if not (yield from _namespace(api, missing)):
            return
        yield from (_right(need, verbs) for need, verbs in missing.items())
        yield _token(api, settings)
        if "create" not in missing[_Need("pods", _OWN)]:
            for flavor, pod in pods.items():
                yield from _admission(api, flavor, pod)
    except BackendError as error:
        if isinstance(error, ApiError) and error.status in (401, 403):
            yield Finding("credentials", str(error), "put a valid token or certificate in the kubeconfig")
        else:
            remedy = "check the server's address and certificate authority in the kubeconfig, and the network"
            yield Finding(f"API server {server}", str(error), remedy)


def _needs(settings: Settings) -> Iterator[_Need]:
    yield _Need("pods", _OWN)
    if settings.workload == "job":
        yield _Need("jobs", _OWN, "batch")
    yield _Need("events", ("list",), loss="a pilot that is stuck on a volume, or evicted, is not explained")
    yield _Need("pods/log", ("get",), loss="`explain --pilot` shows no log")
    yield _Need("resourcequotas", ("list",), loss="a ResourceQuota is noticed only when it refuses a pod")
    yield _Need("leases", ("create", "get", "update"), "coordination.k8s.io", "there is no leader election")
    if settings.discover:
        yield _Need("nodes", ("list",), loss="nothing is discovered, and the settings' flavors are used")


def _missing(api: Api, need: _Need) -> list[str]:
    resource, _, part = need.resource.partition("/")
    what = {"group": need.group, "resource": resource, "subresource": part}
    what["namespace"] = "" if resource == "nodes" else api.namespace

    def allowed(verb: str) -> bool:
        review = {"spec": {"resourceAttributes": what | {"verb": verb}}}
        reply = api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(reply.get("status", {}).get("allowed"))

    return [verb for verb in need.verbs if not allowed(verb)]


def _namespace(api: Api, missing: Mapping[_Need, list[str]]) -> Generator[Finding, None, bool]:
    subject = f"namespace {api.namespace}"
    try:
        if not api.find(f"/api/v1/namespaces/{api.namespace}"):
            yield Finding(subject, "it does not exist", "create it, or correct `namespace`")
            return False
    except ApiError as error:
        if error.status != 403:
            raise
    if all(len(verbs) == len(need.verbs) for need, verbs in missing.items() if need.resource != "nodes"):
        problem = "it does not exist, or this account has no rights in it"
        yield Finding(subject, problem, f"correct `namespace`, or {refusals.GRANT_RIGHTS}")
        return False
    yield Finding(subject)
    return True


def _right(need: _Need, missing: list[str]) -> Finding:
    subject = f"rights on {need.resource}"
    if not missing:
        return Finding(subject)
    problem = f"this account may not {', '.join(missing)} {need.resource}"
    remedy = "apply and bind deploy/rbac-cluster.yaml" if need.resource == "nodes" else refusals.GRANT_RIGHTS
    return Finding(subject, f"{problem}, so {need.loss}" if need.loss else problem, remedy, bool(need.loss))


def secret_text(secret: Json, key: str) -> str:
    return base64.b64decode((secret.get("data") or {}).get(key, "")).decode("utf-8-sig", "replace").strip()


def _token(api: Api, settings: Settings) -> Finding:
    name, key = settings.token_secret, settings.token_secret_key
    subject = f"Secret {name}"
    create = f"kubectl create secret generic {name} --namespace {api.namespace} --from-file={key}=TOKEN_FILE"
    try:
        secret = api.find(api.path("secrets", name))
    except ApiError as error:
        if error.status != 403:
            raise
        problem = "this account may not get it, so it may be missing, and its token's expiry is not watched"
        remedy = "check `token_secret`, and put that name under resourceNames in deploy/rbac.yaml"
        return Finding(subject, problem, remedy, warning=True)
    if secret is None:
        return Finding(subject, "it does not exist", f"correct `token_secret`, or run: {create}")
    if not secret_text(secret, key):
        keys = ", ".join(secret.get("data") or ["none"])
        problem = f"it has no token under the key {key!r}; its keys are: {keys}"
        return Finding(subject, problem, f"correct `token_secret_key`, or delete it and run: {create}")
    return Finding(subject)


def _admission(api: Api, flavor: str, pod: Json) -> Iterator[Finding]:
    subject = f"a pod of flavor {flavor}"
    try:
        spec = api.call("POST", api.path("pods"), pod, dryRun="All", fieldValidation="Strict")["spec"]
    except ApiError as error:
        if error.passing or error.status == 0:
            raise
        full = refusals.is_full(error)
        remedy = (
            "pilots start when there is room; raise the ResourceQuota" if full else refusals.remedy(error)
        )
        yield Finding(subject, str(error), remedy, warning=full)
        return
    yield Finding(subject)
    # Admission has copied these from the class, which we may not read. Pods with no class have priority 0.
    # Even a negative class can preempt a lower one.
    if spec.get("priorityClassName") and spec.get("preemptionPolicy") != "Never":
        yield Finding(
            f"priority class {spec.get('priorityClassName')} of flavor {flavor}",
            f"pilots can preempt other people's pods of a priority below {spec.get('priority', 0)}",
            "for backfill, use a class with a negative value and preemptionPolicy: Never",
            warning=True,
        )
