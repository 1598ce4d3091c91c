"""What `provisioner check` adds for EKS."""

from collections.abc import Iterator
from dataclasses import replace

from provisioner.backend import Finding
from provisioner_eks.flavors import TYPE_LABEL, Placement, allows, known_labels
from provisioner_eks.fleet import NodeGroup
from provisioner_eks.settings import EksSettings
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.pod_flavors import requirements

LOWEST_PRIORITY = -10  # Cluster Autoscaler's default --expendable-pods-priority-cutoff
AWS_REMEDY = "check `cluster`, `region` and the AWS credentials, and grant them deploy/eks-iam-policy.json"
_TAG = "k8s.io/cluster-autoscaler/node-template/"
_ACCELERATOR = "k8s.amazonaws.com/accelerator"
_PREDICTED_LABELS = (TYPE_LABEL, "topology.kubernetes.io/zone", "topology.kubernetes.io/region")


def with_eks_remedy(finding: Finding, settings: EksSettings) -> Finding:
    """The Kubernetes backend's remedies mention a kubeconfig, which EKS does not use."""
    if "kubeconfig" not in finding.remedy:
        return finding
    if finding.subject != "credentials":
        remedy = "check that this host may reach the cluster's endpoint, which may be private"
    elif settings.cognito:
        remedy = "check `cognito`, and that the cluster's OIDC provider has that user pool and client id"
    else:
        remedy = "check the AWS credentials and this host's clock, and give their role an access entry"
    return replace(finding, remedy=remedy)


def node_role(group: NodeGroup) -> Finding:
    subject, options = f"node role of node group {group.name}", group.metadata_options
    tokens, hops = options.get("HttpTokens", "unset"), options.get("HttpPutResponseHopLimit", "unset")
    if options.get("HttpEndpoint") == "disabled" or (tokens, hops) == ("required", 1):
        return Finding(subject)
    return Finding(
        subject,
        f"jobs may get it from the metadata service: HttpTokens is {tokens}, the hop limit {hops}",
        'in its launch template, set MetadataOptions to HttpTokens "required" and HttpPutResponseHopLimit 1',
        warning=True,
    )


def scale_from_zero(placement: Placement, group: NodeGroup) -> Iterator[Finding]:
    """Cluster Autoscaler predicts an empty group's node from its instance type, labels and tags."""
    pod_flavor, subject = placement.pod_flavor, f"scaling flavor {placement.pod_flavor.flavor.name} from zero"
    tagged = {key.removeprefix(f"{_TAG}label/"): value for key, value in group.tags.items() if _TAG in key}
    labels = known_labels(group) | tagged
    resources = {"ephemeral-storage": f"{int(group.disk_gib * 0.9) - 1}Gi"}
    resources |= {name: "COUNT" for name in (*pod_flavor.pod.resources, pod_flavor.gpu_resource) if name}
    resources.pop("nvidia.com/gpu", None)
    missing = [
        f"{key}={amount}"
        for name, amount in resources.items()
        if (key := f"{_TAG}resources/{name}") not in group.tags
    ]
    missing += [
        f"{_TAG}label/{rule.key}={next(iter(rule.values), 'VALUE')}"
        for rule in requirements(pod_flavor.pod)
        if rule.key not in _PREDICTED_LABELS and not allows(labels, rule)
    ]
    if missing and not group.min_size:
        problem = f"Cluster Autoscaler will not add a node for a pilot while node group {group.name} is empty"
        remedy = f"tag its Auto Scaling group with {', '.join(missing)}"
        yield Finding(subject, problem, remedy, warning=group.size > 0)
    else:
        yield Finding(subject)
    if pod_flavor.gpu_resource and _ACCELERATOR not in labels:
        problem = "Cluster Autoscaler may add a second node while the first one's GPUs are not yet registered"
        remedy = f"give node group {group.name} the label {_ACCELERATOR}, with the GPU's name as its value"
        yield Finding(f"GPU label of flavor {pod_flavor.flavor.name}", problem, remedy, warning=True)


def admitted_pod(flavor: str, spec: Json, *, karpenter: bool) -> Iterator[Finding]:
    """`spec` has been through admission, which fills in the priority."""
    if spec.get("priority", 0) < LOWEST_PRIORITY and not karpenter:
        yield Finding(
            f"priority class {spec.get('priorityClassName')} of flavor {flavor}",
            f"its value is {spec['priority']}, so Cluster Autoscaler adds and keeps no node for it",
            f"use a class of {LOWEST_PRIORITY} or more, unless pilots should only fill idle nodes",
            warning=True,
        )
    if spec.get("hostNetwork"):
        problem = (
            "its pods are on the host's network, where jobs can take the node's role whatever the hop limit"
        )
        yield Finding(
            f"node role of flavor {flavor}", problem, "remove hostNetwork from `pod_patch`", warning=True
        )
