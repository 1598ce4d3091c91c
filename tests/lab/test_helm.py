"""The Helm chart: what it renders, and two replicas of it at work."""

import json
import time

import pytest
import requests
import tomli
import yaml

from lab import host, images, node, programs
from lab.cluster import RBAC
from lab.host import CHECKOUT, LabError, wait_for

CHART = CHECKOUT / "deploy/chart"
PILOTS = "app.kubernetes.io/managed-by=pilot-provisioner"
REPLICAS = "app.kubernetes.io/name=pilot-provisioner"
SETTINGS = """
[pool]
collectors = ["cm.example.org"]
[pilot]
image = "pilot:1"
[backends.z]
type = "kubernetes"
"""
BUDGET = "budget = { cpu_hours = 10 }\n"


def helm(*arguments):
    return host.run(*programs.command("helm"), f"--kubeconfig={node.KUBECONFIG}", *arguments)


def render(folder, settings, **values):
    (folder / "values.json").write_text(json.dumps({"image": "provisioner:1", **values}))
    (folder / "settings.toml").write_bytes(settings.encode())
    files = (f"--values={folder}/values.json", f"--set-file=settings={folder}/settings.toml")
    text = helm("template", "osg", CHART, "--namespace=home", *files)
    return {item["kind"]: item for item in yaml.safe_load_all(text) if item}


def test_the_chart_leaves_the_ids_to_a_cluster_that_assigns_them(tmp_path):
    fixed, assigned = (
        render(tmp_path, SETTINGS, **values)["Deployment"]["spec"]["template"]["spec"]["securityContext"]
        for values in ({}, {"clusterAssignsUid": True})
    )
    assert assigned.keys() == {"runAsNonRoot", "seccompProfile"}
    assert fixed == assigned | dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), 10000)


def test_the_chart_grants_the_rights_of_the_plain_manifests_where_pilots_run(tmp_path):
    made = render(tmp_path, SETTINGS + 'namespace = "work"\ndiscover = true\n')
    [role] = [item for item in yaml.safe_load_all(RBAC.read_text()) if item["kind"] == "Role"]
    assert made["Role"]["rules"] == role["rules"]
    assert (
        made["ClusterRole"]["rules"]
        == yaml.safe_load(RBAC.with_name("rbac-cluster.yaml").read_text())["rules"]
    )
    assert made["RoleBinding"]["metadata"]["namespace"] == "work"
    assert made["RoleBinding"]["subjects"][0]["namespace"] == "home"
    assert not {"ServiceMonitor", "NetworkPolicy"} & set(made)
    assert "ClusterRole" not in render(tmp_path, SETTINGS)
    assert "ClusterRole" in render(tmp_path, SETTINGS, rbac={"readNodes": True})
    assert not {"Role", "ClusterRole"} & set(render(tmp_path, SETTINGS + 'kubeconfig = "far"\n'))


def test_the_chart_makes_settings_fit_for_a_pod_and_keeps_the_rest(tmp_path):
    text = f'\ufeff[service]  # ours\nlisten = "127.0.0.1:8000"{SETTINGS}token_secret = "mine"\n'
    text += '[backends.a]\ntype = "kubernetes"\nkubeconfig = "far"\nenv = { X = "$1 {{ é }}" }\n'
    made = render(tmp_path, text.replace("\n", "\r\n"), serviceMonitor={"enabled": True}, dryRun=True)
    settings = tomli.loads(made["ConfigMap"]["data"]["provisioner.toml"])
    assert settings["service"] == {"listen": "0.0.0.0:8000", "leader_election": "z"}
    assert list(settings["backends"].items()) == list(tomli.loads(text[1:])["backends"].items())
    [container] = made["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert (container["ports"][0]["containerPort"], container["args"]) == (8000, ["run", "--dry-run"])
    assert [rule["resourceNames"] for rule in made["Role"]["rules"] if "resourceNames" in rule] == [["mine"]]
    monitored = made["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert monitored.items() <= made["Service"]["metadata"]["labels"].items()


def test_with_no_lease_two_pods_never_run_together(tmp_path):
    settings = SETTINGS.replace("kubernetes", "lancium")
    with pytest.raises(LabError, match="--set replicas=1"):
        render(tmp_path, settings)
    assert render(tmp_path, settings, replicas=1)["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}


def test_the_ledger_is_on_a_volume_or_in_postgresql_or_else_ends_with_its_pod(tmp_path):
    def state(made):
        pod = made["Deployment"]["spec"]["template"]["spec"]
        [mount] = [each for each in pod["containers"][0]["volumeMounts"] if each["name"] == "state"]
        assert {"name": "STATE_DIRECTORY", "value": mount["mountPath"]} in pod["containers"][0]["env"]
        return pod["volumes"][-1], made["Deployment"]["spec"]["strategy"]["type"]

    temporary = ({"name": "state", "emptyDir": {}}, "RollingUpdate")
    assert state(render(tmp_path, SETTINGS, persistence=None)) == temporary  # the last release's values
    made = render(tmp_path, '[service]\ndatabase = "postgresql://me@db/ledger"' + SETTINGS + BUDGET)
    assert (state(made), "PersistentVolumeClaim" in made) == (temporary, False)
    made = render(tmp_path, SETTINGS + BUDGET, replicas=1, persistence={"enabled": True, "size": "9Gi"})
    claim = made["PersistentVolumeClaim"]
    volume = {"name": "state", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
    assert state(made) == (volume, "Recreate")
    assert claim["spec"] == {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "9Gi"}}}
    made = render(tmp_path, SETTINGS, replicas=1, persistence={"enabled": True, "existingClaim": "mine"})
    assert state(made)[0]["persistentVolumeClaim"] == {"claimName": "mine"}
    assert "PersistentVolumeClaim" not in made


@pytest.mark.parametrize(
    ("settings", "values", "message"),
    [
        ("", {}, "--set-file settings="),
        ("[k8s]\nk8s_image=a/b", {}, "not valid TOML"),
        ('[service]\nlisten = ""' + SETTINGS, {}, "leave `listen` out"),
        ('service = { listen = "0.0.0.0:1" }' + SETTINGS, {}, r"the line \[service\]"),
        (SETTINGS, {"image": ""}, "--set image="),
        (SETTINGS, {"replicaCount": 3}, "replicaCount"),
        (SETTINGS, {"persistence": {"enabled": True}}, "cannot share an SQLite ledger"),
        ('[service]\ndatabase = "ledger.db"' + SETTINGS, {}, "cannot share an SQLite ledger"),
        ('[service]\ndatabase = "ledger.db"' + SETTINGS, {"replicas": 1}, "leave `database` out"),
        ('[service]\ndatabase = "postgresql://me:x@db/a"' + SETTINGS, {}, "must not hold a password"),
        (SETTINGS + BUDGET, {}, "forget what the budget of z has spent"),
    ],
)
def test_wrong_values_are_refused_with_their_remedy(tmp_path, settings, values, message):
    with pytest.raises(LabError, match=message):
        render(tmp_path, settings, **values)


class Replica:
    def __init__(self, pod):
        self.name, self.address = pod["metadata"]["name"], pod["status"]["podIP"]
        self._container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]

    def status(self):
        with requests.Session() as session:
            session.trust_env = False
            reply = session.get(f"http://{self.address}:9410/status", timeout=10)
        reply.raise_for_status()
        return reply.json()

    def send(self, signal):
        """To all of its processes, as when a node fails or freezes."""
        node.run("ctr", "-n", "k8s.io", "tasks", "kill", "--all", f"--signal={signal}", self._container)


def test_two_replicas_run_jobs_and_hand_over(pool, namespace, service, record_property):
    changes = {
        "service": {"listen": None},
        "pool": {"token_file": "read.token"},
        "pilot": {"idle_timeout": "1h"},
    }
    service.configure(changes | {"backends": {"lab": {"kubeconfig": None, "quota": {"pilots": 2}}}})
    secret = {"metadata": {"name": "reader"}, "stringData": {"read.token": pool.read_token_file.read_text()}}
    namespace.apply({"apiVersion": "v1", "kind": "Secret", **secret})
    values = f"image={images.PROVISIONER.load()},secrets={{reader}}"
    values += ",resources.requests.cpu=10m,networkPolicy.enabled=true"
    release = (
        "osg",
        CHART,
        f"--namespace={namespace.name}",
        f"--set={values}",
        f"--set-file=settings={service.settings_file}",
    )

    def replicas():
        """The leader and the standby, once both are ready."""
        pods = namespace.pods(REPLICAS)
        assert [all(c["status"] == "True" for c in p["status"].get("conditions", ())) for p in pods] == [
            True
        ] * 2
        assert all(pod["status"]["phase"] == "Running" for pod in pods)
        by_role = {each.status()["acting"]: each for each in map(Replica, pods)}
        assert len(by_role) == 2
        return by_role[True], by_role[False]

    def pilots():
        return {pod["metadata"]["name"] for pod in namespace.pods(PILOTS)}

    helm("install", *release)
    leader, standby = wait_for(replicas, "a leader and a standby")
    pool.submit("executable = /bin/true\nrequest_memory = 100\nqueue 1")
    checks = json.loads(namespace.kubectl("exec", standby.name, "--", "provisioner", "check", "--json"))
    assert {(row["subject"], row["result"]) for row in checks["checks"] if row["result"] != "ok"} == {
        ("[service] listen", "warning"),
        ("ledger: replicas", "warning"),
    }
    [job] = wait_for(pool.history, "a job to complete")
    assert job["ExitCode"] == 0
    report = namespace.kubectl("exec", leader.name, "--", "provisioner", "report", "--json", "--by=backend")
    assert [row["backend"] for row in json.loads(report)["rows"]] == ["lab"]

    # Frozen, with more jobs than the quota can serve.
    leader.send("SIGSTOP")
    try:
        pool.submit("executable = /bin/sleep\narguments = 3600\nrequest_memory = 100\nqueue 6")
        # Not until the jobs run: after a minute, the liveness probe would have the frozen one killed.
        wait_for(lambda: standby.status()["acting"] and len(pilots()) >= 2, "the standby to fill the quota")
        started, resumed = pilots(), time.time()
    finally:
        leader.send("SIGCONT")
    wait_for(lambda: leader.status()["time"] > resumed + 3, "the old leader to go on for some cycles")
    wait_for(lambda: len(pool.jobs("JobStatus == 2")) >= 2, "both pilots to be busy")
    assert (leader.status()["acting"], standby.status()["acting"]) == (False, True)
    assert len(started) == 2
    assert pilots() == started

    # Killed. Its container comes back, as a new candidate.
    leader, _ = wait_for(replicas, "both to be ready")
    killed = time.time()
    leader.send("SIGKILL")

    def successor():
        reports = [each.status() for each in replicas()]
        return [report for report in reports if report["acting"] and report["time"] > killed]

    def reasons():
        return [group["reason"] for report in successor() for group in report["groups"]]

    wait_for(successor, "another leader")
    record_property("hand_over_seconds", round(time.time() - killed, 1))
    wait_for(lambda: reasons() == ["quota.pilots"], "it to count the pilots of the others")
    assert pilots() == started

    before = {pod["metadata"]["name"] for pod in namespace.pods(REPLICAS)}
    service.configure({"backends": {"lab": {"quota": {"pilots": 3}}}})
    helm("upgrade", *release)
    wait_for(lambda: not before & {each.name for each in replicas()}, "new settings to replace both pods")
    wait_for(lambda: len(pool.jobs("JobStatus == 2")) == 3, "the new quota to be used")
    assert len(pilots()) == 3
    assert pilots() > started
