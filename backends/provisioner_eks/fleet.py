"""Reads the cluster's managed node groups, and all that AWS knows about their nodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from provisioner_eks.aws import Aws, AwsError
from provisioner_eks.credentials import describe_cluster
from provisioner_eks.instances import DEFAULT_DISK_GIB, InstanceType
from provisioner_eks.settings import EksSettings
from provisioner_kubernetes.api import Json

GROUP_LABEL = "eks.amazonaws.com/nodegroup"
_WORKING = ("ACTIVE", "UPDATING", "DEGRADED")
_WARM = ("Warmed:Stopped", "Warmed:Running", "Warmed:Hibernated")
# The calls that the service can work without, and what it then lacks.
_OPTIONAL = {
    "describe_subnets": "free addresses are not watched",
    "describe_auto_scaling_groups": "warm pools and Auto Scaling tags are not seen",
    "describe_warm_pool": "warm pools are not seen",
}


@dataclass(frozen=True)
class NodeGroup:
    name: str
    types: Sequence[InstanceType]  # a new node may be of any of them
    capacity: str  # "spot", "on-demand" or "capacity-block"
    min_size: int
    max_size: int
    size: int  # instances that exist
    warm: int | None  # instances ready in its warm pool; None if it has none
    disk_gib: int
    labels: Mapping[str, str]
    taints: Sequence[Json]  # as Kubernetes spells them
    tags: Mapping[str, str]
    scaling_tags: Mapping[str, str] | None  # of its Auto Scaling group; None if that was not read
    zones: Sequence[str]  # of the same
    subnets: frozenset[str]
    metadata_options: Json
    health: Sequence[str]


@dataclass
class Fleet:
    groups: dict[str, NodeGroup] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)  # group -> why
    types: dict[str, InstanceType] = field(default_factory=dict)
    free_addresses: dict[str, int] = field(default_factory=dict)  # by subnet; empty if there is no limit
    warnings: list[str] = field(default_factory=list)


class _Unusable(Exception):
    """One node group cannot be used. The others are still read."""


class FleetReader:
    def __init__(self, aws: Aws, settings: EksSettings) -> None:
        self._aws, self._settings = aws, settings
        self._types: dict[str, InstanceType] = {}  # these never change
        self._ipv6: bool | None = None  # nor does this

    def read(self) -> Fleet:
        settings, fleet = self._settings, Fleet(types=self._types)
        self._learn_types(name for table in settings.flavors.values() for name in table.instance_types)
        if not settings.uses_node_groups:
            return fleet
        named = {table.node_group or name for name, table in settings.flavors.items()}
        named.update(settings.node_groups or ())
        listed = self._aws.call_paged("eks", "list_nodegroups", clusterName=settings.cluster)
        for name in listed["nodegroups"]:
            if name in named or settings.node_groups is None:
                try:
                    if group := self._group(name, fleet, only_gpu=name not in named):
                        fleet.groups[name] = group
                except (_Unusable, AwsError) as error:
                    if isinstance(error, AwsError) and not error.not_found:
                        raise
                    fleet.unusable[name] = str(error)
        if self._ipv6 is None:
            network = describe_cluster(self._aws, settings).get("kubernetesNetworkConfig", {})
            self._ipv6 = network.get("ipFamily") == "ipv6"
        subnets = sorted({subnet for group in fleet.groups.values() for subnet in group.subnets})
        if subnets and not self._ipv6:
            only = [{"Name": "subnet-id", "Values": subnets}]
            found = self._optional(fleet, "ec2", "describe_subnets", Filters=only).get("Subnets", ())
            fleet.free_addresses = {each["SubnetId"]: each["AvailableIpAddressCount"] for each in found}
        return fleet

    def _optional(self, fleet: Fleet, service: str, operation: str, **parameters: object) -> Json:
        try:
            return self._aws.call_paged(service, operation, **parameters)
        except AwsError as error:
            if not error.denied:
                raise
            fleet.warnings.append(f"{_OPTIONAL[operation]}, since {error}; see deploy/eks-iam-policy.json")
            return {}

    def _learn_types(self, names: Iterable[str]) -> None:
        if unknown := sorted(set(names) - self._types.keys()):
            # As a filter, a name that the region lacks does not fail the others.
            only = [{"Name": "instance-type", "Values": unknown}]
            reply = self._aws.call_paged("ec2", "describe_instance_types", Filters=only)
            for found in reply["InstanceTypes"]:
                self._types[found["InstanceType"]] = InstanceType.read(found)

    def _template(self, reference: Json | None) -> Json:
        """EKS and Auto Scaling write the same reference with different keys."""
        if not reference:
            return {}
        known = {key.lower().removeprefix("launchtemplate"): value for key, value in reference.items()}
        which = {"LaunchTemplateId": known["id"]} if "id" in known else {"LaunchTemplateName": known["name"]}
        versions = [known.get("version") or "$Default"]
        reply = self._aws.call("ec2", "describe_launch_template_versions", Versions=versions, **which)
        return dict(reply["LaunchTemplateVersions"][0]["LaunchTemplateData"])

    def _group(self, name: str, fleet: Fleet, *, only_gpu: bool) -> NodeGroup | None:
        reply = self._aws.call(
            "eks", "describe_nodegroup", clusterName=self._settings.cluster, nodegroupName=name
        )
        group = reply["nodegroup"]
        template = self._template(group.get("launchTemplate"))
        names = group.get("instanceTypes") or [template.get("InstanceType", "t3.medium")]  # EKS's default
        self._learn_types(names)
        if unknown := [each for each in names if each not in self._types]:
            raise _Unusable(f"EC2 does not describe its instance type {unknown[0]}")
        types, image = [self._types[each] for each in names], group.get("amiType", "")
        if only_gpu and not any(each.gpus for each in types):
            return None
        if group["status"] not in _WORKING:
            raise _Unusable(f"it is {group['status']}")
        if image.startswith("WINDOWS"):
            raise _Unusable("its nodes run Windows")
        scaling, capacity = group["scalingConfig"], group.get("capacityType", "ON_DEMAND")
        auto = self._scaling_group(group, fleet)
        mixed = auto.get("MixedInstancesPolicy", {}).get("LaunchTemplate", {})
        # EKS gives the Auto Scaling group a template of its own, with the defaults filled in.
        final = auto.get("LaunchTemplate") or mixed.get("LaunchTemplateSpecification")
        return NodeGroup(
            name,
            types,
            capacity.lower().replace("_", "-"),
            scaling["minSize"],
            scaling["maxSize"],
            len(auto["Instances"]) if auto else scaling["desiredSize"],
            self._warm_instances(auto, fleet),
            _disk_gib(template, image) or group.get("diskSize") or DEFAULT_DISK_GIB,
            {**group.get("labels", {}), GROUP_LABEL: name, "eks.amazonaws.com/capacityType": capacity},
            [each | {"effect": each["effect"].title().replace("_", "")} for each in group.get("taints", ())],
            group.get("tags", {}),
            {tag["Key"]: tag.get("Value", "") for tag in auto.get("Tags", ())} if auto else None,
            auto.get("AvailabilityZones", ()),
            frozenset(group.get("subnets", ())),
            template.get("MetadataOptions") or self._template(final).get("MetadataOptions", {}),
            [f"{each['code']}: {each.get('message')}" for each in group.get("health", {}).get("issues", ())],
        )

    def _scaling_group(self, group: Json, fleet: Fleet) -> Json:
        names = [each["name"] for each in group.get("resources", {}).get("autoScalingGroups", ())]
        if not names:  # an empty list would ask for all the account's groups
            return {}
        operation = "describe_auto_scaling_groups"
        reply = self._optional(fleet, "autoscaling", operation, AutoScalingGroupNames=names)
        return dict((reply.get("AutoScalingGroups") or [{}])[0])

    def _warm_instances(self, auto: Json, fleet: Fleet) -> int | None:
        pool = auto.get("WarmPoolConfiguration")
        if not pool or pool.get("Status") == "PendingDelete":
            return None
        name = auto["AutoScalingGroupName"]
        reply = self._optional(fleet, "autoscaling", "describe_warm_pool", AutoScalingGroupName=name)
        return sum(each["LifecycleState"] in _WARM for each in reply.get("Instances", ())) if reply else None


def _disk_gib(template: Json, image: str) -> int | None:
    disks = template.get("BlockDeviceMappings", ())
    sizes = {disk.get("DeviceName"): disk["Ebs"].get("VolumeSize") for disk in disks if "Ebs" in disk}
    if image.startswith("BOTTLEROCKET"):  # it keeps containers on its second volume
        return sizes.get("/dev/xvdb")
    return sizes.get("/dev/xvda") or sizes.get("/dev/sda1")
