"""The pod, or the Job, of one launch."""

import math
import re
from pathlib import PurePosixPath

from provisioner.backend import Account, Launch, OtherImage, Program
from provisioner_kubernetes import identity
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.autoscalers import NO_SCALE_DOWN
from provisioner_kubernetes.pod_flavors import PodFlavor
from provisioner_kubernetes.pod_settings import PodSettings, Volume, patched
from provisioner_kubernetes.settings import ClusterSettings, KubernetesFlavor

Settings = ClusterSettings[KubernetesFlavor]
JOB_KEPT = 7 * 86400  # clears ended Jobs if the service no longer runs
_SHARED_MEMORY = "/dev/shm"
_DRAIN_FILE = PurePosixPath("/etc/pilot-drain/reason")
_CREDENTIALS = "/etc/pilot-registries"
_TEMPORARY = ("/tmp", "/var/tmp", _SHARED_MEMORY)
# What a root startd needs to start jobs under their own accounts, and end them. `baseline` allows these.
_ROOT_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "KILL", "SETGID", "SETUID"]
_PLACE = {"PHYSICAL_HOSTNAME": "spec.nodeName", "K8S_NAMESPACE": "metadata.namespace"}


def template(launch: Launch, pod_flavor: PodFlavor, settings: Settings, service: str) -> Json:
    pod, program = pod_flavor.pod, launch.program
    virtual = settings.virtual_kubelet
    meta: Json = {
        "labels": dict(pod.labels),
        "annotations": ({} if virtual else NO_SCALE_DOWN) | pod.annotations,
    }
    env = {**pod.env, **program.env}
    if not launch.pilot.group.shape.gpus:
        env["NVIDIA_VISIBLE_DEVICES"] = "void"  # or the runtime may show it all the node's GPUs
    container: Json = {
        "name": identity.CONTAINER,
        "image": program.image,
        "imagePullPolicy": pod.image_pull_policy,
        "resources": _resources(launch, pod_flavor),
        "securityContext": _security(program, pod),
        "terminationMessagePolicy": "FallbackToLogsOnError" if program.leaves_record else None,
    }
    volumes, container["volumeMounts"] = _volumes(program, pod, settings, meta["annotations"])
    if not virtual:
        _add_temporary_directories(launch, pod, env, volumes, container["volumeMounts"])
    if program.drain_path_env and not virtual:
        env[program.drain_path_env] = str(_DRAIN_FILE)
        _add_drain_file(volumes, container["volumeMounts"])
    installers = [_move_into(program.inside, program, pod, container, volumes)] if program.inside else []
    variables = _variables(env)
    if not virtual:
        variables += (
            {"name": key, "valueFrom": _field(path)} for key, path in _PLACE.items() if key not in env
        )
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "activeDeadlineSeconds": program.deadline,
        "terminationGracePeriodSeconds": program.grace,
        "priorityClassName": pod.priority_class,
        "serviceAccountName": pod.service_account,
        "runtimeClassName": pod.runtime_class,
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(pod.image_pull_secrets)],
        "nodeSelector": dict(pod.node_selector),
        "affinity": _affinity(launch, pod_flavor),
        "tolerations": [toleration.manifest() for toleration in pod.tolerations],
        "initContainers": installers,
        "containers": [_present(container | {"env": variables})],
        "volumes": volumes,
    }
    if pod.reaper:
        life = program.deadline + program.grace + math.ceil(pod.reaper.queue_time)
        meta["annotations"]["pod.kubernetes.io/lifetime"] = f"{life}s"
        meta["labels"][pod.reaper.job_label] = launch.pilot.name
    made = {"metadata": meta, "spec": _present(spec)}
    if virtual:
        virtual.adapt(made, launch, pod)
        meta["annotations"][identity.NO_RECORD] = "true"  # it may not pass the termination message on
    result: Json = patched(made, pod.pod_patch)
    for part, ours in identity.metadata(launch, service).items():
        theirs = result["metadata"][part].items()
        kept = {key: text for key, text in theirs if not identity.is_reserved(key) or key in meta[part]}
        result["metadata"][part] = kept | ours
    result["spec"]["restartPolicy"] = "Never"
    if program.account and not program.separate_users:
        _run_as(program.account, result["spec"])
    return result


def pod_manifest(name: str, made: Json) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, **made["metadata"]},
        "spec": made["spec"],
    }


def job_manifest(name: str, made: Json) -> Json:
    annotations = made["metadata"]["annotations"].items()
    ours = {key: text for key, text in annotations if key.startswith(identity.PREFIX)}
    # The rule makes the Job remember a preemption, which deletes the pod.
    rule = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": dict(made["metadata"]["labels"]), "annotations": ours},
        "spec": {
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": [rule]},
            "ttlSecondsAfterFinished": JOB_KEPT,
            "template": made,
        },
    }


def _present(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _field(path: str) -> Json:
    return {"fieldRef": {"fieldPath": path}}


def _variables(env: dict[str, str]) -> list[Json]:
    # Kubernetes would expand $(NAME), and halve $$.
    return [{"name": key, "value": re.sub(r"\$(?=[$(])", "$$", env[key])} for key in env]


def _move_into(
    other: OtherImage, program: Program, pod: PodSettings, container: Json, volumes: list[Json]
) -> Json:
    """Changes the pilot's container to the other image. Returns the init container that installs HTCondor."""
    env = {**pod.env, "NVIDIA_VISIBLE_DEVICES": "void"}
    tree = {"name": identity.TREE_VOLUME, "mountPath": other.tree_path}
    volumes.append({"name": identity.TREE_VOLUME, "emptyDir": {}})
    # A ConfigMap may hold what is needed to reach a registry, such as a certificate authority.
    config_maps = {volume["name"] for volume in volumes if "configMap" in volume}
    mounts = [tree, *(mount for mount in container["volumeMounts"] if mount["name"] in config_maps)]
    if other.credentials_env and pod.image_pull_secrets:
        env[other.credentials_env] = _CREDENTIALS
        volumes.append({"name": "pilot-registries", "projected": _pull_secrets(pod)})
        mounts.append({"name": "pilot-registries", "mountPath": _CREDENTIALS, "readOnly": True})
    installer = {
        "name": identity.INSTALLER,
        "image": program.image,
        "imagePullPolicy": pod.image_pull_policy,
        "command": list(other.install),
        "env": _variables(env),
        # With the same amounts, the pod costs no more quota, and keeps its class of service.
        "resources": {
            kind: {name: amounts[name] for name in ("cpu", "memory", "ephemeral-storage")}
            for kind, amounts in container["resources"].items()
        },
        "securityContext": _security(program, pod),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }
    container |= {"image": other.image, "command": list(program.command), "workingDir": program.scratch_path}
    if program.user and not pod.cluster_assigns_uid:  # or it would be root's group
        container["securityContext"]["runAsGroup"] = program.user
    read_only = tree | {"readOnly": True}
    files = (read_only | {"mountPath": path, "subPath": file} for path, file in other.files.items())
    taken = {mount["mountPath"] for mount in container["volumeMounts"]}
    container["volumeMounts"] += [read_only, *(mount for mount in files if mount["mountPath"] not in taken)]
    return _present(installer)


def _pull_secrets(pod: PodSettings) -> Json:
    """Each file is unchanged, so it names the registries that may get its credentials."""
    items = (
        {"name": name, "items": [{"key": ".dockerconfigjson", "path": f"{number}.json"}]}
        for number, name in enumerate(dict.fromkeys(pod.image_pull_secrets))
    )
    # The kubelet too goes on without a pull secret that is missing.
    return {"sources": [{"secret": item | {"optional": True}} for item in items], "defaultMode": 0o444}


def _run_as(account: Account, spec: Json) -> None:
    """Overrides the ids of `pod_patch`. It changes only copies, because other pods share the patch."""
    ids = {"runAsUser": account.uid, "runAsGroup": account.gid}
    ours = [{"name": identity.CONTAINER, "securityContext": ids}]
    spec["containers"] = patched(spec["containers"], ours)
    context = spec.get("securityContext", {})
    if groups := [*context.get("supplementalGroups", ()), *account.groups]:
        spec["securityContext"] = context | {"supplementalGroups": list(dict.fromkeys(groups))}


def _resources(launch: Launch, pod_flavor: PodFlavor) -> Json:
    shape, pod = launch.pilot.group.shape, pod_flavor.pod
    limits = {
        **pod.resources,
        "cpu": str(shape.cpus),
        "memory": f"{shape.memory_mib + pod.memory_headroom}Mi",
        "ephemeral-storage": f"{shape.disk_mib + pod.disk_headroom}Mi",
    }
    if shape.gpus:
        limits[pod_flavor.gpu_resource] = str(shape.gpus)
    millis = max(1, round(shape.cpus * pod.cpu_request_fraction * 1000))
    return {
        "requests": limits | {"cpu": f"{millis}m" if millis % 1000 else str(millis // 1000)},
        "limits": limits,
    }


def _security(program: Program, pod: PodSettings) -> Json:
    context: Json = {"seccompProfile": {"type": "RuntimeDefault"}}
    if program.user:
        context |= {
            "runAsNonRoot": True,
            **({} if pod.cluster_assigns_uid else {"runAsUser": program.user}),
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
    if program.separate_users:
        context |= {
            "runAsUser": 0,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": _ROOT_CAPABILITIES},
        }
    if program.containers:  # the default profiles forbid user namespaces, and mounts in them
        context |= {"seccompProfile": {"type": "Unconfined"}, "appArmorProfile": {"type": "Unconfined"}}
    return context


def _volumes(
    program: Program, pod: PodSettings, settings: Settings, annotations: dict[str, str]
) -> tuple[list[Json], list[Json]]:
    """Volumes and mounts. Adds the annotations that they rely on."""
    path = PurePosixPath(program.token_path)
    items = [{"key": settings.token_secret_key, "path": path.name}]
    # Only root can keep it private: fsGroup would also change the owner of the operator's volumes.
    mode = 0o400 if program.separate_users else 0o444
    secret = {"secretName": settings.token_secret, "items": items, "defaultMode": mode}
    volumes: list[Json] = [{"name": "token", "secret": secret}, {"name": "scratch", "emptyDir": {}}]
    token: Json = {"name": "token", "mountPath": program.token_path, "subPath": path.name, "readOnly": True}
    # If the token's path can be changed, its directory holds nothing else, so mount the whole Secret.
    # Kubernetes then keeps it up to date, and virtual kubelets support it.
    if program.token_path_env and path.parent.name:
        token = {"name": "token", "mountPath": str(path.parent), "readOnly": True}
    mounts = [token, {"name": "scratch", "mountPath": program.scratch_path}]
    if any(volume.mount_path == program.scratch_path for volume in pod.volumes):
        del volumes[1], mounts[1]

    # Files are stored as annotations, so they need no ConfigMap and are deleted with the pod.
    files = []
    for number, (target, text) in enumerate(program.files.items()):
        annotations[key := f"{identity.PREFIX}file-{number}"] = text
        files.append({"path": f"file-{number}", **_field(f"metadata.annotations['{key}']")})
        mounts.append({"name": "files", "mountPath": target, "subPath": f"file-{number}", "readOnly": True})
    if files:
        volumes.append({"name": "files", "downwardAPI": {"items": files, "defaultMode": 0o555}})

    names: dict[str, str] = {}  # a claim that is listed twice in one pod never mounts
    for volume in pod.volumes_of(program.account):
        source = _source(volume)
        if str(source) not in names:
            names[str(source)] = f"volume-{len(names)}"
            volumes.append({"name": names[str(source)], **source})
        mount = {
            "name": names[str(source)],
            "mountPath": volume.mount_path,
            "subPath": volume.sub_path,
            "readOnly": volume.read_only or None,
            "mountPropagation": None if volume.propagation == "None" else volume.propagation,
        }
        mounts.append(_present(mount))
    return volumes, mounts


def _add_temporary_directories(
    launch: Launch, pod: PodSettings, env: dict[str, str], volumes: list[Json], mounts: list[Json]
) -> None:
    """Sizes /dev/shm, and tells the pilot which directories are its own: it deletes jobs' files there."""
    taken = [
        PurePosixPath(path) for path in (*(mount["mountPath"] for mount in mounts), *pod.patched_mounts())
    ]
    own = [
        path
        for path in _TEMPORARY
        if not any(other.is_relative_to(path) or PurePosixPath(path).is_relative_to(other) for other in taken)
    ]
    env["PILOT_PRIVATE_DIRECTORIES"] = " ".join(own)
    if _SHARED_MEMORY in own:
        # More than jobs may use, so that the pilot sees an overrun; too little to exhaust the pod's memory.
        size = launch.pilot.group.shape.memory_mib + pod.memory_headroom // 2
        volumes.append({"name": "pilot-shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{size}Mi"}})
        mounts.append({"name": "pilot-shm", "mountPath": _SHARED_MEMORY})


def _add_drain_file(volumes: list[Json], mounts: list[Json]) -> None:
    """It is empty while the annotation is not set. The kubelet would not update a subPath mount."""
    items = [{"path": _DRAIN_FILE.name, **_field(f"metadata.annotations['{identity.DRAIN}']")}]
    volumes.append({"name": identity.DRAIN_VOLUME, "downwardAPI": {"items": items}})
    mounts.append({"name": identity.DRAIN_VOLUME, "mountPath": str(_DRAIN_FILE.parent), "readOnly": True})


def _source(volume: Volume) -> Json:
    if volume.pvc:
        return {"persistentVolumeClaim": {"claimName": volume.pvc}}
    if volume.config_map:
        return {"configMap": {"name": volume.config_map}}
    if volume.secret:
        return {"secret": {"secretName": volume.secret}}
    return {"nfs": volume.nfs.model_dump()} if volume.nfs else {"hostPath": {"path": volume.host_path}}


def _affinity(launch: Launch, pod_flavor: PodFlavor) -> Json:
    def labelled(*ids: str) -> Json:
        values = [value for model in ids for value in pod_flavor.gpu_values[model]]
        return {"key": pod_flavor.gpu_label, "operator": "In", "values": values}

    def not_on(nodes: tuple[str, ...]) -> list[Json]:
        return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]

    rules = [_present(rule.model_dump()) for rule in pod_flavor.pod.node_affinity]
    by_size = sorted(
        pod_flavor.flavor.gpus, key=lambda model: (model.memory_mib or math.inf, model.capability or 0)
    )
    models = [model.id for model in by_size if model.id in pod_flavor.gpu_values]
    models = [model for model in models if model in launch.pilot.gpu_models] or models
    choices = [[*rules, labelled(*models)] if models else rules]
    if pod_flavor.unlabelled:
        choices.append(
            [*(dict(rule) for rule in rules), {"key": pod_flavor.gpu_label, "operator": "DoesNotExist"}]
        )
    # An empty term would match no node.
    terms = [
        _present({"matchExpressions": each, "matchFields": not_on(launch.avoid_nodes)}) for each in choices
    ]
    preferred = [
        {
            "weight": max(1, 50 - 50 * rank // len(models)),
            "preference": {"matchExpressions": [labelled(model)]},
        }
        for rank, model in enumerate(models[:-1])
    ]
    if launch.suspect_nodes:
        preferred.append({"weight": 100, "preference": {"matchFields": not_on(launch.suspect_nodes)}})
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}
        if any(terms)
        else None,
        "preferredDuringSchedulingIgnoredDuringExecution": preferred,
    }
    return _present({"nodeAffinity": _present(affinity)})
