"""The settings of an EKS backend and its flavors."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from provisioner.backend import AnyCase, Count, FilePath, Size, Table, Text
from provisioner_kubernetes.pod_settings import matching
from provisioner_kubernetes.settings import ClusterSettings, KubernetesFlavor, Namespace

AwsName = Annotated[Text, matching(r"[A-Za-z0-9][\w-]{0,99}", "is not a name; give the name, not the ARN")]
Region = Annotated[Text, AnyCase, matching(r"[a-z]+(-[a-z]+)+-\d+", 'is not a region, such as "us-east-1"')]
RoleArn = Annotated[
    Text,
    matching(r"arn:aws[a-z-]*:iam::\d{12}:role/\S+", 'is not of the form "arn:aws:iam::ACCOUNT:role/NAME"'),
]
InstanceTypeName = Annotated[
    Text, AnyCase, matching(r"[a-z0-9-]+\.[a-z0-9-]+", 'is not an instance type, such as "g5.xlarge"')
]


class Cognito(Table):
    client_id: Text
    """The app client, which is the audience of the cluster's OIDC provider."""
    username: Text
    """The user in the pool."""
    password_file: FilePath | None = None
    """Holds the user's password."""
    refresh_token_file: FilePath | None = None
    """In place of a password, for a user who has a second factor."""
    client_secret_file: FilePath | None = None
    """If the app client has a secret."""
    region: Region | None = None
    """The user pool's. Default: the cluster's."""

    @model_validator(mode="after")
    def _password_or_refresh_token(self) -> Self:
        if bool(self.password_file) == bool(self.refresh_token_file):
            raise ValueError("give exactly one of `password_file` and `refresh_token_file`")
        return self


class Cni(Table):
    """The VPC CNI's variables of the same names, which decide how many addresses a node takes."""

    warm_eni_target: Count = 1
    warm_ip_target: Count = 0
    minimum_ip_target: Count = 0
    enable_prefix_delegation: bool = False
    warm_prefix_target: Count = 1


class NodeReserve(Table):
    cpus: Annotated[float, Field(ge=0)] = 0.25
    """What DaemonSets request."""
    memory: Size = 256
    """What DaemonSets request."""
    disk: Size = 4096
    """What the system and the images take."""


class EksFlavor(KubernetesFlavor):
    node_group: AwsName | None = None
    """The managed node group that runs it. Default: the one with the flavor's name, if there is one."""
    instance_types: Annotated[list[InstanceTypeName], Field(max_length=100)] = []
    """In place of a node group: the types that Karpenter may start for it."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.node_group and self.instance_types:
            raise ValueError("a node group has its own instance types; remove `instance_types`")
        return self


class EksSettings(ClusterSettings[EksFlavor]):
    cluster: AwsName
    """The cluster's name."""
    region: Region
    """The cluster's region."""
    namespace: Namespace
    """Where pilots run."""
    aws_profile: Text | None = None
    """A profile of ~/.aws/config. Default: the credentials that the AWS SDK finds."""
    role_arn: RoleArn | None = None
    """A role to assume with those credentials."""
    cognito: Cognito | None = None
    """Sign in to Kubernetes with an ID token from Cognito, not with IAM."""
    endpoint: (
        Annotated[Text, matching(r"https://[\w.:\[\]-]+/?", "is not of the form https://HOST")] | None
    ) = None
    """The API server. Default: what EKS says."""
    ca_file: FilePath | None = None
    """Its certificate authority. Default: what EKS says."""
    node_groups: list[AwsName] | None = None
    """The managed node groups that become flavors, beside those that flavors name. Default: all with GPUs."""
    prefer: Annotated[Literal["spot", "on-demand"], AnyCase] | None = None
    """The kind of capacity to try first."""
    cni: Cni = Cni()
    """How the cluster's VPC CNI is set."""
    node_reserve: NodeReserve = NodeReserve()
    """What pilots cannot have of a node, beside what the kubelet keeps."""

    planning_keys = ClusterSettings.planning_keys | {"node_groups", "prefer", "cni", "node_reserve"}

    @property
    def uses_node_groups(self) -> bool:
        return self.node_groups != [] or any(table.node_group for table in self.flavors.values())

    @model_validator(mode="after")
    def _no_discovery(self) -> Self:
        if self.discover:
            raise ValueError("flavors come from the node groups, even with no node up; remove `discover`")
        return self
