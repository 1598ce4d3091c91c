"""The backend contract on the real API server and Job controller. The test stands in for the kubelet."""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from lab import cluster, node
from lab.service import backend_settings
from provisioner.backend import Program, Rejected
from provisioner.testing import BackendContract, Site, silent_server, wait_for
from renaming import RenamedBackend

NAME = "pilot-provisioner/name"


class KubernetesSite(Site):
    token, can_be_priced = "the-pool-token", True

    def __init__(self, namespace, workload):
        self.namespace, self.workload = namespace, workload
        namespace.set_token(self.token)

    def settings(self):
        unscheduled = {"spec": {"schedulerName": "by-hand"}}
        return backend_settings(self.namespace) | {"workload": self.workload, "pod_patch": unscheduled}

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

    def set_state(self, name, phase, state, **more):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        container = {"name": "htcondor", "state": {state: {"startedAt": now, **more}}}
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


@pytest.fixture(params=["pod", "job"])
def site(sandbox, request):
    return KubernetesSite(sandbox.namespace(), request.param)


class TestContract(BackendContract, RenamedBackend):
    pass
