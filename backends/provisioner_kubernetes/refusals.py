"""What the API server's refusal of a pod means, and its remedy."""

from provisioner.backend import NoCapacity, Refusal, Rejected
from provisioner_kubernetes.api import ApiError
from provisioner_kubernetes.quotas import REASON

GRANT_RIGHTS = "apply deploy/rbac.yaml in the namespace, and sign in as its service account"
_REMEDIES = {
    "violates PodSecurity": "relax the namespace's pod-security.kubernetes.io/enforce label, or remove"
    " what it forbids: `containers`, `separate_users`, a `host_path` or `nfs` volume,"
    " or an image that runs as root",
    "security context constraint": "set cluster_assigns_uid = true, or use a `service_account`"
    " whose security context constraint allows the pod",
    "no PriorityClass": "set `priority_class` to one that `kubectl get priorityclasses` lists, or create it",
    "RuntimeClass": "set `runtime_class` to one that `kubectl get runtimeclasses` lists",
    "error looking up service account": "create that service account, or correct `service_account`",
    "cannot create resource": GRANT_RIGHTS,
    "being terminated": "use another `namespace`",
    'namespaces "': "create the namespace, or correct `namespace`",
    "strict decoding error": "correct that field in `pod_patch`",
    "credentials": "check `kubeconfig` and `context`",
}


def is_full(error: ApiError) -> bool:
    return error.status == 403 and any(
        text in str(error) for text in ("exceeded quota", "status unknown for quota")
    )


def remedy(error: ApiError) -> str:
    found = (remedy for sign, remedy in _REMEDIES.items() if sign in str(error))
    return next(found, "change the settings that it names; `provisioner render` prints the pod")


def refusal(error: ApiError) -> Refusal:
    # Leave out the pod's name, so that refusals of the same kind have the same text.
    text = str(error).partition(" is forbidden: ")[2] or str(error)
    if is_full(error):
        return NoCapacity(text, reason=REASON)
    if error.retryable:
        return NoCapacity(f"the API server is busy: {text}", retry_after=error.retry_after)
    return Rejected(f"{text}; {remedy(error)}")
