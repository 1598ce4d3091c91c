"""A legacy file, imported and run beside the old provisioner's pods."""

import os
from pathlib import Path

import tomli

from lab import host, node
from lab.host import wait_for
from lab.service import PROGRAM

SAMPLE = Path(__file__).parents[1] / "samples/legacy/site.conf"
JOB = """
executable = /bin/cat
arguments = /data/hello /etc/site/40-site.conf
output = out.$(Process)
request_memory = 200
request_disk = 10M
+ProjectName = "Physics"
queue {}
"""


def make(namespace, kind, name, version="v1", labels=None, **fields):
    metadata = {"name": name, "labels": labels or {}}
    namespace.apply({"apiVersion": version, "kind": kind, "metadata": metadata, **fields})


def prepare_site(sandbox, pool, namespace):
    """What a site that runs the original has already."""
    make(
        namespace,
        "Secret",
        "prp-htcondor-wn-secret",
        stringData={"prp-wn.token": pool.pilot_token_file.read_text()},
    )
    make(namespace, "ServiceAccount", "worker")
    make(namespace, "ConfigMap", "site-config", data={"40-site.conf": "site\n"})
    make(namespace, "PriorityClass", namespace.name, "scheduling.k8s.io/v1", value=-5)
    for resource in ("smarter-devices/fuse", "example.org/scratch"):
        namespace.add_resource(resource)
    for claim in ("cvmfs", "datasets"):
        folder, name = sandbox.folder / claim, f"{namespace.name}-{claim}"
        folder.mkdir()
        (folder / "hello").write_text(f"{claim}\n")
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
        make(
            namespace,
            "PersistentVolume",
            name,
            spec={"capacity": size, "hostPath": {"path": str(folder)}, **modes},
        )
        make(
            namespace,
            "PersistentVolumeClaim",
            claim,
            spec={"resources": {"requests": size}, "volumeName": name, **modes},
        )
    labels = {"prp-htcondor-portal": "wn", "k8s-app": "campus-wn"}
    labels |= {"PodCPUs": "1", "PodGPUs": "0", "PodMemory": "4096", "PodDisk": "8000000"}
    for name in ("old-1", "old-2"):
        make(
            namespace,
            "Pod",
            name,
            labels=labels,
            spec={"containers": [{"name": "htcondor", "image": node.PAUSE_IMAGE}]},
        )


def test_an_imported_file_runs_the_pods_that_it_meant_beside_the_old_ones(sandbox, pool, pilot_image):
    namespace = sandbox.namespace(pool, security="privileged")
    prepare_site(sandbox, pool, namespace)
    text = SAMPLE.read_text().replace("registry.example.org/worker:ospool", pilot_image)
    text = text.replace("=backfill\n", f"={namespace.name}\n").replace("sleep_time=30", "sleep_time=1")
    ini = sandbox.folder / "osg_provisioner.conf"
    ini.write_text(text, encoding="utf-8-sig", newline="\r\n")
    options = ("--collector", pool.address, "--namespace", namespace.name, "--profile", "native")
    service = sandbox.service(pool, namespace)
    listen, service.settings = (
        service.settings["service"]["listen"],
        tomli.loads(host.run(PROGRAM, "import-config", ini, *options)),
    )
    service.configure(
        {
            "service": {"listen": listen},
            "pool": {"token_file": str(pool.read_token_file)},
            "backends": {"k8s": {"cpu_request_fraction": 0.01}},
        }
    )
    wait_for(lambda: len(namespace.pods(phase="Running")) == 2, "the old pods to run")
    environment = os.environ | {"KUBECONFIG": str(namespace.kubeconfig)}

    def totals():
        groups = service.status()["groups"]
        reasons = {group["reason"] for group in groups} - {None}
        return *(sum(group[key] for group in groups) for key in ("idle_jobs", "wanted", "granted")), reasons

    # The shadow period: the two old pods are supply for two jobs, and leave one place in the quota.
    pool.submit(JOB.format(2))
    service.start("--dry-run", env=environment)
    wait_for(lambda: totals() == (2, 0, 0, set()), "the old pods to cover two jobs")
    pool.submit(JOB.format(3))
    wait_for(lambda: totals() == (5, 3, 1, {"quota.pilots"}), "the old pods to count against the quota")
    assert service.stop() == 0
    assert not namespace.list("Job")

    service.start(env=environment)
    wait_for(lambda: len(pool.history("ExitCode == 0")) == 5, "the jobs to complete")
    assert (pool.schedd.home() / "out.0").read_text() == "datasets\nsite\n"
    old = namespace.pods("prp-htcondor-portal=wn", phase="Running")
    assert [pod["metadata"].get("deletionTimestamp") for pod in old] == [None, None]

    [pod] = namespace.pods("osg-provisioner=wn,k8s-app=campus-wn,team=physics")
    spec, [container] = pod["spec"], pod["spec"]["containers"]
    assert pod["metadata"]["annotations"]["example.org/contact"] == "Équipe calcul, bâtiment 2"
    assert (spec["priorityClassName"], spec["priority"]) == (namespace.name, -5)
    assert (spec["serviceAccountName"], spec["nodeSelector"]) == ("worker", {"kubernetes.io/os": "linux"})
    [term] = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    assert term["matchExpressions"] == [
        {"key": "example.org/low-power", "operator": "NotIn", "values": ["true"]},
        {"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64", "arm64"]},
    ]
    for taint in ("example.org/spot", "example.org/lent"):
        assert {"key": taint, "operator": "Exists", "effect": "NoSchedule"} in spec["tolerations"]
    assert {"smarter-devices/fuse": "1", "example.org/scratch": "2"}.items() <= container["resources"][
        "limits"
    ].items()
    mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"]}
    assert (mounts["/cvmfs"]["mountPropagation"], mounts["/data"]["readOnly"]) == ("HostToContainer", True)
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert (env["OSG_SQUID_LOCATION"], env["GLIDEIN_Site"]) == ("squid:3128", "Campus")
    assert env["CVMFS_REPOS"] == "config-osg.opensciencegrid.org,oasis.opensciencegrid.org"
    assert [slot["GLIDEIN_Site"] for slot in pool.slots("PartitionableSlot")] == ["Campus"]
