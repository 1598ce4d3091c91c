"""The settings that shape a pod. A backend has them, and each of its flavors may add to them."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from provisioner.backend import Account, Duration, Size, Table, Text
from provisioner_kubernetes import identity
from provisioner_kubernetes.api import Json

_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_USER = "{user}"
_MERGE_KEYS = {"volumeMounts": "mountPath"}


def matching(pattern: str, problem: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} {problem}")
        return text

    return AfterValidator(check)


def _choice(*words: str) -> BeforeValidator:
    spelling = {word.lower(): word for word in words}
    return BeforeValidator(lambda value: spelling.get(str(value).strip().lower(), value))


def _scalar(value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError('this is a table; a key with a dot in it needs quotes, as in "example.org/key"')
    return str(value).lower() if isinstance(value, int | float) else value


def _not_ours(key: str) -> str:
    if identity.is_reserved(key):
        raise ValueError(f"{key!r} is how the provisioner knows its pilots; use another key")
    return key


def _extended(name: str) -> str:
    if name in ("cpu", "memory", "ephemeral-storage"):
        raise ValueError(f"{name!r} follows the pilot's shape; set `cpu_request_fraction` or a headroom")
    return name


def _patch(patch: Json) -> Json:
    if set(patch) - {"metadata", "spec"} or not all(isinstance(part, dict) for part in patch.values()):
        raise ValueError("a patch is a pod template; put its keys under `metadata` and `spec`")
    meta, spec = patch.get("metadata", {}), patch.get("spec", {})
    if set(meta) - {"labels", "annotations"} or not all(isinstance(part, dict) for part in meta.values()):
        raise ValueError("of `metadata`, only the tables `labels` and `annotations` can be patched")
    if not _named(spec.get("containers", []), "name"):
        raise ValueError(
            f'write `containers` as a list of tables with names; the pilot\'s is "{identity.CONTAINER}"'
        )
    try:
        json.dumps(patch, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("it holds a date, a time or an infinite number; put it in quotes") from None
    return patch


Scalar = Annotated[str, BeforeValidator(_scalar), WithJsonSchema({"type": ["string", "number", "boolean"]})]
ObjectName = Annotated[Text, matching(_DOMAIN, "is not a name; use lower-case letters, digits, '-' and '.'")]
Key = Annotated[Text, matching(f"({_DOMAIN}/)?{_WORD}", 'is not a key; write one such as "example.org/key"')]
OwnKey = Annotated[Key, AfterValidator(_not_ours)]
LabelValue = Annotated[
    Scalar,
    AfterValidator(str.strip),
    matching(f"({_WORD})?", "cannot be a label's value; use up to 63 letters, digits, '-', '_' and '.'"),
]
AbsolutePath = Annotated[Text, matching("/.*", "is not an absolute path; begin it with '/'")]
SlurmFlag = Annotated[
    Text,
    matching(r"--[a-z][a-z-]*(=[\w.,:@%+*/=&|\[\]-]+)?", 'is not a flag; write "--name=value", one an item'),
]


class Requirement(Table):
    key: Key
    operator: Annotated[
        Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"],
        _choice("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"),
    ] = "In"
    values: list[LabelValue] = []

    @model_validator(mode="after")
    def _enough_values(self) -> Self:
        if self.operator in ("Gt", "Lt") and not re.fullmatch(r"\d+", " ".join(self.values)):
            raise ValueError(f"{self.operator} needs one whole number in `values`")
        if bool(self.values) == self.operator.endswith(("Exists", "Exist")):
            raise ValueError(f"{self.operator} {'takes no' if self.values else 'needs'} `values`")
        return self


class Toleration(Table):
    key: Key | None = None
    """Default: every taint."""
    operator: Annotated[Literal["Exists", "Equal"], _choice("Exists", "Equal")] | None = None
    """Default: Equal if there is a value."""
    value: LabelValue | None = None
    effect: (
        Annotated[
            Literal["NoSchedule", "PreferNoSchedule", "NoExecute"],
            _choice("NoSchedule", "PreferNoSchedule", "NoExecute"),
        ]
        | None
    ) = None
    """Default: every effect."""

    def manifest(self) -> Json:
        return {"operator": "Exists" if self.value is None else "Equal"} | self.model_dump(exclude_none=True)


def tolerated(taint: Json, tolerations: Sequence[Json]) -> bool:
    return taint["effect"] == "PreferNoSchedule" or any(
        item.get("key", taint["key"]) == taint["key"]
        and item.get("effect", taint["effect"]) == taint["effect"]
        and (item.get("operator") == "Exists" or item.get("value", "") == taint.get("value", ""))
        for item in tolerations
    )


def _taint_key(value: Any) -> Any:
    return {"key": value, "effect": "NoSchedule"} if isinstance(value, str) else value


class Nfs(Table):
    server: Text
    path: AbsolutePath


class Volume(Table):
    mount_path: AbsolutePath
    """Where the pilot sees it. In an `as_user` flavor, {user} in any path is the user's name."""
    pvc: ObjectName | None = None
    config_map: ObjectName | None = None
    secret: ObjectName | None = None
    host_path: AbsolutePath | None = None
    nfs: Nfs | None = None
    sub_path: Text | None = None
    """Mount only this key, file or directory of it."""
    read_only: bool = False
    propagation: Annotated[Literal["None", "HostToContainer"], _choice("None", "HostToContainer")] = "None"
    """CVMFS needs "HostToContainer", so that repositories that are mounted later appear."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.pvc, self.config_map, self.secret, self.host_path, self.nfs))) != 1:
            raise ValueError("give exactly one of `pvc`, `config_map`, `secret`, `host_path` and `nfs`")
        return self

    @property
    def is_personal(self) -> bool:
        paths = (self.mount_path, self.sub_path, self.host_path, self.nfs and self.nfs.path)
        return any(_USER in path for path in paths if path)

    def of_user(self, name: str) -> Self:
        paths = self.model_dump(include={"mount_path", "sub_path", "host_path"}, exclude_none=True)
        nfs = self.nfs and self.nfs.model_copy(update={"path": self.nfs.path.replace(_USER, name)})
        named = {key: path.replace(_USER, name) for key, path in paths.items()}
        return self.model_copy(update=named | {"nfs": nfs})


class Reaper(Table):
    queue_time: Duration = 3600
    """Added to the pilot's longest life, since the reaper counts time spent queued."""
    job_label: OwnKey = "job"
    """The reaper's `--job-label`."""


class PodSettings(Table):
    priority_class: ObjectName | None = None
    """For backfill, one whose value is below that of all other work."""
    node_selector: dict[Key, LabelValue] = {}
    """Labels that a node must have."""
    node_affinity: list[Requirement] = []
    """Conditions on a node's labels, all of which must hold."""
    tolerations: list[
        Annotated[Toleration, BeforeValidator(_taint_key, json_schema_input_type=Toleration | str)]
    ] = []
    """Tables, or just the keys of NoSchedule taints."""
    labels: dict[OwnKey, LabelValue] = {}
    """For the pod and its Job."""
    annotations: dict[OwnKey, Scalar] = {}
    """For the pod."""
    env: dict[Annotated[str, matching(r"[A-Za-z_.-][\w.-]*", "cannot name a variable")], Scalar] = {}
    """Literal values. The provisioner's own variables win."""
    volumes: list[Volume] = []
    """Mounted in the pilot's container."""
    resources: dict[Annotated[Key, AfterValidator(_extended)], Scalar] = {}
    """Extended resources, such as { "smarter-devices/fuse" = 1 }."""
    cpu_request_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """The pod requests this part of its CPUs. Its limit is all of them."""
    memory_headroom: Size = 512
    """Added to the pod's memory, for HTCondor's daemons."""
    disk_headroom: Size = 512
    """Added to the pod's ephemeral storage, for logs."""
    image_pull_secrets: list[ObjectName] = []
    """Secrets that give access to the image's registry."""
    image_pull_policy: (
        Annotated[Literal["Always", "IfNotPresent", "Never"], _choice("Always", "IfNotPresent", "Never")]
        | None
    ) = None
    """Default: Kubernetes' own, which depends on the tag."""
    service_account: ObjectName | None = None
    """The pilots' account. Its token is not mounted."""
    cluster_assigns_uid: bool = False
    """Name no uid or gid, for a cluster such as OpenShift that chooses them."""
    runtime_class: ObjectName | None = None
    """Such as "nvidia", where that is not the nodes' default runtime."""
    gpu_label: Key | None = None
    """The node label that names the GPU model. Default: that of NVIDIA's or AMD's labeller."""
    gpu_label_values: dict[str, LabelValue] = {}
    """A model's `name`, and its value of that label. Default: as those labellers write it."""
    slurm_flags: list[SlurmFlag] = []
    """More options for sbatch, with `interlink` or `hpk`."""
    reaper: Reaper | None = None
    """Mark pods for job-pod-reaper."""
    pod_patch: Annotated[dict[str, Any], AfterValidator(_patch)] = {}
    """Merged into the pod template last, for anything else."""

    def volumes_of(self, account: Account | None) -> list[Volume]:
        """A discovered flavor has the backend's volumes and no user, so it gets no personal ones."""
        if account:
            return [volume.of_user(account.name) for volume in self.volumes]
        return [volume for volume in self.volumes if not volume.is_personal]

    def patched_mounts(self) -> list[str]:
        """The paths at which `pod_patch` mounts something in the pilot's container."""
        containers = self.pod_patch.get("spec", {}).get("containers", ())
        lists = [each.get("volumeMounts") for each in containers if each["name"] == identity.CONTAINER]
        return [mount["mountPath"] for mounts in lists if _named(mounts, "mountPath") for mount in mounts]

    def pod_settings(self, flavor: "PodSettings") -> "PodSettings":
        """Adds a flavor's settings: tables are merged, lists are joined, and other values are replaced."""
        values = {key: getattr(self, key) for key in PodSettings.model_fields}
        for key in flavor.model_fields_set & values.keys():
            value = getattr(flavor, key)
            values[key] = values[key] + value if isinstance(value, list) else patched(values[key], value)
        return PodSettings.model_construct(**values)


def _named(items: Any, key: str) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str) for item in items
    )


def patched(base: Any, patch: Any, field: str = "") -> Any:
    """Like kubectl patch: merges tables by key and lists by item name, and replaces other values."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: patched(base.get(key), value, key) for key, value in patch.items()}
    key = _MERGE_KEYS.get(field, "name")
    if _named(base, key) and _named(patch, key):
        by_name = patched({item[key]: item for item in base}, {item[key]: item for item in patch})
        return list(by_name.values())
    return patch
