"""The backend contract on the real API server and Job controller. The test stands in for the kubelet."""

from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from lab import cluster, node
from lab.service import backend_settings
from provisioner.backend import Changed, Program, Rejected
from provisioner.testing import BackendContract, Site, silent_server, wait_for
from provisioner_kubernetes.states import from_job
from renaming import RenamedBackend

NAME = "pilot-provisioner/name"


class KubernetesSite(Site):
    token, can_be_priced = "the-pool-token", True

    def __init__(self, namespace, workload):
        self.namespace, self.workload = namespace, workload
        namespace.set_token(self.token)

    def settings(self):
        unscheduled = {"spec": {"schedulerName": "by-hand"}}
        own = {"kubeconfig": None, "workload": self.workload, "pod_patch": unscheduled}
        return backend_settings(self.namespace) | own

    def program(self):
        return Program(node.PAUSE_IMAGE, {}, "/token", "/scratch", 600, 5, 10000)

    def pilots(self):
        jobs = [job["metadata"]["name"] for job in self.namespace.list("Job")]
        pods = [pod["metadata"] for pod in self.namespace.pods()]
        return jobs + [pod["annotations"][NAME] for pod in pods if pod["annotations"][NAME] not in jobs]

    def pod(self, name):
        def find():
            pods = (pod["metadata"] for pod in self.namespace.pods())
            return next((pod["name"] for pod in pods if pod["annotations"][NAME] == name), None)

        return wait_for(find, "its pod")

    def container(self, name):
        """The pod, and its pilot's container."""
        pod = self.namespace.get("Pod", self.pod(name))
        return pod, pod["spec"]["containers"][0]

    def volume_at(self, name, path):
        pod, container = self.container(name)
        [mount] = (each for each in container["volumeMounts"] if each["mountPath"] == path)
        return next(each for each in pod["spec"]["volumes"] if each["name"] == mount["name"])

    def drain_file(self, name):
        pod, container = self.container(name)
        [path] = (Path(each["value"]) for each in container["env"] if each["name"] == "PILOT_DRAIN_FILE")
        files = {
            item["path"]: item for item in self.volume_at(name, str(path.parent))["downwardAPI"]["items"]
        }
        return pod["metadata"]["annotations"].get(files[path.name]["fieldRef"]["fieldPath"].split("'")[1], "")

    def images(self, name):
        pod, container = self.container(name)
        return [each["image"] for each in (*pod["spec"].get("initContainers", ()), container)]

    def ids(self, name):
        pod, container = self.container(name)
        context = pod["spec"]["securityContext"] | container["securityContext"]
        return context.get("runAsUser"), context.get("runAsGroup"), *context.get("supplementalGroups", ())

    def token_mode(self, name):
        return self.volume_at(name, self.program().token_path)["secret"]["defaultMode"]

    def start(self, name):
        pod = self.pod(name)
        binding = {"metadata": {"name": pod}, "target": {"name": self.namespace.add_node("node")}}
        cluster.request("POST", self.namespace.path("Pod", f"{pod}/binding"), json=binding)
        self.set_state(name, "Running", "running")
        conditions = self.namespace.get("Pod", pod)["status"].get("conditions", [])
        ready = {"conditions": [*conditions, {"type": "Ready", "status": "True"}]}
        self.namespace.patch("Pod", f"{pod}/status", {"status": ready})
        if self.workload == "job":  # the backend may have seen only the Job, which changes later than its pod
            wait_for(lambda: self.namespace.get("Job", name)["status"].get("ready"), "its Job to show it")

    def finish(self, name, last_line, exit_code):
        phase = "Failed" if exit_code else "Succeeded"
        self.set_state(name, phase, "terminated", exitCode=exit_code, message=last_line)

    def reported(self, state):
        return state

    def set_state(self, name, phase, state, **more):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        container = {"name": "htcondor", "state": {state: self.reported({"startedAt": now, **more})}}
        status = {"phase": phase, "containerStatuses": [container]}
        self.namespace.patch("Pod", f"{self.pod(name)}/status", {"status": status})

    @contextmanager
    def refusing(self):
        self.namespace.delete("RoleBinding", "pilot-provisioner")
        review = ("auth", "can-i", "create", "pods", f"--kubeconfig={self.namespace.kubeconfig}")
        wait_for(lambda: "no" in self.namespace.kubectl(*review, check=False), "the right to go")
        yield Rejected
        self.namespace.apply(cluster.RBAC.read_text())
        wait_for(lambda: "yes" in self.namespace.kubectl(*review, check=False), "the right to return")

    @contextmanager
    def hanging(self):
        with silent_server() as port:
            silent = self.namespace.kubeconfig.with_suffix(".silent")
            text = self.namespace.kubeconfig.read_text()
            silent.write_text(text.replace(node.API_SERVER, f"https://127.0.0.1:{port}"))
            yield {"kubeconfig": str(silent)}


class VirtualSite(KubernetesSite):
    """A pod is bound at once, and waits in Slurm. Its statuses follow the system's source code."""

    passes_exit_record = False

    def __init__(self, namespace, system):
        super().__init__(namespace, "pod")
        namespace.add_node("node")  # or its pods would be collected as orphans
        self.system, self.can_be_priced = system, system == "interlink"

    def settings(self):
        # With a grace period, a deleted pod would wait for its kubelet.
        bound = {"spec": {"nodeName": f"{self.namespace.name}-node", "terminationGracePeriodSeconds": 0}}
        return super().settings() | {self.system: {}, "cpu_request_fraction": 1, "pod_patch": bound}

    def images(self, name):
        return [image.removeprefix("docker://") for image in super().images(name)]

    def start(self, name):
        self.set_state(name, "Running", "running")

    def reported(self, state):
        if "exitCode" not in state:
            return state
        kept = {"exitCode": state["exitCode"], "finishedAt": state["startedAt"]}
        return kept | ({"startedAt": state["startedAt"]} if self.system == "interlink" else {})


@pytest.fixture
def namespace(sandbox, monkeypatch):
    """The backends sign in as a pod does: each reading of a kubeconfig would start a process."""
    namespace = sandbox.namespace(security="baseline")  # for separate users
    files = {
        "token": namespace.account_token(),
        "namespace": namespace.name,
        "ca.crt": node.CA_FILE.read_text(),
    }
    for name, text in files.items():
        (sandbox.folder / name).write_text(text)
    monkeypatch.setattr("provisioner_kubernetes.credentials.IN_CLUSTER", sandbox.folder)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", node.ADDRESS)
    return namespace


class TestContract(BackendContract, RenamedBackend):
    @pytest.fixture(params=["pod", "job"])
    def site(self, namespace, request):
        return KubernetesSite(namespace, request.param)

    @pytest.mark.parametrize("site", ["job"], indirect=True)
    def test_a_job_that_was_seen_without_a_pod_and_has_finished_keeps_its_ending(self, site, namespace):
        backend = self.backend()
        name = self.launched(backend).name
        stale = from_job(namespace.get("Job", name))
        site.start(name)
        site.finish(name, "", 0)
        wait_for(lambda: from_job(namespace.get("Job", name)).ending, "the Job to finish")
        self.seen(backend, name, lambda pilot: pilot.ending)
        with pytest.raises(Changed):
            backend.remove(stale)
        assert site.pilots() == [name]


class TestVirtualKubelet(BackendContract):
    @pytest.fixture(params=["interlink", "hpk"])
    def site(self, namespace, request):
        return VirtualSite(namespace, request.param)
