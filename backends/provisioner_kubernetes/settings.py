"""The settings of a Kubernetes backend and its flavors."""

from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import Field, model_validator

from provisioner.backend import (
    AnyCase,
    BackendSettings,
    FilePath,
    FlavorSettings,
    Name,
    PilotSettings,
    Table,
    Text,
)
from provisioner_kubernetes.pod_settings import ObjectName, PodSettings, matching
from provisioner_kubernetes.virtual import Hpk, InterLink, VirtualKubelet

Namespace = Annotated[
    Text,
    matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "is not a name; use lower-case letters, digits and '-'"),
]


class Inherit(Table):
    app_name: Name
    """The legacy provisioner's `app_name`, which is the `k8s-app` label of its pods."""


class KubernetesFlavor(FlavorSettings, PodSettings):
    @model_validator(mode="after")
    def _one_share(self) -> Self:
        shared = any(gpu.resource.endswith(".shared") for gpu in self.gpu)
        if shared and any((shape.gpus or 0) > 1 for shape in (self.max, *self.shapes)):
            raise ValueError("two shares of a time-sliced GPU are not two GPUs; set `gpus` to 1")
        return self


F = TypeVar("F", bound=KubernetesFlavor, covariant=True)


class ClusterSettings(BackendSettings[F], PodSettings, Generic[F]):
    """All settings except those for signing in. Backends built on this one extend it."""

    namespace: Namespace | None = None
    """Where pilots run. Default: the namespace of the credentials."""
    token_secret: ObjectName = "pilot-token"
    """The Secret that holds the pilots' token."""
    token_secret_key: Annotated[Text, Field(pattern=r"^[\w.-]+$")] = "token"
    """The token's key in that Secret."""
    workload: Annotated[Literal["pod", "job"], AnyCase] = "pod"
    """With "job", each pilot is a Job, for clusters that delete pods without an owner."""
    discover: bool = False
    """Take GPU flavors and largest shapes from the nodes."""
    inherit: Inherit | None = None
    """Count the legacy provisioner's live pods as pilots, during a hand-over."""

    planning_keys = BackendSettings.planning_keys | {"discover", "inherit", "kubeconfig", "context"}

    @property
    def virtual_kubelet(self) -> VirtualKubelet | None:
        return None

    @property
    def can_separate_users(self) -> bool:
        return not self.virtual_kubelet

    @property
    def can_use_other_images(self) -> bool:
        return not self.virtual_kubelet or self.virtual_kubelet.can_use_other_images

    @property
    def can_run_as_user(self) -> bool:
        return not self.virtual_kubelet

    @property
    def can_drain(self) -> bool:
        return not self.virtual_kubelet

    def problems(self, flavor: str, pilot: PilotSettings) -> list[str]:
        table = self.flavors.get(flavor) or KubernetesFlavor()
        pod = self.pod_settings(table)
        paths = [volume.mount_path for volume in pod.volumes]
        found = [f"two volumes are mounted at {path}; keep one" for path in paths if paths.count(path) > 1]
        if not table.as_user:
            found += (
                f"the volume at {volume.mount_path} has {{user}}, but these pilots belong to no user;"
                " add as_user = true, or move the volume to a flavor that has it"
                for volume in pod.volumes
                if volume.is_personal
            )
        elif "'fsGroup'" in str(pod.pod_patch.get("spec", {}).get("securityContext")):
            found.append(
                "with fsGroup, Kubernetes would change the group and the mode of all users' files;"
                " remove it from this flavor's `pod_patch`, and from the backend's"
            )
        if pod.cluster_assigns_uid and (table.as_user or pilot.separate_users or pilot.profile == "prp"):
            found.append(
                '`as_user`, `separate_users` and profile "prp" each need a certain uid;'
                " set cluster_assigns_uid = false here, and use a `service_account` that may choose its uid"
            )
        if self.virtual_kubelet:
            found += self.virtual_kubelet.problems(pod, pilot, gpu=bool(table.gpu))
        elif pod.slurm_flags:
            found.append("`slurm_flags` needs a virtual kubelet; set `interlink` or `hpk`, or remove it")
        return [f"flavor {flavor}: {problem}" for problem in found]


class KubernetesSettings(ClusterSettings[KubernetesFlavor]):
    kubeconfig: FilePath | None = None
    """Default: the pod's service account, then KUBECONFIG, then ~/.kube/config."""
    context: Text | None = None
    """The kubeconfig's context. Default: its current one."""
    interlink: InterLink | None = None
    """Send pilots to a Slurm site through interLink."""
    hpk: Hpk | None = None
    """Send pilots to a Slurm site through HPK."""

    @property
    def virtual_kubelet(self) -> VirtualKubelet | None:
        return self.interlink or self.hpk

    @model_validator(mode="after")
    def _virtual(self) -> Self:
        if self.interlink and self.hpk:
            raise ValueError("`interlink` and `hpk` exclude each other; make a backend for each")
        if self.virtual_kubelet and self.discover:
            raise ValueError("a virtual node does not show the site's machines; remove `discover`")
        if self.hpk and self.namespace == "kube-system":
            raise ValueError("HPK refuses pods in kube-system; use another `namespace`")
        if self.virtual_kubelet and "withdraw" not in self.model_fields_set:
            # The pod's status lags behind Slurm's, so a removal could hit a job that has just started.
            object.__setattr__(self, "withdraw", False)
        return self
