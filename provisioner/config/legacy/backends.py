"""The table of the backend, and its flavors."""

from pathlib import PurePosixPath

from provisioner.config.legacy.common import FILL_IN, Conversion
from provisioner.config.legacy.pilot import Env

_K8S = "backends.k8s"
_LANCIUM = "backends.lancium"
_LARGEST = {"cpus": 64, "memory": "512Gi", "disk": "1Ti"}
_GPU = "nvidia.com/gpu"


def kubernetes(work: Conversion, env: Env) -> None:
    ini, out = work.ini, work.out
    out.put(_K8S, "type", "kubernetes")
    out.put(_K8S, "namespace", work.namespace, "K8S_NAMESPACE.")
    if not work.namespace:
        work.notes.append("pilots start in the namespace of the credentials; --namespace names another")
    out.put(_K8S, "workload", "job", "Jobs, as before, but now one for each pilot.")
    out.put(_K8S, "token_secret", "prp-htcondor-wn-secret", "These two names were built in.")
    out.put(_K8S, "token_secret_key", "prp-wn.token")
    _quota(work, _K8S, 1000)
    labels = {"k8s-app": work.app_name, "osg-provisioner": "wn", **ini.pairs("labels_dict")}
    comment = "The legacy provisioner's pods count as our pilots. Remove this when they are gone."
    out.put(_K8S, "inherit", {"app_name": labels["k8s-app"]}, comment)
    work.notes += (
        "pods that have not started are now withdrawn when no job needs them;"
        f" [{_K8S}] withdraw = false keeps them",
        "pods no longer get the labels prp-htcondor-portal and Pod{CPUs,GPUs,Memory,Disk},"
        " so that the legacy provisioner does not count them as its own",
    )
    if ini.number("k8s_job_ttl") is not None:
        work.notes.append(
            "k8s_job_ttl has no equivalent: ended pilots are removed, except the latest of each size"
        )
    out.put(
        _K8S, "image_pull_policy", ini.text("k8s_image_pull_policy") or "Always", "k8s_image_pull_policy."
    )
    if account := ini.text("service_account_name"):
        out.put(_K8S, "service_account", account, "service_account_name.")
        comment = "As before, that account's token is mounted. Remove this if the image does not need it."
        out.put(_K8S, "pod_patch", {"spec": {"automountServiceAccountToken": True}}, comment)
    _placement(work)
    _resources(work)
    _volumes(work)
    out.put_table(f"{_K8S}.labels", labels)
    out.put_table(f"{_K8S}.annotations", ini.pairs("annotations_dict"))
    if "CVMFS_REPOS" in env:
        work.notes.append("envs_dict: CVMFS_REPOS is replaced, as before; see --cvmfs-mounts")
    elif not work.options.cvmfs_mounts:
        work.notes.append("if the old Deployment sets CVMFS_MOUNTS, give its value with --cvmfs-mounts")
    out.put_table(f"{_K8S}.env", env | {"CVMFS_REPOS": ",".join(work.cvmfs_repositories)})
    _flavors(work)


def _quota(work: Conversion, table: str, default: int) -> None:
    given = work.ini.number("max_submit_pods_per_cluster")
    most = default if given is None else given
    comment = "max_submit_pods_per_cluster, which was for each pod size. `pilots` is for all sizes together."
    work.out.put(table, "quota", {"pilots": most, "pilots_per_group": most}, comment)
    work.notes.append(
        f"max_submit_pods_per_cluster ({most}) was for each pod size, with no overall limit; it is now also"
        f" the quota of all pilots together; if you ran more, raise `pilots` in [{table}] quota"
    )
    if work.ini.number("max_pods_per_cluster") == 0:
        work.out.put(table, "paused", True, "max_pods_per_cluster was 0.")


def _placement(work: Conversion) -> None:
    ini, out = work.ini, work.out
    out.put(_K8S, "priority_class", ini.text("priority_class"))
    out.put(_K8S, "node_selector", ini.pairs("node_selectors_dict"), "node_selectors_dict.")
    affinity = [
        {
            "key": key.removeprefix("^").strip(),
            "operator": "NotIn" if key.startswith("^") else "In",
            "values": [value.strip() for value in values.split("|")],
        }
        for key, values in ini.pairs("node_affinity_dict").items()
    ]
    out.put(_K8S, "node_affinity", affinity, "node_affinity_dict.")
    out.put(_K8S, "tolerations", ini.items("tolerations_list"), "tolerations_list: NoSchedule taints.")


def _resources(work: Conversion) -> None:
    ini, out = work.ini, work.out
    resources = ini.pairs("resources_dict")
    for name in ("cpu", "memory", "ephemeral-storage", _GPU):
        if resources.pop(name, None) is not None:
            work.notes.append(f"resources_dict: {name} is left out, since it follows the pilot's shape")
    if ini.switch("request_fuse", on_unless_no=True):
        resources.setdefault("smarter-devices/fuse", "1")
    out.put(_K8S, "resources", resources, "resources_dict, and FUSE unless request_fuse was no.")
    if ini.switch("use_large_limit", on_unless_no=False):
        out.put(_K8S, "cpu_request_fraction", 0.75, "use_large_limit.")
        work.notes.append(
            "use_large_limit: pods still request 75% of their CPUs, but all of their memory,"
            " and their CPU limit has no extra quarter"
        )
    out.put(_K8S, "memory_headroom", "1000Mi", "This was built in.")
    if storage := (20000 if ini.text("storage_mbs") is None else ini.number("storage_mbs")):
        out.put(_K8S, "disk_headroom", f"{storage}Mi", "storage_mbs. It was a minimum, and is now added.")
        work.notes.append(
            f"storage_mbs ({storage}) was the minimum ephemeral storage of a pod; as disk_headroom it is"
            " added to the disk of the pod's jobs, so you may want to lower it"
        )
    else:
        work.notes.append("storage_mbs is off, but every pod requests ephemeral storage for its jobs' disk")


def _volumes(work: Conversion) -> None:
    claims = work.ini.pairs("pvc_volumes_dict")
    if not any(path.lstrip("!# ").rstrip("/") == "/cvmfs" for path in claims.values()):
        if "cvmfs" in claims:
            work.notes.append("pvc_volumes_dict: cvmfs is mounted at /cvmfs, as it always was")
        claims["cvmfs"] = "#/cvmfs"
    volumes: list[dict[str, object]] = []
    for claim, text in claims.items():
        path = text.lstrip("!# ")
        marks = text.removesuffix(path)
        volumes.append({"pvc": claim, "mount_path": path})
        if "!" in marks:
            volumes[-1]["read_only"] = True
        if "#" in marks:
            volumes[-1]["propagation"] = "HostToContainer"
    volumes += (
        {"config_map": name, "mount_path": path, "sub_path": PurePosixPath(path).name}
        for name, path in work.ini.pairs("config_volumes_dict").items()
    )
    work.out.put(
        _K8S, "volumes", volumes, "pvc_volumes_dict, config_volumes_dict, and CVMFS, which was built in."
    )


def _flavors(work: Conversion) -> None:
    ini, out = work.ini, work.out
    cpu, gpu = f"{_K8S}.flavors.cpu", f"{_K8S}.flavors.gpu"
    out.put(
        cpu, "max", _LARGEST, "Pods had no size limit before. Set this to the size of your largest nodes."
    )
    out.put(cpu, "priority_class", ini.text("priority_class_cpu"), "priority_class_cpu.")
    out.put(gpu, "gpu", _GPU, "Any model. Remove this flavor if there are no GPUs.")
    out.put(gpu, "max", _LARGEST | {"gpus": 8})
    out.put(gpu, "priority_class", ini.text("priority_class_gpu"), "priority_class_gpu.")
    work.notes.append("pods had no size limit before; now a job larger than the flavor's `max` gets no pilot")


def lancium(work: Conversion, env: Env) -> None:
    ini, out = work.ini, work.out
    out.put(_LANCIUM, "type", "lancium")
    out.put_to_do(
        _LANCIUM, "url", f"https://{FILL_IN}/api/v1", "give the API's address, which lcli had built in"
    )
    out.put_to_do(_LANCIUM, "api_key_file", "lancium.key", "save the account's API key in this file")
    out.put_to_do(_LANCIUM, "token_file", "pilot.token", "save the pilots' token in this file")
    _quota(work, _LANCIUM, 400)
    for table, sizes in (("cpu", [(16, 0), (48, 0)]), ("gpu", [(12, 4), (48, 16)])):
        shapes = [
            {"cpus": cpus, "memory": f"{2 * cpus}Gi", "disk": "100Gi"} | ({"gpus": gpus} if gpus else {})
            for cpus, gpus in sizes
        ]
        out.put(f"{_LANCIUM}.flavors.{table}", "shapes", shapes, "These CPUs, memory and GPUs were built in.")
    out.put(f"{_LANCIUM}.flavors.gpu", "gpu", "k80")
    work.notes += (f"envs_dict: {name} is left out; Lancium pilots take no variables" for name in env)
    for key in (
        "priority_class",
        "priority_class_cpu",
        "priority_class_gpu",
        "labels_dict",
        "pvc_volumes_dict",
    ):
        if ini.text(key) is not None:
            work.notes.append(f"{key} has no equivalent on Lancium")
    if ini.text("lancium_job_ttl") is not None:
        work.notes.append("lancium_job_ttl has no equivalent: a job is deleted after its result is read")
    work.notes.append("each shape now states its disk; correct `disk` in the flavors' `shapes` if needed")
    work.notes.append("the legacy provisioner's jobs do not count against the quota; let them finish")
