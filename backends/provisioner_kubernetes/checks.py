"""`provisioner check`. All of it works with the rights of deploy/rbac.yaml, and changes nothing."""

import base64
from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

from provisioner.backend import BackendError, Finding
from provisioner_kubernetes import refusals
from provisioner_kubernetes.api import Api, ApiError, Json
from provisioner_kubernetes.draining import GRANT_PATCH
from provisioner_kubernetes.manifests import Settings
from provisioner_kubernetes.settings import KubernetesFlavor
from provisioner_kubernetes.virtual import Hpk, InterLink

_ALL_VERBS = ("create", "get", "list", "watch", "delete")


class _Permission(NamedTuple):
    resource: str
    verbs: tuple[str, ...]
    group: str = ""
    consequence: str = ""  # of not having it; empty if the service cannot work at all
    remedy: str = refusals.GRANT_RIGHTS
    subject: str = ""


def findings(api: Api, settings: Settings, pods: Mapping[str, Json]) -> Iterator[Finding]:
    """`pods` has a pod of each flavor."""
    yield from _virtual_kubelet(settings, pods)
    yield from _amd_gpus(pods)
    try:
        server = api.credentials.access().server
    except BackendError as error:
        yield Finding("credentials", str(error), "correct `kubeconfig` and `context`, or the file itself")
        return
    try:
        missing = {
            each: [verb for verb in each.verbs if not api.may(verb, each.resource, each.group)]
            for each in _permissions(settings)
        }
        yield Finding(f"API server {server}")
        if not (yield from _namespace(api, missing)):
            return
        yield from (_right(permission, verbs) for permission, verbs in missing.items())
        if not (settings.virtual_kubelet or settings.discover):
            yield _cordons(api)
        yield _token(api, settings)
        if "create" not in missing[_Permission("pods", _ALL_VERBS)]:
            for flavor, pod in pods.items():
                as_user = flavor in settings.flavors and settings.flavors[flavor].as_user
                yield from _admission(api, flavor, pod, as_user=as_user)
    except BackendError as error:
        if isinstance(error, ApiError) and error.status in (401, 403):
            yield Finding("credentials", str(error), "put a valid token or certificate in the kubeconfig")
        else:
            remedy = "check the server's address and certificate authority in the kubeconfig, and the network"
            yield Finding(f"API server {server}", str(error), remedy)


def _virtual_kubelet(settings: Settings, pods: Mapping[str, Json]) -> Iterator[Finding]:
    if not (virtual := settings.virtual_kubelet):
        return
    if isinstance(virtual, InterLink) and settings.withdraw:
        problem = "interLink reports a start minutes late, so a withdrawal can cancel a pilot that runs jobs"
        yield Finding("withdraw", problem, "remove `withdraw`", warning=True)
    tables = settings.flavors.values() or [KubernetesFlavor()]
    cautions = (each for table in tables for each in virtual.cautions(settings.pod_settings(table)))
    yield from (Finding("volumes", *each, warning=True) for each in dict.fromkeys(cautions))
    for image in dict.fromkeys(pod["spec"]["containers"][0]["image"] for pod in pods.values()):
        if isinstance(virtual, Hpk) and "://" in image:
            problem = f"HPK cannot pull {image}, and crashes unless that image is already in its cache"
            yield Finding("image", problem, "name an `image` in a Docker registry", warning=True)


def _amd_gpus(pods: Mapping[str, Json]) -> Iterator[Finding]:
    for flavor, pod in pods.items():
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        if any(resource.startswith("amd.com/") for resource in limits):
            yield Finding(
                f"AMD GPUs of flavor {flavor}",
                "its pilots find no GPU unless their image has ROCm, and the one of images/pilot has none",
                "give the flavor an `image` with ROCm and HTCondor 25.8.2 or later,"
                " or keep pilots off those nodes",
                warning=True,
            )


def _permissions(settings: Settings) -> Iterator[_Permission]:
    yield _Permission("pods", _ALL_VERBS)
    if settings.workload == "job":
        yield _Permission("jobs", _ALL_VERBS, "batch")
    yield _Permission(
        "events", ("list",), consequence="a pilot that is stuck on a volume, or evicted, is not explained"
    )
    yield _Permission("pods/log", ("get",), consequence="`explain --pilot` shows no log")
    yield _Permission(
        "resourcequotas", ("list",), consequence="a ResourceQuota is noticed only when it refuses a pod"
    )
    yield _Permission(
        "leases", ("create", "get", "update"), "coordination.k8s.io", "there is no leader election"
    )
    if not settings.virtual_kubelet:
        yield _Permission(
            "pods",
            ("patch",),
            consequence="no pilot can be asked to drain, and idle ones stay for their whole `idle_timeout`",
            remedy=GRANT_PATCH,
            subject="right to drain pilots",
        )
    if settings.discover:
        yield _Permission(
            "nodes",
            ("list",),
            consequence="nothing is discovered, and pilots on a cordoned node do not drain",
            remedy="apply and bind deploy/rbac-cluster.yaml",
        )


def _cordons(api: Api) -> Finding:
    """It is no warning, because few clusters let a tenant list nodes."""
    if api.may("list", "nodes"):
        return Finding("cordoned nodes: their pilots drain")
    return Finding("cordoned nodes: not seen, without the optional deploy/rbac-cluster.yaml")


def _namespace(api: Api, missing: Mapping[_Permission, list[str]]) -> Generator[Finding, None, bool]:
    subject = f"namespace {api.namespace}"
    try:
        if not api.find(f"/api/v1/namespaces/{api.namespace}"):
            yield Finding(subject, "it does not exist", "create it, or correct `namespace`")
            return False
    except ApiError as error:
        if error.status != 403:
            raise
    if all(
        len(verbs) == len(permission.verbs)
        for permission, verbs in missing.items()
        if permission.resource != "nodes"
    ):
        problem = "it does not exist, or this account has no rights in it"
        yield Finding(subject, problem, f"correct `namespace`, or {refusals.GRANT_RIGHTS}")
        return False
    yield Finding(subject)
    return True


def _right(permission: _Permission, missing: list[str]) -> Finding:
    subject = permission.subject or f"rights on {permission.resource}"
    if not missing:
        return Finding(subject)
    problem = f"this account may not {', '.join(missing)} {permission.resource}"
    return Finding(
        subject,
        f"{problem}, so {permission.consequence}" if permission.consequence else problem,
        permission.remedy,
        bool(permission.consequence),
    )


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
    if isinstance(settings.virtual_kubelet, InterLink) and (others := sorted(secret["data"].keys() - {key})):
        problem = f"interLink also gives its other keys to the site and to the pilots: {', '.join(others)}"
        return Finding(subject, problem, "put the token in a Secret of its own", warning=True)
    return Finding(subject)


def _admission(api: Api, flavor: str, pod: Json, *, as_user: bool) -> Iterator[Finding]:
    subject = f"a pod of flavor {flavor}"
    try:
        spec = api.call("POST", api.path("pods"), pod, dryRun="All", fieldValidation="Strict")["spec"]
    except ApiError as error:
        if error.retryable or error.status == 0:
            raise
        full = refusals.is_full(error)
        remedy = (
            "pilots start when there is room; raise the ResourceQuota" if full else refusals.remedy(error)
        )
        yield Finding(subject, str(error), remedy, warning=full)
        return
    yield Finding(subject)
    if as_user and "fsGroup" in spec.get("securityContext", {}):
        yield Finding(
            f"volumes of flavor {flavor}",
            "the cluster gives its pods an fsGroup, which can change the group and mode of users' files",
            "exempt the pilots from the policy that sets fsGroup, before you start the service",
        )
    # Admission copied these from the class, which we cannot read. Pods with no class have priority 0.
    # Even a negative class can preempt a lower one.
    if spec.get("priorityClassName") and spec.get("preemptionPolicy") != "Never":
        yield Finding(
            f"priority class {spec.get('priorityClassName')} of flavor {flavor}",
            f"pilots can preempt other people's pods of a priority below {spec.get('priority', 0)}",
            "for backfill, use a class with a negative value and preemptionPolicy: Never",
            warning=True,
        )
