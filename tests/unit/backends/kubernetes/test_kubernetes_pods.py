"""From settings to a pod."""

from dataclasses import replace
from pathlib import Path

import pytest
import tomli
import yaml

from paths import ROOT
from provisioner.backend import Group, Launch, OtherImage, Pilot, Program, Purpose, Shape
from provisioner.config.loading import SettingsError, load, validate
from provisioner_kubernetes import KubernetesBackend, identity

PROGRAM = Program("image", {"OURS": "$(X)"}, "/etc/pilot/token", "/pilot", 7200, 30, 10000)
BASE = """
pool.collectors = ["cm.example.org"]
pilot.image = "image"
[backends.k]
type = "kubernetes"
"""


def backend(text=""):
    return KubernetesBackend("k", validate(tomli.loads(BASE + text), Path("test.toml")).backends["k"], "osg")


def launch(flavor="default", gpus=0, **changes):
    pilot = Pilot("p-1", Group("k", flavor, Shape(2, 2048, 4096, gpus)), Purpose.PROBE, "class", "rev")
    return Launch(pilot, replace(PROGRAM, **changes))


def rendered(text="", **options):
    return yaml.safe_load(backend(text).render(launch(**options)))


def terms(pod):
    return pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]


def test_the_default_pod():
    pod = rendered()
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    amounts = {"cpu": "2", "memory": "2560Mi", "ephemeral-storage": "4608Mi"}
    assert container["resources"] == {"requests": amounts, "limits": amounts}
    assert (spec["automountServiceAccountToken"], spec["enableServiceLinks"]) == (False, False)
    assert (spec["activeDeadlineSeconds"], spec["terminationGracePeriodSeconds"]) == (7200, 30)
    assert "affinity" not in spec
    assert identity.read(pod) == launch().pilot


def test_autoscalers_leave_a_pilot_alone_unless_the_operator_allows_them():
    karpenter, autoscaler = "karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"
    found = rendered('workload = "job"')["spec"]["template"]["metadata"]["annotations"]
    assert (found[karpenter], found[autoscaler]) == ("true", "false")
    found = rendered(f'annotations."{autoscaler}" = true')["metadata"]["annotations"]
    assert (found[karpenter], found[autoscaler]) == ("true", "true")


def test_a_flavor_adds_to_its_backend():
    pod = rendered(
        """
        priority_class = "low"
        tolerations = ["a"]
        env = { A = "1", B = 2, OURS = "theirs" }
        cpu_request_fraction = 0.75
        resources = { "smarter-devices/fuse" = 1 }
        volumes = [{ mount_path = "/cv", pvc = "cvmfs", propagation = "hosttocontainer", read_only = true }]
        [backends.k.flavors.g]
        gpu = "amd.com/gpu"
        priority_class = "high"
        tolerations = [{ key = "b", value = true }]
        env = { B = "3" }
        volumes = [{ mount_path = "/again", pvc = "cvmfs", sub_path = "x" }]
        """,
        flavor="g",
        gpus=1,
    )
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    assert spec["priorityClassName"] == "high"
    assert spec["tolerations"] == [
        {"key": "a", "operator": "Exists", "effect": "NoSchedule"},
        {"key": "b", "operator": "Equal", "value": "true"},
    ]
    env = {item["name"]: item["value"] for item in container["env"] if "value" in item}
    assert env == {"A": "1", "B": "3", "OURS": "$$(X)", "PILOT_PRIVATE_DIRECTORIES": "/tmp /var/tmp /dev/shm"}
    requests, limits = container["resources"]["requests"], container["resources"]["limits"]
    assert (requests["cpu"], limits["cpu"]) == ("1500m", "2")
    assert (limits["amd.com/gpu"], limits["smarter-devices/fuse"]) == ("1", "1")
    assert spec["volumes"][2:-1] == [{"name": "volume-0", "persistentVolumeClaim": {"claimName": "cvmfs"}}]
    assert container["volumeMounts"][2:-1] == [
        {"name": "volume-0", "mountPath": "/cv", "readOnly": True, "mountPropagation": "HostToContainer"},
        {"name": "volume-0", "mountPath": "/again", "subPath": "x"},
    ]


def test_a_patch_merges_by_name_and_cannot_change_whose_pilot_it_is():
    job = rendered(
        """
        workload = "job"
        reaper = { queue_time = "10m" }
        [backends.k.pod_patch]
        metadata.labels = { "app.kubernetes.io/instance" = "x", "pilot-provisioner/shape" = "9-9", a = "b" }
        spec.restartPolicy = "Always"
        spec.containers = [{ name = "htcondor", workingDir = "/w" }, { name = "side", image = "s" }]
        """
    )
    pod = job["spec"]["template"]
    assert identity.read(pod) == identity.read(job) == launch().pilot
    labels = pod["metadata"]["labels"]
    assert (labels["app.kubernetes.io/instance"], labels["a"], labels["job"]) == ("osg", "b", "p-1")
    assert pod["metadata"]["annotations"]["pod.kubernetes.io/lifetime"] == "7830s"
    assert (pod["spec"]["restartPolicy"], job["spec"]["backoffLimit"]) == ("Never", 0)
    assert "activeDeadlineSeconds" not in job["spec"]
    containers = [(item["image"], item.get("workingDir")) for item in pod["spec"]["containers"]]
    assert containers == [("image", "/w"), ("s", None)]


def test_nested_containers_loosen_only_the_two_profiles():
    strict, loose = (
        rendered(containers=on)["spec"]["containers"][0]["securityContext"] for on in (False, True)
    )
    unconfined = {"type": "Unconfined"}
    assert loose == strict | {"seccompProfile": unconfined, "appArmorProfile": unconfined}


def test_a_named_gpu_keeps_its_pods_off_nodes_that_are_labelled_otherwise():
    flavor = '[backends.k.flavors.default]\ngpu = { name = "Tesla T4" }\n'
    key = "nvidia.com/gpu.product"
    assert [term["matchExpressions"] for term in terms(rendered(flavor, gpus=1))] == [
        [{"key": key, "operator": "In", "values": ["Tesla-T4", "Tesla-T4-SHARED"]}],
        [{"key": key, "operator": "DoesNotExist"}],
    ]
    own = 'gpu_label = "accelerator"\ngpu_label_values = { "Tesla T4" = "t4" }'
    assert terms(rendered(flavor + own, gpus=1)) == [
        {"matchExpressions": [{"key": "accelerator", "operator": "In", "values": ["t4"]}]}
    ]
    assert "affinity" not in rendered(flavor + f'node_selector = {{ "{key}" = "T4" }}', gpus=1)["spec"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('node_selector = { "kubernetes.io/arch" = "amd64" }', {"Arch": '"X86_64"'}),
        ('node_affinity = [{ key = "kubernetes.io/arch", values = ["arm64"] }]', {"Arch": '"aarch64"'}),
        ('node_affinity = [{ key = "kubernetes.io/arch", values = ["arm64", "amd64"] }]', {}),
        ('node_affinity = [{ key = "kubernetes.io/arch", operator = "NotIn", values = ["arm64"] }]', {}),
    ],
)
def test_the_architecture_is_known_only_where_the_settings_fix_it(text, expected):
    assert backend(text).flavors()[0].attributes == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('labels = { "app.kubernetes.io/managed-by" = "x" }', "how the provisioner knows its pilots"),
        ('labels = { a = "two words" }', "cannot be a label's value"),
        ('node_selector = { example.org = "x" }', "needs quotes"),
        ('namespace = "a/b"', "is not a name"),
        ('resources = { cpu = "1" }', "follows the pilot's shape"),
        ('node_affinity = [{ key = "a" }]', "In needs `values`"),
        ('node_affinity = [{ key = "a", operator = "Gt", values = ["x"] }]', "one whole number"),
        ('volumes = [{ mount_path = "/a" }]', "exactly one of"),
        ("interlink = {}\npilot.separate_users = true", "cannot start a pilot as root"),
        ("pilot = { profile = 'osg', separate_users = true }", "runs all jobs as one user"),
        ('volumes = [{ mount_path = "/a", pvc = "a" }, { mount_path = "/a", pvc = "b" }]', "two volumes"),
        ("pod_patch = { hostNetwork = true }", "under `metadata` and `spec`"),
        ("pod_patch.spec.containers = { image = 'x' }", "list of tables"),
        ("flavors.a = { gpu = 'nvidia.com/gpu.shared', max.gpus = 2 }", "not two GPUs"),
        ("flavors.a.priorty_class = 'x'", "did you mean `priority_class`"),
        ("cluster_assigns_uid = true\npilot.separate_users = true", "need a certain uid"),
        ("cluster_assigns_uid = true\nhpk = {}", "ignores `cluster_assigns_uid`"),
        ("slurm_flags = ['--qos=low']", "needs a virtual kubelet"),
        ("interlink = {}\nhpk = {}", "exclude each other"),
        ("interlink.flags = ['-t 60']", "is not a flag"),
        ("interlink.flags = ['--qos=a;b']", "is not a flag"),
        ("interlink.flags = ['--time=60']", "set from the pilot's shape and lifetime"),
        ("interlink.flags = ['--array=1-9']", "set from the pilot's shape and lifetime"),
        ("interlink.flags = ['--gpus-per-node=2']", "set from the pilot's shape and lifetime"),
        ("hpk.flags = ['--arr=1-9']", "set from the pilot's shape and lifetime"),
        ("hpk = {}\nenv.A = '$(B)'", "would evaluate A"),
        ("interlink = {}\nvolumes = [{ mount_path = '/a', pvc = 'a' }]", "cannot mount the `pvc`"),
        ("interlink = {}\nannotations.'slurm-job.knoc.io/flags' = 'x'", "would not see the annotation"),
        ("interlink = {}\nnode_selector.'kubernetes.io/os' = 'linux'", "is not linux"),
        ("interlink = {}\npod_patch.spec.securityContext.runAsUser = 1", "sbatch --uid"),
        ("interlink = {}\ncpu_request_fraction = 0.5", "whole CPUs"),
        ("hpk = {}\nflavors.a.gpu = 'nvidia.com/gpu'", "no GPU support"),
        ("hpk = {}\npilot.image = 'a@sha256:0'", "strips the digest"),
        ("hpk = {}\npilot.image = '/images/pilot.sif'", "only from a registry"),
        ("hpk = {}\nnamespace = 'kube-system'", "refuses pods in kube-system"),
    ],
)
def test_bad_settings_are_refused_at_load(text, expected):
    with pytest.raises(SettingsError, match=expected):
        backend(text)


@pytest.mark.parametrize("system", ["interlink", "hpk"])
def test_the_virtual_kubelet_examples_make_pods_that_those_systems_can_run(system):
    (settings,) = load(ROOT / f"configs/{system}.toml").backends.values()
    made = KubernetesBackend("k", settings, "osg").template(
        launch("cpu", token_path_env="TOKEN_FILE", drain_path_env="DRAIN")
    )
    assert "drain" not in str(made).lower()
    spec, container = made["spec"], made["spec"]["containers"][0]
    assert not settings.withdraw
    assert identity.NO_RECORD in made["metadata"]["annotations"]
    assert not {"securityContext", "activeDeadlineSeconds"} & spec.keys()
    assert container["resources"]["requests"] == container["resources"]["limits"]
    assert not any("subPath" in mount for mount in container["volumeMounts"])
    assert not any("valueFrom" in variable for variable in container["env"])
    types = [volume["hostPath"].get("type") for volume in spec["volumes"] if "hostPath" in volume]
    assert types == ["Directory" if system == "interlink" else None]
    assert backend(f"{system} = {{}}\nwithdraw = true").settings.withdraw


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("", "/tmp /var/tmp /dev/shm"),
        ("volumes = [{ mount_path = '/dev/shm/', pvc = 'a' }]", "/tmp /var/tmp"),
        (
            "volumes = [{ mount_path = '/tmp/cache', pvc = 'a' }, { mount_path = '/var', pvc = 'b' }]",
            "/dev/shm",
        ),
        (
            "pod_patch.spec.containers = [{name = 'htcondor', volumeMounts = [{mountPath = '/dev/shm'}]}]",
            "/tmp /var/tmp",
        ),
        ("interlink = {}", None),
    ],
)
def test_a_pilot_may_delete_files_only_where_no_volume_of_the_operator_is(text, private):
    spec = rendered(text)["spec"]
    env = {variable["name"]: variable.get("value") for variable in spec["containers"][0]["env"]}
    assert env.get("PILOT_PRIVATE_DIRECTORIES") == private
    in_memory = [volume["emptyDir"] for volume in spec["volumes"] if volume.get("emptyDir")]
    assert in_memory == [{"medium": "Memory", "sizeLimit": "2304Mi"}] * ("/dev/shm" in (private or ""))


@pytest.mark.parametrize("inside", [None, OtherImage("other", "/.pilot", ("install",))])
def test_a_pod_for_openshift_names_no_id_and_is_still_not_root(inside):
    """OpenShift refuses an id outside the namespace's range, and fills in one that is not set."""
    spec = rendered("cluster_assigns_uid = true", inside=inside)["spec"]
    contexts = [each["securityContext"] for each in (*spec["containers"], *spec.get("initContainers", ()))]
    assert [context["runAsNonRoot"] for context in contexts] == [True] * (2 if inside else 1)
    assert not any(key in str(spec) for key in ("runAsUser", "runAsGroup", "fsGroup"))
