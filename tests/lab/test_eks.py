"""EKS: moto for AWS, and the real API server behind a webhook that verifies each token."""

import json
import time
from contextlib import contextmanager

import pytest
from pilot_launcher import job
from queues import wait_for_history, wait_for_readings
from test_kubernetes_contract import KubernetesSite

from lab import node, registry
from lab.aws import ROLE, EksCluster
from lab.aws_fixtures import aws, aws_server  # noqa: F401
from lab.aws_webhook import PREFIX, Authenticator
from lab.cluster import ACCOUNT
from lab.host import CHECKOUT, wait_for
from provisioner.testing import BackendContract, make_backend, silent_server

GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NO_SCHEDULE"}
GPU_JOB = "executable = /bin/true\nrequest_gpus = 1\nrequest_memory = 256\nrequest_disk = 1024\n"


@pytest.fixture
def eks(sandbox, aws):  # noqa: F811
    return EksCluster(aws, node.API_SERVER, node.CA_FILE)


@pytest.fixture
def authenticator(eks, namespace):
    namespace.apply((CHECKOUT / "deploy/eks-access.yaml").read_text())
    with Authenticator(eks).serving({"username": "role", "groups": ["pilot-provisioner"]}) as serving:
        yield serving


@contextmanager
def node_labels(namespace, labels):
    """The real node poses as one of a node group."""
    namespace.patch("Node", node.NAME, {"metadata": {"labels": labels}})
    try:
        yield
    finally:
        namespace.patch("Node", node.NAME, {"metadata": {"labels": dict.fromkeys(labels)}})


class EksSite(KubernetesSite):
    def __init__(self, namespace, eks):
        super().__init__(namespace, "pod")
        self.eks = eks

    def settings(self):
        return self.eks.settings(self.namespace.name) | {"pod_patch": super().settings()["pod_patch"]}

    @contextmanager
    def hanging(self):
        with silent_server() as port, pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            yield {"endpoint": f"https://127.0.0.1:{port}"}


class TestContract(BackendContract):
    @pytest.fixture
    def site(self, sandbox, eks):
        namespace = sandbox.namespace(security="baseline")  # for separate users
        eks.add_group("t4", "g4dn.xlarge", taints=[GPU_TAINT])
        with Authenticator(eks).serving({"username": f"system:serviceaccount:{namespace.name}:{ACCOUNT}"}):
            yield EksSite(namespace, eks)


def test_jobs_run_on_a_gpu_node_that_comes_late_and_the_token_is_renewed(
    eks, authenticator, pool, namespace, service, pilot_image
):
    patience = 30
    eks.add_group("t4", "g4dn.xlarge", most=2, taints=[GPU_TAINT])
    eks.aws.allowed.add("sts:AssumeRole")
    authenticator.max_age = 8
    backend = eks.settings(namespace.name) | {"kubeconfig": None, "role_arn": ROLE}
    pilot = {"connect_timeout": f"{patience}s", "htcondor_config": {"GPU_DISCOVERY_EXTRA": "-simulate:0,1"}}
    service.configure({"pilot": pilot, "backends": {"lab": backend | {"start_timeout": f"{patience}s"}}})
    pool.submit(GPU_JOB + "queue 3")
    pool.submit(GPU_JOB + "gpus_minimum_memory = 16000\nqueue")  # EC2 says that a T4 has 16384
    pool.submit(GPU_JOB + "request_memory = 15000\nqueue")  # and that the node has
    service.start()

    wait_for(lambda: len(namespace.pods()) == 2, "a pilot for each node that the group may have")
    names = {pod["metadata"]["name"] for pod in namespace.pods()}
    since = time.time()
    wait_for(lambda: service.status()["time"] > since + patience + 2, "every time limit to pass")
    wait_for(lambda: "expired" in authenticator.refused.values(), "a token to expire")
    wait_for(lambda: len(authenticator.accepted) > 1, "another to be accepted")
    status = wait_for_readings(service)
    [group] = status["groups"]
    assert (group["flavor"], group["reason"], group["pilots"]["queued"]) == ("t4", "node_group_max", 2)
    assert sorted(row["reason"] for row in status["unserved"]) == ["no_match", "too_large"]
    assert (status["ended"], status["removals"]) == ([], [])
    assert set(authenticator.accepted.values()) == {ROLE}

    namespace.add_resource("nvidia.com/gpu")
    with node_labels(namespace, {"eks.amazonaws.com/nodegroup": "t4"}):
        wait_for(lambda: len(pool.history()) == 3, "the jobs to complete")
    assert {ad["ExitCode"] for ad in pool.history()} == {0}
    assert {pod["metadata"]["name"] for pod in namespace.pods()} == names
    assert "k8s-aws-v1" not in service.log() + json.dumps(service.status())


def test_a_job_runs_in_its_image_as_its_owner_and_its_pilot_drains(
    eks, authenticator, sandbox, pool, namespace, service
):
    eks.add_group("cpu", "m5.xlarge")
    homes, image = namespace.add_homes(), registry.image("musl")
    (passwd := sandbox.folder / "passwd").write_text("alice:x:2001:2001::/home/alice:/bin/sh\n")
    volume = {"mount_path": "/home/{user}", "pvc": "homes", "sub_path": "{user}"}
    flavor = {"as_user": True, "volumes": [volume]}
    backend = eks.settings(namespace.name) | registry.trust(namespace) | {"kubeconfig": None}
    users = {"schedds": "ap1@lab", "domain": "lab", "passwd_file": str(passwd)}
    service.configure({"users": users, "pilot": {"job_images": [registry.PATTERN]}})
    service.configure({"backends": {"lab": backend | {"flavors": {"cpu": flavor}}}})
    script = "cd /home/alice; echo `hello` `id -u` >out; until [ -e go ]; do sleep 0.2; done"
    pool.submit(job(script, container_image=f"docker://{image}"), user="alice")

    def retires():
        # The kubelet can miss a change of a new pod. Another change saves a minute's wait for its next sync.
        [pod] = namespace.pods()
        namespace.patch(
            "Pod", pod["metadata"]["name"], {"metadata": {"annotations": {"at": str(time.time())}}}
        )
        return pool.slots("PartitionableSlot && GLIDEIN_ToRetire <= time()")

    with node_labels(namespace, {"eks.amazonaws.com/nodegroup": "cpu"}):
        service.start()
        wait_for((homes / "alice/out").exists, "the job to run")
        assert "1 pilot(s): asked to drain" in service.command("drain", "--all").stdout
        wait_for(retires, "the pilot to retire")
        (homes / "alice/go").touch()
        wait_for(lambda: "cause=drained" in service.log(), "the pilot to end")
    assert [ad["NumJobStarts"] for ad in wait_for_history(pool, 1)] == [1]
    assert (homes / "alice/out").read_text() == "hello from musl 2001\n"


def test_check_through_cognito_flags_what_would_keep_nodes_away(
    eks, authenticator, namespace, service, sandbox
):
    safe = eks.add_template(MetadataOptions={"HttpTokens": "required", "HttpPutResponseHopLimit": 1})
    eks.add_group("good", "g5.xlarge", launchTemplate=safe, labels={"k8s.amazonaws.com/accelerator": "a10g"})
    eks.add_group("bad", "g4dn.xlarge", tags={}, labels={"k8s.amazonaws.com/accelerator": "t4"})
    low = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": -11}
    namespace.apply(low | {"metadata": {"name": namespace.name}})
    client = eks.add_cognito_user("provisioner", "Pass-w0rd!")
    authenticator.client_id = client["ClientId"]
    (password := sandbox.folder / "password").write_text("Pass-w0rd!\n")
    cognito = {"client_id": client["ClientId"], "username": "provisioner", "password_file": str(password)}
    backend = eks.settings(namespace.name) | {"cognito": cognito}
    flavors = {"bad": {"priority_class": namespace.name}}
    service.configure({"backends": {"lab": backend | {"kubeconfig": None, "flavors": flavors}}})

    result = service.command("check", "--json")
    findings = json.loads(result.stdout)["checks"]
    ours = [each for each in findings if each["problem"] and each["subject"].startswith("backend lab: ")]
    assert {each["subject"].removeprefix("backend lab: "): each["result"] for each in ours} == {
        "node role of node group bad": "warning",
        "scaling flavor bad from zero": "failed",
        f"priority class {namespace.name} of flavor bad": "warning",
    }
    assert result.returncode == 1
    assert set(authenticator.accepted.values()) == {"provisioner"}
    assert "Pass-w0rd!" not in result.stdout + result.stderr

    other = EksCluster(eks.aws, node.API_SERVER, node.CA_FILE)
    [finding] = make_backend(other.settings(namespace.name)).check([])
    assert "401" in finding.problem
    assert "access entry" in finding.remedy
    # The API server also asks about the bad tokens of tests that run beside this one.
    refused = {why for token, why in authenticator.refused.copy().items() if token.startswith(PREFIX)}
    assert refused == {"wrong signature, or another cluster's"}


def test_the_pre_pull_pod_runs_on_a_gpu_node(sandbox, pilot_image):
    namespace = sandbox.namespace()
    manifest = (CHECKOUT / "deploy/pre-pull.yaml").read_text()
    with node_labels(namespace, {"k8s.amazonaws.com/accelerator": "t4"}):
        namespace.apply(manifest.replace("registry.example.org/pilot:1", pilot_image))
        [pod] = wait_for(lambda: namespace.pods(phase="Running"), "the pre-pull pod")
    assert pod["spec"]["nodeName"] == node.NAME
    assert "running" in pod["status"]["containerStatuses"][0]["state"]
