"""Virtual kubelets, which turn a pod into a Slurm job and silently drop what they do not support."""

import base64
import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, ClassVar

from pydantic import Field

from provisioner.backend import Duration, Launch, Name, PilotSettings, Table, Text
from provisioner_kubernetes import identity
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.pod_settings import PodSettings, SlurmFlag, patched

# Set from the pilot's shape and life.
_OUR_FLAGS = (
    "time mem mem-per-cpu mem-per-gpu cpus-per-task cpus-per-gpu ntasks ntasks-per-node nodes array"
    " gres gpus gpus-per-node gpus-per-socket gpus-per-task"
)
_MOUNTS = "slurm-job.vk.io/singularity-mounts"
# interLink overwrites the reason that its Slurm plug-in gives for a container's end, and keeps the message.
REASON_OF_MESSAGE = {
    "SLURM job reached its time limit and was terminated": "SlurmJobTimeout",
    "SLURM job was killed due to out-of-memory condition": "OOMKilled",
}


class VirtualKubelet(Table):
    flags: list[SlurmFlag] = []
    """Options for sbatch, such as "--partition=cpu". A flavor adds to them with `slurm_flags`."""
    queue_timeout: Annotated[Duration, Field(ge=1)] = 24 * 3600
    """A pod that has not started after this long is deleted, because Slurm may have dropped its job."""

    system: ClassVar[str]
    taint: ClassVar[str]
    flags_annotation: ClassVar[str]
    unsupported_volumes: ClassVar[tuple[str, ...]]
    can_use_other_images: ClassVar[bool]

    @property
    def cannot_drain(self) -> str:
        return f"{self.system} cannot pass a request to drain on to a running pod"

    def selector(self) -> dict[str, str]:
        raise NotImplementedError

    def own_flags(self, launch: Launch) -> list[str]:
        # Neither system enforces activeDeadlineSeconds. A requeued job would get that time again.
        return ["--no-requeue", f"--time={math.ceil((launch.program.deadline + launch.program.grace) / 60)}"]

    def adapt(self, template: Json, launch: Launch, pod: PodSettings) -> None:
        spec = template["spec"]
        spec["nodeSelector"] = self.selector() | spec.get("nodeSelector", {})
        spec.setdefault("tolerations", []).append({"key": self.taint, "operator": "Exists"})
        # The kubelet's clock would run while the job waits in Slurm.
        del spec["activeDeadlineSeconds"]
        # The virtual node has no such resource, so the scheduler would never bind the pod.
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            for amounts in container["resources"].values():
                del amounts["ephemeral-storage"]
        # A key becomes a file in a folder that is open to all. The job's account owns it.
        for volume in spec["volumes"]:
            if "secret" in volume:
                volume["secret"]["defaultMode"] = 0o400
        # Apptainer may evaluate a variable as shell, and would run HTCondor's $(NAME) as a command.
        for variable in spec["containers"][0].get("env", ()):
            if variable["name"] == "PILOT_CONFIG":
                encoded = base64.b64encode(launch.program.env["PILOT_CONFIG"].encode()).decode()
                variable.update(name="PILOT_CONFIG_BASE64", value=encoded)
        flags = [*self.flags, *pod.slurm_flags, *self.own_flags(launch)]
        template["metadata"]["annotations"][self.flags_annotation] = " ".join(flags)

    def problems(self, pod: PodSettings, pilot: PilotSettings, *, gpu: bool) -> Iterator[str]:
        for flag in (*self.flags, *pod.slurm_flags):
            name = flag.partition("=")[0].removeprefix("--")
            if any(ours.startswith(name) for ours in _OUR_FLAGS.split()):  # sbatch takes abbreviations
                yield f"{flag} is set from the pilot's shape and lifetime; remove it"
        for key in (self.flags_annotation, "slurm-job.knoc.io/flags"):
            if key in pod.annotations:
                yield f"{self.system} would not see the annotation {key}; put its options in `flags`"
        for key in ("image_pull_secrets", "runtime_class", "resources", "cluster_assigns_uid"):
            if getattr(pod, key):
                yield f"{self.system} ignores `{key}`; remove it"
        if pod.cpu_request_fraction != 1:
            yield "Slurm gives whole CPUs; remove `cpu_request_fraction`"
        if pilot.profile != "native":
            yield f'profile "{pilot.profile}" needs a real container runtime; use profile = "native"'
        for volume in pod.volumes:
            if kind := next((kind for kind in self.unsupported_volumes if getattr(volume, kind)), None):
                yield f"{self.system} cannot mount the `{kind}` at {volume.mount_path}; use a `host_path`"
            if volume.propagation != "None":
                yield f"{self.system} ignores `propagation` at {volume.mount_path}; remove it"

    def cautions(self, pod: PodSettings) -> Iterator[tuple[str, str]]:
        """Settings that work only at some sites: each problem with its remedy."""
        raise NotImplementedError


class InterLink(VirtualKubelet):
    flavor: Text | None = None
    """One of the site's presets in the Slurm plug-in."""

    system = "interLink"
    taint = "virtual-node.interlink/no-schedule"
    flags_annotation = "slurm-job.vk.io/flags"
    unsupported_volumes = ("pvc", "nfs")
    can_use_other_images = True

    def selector(self) -> dict[str, str]:
        return {"virtual-node.interlink/type": "virtual-kubelet"}

    def own_flags(self, launch: Launch) -> list[str]:
        gpus = launch.pilot.group.shape.gpus  # a GPU limit alone asks Slurm for none
        return super().own_flags(launch) + ([f"--gres=gpu:{gpus}"] if gpus else [])

    def adapt(self, template: Json, launch: Launch, pod: PodSettings) -> None:
        super().adapt(template, launch, pod)
        if self.flavor:
            template["metadata"]["annotations"]["slurm-job.vk.io/flavor"] = self.flavor
        for volume in template["spec"]["volumes"]:
            if "hostPath" in volume:
                volume["hostPath"]["type"] = "Directory"  # the plug-in crashes without one
            if volume["name"] == "token" and launch.program.token_path_env:
                # Each key becomes a file of that name, whatever `items` says.
                [item] = volume["secret"].pop("items")
                path = PurePosixPath(launch.program.token_path).with_name(item["key"])
                variable = {"name": launch.program.token_path_env, "value": str(path)}
                container = template["spec"]["containers"][0]
                container["env"] = patched(container["env"], [variable])
        if launch.pilot.made_for.image:  # the site's prefix must not change which image the job gets
            container = template["spec"]["containers"][0]
            container["image"] = f"docker://{container['image']}"
        if launch.program.inside:
            _bind_files_of_tree(template)

    def cautions(self, pod: PodSettings) -> Iterator[tuple[str, str]]:
        for volume in pod.volumes:
            if volume.sub_path and (volume.secret or volume.config_map):
                yield (
                    f"interLink mounts every key at {volume.mount_path}, not only `sub_path`",
                    "use a Secret or ConfigMap that has only that key",
                )
            elif volume.sub_path:
                yield (
                    f"interLink mounts all of {volume.host_path} at {volume.mount_path}, not only `sub_path`",
                    "put the whole path in `host_path`",
                )

    def problems(self, pod: PodSettings, pilot: PilotSettings, *, gpu: bool) -> Iterator[str]:
        yield from super().problems(pod, pilot, gpu=gpu)
        if pod.node_selector.get("kubernetes.io/os") == "linux":
            yield "an interLink node's kubernetes.io/os is not linux; remove that from `node_selector`"
        spec = pod.pod_patch.get("spec", {})
        if "runAsUser" in str(spec.get("securityContext")):
            yield "interLink turns a pod's runAsUser into `sbatch --uid`; remove it from `pod_patch`"
        if any(kind in str(spec.get("volumes")) for kind in ("'persistentVolumeClaim'", "'csi'", "'nfs'")):
            yield "interLink would drop every mount because of a volume in `pod_patch`; use a `host_path`"


def _bind_files_of_tree(template: Json) -> None:
    """The plug-in ignores the subPath of an emptyDir, so these files go in its annotation for Apptainer.

    The job's script expands that for each container. For the init container, the files do not exist yet.
    """
    container, annotations = template["spec"]["containers"][0], template["metadata"]["annotations"]
    options = [annotations[_MOUNTS]] if _MOUNTS in annotations else []
    for mount in list(container["volumeMounts"]):
        if mount["name"] == identity.TREE_VOLUME and "subPath" in mount:
            container["volumeMounts"].remove(mount)
            file = f"$workingPath/emptyDirs/{identity.TREE_VOLUME}/{mount['subPath']}"
            options.append(f"$(test -f {file} && echo --bind {file}:{mount['mountPath']}:ro)")
    annotations[_MOUNTS] = " ".join(options)


class Hpk(VirtualKubelet):
    node: Name = "hpk-kubelet"
    """The name of HPK's node."""

    system = "HPK"
    taint = "virtual-kubelet.io/provider"
    flags_annotation = "slurm.hpk.io/flags"
    unsupported_volumes = ("nfs",)
    can_use_other_images = False  # it crashes if a pull fails, and takes a/tools:1 for b/tools:1

    def selector(self) -> dict[str, str]:
        return {"kubernetes.io/hostname": self.node}

    def adapt(self, template: Json, launch: Launch, pod: PodSettings) -> None:
        super().adapt(template, launch, pod)
        container = template["spec"]["containers"][0]
        container["image"] = container["image"].removeprefix("docker://")  # HPK adds it

    def cautions(self, pod: PodSettings) -> Iterator[tuple[str, str]]:
        for volume in pod.volumes:
            if volume.pvc:
                yield (
                    f"HPK crashes unless the claim {volume.pvc} is bound to a volume of the kind `local`",
                    "use a `host_path` in the account's home",
                )
            elif volume.host_path and not re.match(r"/(home|tmp)(/|$)", volume.host_path):
                yield (
                    f"every pilot fails unless {volume.host_path} is in the account's home",
                    "HPK can mount only what is there or in /tmp; move the data, or use the slurm backend",
                )

    def problems(self, pod: PodSettings, pilot: PilotSettings, *, gpu: bool) -> Iterator[str]:
        yield from super().problems(pod, pilot, gpu=gpu)
        if gpu:
            yield "HPK has no GPU support; remove `gpu`, or use the slurm backend"
        for name, text in pod.env.items():
            if re.search(r"['`$]", text):
                yield f"HPK would evaluate {name} in `env` as shell; remove its quotes and dollar signs"
        if pod.node_affinity:
            yield "HPK ignores `node_affinity`; choose nodes with --constraint in `flags`"
        if "@sha256:" in (pilot.image or ""):
            yield "HPK strips the digest from an image's name; name the image by a tag"
        if (pilot.image or "").startswith("/"):
            yield "HPK pulls only from a registry, and crashes if that fails; name an `image` in a registry"
        if "dnsConfig" in pod.pod_patch.get("spec", {}):
            yield "HPK refuses dnsConfig; remove it from `pod_patch`"


def is_virtual(pod: Json) -> bool:
    annotations = pod["metadata"].get("annotations") or {}
    return InterLink.flags_annotation in annotations or Hpk.flags_annotation in annotations


def _flags(pod: Json) -> str:
    annotations = pod["metadata"].get("annotations") or {}
    return str(annotations.get(InterLink.flags_annotation) or annotations.get(Hpk.flags_annotation, ""))


def time_limit(pod: Json) -> int:
    """The seconds that the pod's Slurm job may run; 0 if it has none."""
    found = re.search(r"--time=(\d{1,9})( |$)", _flags(pod))
    return int(found[1]) * 60 if found else 0


def runs_once(pod: Json) -> bool:
    return "--no-requeue" in _flags(pod).split()
