"""What `provisioner check` adds for EKS."""

from collections.abc import Iterator
from dataclasses import replace

from provisioner.backend import Finding
from provisioner_eks.fleet import NodeGroup
from provisioner_eks.settings import EksSettings
from provisioner_kubernetes.api import Json

LOWEST_PRIORITY = -10  # Cluster Autoscaler's default --expendable-pods-priority-cutoff
AWS_REMEDY = "check `cluster`, `region` and the AWS credentials, and grant them deploy/eks-iam-policy.json"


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
