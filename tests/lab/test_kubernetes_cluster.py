"""The Kubernetes backend against the real scheduler, kubelet and admission, with least privilege."""

import json
import secrets
import threading
from contextlib import suppress
from dataclasses import replace

import pytest
import yaml

from lab import node
from lab.service import backend_settings
from lab.slurm import Slurm
from provisioner.backend import Cause, Changed, Group, Launch, NoCapacity, Pilot, Program, Shape, State
from provisioner.testing import make_backend, wait_for

SMALL = Shape(1, 64, 64, 0)
RECORD = json.dumps({"version": 1, "cause": "idle", "jobs_run": 2, "busy_seconds": 7})
both_workloads = pytest.mark.parametrize("workload", ["pod", "job"])


@pytest.fixture
def space(sandbox):
    return sandbox.namespace()


@pytest.fixture
def connect(space):
    backends = []

    def connect(**settings):
        backends.append(make_backend(backend_settings(space) | settings))
        return backends[-1]

    yield connect
    for backend in backends:
        backend.close()
    wait_for(
        lambda: not any(t.name.startswith("watch ") for t in threading.enumerate()), "the watches to end"
    )


def example(backend, script="", flavor="default", shape=SMALL, **changes):
    pilot = Pilot(f"p-{secrets.token_hex(4)}", Group(backend.name, flavor, shape))
    program = Program(
        node.PAUSE_IMAGE, {}, "/etc/token", "/scratch", 600, 5, 10000, files={"/run.sh": script}
    )
    return Launch(pilot, replace(program, **changes))


def start(backend, *args, **changes):
    launch = example(backend, *args, **changes)
    backend.launch(launch)
    return launch.pilot.name


def seen(backend, name, test):
    def find():
        return next((pilot for pilot in backend.observe().pilots if pilot.name == name and test(pilot)), None)

    return wait_for(find, f"pilot {name} to be as expected", 120)


def running_script(**container):
    return {"spec": {"containers": [{"name": "htcondor", "command": ["sh", "/run.sh"], **container}]}}


def priority_class(space, suffix, value, **more):
    name = f"{space.name}-{suffix}"
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    space.apply({**kind, "metadata": {"name": name}, "value": value, **more})
    return name


def other_pod(space, name, labels=None, **spec):
    container = {"name": "htcondor", "image": node.PAUSE_IMAGE, **spec.pop("container", {})}
    meta = {"name": name, "labels": labels or {}}
    space.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": {"containers": [container], **spec}}
    )


def test_real_containers_get_their_inputs_and_their_endings_are_told_apart(space, connect):
    missing = {"volumes": [{"mount_path": "/data", "config_map": "missing"}]}
    flavors = {"default": {}, "mount": missing}
    backend = connect(pod_patch=running_script(), flavors=flavors, memory_headroom="0")
    text = "$(HOSTNAME) $$ $$(A) $x 'é'\nmore"
    show = 'printf "%s|" "$A" "$(cat /etc/token)" "$(id -u)" "$NVIDIA_VISIBLE_DEVICES" "$PHYSICAL_HOSTNAME"'
    script = f"{show}; ls /var/run/secrets 2>&-; touch /scratch/x && echo '{RECORD}' >/dev/termination-log"
    good = start(backend, script, env={"A": text})
    silent, crash = start(backend, "exit 0"), start(backend, "echo oops; exit 3")
    late = start(backend, "trap exit TERM; sleep 600 & wait", deadline=5)
    image = start(backend, image="localhost/no-such-image:1")
    mount = start(backend, flavor="mount")

    ended = {name: seen(backend, name, lambda pilot: pilot.ending) for name in (good, silent, crash)}
    assert (ended[good].ending.cause, ended[good].ending.jobs_run) == (Cause.IDLE, 2)
    assert backend.report(ended[good]).log == f"{text}|no pool|10000|void|{node.NAME}|"
    wait_for(lambda: any("Scheduled" in event for event in backend.report(ended[good]).events), "its events")
    assert ended[good].node == node.NAME
    assert ended[good].created <= ended[good].placed <= ended[good].started <= ended[good].ending.at
    assert ended[silent].ending.cause is ended[crash].ending.cause is Cause.FAILED
    assert ended[crash].ending.detail == "exit code 3 and no exit record: oops"
    assert seen(backend, late, lambda pilot: pilot.ending).ending.cause is Cause.DEADLINE
    assert backend.pilot_token() == "no pool"

    for name, word in ((image, "no-such-image"), (mount, 'configmap "missing" not found')):
        stuck = seen(backend, name, lambda pilot, word=word: pilot.stuck and word in pilot.detail)
        assert (stuck.state, stuck.started) == (State.STARTING, None)

        def removed(name=name):
            try:
                return backend.remove(seen(backend, name, lambda pilot: True)) is None
            except Changed:
                return False

        wait_for(removed, "its removal")

    def gone():
        ours = [pilot for pilot in backend.observe().pilots if pilot.name in (image, mount)]
        assert all(pilot.terminating for pilot in ours)
        assert all(pilot.ending.cause is Cause.WITHDRAWN for pilot in ours if pilot.ending)
        return not ours

    wait_for(gone, "the stuck pilots to go")


def test_a_real_pod_reads_its_request_to_drain_and_has_its_grace_when_evicted(space, connect):
    backend = connect(pod_patch=running_script())
    farewell = f"echo '{RECORD.replace('idle', 'sigterm')}' >/dev/termination-log; exit"
    wait = 'echo up; until [ -s "$DRAIN" ]; do sleep 0.1; done; cat "$DRAIN"; echo; sleep 600 & wait'
    name = start(
        backend, f"bye() {{ sleep 3; {farewell}; }}; trap bye TERM; {wait}", drain_path_env="DRAIN", grace=60
    )
    pilot = seen(backend, name, lambda pilot: pilot.started and backend.report(pilot).log == "up\n")
    assert (pilot.image, pilot.drainable) == (node.PAUSE_IMAGE, True)

    namesake = replace(
        pilot, handle=pilot.handle._replace(pod=pilot.handle.pod._replace(uid="an-earlier-pod"))
    )
    backend.drain(namesake, "outdated")
    backend.evict(namesake)
    meta = space.get("Pod", name)["metadata"]
    assert not {"deletionTimestamp", "pilot-provisioner/drain"} & {*meta, *meta["annotations"]}

    backend.drain(pilot, "operator")
    wait_for(lambda: backend.report(pilot).log == "up\noperator\n", "the pod to read the reason")
    backend.evict(pilot)
    ending = seen(backend, name, lambda pilot: pilot.ending).ending
    assert (ending.cause, ending.jobs_run) == (Cause.SIGTERM, 2)


@both_workloads
def test_a_preemption_between_two_polls_is_reported(space, connect, workload):
    space.enforce("baseline")
    scarce = f"example.org/{space.name}"
    space.add_resource(scarce, 1)
    backfill = priority_class(space, "backfill", -10, preemptionPolicy="Never")
    backend = connect(
        workload=workload, priority_class=backfill, resources={scarce: 1}, pod_patch=running_script()
    )
    record = RECORD.replace("idle", "sigterm")
    name = start(
        backend,
        f"bye() {{ echo '{record}' >/dev/termination-log; exit; }}; trap bye TERM; echo up; sleep 600 & wait",
        grace=60,
    )
    running = seen(backend, name, lambda pilot: pilot.started and "up" in backend.report(pilot).log)
    with pytest.raises(Changed):
        backend.remove(running)

    other_pod(space, "owner", container={"resources": {"limits": {scarce: "1"}}})
    wait_for(lambda: len(space.pods()) == 1, "the pilot's pod to be deleted")
    ended = seen(backend, name, lambda pilot: pilot.ending and not pilot.terminating)
    assert (ended.ending.cause, ended.ending.jobs_run) == (Cause.PREEMPTED, 2)
    if workload == "job":  # which remembers it across a restart
        assert seen(connect(), name, lambda pilot: pilot.ending).ending.cause is Cause.PREEMPTED
        backend.remove(ended)
    assert backend.observe().pilots == ()

    queued = seen(backend, start(backend), lambda pilot: "Insufficient" in pilot.detail)
    assert (queued.state, queued.placed, queued.stuck) == (State.QUEUED, None, False)


@both_workloads
def test_a_resource_quota_is_a_ceiling_and_a_reason(space, connect, workload):
    hard = {"pods": "2", "requests.cpu": "1"}
    space.apply(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}}
    )
    backend = connect(workload=workload, node_selector={"no": "node"}, cpu_request_fraction=0.25)

    def limits():
        return {(c.reason, c.pilots, c.cpus) for c in backend.observe().ceilings}

    expected = {("resource_quota", 2, None), ("resource_quota", None, 4)}
    wait_for(lambda: limits() == expected, "the quota to be counted")
    launches = [example(backend), example(backend)]
    for launch in launches:
        backend.launch(launch)
    wait_for(lambda: len(space.pods()) == 2 and limits() == expected, "our own pods to be allowed for")
    with pytest.raises(NoCapacity, match="exceeded quota") as refusal:
        start(backend)
    assert refusal.value.reason == "resource_quota"
    backend.launch(launches[0])  # a repeat is no refusal, though the quota is full
    assert len(backend.observe().pilots) == 2

    if workload == "job":  # two launches may both pass the trial for the last place
        late = example(backend)
        space.apply(backend.render(late))
        podless = seen(backend, late.pilot.name, lambda pilot: "exceeded quota" in pilot.detail)
        assert (podless.state, podless.stuck) == (State.QUEUED, False)
        backend.remove(podless)
        wait_for(lambda: len(space.list("Job")) == 2, "the Job to go")


@pytest.mark.parametrize("suspended", [True, False])
def test_a_withdrawn_job_leaves_no_workload_behind(space, connect, suspended):
    """A ConfigMap stands in for Kueue's Workload, which the Job owns in the same way."""
    backend = connect(workload="job", node_selector={"no": "node"})
    launch = example(backend)
    name, job = launch.pilot.name, yaml.safe_load(backend.render(launch))
    job["spec"]["suspend"] = suspended
    space.apply(job)
    owner = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "name": name,
        "uid": space.get("Job", name)["metadata"]["uid"],
    }
    space.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "ownerReferences": [owner]}}
    )

    def removed():
        with suppress(Changed):
            backend.remove(seen(backend, name, lambda pilot: suspended or pilot.handle.pod))
            return True

    wait_for(removed, "its removal")
    wait_for(lambda: name not in str(space.list("ConfigMap")), "the Workload to go", 30)


def test_check_names_each_fault_with_its_remedy(sandbox, space, connect):
    def problems(launch=None, **settings):
        backend = connect(**settings)
        found = [each for each in backend.check([example(backend, **(launch or {}))]) if each.problem]
        assert all(each.remedy for each in found)
        return "\n".join(f"{'warning' if f.warning else 'error'} {f.subject}: {f.problem}" for f in found)

    wrong = sandbox.folder / "wrong"
    wrong.write_text(node.kubeconfig("wrong", space.name))
    eager = priority_class(space, "eager", 100)
    assert problems() == ""
    assert "there is no such file" in problems(kubeconfig=str(sandbox.folder / "none"))
    assert problems(kubeconfig=str(wrong)).startswith("error credentials: ")
    assert problems(namespace="nowhere").startswith("error namespace nowhere: it does not exist")
    assert "no PriorityClass with name nope" in problems(priority_class="nope")
    assert problems(priority_class=eager).startswith(f"warning priority class {eager}")
    assert "no token under the key 'other'" in problems(token_secret_key="other")
    assert "violates PodSecurity" in problems({"containers": True}, workload="job")
    assert 'unknown field "spec.hostNetwrk"' in problems(pod_patch={"spec": {"hostNetwrk": True}})
    space.delete("Secret", "pilot-token")
    assert problems() == "error Secret pilot-token: it does not exist"
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "get", "list", "watch"]}]
    space.patch("Role", "pilot-provisioner", {"rules": rules})
    found = wait_for(lambda: "delete" in (text := problems(discover=True)) and text, "the right to go")
    assert "error rights on pods: this account may not delete pods" in found
    assert "warning rights on nodes" in found
    assert space.pods() == []

    # Bare pods need no more than those rights.
    backend = connect(discover=True, node_selector={"no": "node"})
    name = start(backend)
    observation = backend.observe()
    assert [pilot.name for pilot in observation.pilots] == [name]
    assert [flavor.name for flavor in observation.flavors] == ["default"]
    assert "may not list nodes" in observation.warnings[0]


def test_gpu_flavors_are_discovered_and_pods_land_on_the_models_that_they_may_use(space, connect):
    def gpu_node(product, memory, major):
        labels = {"gpu.product": product, "gpu.memory": memory, "gpu.compute.major": major}
        labels = {f"nvidia.com/{key}": value for key, value in labels.items()} | {"site": space.name}
        return space.add_node(product.lower(), labels, capacity={"nvidia.com/gpu": "4"})

    big, small = gpu_node("NVIDIA-A100", "81920", "8"), gpu_node("Tesla-T4", "15360", "7")
    space.allow_nodes()
    common = {"discover": True, "tolerations": [space.toleration], "node_selector": {"site": space.name}}
    found = {flavor.name: flavor for flavor in connect(**common).observe().flavors}
    assert list(found) == ["default", "tesla-t4", "nvidia-a100"]
    assert found["nvidia-a100"].max == Shape(64, 256 * 1024 - 512, 2**20 - 512, 4)
    assert found["nvidia-a100"].gpus[0].capability == 8.0

    backend = connect(**common, flavors={"any": {"gpu": "nvidia.com/gpu"}})
    assert [len(flavor.gpus) for flavor in backend.observe().flavors] == [2]

    def lands(models=(), until=lambda pilot: pilot.node, **nodes):
        launch = example(backend, flavor="any", shape=SMALL._replace(gpus=1))
        backend.launch(replace(launch, pilot=replace(launch.pilot, gpu_models=models), **nodes))
        return seen(backend, launch.pilot.name, until).node

    assert lands() == small
    assert lands(("NVIDIA-A100",)) == big
    assert lands(suspect_nodes=(small,)) == big
    assert lands(("Tesla-T4",), suspect_nodes=(small,)) == small
    assert lands(avoid_nodes=(small, big), until=lambda pilot: pilot.node or pilot.detail) == ""


def test_a_lease_has_one_holder_and_passes_on_release_or_silence(space, connect):
    backend = connect()
    backend.observe()
    first, second = backend.lease("first", 3600), backend.lease("second", 4)
    assert (first.hold(), second.hold(), first.hold()) == (True, False, True)
    long_ago = {"spec": {"renewTime": "2001-01-01T00:00:00.000000Z"}}  # as a wrong clock would write
    space.patch("Lease", first.name, long_ago)
    assert not second.hold()
    second.release()
    assert not second.hold()
    space.delete("Lease", first.name)
    assert (second.hold(), first.hold()) == (False, True)
    first.release()
    assert (second.hold(), first.hold()) == (True, False)
    wait_for(first.hold, "the silent holder's lease to expire")
    assert not second.hold()


def test_legacy_pods_are_counted_and_never_removed(space, connect):
    space.enforce("baseline")
    labels = {"prp-htcondor-portal": "wn", "k8s-app": "osg-wn"}
    sizes = {"PodCPUs": "2", "PodMemory": "4096", "PodDisk": "8000000", "PodGPUs": "0"}
    other_pod(space, "old", labels | sizes, schedulerName="none")
    other_pod(space, "done", labels | sizes, schedulerName="none")
    other_pod(space, "foreign", labels | sizes | {"k8s-app": "other"}, schedulerName="none")
    space.patch("Pod", "done/status", {"status": {"phase": "Succeeded"}})
    backend = connect(inherit={"app_name": "osg-wn"}, labels=labels, node_selector={"no": "node"})
    ours = start(backend)
    pilots = backend.observe().pilots
    assert [(pilot.name, pilot.inherited) for pilot in pilots] == [(ours, False), ("old", True)]
    assert pilots[1].group == Group("site", "default", Shape(2, 4096, 7812, 0))
    with pytest.raises(Changed):
        backend.remove(pilots[1])
    assert len(space.pods()) == 4


@pytest.mark.parametrize("system", ["interlink", "hpk"])
def test_virtual_kubelet_pods_are_bound_and_slurm_accepts_their_flags(sandbox, space, connect, system):
    settings = {"tolerations": [space.toleration], "cpu_request_fraction": 1, "start_timeout": "1s"}
    flags = {"flags": ["--account=physics"]}
    flavor = {"slurm_flags": ["--partition=gpu"]}
    capacity = {"ephemeral-storage": "0"}
    if system == "interlink":
        labels = {"virtual-node.interlink/type": "virtual-kubelet", "kubernetes.io/os": "virtual-kubelet"}
        taint = {"key": "virtual-node.interlink/no-schedule", "value": "true"}
        flavor["gpu"], capacity["nvidia.com/gpu"] = "nvidia.com/gpu", "8"
        shape, annotation = Shape(4, 8192, 4096, 1), "slurm-job.vk.io/flags"
    else:
        labels, taint = (
            {"kubernetes.io/role": "agent"},
            {"key": "virtual-kubelet.io/provider", "value": "hpk"},
        )
        flags["node"] = f"{space.name}-site"
        shape, annotation = Shape(4, 8192, 4096, 0), "slurm.hpk.io/flags"
    site = space.add_node("site", labels, [taint | {"effect": "NoSchedule"}], capacity)
    backend = connect(**settings, **{system: flags}, flavors={"default": flavor})
    name = start(backend, shape=shape, deadline=2 * 86400, files={})
    waiting = seen(backend, name, lambda pilot: site in pilot.detail)
    assert (waiting.state, waiting.placed, waiting.stuck) == (State.QUEUED, None, False)

    pod = space.get("Pod", name)
    assert pod["spec"]["nodeName"] == site
    sent = pod["metadata"]["annotations"][annotation].split(" ")
    assert sent == [
        "--account=physics",
        "--partition=gpu",
        "--no-requeue",
        "--time=2881",
        *["--gres=gpu:1"] * shape.gpus,
    ]
    Slurm(sandbox.folder / "slurm").start().run("sbatch", "--test-only", *sent, "--wrap=true")
