"""What the EKS backend makes of AWS. moto stands in for it, on loopback."""

import base64
import json
import re
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import requests
import yaml
from moto.core.utils import utcnow

from lab.aws import DISK_TAG, KEY, POLICY, ROLE, EksCluster
from lab.aws_fixtures import aws, aws_server  # noqa: F401
from lab.aws_webhook import Authenticator, Refused, signature
from lab.host import CHECKOUT
from provisioner.backend import BackendError, GpuModel, Rejected, Shape
from provisioner.config.loading import SettingsError, load, validate
from provisioner.service.launches import example_launch
from provisioner.testing import make_backend, silent_server, wait_for
from provisioner_eks import EksBackend, cached
from provisioner_eks.instances import InstanceType
from provisioner_eks.settings import Cni, NodeReserve

GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NO_SCHEDULE"}
G4DN = InstanceType("g4dn.xlarge", "amd64", 4, 16384, 3, 10, gpus=1)
NOBODY = "https://127.0.0.1:1"


@pytest.fixture(scope="module")
def ca_file(tmp_path_factory):
    bundle, end = Path(requests.utils.DEFAULT_CA_BUNDLE_PATH).read_text(), ssl.PEM_FOOTER
    path = tmp_path_factory.mktemp("eks") / "ca.crt"
    path.write_text(bundle[bundle.index(ssl.PEM_HEADER) : bundle.index(end)] + end)
    return path


@pytest.fixture
def eks(aws, ca_file):  # noqa: F811
    return EksCluster(aws, NOBODY, ca_file)


@pytest.fixture
def clock(monkeypatch):
    """The caches' own, which a test moves on."""

    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(cached, "time", clock := Clock())
    return clock


def backend_of(eks, **settings):
    return make_backend(eks.settings() | settings)


def flavors_of(capacity):
    return {pod_flavor.flavor.name: pod_flavor.flavor for pod_flavor in capacity.pod_flavors}


def settings_with(table):
    document = {"pool": {"collectors": ["127.0.0.1"]}, "pilot": {"image": "i"}, "backends": {"site": table}}
    return validate(document, Path("settings.toml"))


def pod_of(backend, name, settings=None):
    flavor = flavors_of(backend.capacity(()))[name]
    settings = settings or settings_with({"type": "kubernetes"})
    return yaml.safe_load(backend.render(example_launch(flavor, settings, flavor.max)))


def token_of(backend, refused=None):
    return backend.api.credentials.access(refused).authorization.removeprefix("Bearer ")


def key_id(token):
    url = base64.urlsafe_b64decode(token.removeprefix("k8s-aws-v1.") + "==").decode()
    return re.search(r"X-Amz-Credential=(\w+)", url)[1]


def test_a_node_has_less_than_its_nominal_size():
    room = G4DN.room(20, NodeReserve(cpus=0, memory="0", disk="0"), Cni())
    assert (room.millicores, room.memory_mib, room.disk_mib) == (3920, 14481, 17 * 1024)


@pytest.mark.parametrize(
    ("cni", "addresses"),
    [
        ({}, 20),
        ({"warm_ip_target": 1, "minimum_ip_target": 2}, 4),
        ({"enable_prefix_delegation": True}, 33),
        ({"enable_prefix_delegation": True, "warm_ip_target": 1, "minimum_ip_target": 2}, 17),
    ],
)
def test_the_addresses_that_a_node_takes(cni, addresses):
    assert G4DN.addresses(Cni(**cni)) == addresses


def test_each_gpu_node_group_becomes_a_flavor_and_the_policy_is_just_enough(eks):
    disk = [{"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": 200}}]
    eks.add_group("system", "m5.large")
    eks.add_group("t4", "g4dn.xlarge", taints=[GPU_TAINT], warm=["Warmed:Stopped", "Warmed:Pending"])
    eks.add_group(
        "a100", launchTemplate=eks.add_template(InstanceType="p4d.24xlarge", BlockDeviceMappings=disk)
    )
    eks.add_group("mixed", "g5.2xlarge", "g4dn.xlarge", capacityType="SPOT")
    eks.add_group("arm", "g5g.xlarge")
    backend = backend_of(eks)
    capacity = backend.capacity(())
    flavors = flavors_of(capacity)
    assert (flavors.keys(), capacity.warnings) == ({"t4", "a100", "mixed", "arm"}, [])
    assert flavors["t4"].max == flavors["mixed"].max == Shape(3, 14481 - 256 - 512, 17408 - 4096 - 512, 1)
    assert flavors["t4"].gpus == flavors["mixed"].gpus == (GpuModel(capability=7.5, memory_mib=15360),)
    assert flavors["t4"].note == "node group t4: g4dn.xlarge (1 T4), on-demand, 0 of at most 4 nodes, 1 warm"
    assert (flavors["a100"].max.gpus, flavors["a100"].max.disk_mib) == (8, 179 * 1024 - 4096 - 512)
    assert flavors["a100"].gpus == (GpuModel(capability=8.0, memory_mib=40960),)
    assert flavors["arm"].attributes == {"Arch": '"aarch64"'}

    pod = pod_of(backend, "t4")
    assert pod["spec"]["nodeSelector"] == {"eks.amazonaws.com/nodegroup": "t4"}
    assert pod["spec"]["tolerations"] == [
        {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    ]
    assert "affinity" not in pod["spec"]  # a rule on a GPU's labels would not wake an empty group
    assert pod["spec"]["containers"][0]["resources"]["requests"]["memory"] == f"{14481 - 256}Mi"
    assert pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"

    actions = [action for _, action in eks.aws.calls]
    assert actions.count("eks:ListNodegroups") == 3  # pages, and no second reading
    assert set(actions) == {
        action for s in json.loads(POLICY.read_text())["Statement"] for action in s["Action"]
    }
    assert all(":Describe" in action or ":List" in action for action in actions)


def test_the_preferred_capacity_comes_first_then_warm_then_small(eks):
    eks.add_group("large", "g4dn.2xlarge")
    eks.add_group("small", "g4dn.xlarge", warm=["Warmed:Pending"])
    eks.add_group("spot", "g4dn.4xlarge", capacityType="SPOT")
    eks.add_group("warm", "g4dn.8xlarge", warm=["Warmed:Stopped"])
    for prefer, order in {"Spot": "spot warm small large", "on-demand": "warm small large spot"}.items():
        flavors = flavors_of(backend_of(eks, prefer=prefer).capacity(()))
        assert sorted(flavors, key=lambda name: flavors[name].rank) == order.split()


def test_tables_narrow_a_group_and_a_group_that_cannot_be_used_costs_only_itself(eks):
    theirs = [{"key": "team", "value": "vision", "effect": "NO_EXECUTE"}]
    for name, fields in {"reserved": {"taints": theirs}, "ours": {"taints": theirs}, "going": {}}.items():
        eks.add_group(name, "g4dn.xlarge", **fields)
    eks.add_group("cpu", "m5.xlarge")
    eks.record.nodegroups["going"].status = "DELETING"
    eks.record.nodegroups["cpu"].health = {"issues": [{"code": "InstanceLimitExceeded", "message": "quota"}]}
    tables = {
        "ours": {"max": {"cpus": 64, "memory": "8Gi"}, "cpu_request_fraction": 0.9},
        "batch": {"node_group": "cpu"},
        "huge": {"node_group": "cpu", "shapes": [{"cpus": 4}]},
        "lost": {"node_group": "nowhere"},
        "arm": {"node_group": "cpu", "node_selector": {"kubernetes.io/arch": "arm64"}},
        "typo": {},
    }
    backend = backend_of(eks, flavors=tables)
    capacity = backend.capacity(())
    flavors = flavors_of(capacity)
    assert flavors.keys() == {"ours", "batch", "typo"}
    assert (flavors["ours"].max, flavors["batch"].max.gpus) == (Shape(4, 8192, 12800, 1), 0)
    assert pod_of(backend, "ours")["spec"]["tolerations"][0]["effect"] == "NoExecute"
    expected = [
        "huge.*no node holds",
        "lost.*no managed node group",
        "arm.*arch=amd64",
        "reserved.*taint team",
    ]
    expected += ["going.*DELETING", "typo.*any node", "cpu reports InstanceLimitExceeded"]
    assert [sum(bool(re.search(each, text)) for text in capacity.warnings) for each in expected] == [1] * 7
    lost = replace(flavors["batch"], name="lost")
    with pytest.raises(Rejected):
        backend.launch(example_launch(lost, settings_with({"type": "kubernetes"})))


def test_ceilings_are_the_groups_maximum_and_the_subnets_addresses(eks):
    small = [eks.add_subnet("10.0.16.0/26")]  # 59 free: two nodes of 20 addresses
    eks.add_group("wide", "g4dn.12xlarge", most=3)
    eks.add_group("one", "g4dn.xlarge", most=10, size=1, subnets=small)
    eks.add_group("two", "g4dn.xlarge", most=2, subnets=small)

    def limits(**settings):
        found = backend_of(eks, **settings).capacity(()).ceilings
        return {(each.reason, *sorted(each.flavors)): each.gpus for each in found}

    sizes = {("node_group_max", "wide"): 12, ("node_group_max", "one"): 10, ("node_group_max", "two"): 2}
    assert limits() == sizes | {("subnet_addresses", "one"): 3, ("subnet_addresses", "one", "two"): 3}
    assert limits(cni={"warm_ip_target": 1, "minimum_ip_target": 2}) == sizes
    eks.record.kubernetes_network_config = {"ipFamily": "ipv6"}
    assert limits() == sizes


def test_a_karpenter_flavor_needs_no_node_group(eks):
    tables = {"l4": {"instance_types": ["g6.xlarge", "G6.2xlarge"]}, "odd": {"instance_types": ["g6.tiny"]}}
    backend = backend_of(eks, node_groups=[], prefer="spot", flavors=tables)
    capacity = backend.capacity(())
    [flavor] = flavors_of(capacity).values()
    assert (flavor.max.cpus, flavor.gpus[0].capability, capacity.ceilings) == (7, 8.9, [])
    assert "no instance type g6.tiny" in capacity.warnings[0]
    required, preferred = (
        pod_of(backend, "l4")["spec"]["affinity"]["nodeAffinity"][
            f"{kind}DuringSchedulingIgnoredDuringExecution"
        ]
        for kind in ("required", "preferred")
    )
    assert required["nodeSelectorTerms"][0]["matchExpressions"][0]["values"] == ["g6.xlarge", "g6.2xlarge"]
    assert preferred[0]["preference"]["matchExpressions"][0]["values"] == ["spot"]
    assert {action for _, action in eks.aws.calls} == {"ec2:DescribeInstanceTypes"}


def test_a_bad_node_neither_stops_karpenter_nor_hides_the_preferred_capacity(eks):
    eks.add_group("t4", "g4dn.xlarge")
    backend = backend_of(eks, prefer="spot", flavors={"l4": {"instance_types": ["g6.xlarge"]}})

    def affinity(name):
        flavor = flavors_of(backend.capacity(()))[name]
        launch = example_launch(flavor, settings_with({"type": "kubernetes"}))
        found = backend.template(replace(launch, avoid_nodes=("bad",)))["spec"]["affinity"]["nodeAffinity"]
        return [
            found.get(f"{kind}DuringSchedulingIgnoredDuringExecution") for kind in ("required", "preferred")
        ]

    assert "'bad'" in str(affinity("t4")[0])
    required, preferred = affinity("l4")
    # Karpenter ignores a pod that requires a field, and reads the labels of the heaviest preference.
    assert "matchFields" not in str(required)
    heaviest, second, _ = sorted(preferred, key=lambda term: -term["weight"])
    assert heaviest["weight"] > second["weight"]
    assert heaviest["preference"]["matchExpressions"][0]["values"] == ["spot"]
    assert second["preference"] == {
        "matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}]
    }


def test_check_names_the_tags_and_the_metadata_options(eks):
    label = "k8s.io/cluster-autoscaler/node-template/label/nvidia.com/gpu.product"
    for name, hops, tags in (("good", 1, {DISK_TAG: "17Gi", label: "Tesla-T4"}), ("bad", 2, {})):
        template = eks.add_template(
            MetadataOptions={"HttpTokens": "required", "HttpPutResponseHopLimit": hops}
        )
        eks.add_group(name, "g4dn.xlarge", launchTemplate=template, tags=tags)
    backend = backend_of(eks, node_selector={"nvidia.com/gpu.product": "Tesla-T4"})
    found = {finding.subject: finding for finding in backend.check([])}
    assert not found["node role of node group good"].problem
    assert not found["scaling flavor good from zero"].problem
    assert "hop limit 2" in found["node role of node group bad"].problem
    assert found["scaling flavor bad from zero"].remedy.endswith(f"{DISK_TAG}=17Gi, {label}=Tesla-T4")
    assert "may be private" in found[f"API server {NOBODY}"].remedy


def test_karpenters_nodes_have_the_memory_that_it_publishes(eks):
    """The figures are from the instance types' page of Karpenter's manual."""
    published = {"g5.4xlarge": 57691, "g5g.xlarge": 6525, "p4d.24xlarge": 1082712}
    tables = {name: {"instance_types": [name]} for name in published}
    tables |= {
        "part": {"instance_types": ["g6f.large"]},
        "some": {"instance_types": ["g6f.4xlarge", "g6.xlarge"]},
    }
    capacity = backend_of(
        eks, node_groups=[], flavors=tables, node_reserve={"memory": "0"}, memory_headroom="0"
    ).capacity(())
    flavors = flavors_of(capacity)
    assert {name: flavors[name].max.memory_mib for name in published} == published
    assert ("part" in flavors, flavors["some"].max.cpus) == (False, 3)
    assert "g6f.large has only a part of a GPU" in capacity.warnings[0]


def test_a_managed_groups_node_reserves_memory_for_more_pods_than_it_allows(eks):
    eks.add_group("a10g", "g5.4xlarge")  # 110 pods, and 234 addresses
    capacity = backend_of(eks, node_reserve={"memory": "0"}, memory_headroom="0").capacity(())
    assert flavors_of(capacity)["a10g"].max.memory_mib == int(65536 * 0.925) - (255 + 11 * 234) - 100


def test_check_predicts_an_empty_groups_node_as_cluster_autoscaler_does(eks):
    tag = "k8s.io/cluster-autoscaler/node-template/"
    disk, team, gpu = {DISK_TAG: "17Gi"}, {f"{tag}label/team": "a"}, f"{tag}resources/nvidia.com/gpu"
    zone, kind = "topology.kubernetes.io/zone", "node.kubernetes.io/instance-type"
    t4, two = ["g4dn.xlarge"], ["g4dn.xlarge", "g4dn.2xlarge"]
    cases = {  # its types, its tags, its selector; the verdict, and a part of the remedy
        "own-disk": (t4, {"tags": {}, "own_tags": disk}, {}, "ok", ""),
        "first-type": (two, {}, {kind: two[0]}, "ok", ""),
        "tagged-part": (["g6f.large"], {"tags": disk | {gpu: "1"}}, {}, "ok", ""),
        "own-label": (
            t4,
            {"own_tags": team},
            {"team": "a"},
            "error",
            f"Scaling group with {tag}label/team=a",
        ),
        "bytes": (t4, {"tags": {DISK_TAG: "17"}}, {}, "error", f"{DISK_TAG}=17Gi"),
        "typo": (t4, {"tags": {DISK_TAG: "17GB"}}, {}, "error", f"{DISK_TAG}=17Gi"),
        "small": (t4, {"own_tags": {DISK_TAG: "5Gi"}}, {}, "warning", f"the node group with {DISK_TAG}=17Gi"),
        "second-type": (two, {}, {kind: two[1]}, "error", f"expects {kind}={two[0]}"),
        "other-zone": (t4, {}, {zone: "us-east-1z"}, "error", f"expects {zone}=us-east-1"),
        "part": (["g6f.large"], {}, {}, "error", f"{gpu}=1"),
        "taint": (
            t4,
            {"tags": disk | {f"{tag}taint/x": "y:NoSchedule"}},
            {},
            "error",
            "tolerate the taint x",
        ),
    }
    for name, (types, tags, *_) in cases.items():
        eks.add_group(name, *types, **tags)
    flavors = {name: {"node_selector": case[2]} for name, case in cases.items()}

    def verdicts(**settings):
        backend = backend_of(eks, **settings)
        found = {finding.subject: finding for finding in backend.check([])}
        return {name: found[f"scaling flavor {name} from zero"] for name in settings["flavors"]}

    for name, finding in verdicts(flavors=flavors).items():
        verdict = "ok" if not finding.problem else "warning" if finding.warning else "error"
        assert (name, verdict, cases[name][4] in finding.remedy) == (name, cases[name][3], True)
    eks.aws.allowed.remove("autoscaling:DescribeAutoScalingGroups")
    unread = verdicts(flavors={"typo": {}}, node_groups=["typo"])["typo"]
    assert (unread.warning, "not checked" in unread.problem) == (True, True)


def test_an_outage_keeps_the_last_reading_for_a_while(eks, clock):
    eks.add_group("t4", "g4dn.xlarge")
    eks.aws.allowed -= {"ec2:DescribeSubnets", "autoscaling:DescribeAutoScalingGroups"}
    backend = backend_of(eks)
    assert [text.split(",")[0] for text in backend.capacity(()).warnings] == [
        "warm pools and Auto Scaling tags are not seen",
        "free addresses are not watched",
    ]
    eks.aws.allowed.clear()
    clock.now += 61
    wait_for(lambda: "as they were last read" in backend.capacity(()).warnings[-1], "the warning")
    assert list(flavors_of(backend.capacity(()))) == ["t4"]
    clock.now += 900
    with pytest.raises(BackendError, match="eks:ListNodegroups failed: AccessDenied"):
        backend.capacity(())
    eks.aws.reset()
    clock.now += 16
    assert backend.capacity(()).warnings == []


def test_a_silent_aws_is_given_up_on(eks, monkeypatch):
    with silent_server() as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        with pytest.raises(BackendError, match="in time"):
            backend_of(eks, timeout="200ms").capacity(())


def test_the_authenticators_signer_gives_a_known_signature():
    query = {"Action": "GetCallerIdentity", "Version": "2011-06-15", "X-Amz-Algorithm": "AWS4-HMAC-SHA256"}
    query |= {"X-Amz-Credential": "testing/20240101/us-east-1/sts/aws4_request", "X-Amz-Expires": "60"}
    query |= {"X-Amz-Date": "20240101T000000Z", "X-Amz-SignedHeaders": "host;x-k8s-aws-id"}
    assert signature("sts.us-east-1.amazonaws.com", query, "demo", "testing") == (
        "9a5a4c12120b1749508e662f874fa5dc2083798c57e9f49700936b13f56839ca"
    )


def test_the_iam_token_is_for_one_cluster_and_is_renewed_before_it_expires(eks, ca_file, clock):
    backend = backend_of(eks)
    first, signed = backend.api.credentials.access(), int(time.time())
    assert (first.server, Authenticator(eks).identify(token_of(backend))) == (NOBODY, KEY)
    with pytest.raises(Refused, match="another cluster"):
        Authenticator(EksCluster(eks.aws, NOBODY, ca_file)).identify(token_of(backend))
    wait_for(lambda: time.time() > signed + 1, "a new second, and so a new signature")
    assert backend.api.credentials.access() == first
    clock.now += 600
    second = backend.api.credentials.access()
    assert second.authorization != first.authorization
    assert second.tls is first.tls


def test_a_role_signs_everything_once_it_is_assumed(eks):
    with pytest.raises(BackendError, match="sts:AssumeRole failed"):
        token_of(backend_of(eks, role_arn=ROLE))
    eks.aws.reset()
    eks.aws.allowed.add("sts:AssumeRole")
    assert Authenticator(eks).identify(token_of(backend_of(eks, role_arn=ROLE))) == ROLE
    assert [action for key, action in eks.aws.calls if key == KEY] == ["sts:AssumeRole"]


def test_a_role_is_assumed_again_before_its_keys_expire(eks, clock, monkeypatch):
    eks.aws.allowed.add("sts:AssumeRole")
    backend = backend_of(eks, role_arn=ROLE, endpoint=NOBODY)
    with monkeypatch.context() as patch:
        patch.setattr("moto.sts.models.utcnow", lambda: utcnow() - timedelta(minutes=55))
        first = token_of(backend)
    clock.now += 600
    second = token_of(backend)
    assert Authenticator(eks).identify(second) == ROLE
    assert key_id(second) != key_id(first)
    clock.now += 600
    assert key_id(token_of(backend)) == key_id(second)


def test_replaced_keys_are_read_when_the_api_server_refuses_a_token(
    eks, ca_file, clock, monkeypatch, tmp_path
):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys := tmp_path / "credentials"))
    keys.write_text("[p]\naws_access_key_id = old\naws_secret_access_key = old")
    backend = backend_of(eks, aws_profile="p", endpoint=NOBODY, ca_file=ca_file)
    assert key_id(token_of(backend)) == "old"
    keys.write_text(keys.read_text().replace("old", "new"))
    clock.now += 2
    assert key_id(token_of(backend, refused=backend.api.credentials.access())) == "new"


def test_reads_that_hang_do_not_collect_threads(clock):
    release, started = threading.Event(), []

    def load():
        started.append(True)
        release.wait()
        return cached.Entry("value", 1, 1)

    cache = cached.Cached("a value", load, timeout=0.01)
    try:
        for _ in range(3 * cached.MAX_THREADS):
            with pytest.raises(BackendError, match="in time"):
                cache.get()
            clock.now += cached.ABANDON_AFTER
    finally:
        release.set()
    wait_for(lambda: not any(t.name == cached.THREAD for t in threading.enumerate()), "the reads to end")
    assert len(started) == cached.MAX_THREADS
    with suppress(BackendError):
        cache.get()
    wait_for(lambda: len(started) > cached.MAX_THREADS, "a new read")


def test_cognito_needs_no_iam(eks, ca_file, tmp_path):
    client = eks.add_cognito_user("robot", "Pass-w0rd!")
    (tmp_path / "password").write_bytes("Pass-w0rd!\r\n".encode("utf-8-sig"))
    (tmp_path / "secret").write_text(client["ClientSecret"])

    def backend(client_id=client["ClientId"], **files):
        cognito = {"client_id": client_id, "username": "robot"} | {k: tmp_path / v for k, v in files.items()}
        return backend_of(eks, cognito=cognito, endpoint=NOBODY, ca_file=ca_file, node_groups=[])

    authenticator = Authenticator(eks, client_id=client["ClientId"])
    assert authenticator.identify(token_of(backend(password_file="password"))) == "robot"
    assert list(flavors_of(backend(password_file="password").capacity(()))) == ["default"]
    parameters = {"USERNAME": "robot", "PASSWORD": "Pass-w0rd!"}
    reply = eks.aws.admin("cognito-idp").initiate_auth(
        AuthFlow="USER_PASSWORD_AUTH", ClientId=client["ClientId"], AuthParameters=parameters
    )
    (tmp_path / "refresh").write_text(reply["AuthenticationResult"]["RefreshToken"])
    refreshing = backend(refresh_token_file="refresh", client_secret_file="secret")  # moto checks its hash
    assert authenticator.identify(token_of(refreshing)) == "robot"
    with pytest.raises(BackendError, match="NotAuthorized") as error:
        token_of(backend(password_file="secret"))
    assert client["ClientSecret"] not in str(error.value)
    newcomer = eks.add_cognito_user("robot", "Pass-w0rd!", permanent=False)
    with pytest.raises(BackendError, match=r"NEW_PASSWORD_REQUIRED.*permanent"):
        token_of(backend(newcomer["ClientId"], password_file="password"))
    assert eks.aws.calls == []


def test_a_wrong_cluster_or_profile_is_named(eks):
    with pytest.raises(BackendError, match="no cluster other in us-east-1"):
        token_of(backend_of(eks, cluster="other"))
    with pytest.raises(BackendError, match="lost"):
        token_of(backend_of(eks, aws_profile="lost"))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"region": "us-east-1a"}, "is not a region"),
        ({"cluster": "arn:aws:eks:us-east-1:111122223333:cluster/c"}, "not the ARN"),
        ({"endpoint": "http://127.0.0.1"}, "https://HOST"),
        ({"discover": True}, "remove `discover`"),
        ({"cognito": {"client_id": "c", "username": "u"}}, "exactly one of"),
        ({"flavors": {"f": {"node_group": "g", "instance_types": ["g5.xlarge"]}}}, "remove `instance_types`"),
    ],
)
def test_bad_settings_are_refused(changes, problem):
    with pytest.raises(SettingsError, match=problem):
        settings_with({"type": "eks", "cluster": "c", "region": "us-east-1", "namespace": "n"} | changes)


@pytest.mark.parametrize(
    ("example", "name", "group", "kind", "flavors"),
    [
        ("eks", "aws", "p4d", "p4d.24xlarge", {"a100", "l4"}),
        ("gpu-course", "cloud", "course-g4dn", "g4dn.xlarge", {"t4"}),
    ],
)
def test_the_examples_fit_their_nodes(eks, example, name, group, kind, flavors):
    settings = load(CHECKOUT / f"configs/{example}.toml")
    eks.add_group(group, kind)
    backend = EksBackend(name, settings.backends[name].model_copy(update={"cluster": eks.name}), "example")
    capacity = backend.capacity(())
    assert (flavors_of(capacity).keys(), capacity.warnings) == (flavors, [])
    for flavor in flavors:
        assert pod_of(backend, flavor, settings)["spec"]["containers"][0]["resources"]["limits"][
            "nvidia.com/gpu"
        ]


def test_without_boto3_the_message_names_the_extra():
    script = "import sys; sys.modules['boto3'] = None; from provisioner.cli import main; main()"
    command = [sys.executable, "-c", script, "check", "--offline", "-c", CHECKOUT / "configs/eks.toml"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "pilot-provisioner[eks]" in result.stderr
