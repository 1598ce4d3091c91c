"""From pods, nodes and quotas to pilots, flavors and ceilings."""

import json

import pytest

from provisioner.backend import Cause, GpuModel, Group, Pilot, Shape, State
from provisioner.testing import make_backend
from provisioner_kubernetes import identity
from provisioner_kubernetes.discovery import Node, discover
from provisioner_kubernetes.quantities import amount
from provisioner_kubernetes.quotas import ceilings
from provisioner_kubernetes.states import Handle, Ref, from_pod
from scenes import Scene

AT = "2026-01-01T00:00:00Z"
DISRUPTED = [{"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}]
DELETED = {"deletionTimestamp": AT}
STOCK = {"annotations": {identity.NO_RECORD: "true"}}


def pod(state=None, meta=None, **status):
    if state:
        status["containerStatuses"] = [{"name": "htcondor", "state": state}]
    meta = {"name": "p", "uid": "u", "creationTimestamp": AT, **(meta or {})}
    return {"metadata": meta, "spec": {"nodeName": "n"}, "status": status}


def exited(code, cause=None, **more):
    record = {"message": json.dumps({"cause": cause, "jobs_run": 1, "busy_seconds": 1})} if cause else {}
    return {"terminated": {"exitCode": code, "startedAt": AT, "finishedAt": AT, **record, **more}}


@pytest.mark.parametrize(
    ("ended", "cause"),
    [
        (pod(exited(0, "idle", reason="OOMKilled"), phase="Succeeded"), Cause.IDLE),
        (pod(exited(0, "sigterm"), phase="Succeeded"), Cause.SIGTERM),
        (pod(exited(0, "sigterm"), phase="Failed", reason="DeadlineExceeded"), Cause.DEADLINE),
        (pod(exited(1, reason="SlurmJobTimeout"), phase="Failed"), Cause.DEADLINE),
        (pod(exited(137), phase="Failed", conditions=DISRUPTED), Cause.PREEMPTED),
        (pod(exited(137), phase="Failed", reason="Evicted"), Cause.PREEMPTED),
        (pod(phase="Failed", reason="OutOfnvidia.com/gpu"), Cause.PREEMPTED),
        (pod(phase="Failed", reason="UnexpectedAdmissionError"), Cause.FAILED),
        (pod(exited(137, reason="OOMKilled"), phase="Failed"), Cause.FAILED),
        (pod(exited(0), phase="Succeeded"), Cause.FAILED),
        (pod(exited(0), STOCK, phase="Succeeded"), Cause.IDLE),
        (pod(exited(1), STOCK, phase="Failed"), Cause.FAILED),
        (pod(exited(137), DELETED, phase="Failed"), Cause.SIGTERM),
        (pod(exited(137, startedAt=None), DELETED, phase="Failed"), Cause.WITHDRAWN),
        (pod(exited(137, reason="ContainerStatusUnknown"), phase="Failed"), Cause.VANISHED),
    ],
)
def test_endings(ended, cause):
    pilot = from_pod(ended)
    assert (pilot.state, pilot.ending.cause) == (State.ENDED, cause)


@pytest.mark.parametrize(
    ("live", "started", "stuck"),
    [
        (pod({"waiting": {"reason": "ContainerCreating"}}), False, False),
        (pod({"waiting": {"reason": "CreateContainerConfigError"}}), False, True),
        (pod({"running": {}}), True, False),
        (pod(phase="Running"), True, False),
        (pod(exited(137), phase="Running"), True, False),  # the kubelet has yet to say why
    ],
)
def test_live_pods(live, started, stuck):
    pilot = from_pod(live)
    assert (pilot.state, bool(pilot.started), pilot.stuck) == (State.STARTING, started, stuck)


@pytest.mark.parametrize(
    ("message", "detail"),
    [
        (
            "0/2 nodes are available: 2 Insufficient a.com/gpu. no new claims to deallocate, preemption: 0/2"
            " nodes are available: 2 Preemption is not helpful for scheduling.",
            "no node could take it, even if it were empty (2 Insufficient a.com/gpu)",
        ),
        (
            "0/2 nodes are available: 2 Insufficient a.com/gpu. preemption: 0/2 nodes are available: 1"
            " Preemption is not helpful for scheduling, 1 No preemption victims found for incoming pod.",
            "no node has room for it now (2 Insufficient a.com/gpu)",
        ),
        (
            "0/1 nodes are available: 1 node(s) were unschedulable.",
            "no node takes it now (1 node(s) were unschedulable)",
        ),
        ("another scheduler's words", "another scheduler's words"),
    ],
)
def test_why_a_pod_has_no_node(message, detail):
    pending = pod(conditions=[{"type": "PodScheduled", "status": "False", "message": message}])
    pending["spec"].pop("nodeName")
    assert from_pod(pending).detail == detail


@pytest.mark.parametrize(
    ("sidecar", "phase", "removed"),
    [({"running": {}}, "Running", True), (exited(0), "Running", False), (exited(0), "Failed", False)],
)
def test_a_failed_pod_is_kept_for_its_log_unless_a_sidecar_holds_its_resources(sidecar, phase, removed):
    failed = pod(exited(1), phase=phase)
    failed["status"]["containerStatuses"].append({"name": "proxy", "state": sidecar})
    scene, pilot = Scene(), from_pod(failed)
    [name] = scene.ended(1, pilot.ending.cause, holds_resources=pilot.holds_resources)
    assert scene.cycle().removed("ended") == ({name} if removed else set())
    assert name in scene.evidence.failures.by_pilot


def test_a_token_in_a_pilots_last_output_is_hidden():
    log_tail = "bad token eyJhbGciOiJIUzI1NiJ9." + "a" * 400 + ".c2ln\n"
    detail = from_pod(pod(exited(1, message=log_tail), phase="Failed")).ending.detail
    assert detail == "exit code 1 and no exit record: bad token [token]"


def test_amounts():
    texts = ("1500m", "2", "1Ki", "1.5Gi", "1k", "1e3", "1E", "x")
    assert list(map(amount, texts)) == [1.5, 2, 1024, 3 * 2**29, 1000, 1000, 10**18, 0]


def configured(**settings):
    return make_backend({"type": "kubernetes", **settings})


def node(cpus=8, memory="32Gi", gpus=None, labels=None, taints=()):
    room = {"cpu": str(cpus), "memory": memory, "ephemeral-storage": "100Gi", **(gpus or {})}
    return Node(labels or {}, room, taints)


def discovered(nodes, **settings):
    backend = configured(**settings)
    table = backend.settings
    pod_flavors, warnings = discover("site", table, backend.configured_flavors, table.flavors, nodes)
    return {pod_flavor.flavor.name: pod_flavor.flavor for pod_flavor in pod_flavors}, warnings


def test_the_largest_shape_comes_from_the_nodes_that_admit_the_pod():
    taint = {"key": "a", "value": "b", "effect": "NoSchedule"}
    nodes = [
        node("15900m", labels={"gen": "5", "kubernetes.io/arch": "arm64"}),
        node(4, "64Gi", labels={"gen": "6", "kubernetes.io/arch": "arm64"}, taints=[taint]),
        node(96, labels={"gen": "4"}),
        node(96, labels={"gen": "6"}, taints=[taint | {"value": "c"}]),
    ]
    rules = {"node_affinity": [{"key": "gen", "operator": "Gt", "values": [4]}], "tolerations": [taint]}
    flavors = {"all": {}, "capped": {"max": {"cpus": 2}}, "absent": {"node_selector": {"no": "node"}}}
    found, warnings = discovered(nodes, **rules, flavors=flavors)
    assert found["all"].max == Shape(15, 65024, 101888, 0)
    assert found["all"].attributes == {"Arch": '"aarch64"'}
    assert found["capped"].max == Shape(2, 65024, 101888, 0)
    assert found["absent"].max.cpus == 16
    assert len(warnings) == 1
    assert "absent" in warnings[0]


def test_each_kind_of_gpu_that_the_settings_leave_out_becomes_a_flavor():
    def nvidia(resource, product, memory):
        base = resource.removesuffix(".shared")
        labels = {f"{base}.product": product, f"{base}.memory": memory, "gpu.compute.major": "8"}
        labels |= {"gpu.compute.minor": "6", "cuda.runtime-version.major": "12", "cuda.runtime.minor": "4"}
        labels = {f"nvidia.com/{key}": text for key, text in labels.items()}
        return node(gpus={f"nvidia.com/{resource}": "4"}, labels=labels)

    amd = {"amd.com/gpu.product-name": "Instinct_MI210", "amd.com/gpu.vram": "64G"}
    nodes = [
        nvidia("gpu", "Tesla-T4", "15360"),
        nvidia("gpu", "A10-SHARED", "23028"),
        nvidia("gpu", "A100-MIG-INVALID", "0"),
        nvidia("mig-1g.5gb", "A100-MIG-1g.5gb", "4864"),
        node(gpus={"amd.com/gpu": "2", "nvidia.com/gpu": "0"}, labels=amd),
    ]
    found, _ = discovered(nodes, flavors={"t4": {"gpu": {"name": "Tesla T4"}}})
    assert [(name, flavor.rank, flavor.max.gpus) for name, flavor in found.items()] == [
        ("t4", 0, 4),
        ("a100-mig-1g.5gb", 1, 4),
        ("a10-shared", 2, 1),
        ("instinct-mi210", 3, 2),
    ]
    assert found["a100-mig-1g.5gb"].gpus == (GpuModel("A100-MIG-1g.5gb", None, 8.6, 4864, 12040),)
    assert found["instinct-mi210"].gpus[0].memory_mib == 65536


def test_a_quota_limits_only_the_flavors_in_its_scope_and_allows_for_other_owners():
    flavors = {"cpu": {"priority_class": "low"}, "gpu": {"gpu": "nvidia.com/gpu", "priority_class": "high"}}
    pod_flavors = {
        pod_flavor.flavor.name: pod_flavor for pod_flavor in configured(flavors=flavors).configured_flavors
    }
    ours = Pilot("p", Group("site", "gpu", Shape(2, 1024, 1024, 1)), handle=Handle(Ref("p", "u"), None))

    def limits(resource, hard, used, **spec):
        status = {"hard": {resource: hard}, "used": {resource: used}}
        found = ceilings([{"metadata": {"name": "q"}, "spec": spec, "status": status}], pod_flavors, [ours])
        return [(set(c.flavors), c.pilots, c.memory_mib, c.gpus) for c in found]

    low = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}]}
    assert limits("requests.nvidia.com/gpu", "8", "5") == [({"gpu"}, None, None, 4)]
    assert limits("limits.memory", "4Gi", "3Gi") == [(set(), None, 2048, None)]
    assert limits("pods", "0", "3", scopeSelector=low) == [({"cpu"}, 0, None, None)]
    assert limits("pods", "0", "0", scopes=["BestEffort"]) == limits("services", "0", "0") == []


def evicted(message):
    return pod(exited(0, "sigterm"), phase="Failed", reason="Evicted", message=message)


@pytest.mark.parametrize(
    ("ended", "cause", "overrun"),
    [
        (
            evicted("Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. "),
            "failed",
            "disk",
        ),
        (evicted('Container htcondor exceeded its local ephemeral storage limit "1Gi". '), "failed", "disk"),
        (evicted('Usage of EmptyDir volume "scratch" exceeds the limit "1Gi". '), "failed", "disk"),
        (evicted("The node was low on resource: ephemeral-storage. "), "preempted", ""),
        (pod(exited(137, reason="OOMKilled"), phase="Failed"), "failed", "memory"),
        (pod(exited(1, "failed", reason="OOMKilled"), phase="Failed"), "failed", "memory"),
        (pod(exited(0, "lifetime", reason="OOMKilled"), phase="Succeeded"), "lifetime", ""),
    ],
)
def test_a_pod_over_its_own_limit_was_not_preempted(ended, cause, overrun):
    ending = from_pod(ended).ending
    assert (ending.cause, ending.overrun) == (cause, overrun)
    assert ending.detail.startswith(f"out of {overrun}:") == bool(overrun)
