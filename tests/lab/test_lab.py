"""The lab keeps the promises that the other tests rely on."""

import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import requests
from kubernetes.utils import parse_quantity
from pilot_launcher import Launcher

from lab import host, node, programs
from lab.cluster import ApiError
from lab.host import LabError, wait_for

JOB = "executable = /bin/true\nqueue 2"
READ_JOBS = """
import sys, htcondor2
collector, name, token, authentication = sys.argv[1:]
htcondor2.param["SEC_TOKEN_DIRECTORY"] = token
htcondor2.param["SEC_CLIENT_AUTHENTICATION"] = authentication
ad = htcondor2.Collector(collector).locate(htcondor2.DaemonType.Schedd, name)
print(len(htcondor2.Schedd(ad).query()))
"""


def read_jobs(pool, schedd, token_file, authentication="REQUIRED"):
    """Count a schedd's jobs from the host, as the service does."""
    tokens = pool.folder / "tokens"
    tokens.mkdir(exist_ok=True)
    host.write_secret(tokens / "token", token_file.read_text())
    return int(host.run(sys.executable, "-c", READ_JOBS, pool.address, schedd.name, tokens, authentication))


def pod(name, script, **spec):
    container = {
        "name": "main",
        "image": node.PAUSE_IMAGE,
        "command": ["sh", "-c", script],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {"containers": [container], "restartPolicy": "Never", "securityContext": security, **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def test_pools_are_apart_and_schedds_differ_as_promised(sandbox, pool):
    other = sandbox.pool()
    anonymous = pool.add_schedd("open", anonymous=True)
    far = pool.add_flocking_schedd("far")
    for schedd in (pool.schedd, anonymous, far):
        assert schedd.submit(JOB) == 1
    assert [job["Owner"] for job in pool.jobs()] == ["alice", "alice"]
    assert other.jobs() == other.history() == pool.slots() == []

    assert read_jobs(pool, pool.schedd, pool.read_token_file) == 2
    with pytest.raises(LabError):
        read_jobs(pool, pool.schedd, other.read_token_file)
    assert read_jobs(pool, anonymous, pool.read_token_file, "OPTIONAL") == 2
    with pytest.raises(LabError):
        read_jobs(pool, anonymous, pool.read_token_file)
    wait_for(lambda: pool.ads("submitters", f'ScheddName == "{far.name}"'), "the schedd to flock")
    assert read_jobs(pool, far, pool.read_token_file) == 2


@pytest.mark.htcondor(NEGOTIATOR_INTERVAL=77)
def test_daemons_can_be_configured_frozen_and_restarted(pool):
    def interval():
        return pool.condor("condor_config_val", "-negotiator", "NEGOTIATOR_INTERVAL").strip()

    assert wait_for(interval, "the negotiator") == "77"
    pool.reconfigure({"NEGOTIATOR_INTERVAL": 78})
    wait_for(lambda: interval() == "78", "the new setting")

    pool.advertise({"Name": "slot1@x", "Cpus": 4, "Note": 'a "b"', "Start": "/Expr(Cpus > 1)/"})
    [slot] = pool.slots("Start")
    assert (slot["Cpus"], slot["Note"]) == (4, 'a "b"')
    pool.restart("collector")
    assert pool.slots() == []

    pool.submit(JOB)
    pool.schedd.freeze("schedd")
    with pytest.raises(LabError, match="exited with 124"):
        pool.condor("timeout", "1", "condor_q")
    pool.schedd.resume("schedd")
    pool.condor("condor_rm", "1.0")
    wait_for(lambda: pool.history() and len(pool.jobs()) == 1, "the removed job to move to the history")
    pool.schedd.restart("schedd")
    assert [job["ProcId"] for job in wait_for(pool.jobs, "the queue")] == [1]


def test_namespace_is_restricted_and_pods_reach_the_api_server(sandbox):
    namespace = sandbox.namespace()
    with pytest.raises(ApiError, match="violates PodSecurity"):
        namespace.apply(pod("root", "true", securityContext={}))
    can_i = [*programs.command("kubectl"), f"--kubeconfig={namespace.kubeconfig}", "auth", "can-i"]
    assert wait_for(lambda: host.run(*can_i, "create", "pods"), "the right").strip() == "yes"
    assert host.run(*can_i, "create", "pods", "-n", "default", check=False).strip() == "no"

    # Plain HTTP is all that busybox speaks; only the API server would answer it like this.
    ask = "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT"
    namespace.apply(pod("client", ask))
    wait_for(lambda: namespace.pods(phase="Succeeded"), "the pod to end")
    assert "HTTP request to an HTTPS server" in namespace.logs("client")


def test_a_pilot_has_a_memory_limit_and_on_cgroup_v2_an_oom_group(pool, namespace):
    """With an OOM group, the kernel kills all of the container's processes at the limit."""
    Launcher(pool, namespace).launch("limited")
    [pilot] = wait_for(lambda: namespace.pods(phase="Running"), "the pilot to start")

    def read(name):
        return namespace.kubectl("exec", "limited", "--", "cat", f"/sys/fs/cgroup/{name}").strip()

    v2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    limit = read("memory.max" if v2 else "memory/memory.limit_in_bytes")
    assert int(limit) == parse_quantity(pilot["spec"]["containers"][0]["resources"]["limits"]["memory"])
    assert not v2 or read("memory.oom.group") == "1"


def test_made_up_node_takes_only_pods_that_tolerate_it(sandbox):
    namespace = sandbox.namespace()
    name = namespace.add_node("far", labels={"site": namespace.name})
    there = {"nodeSelector": {"site": namespace.name}}
    namespace.apply(pod("ours", "true", tolerations=[namespace.toleration], **there))
    assert wait_for(lambda: namespace.get("Pod", "ours")["spec"].get("nodeName"), "the binding") == name
    namespace.apply(pod("stranger", "true", **there))  # now that the scheduler knows the node
    [condition] = wait_for(lambda: namespace.get("Pod", "stranger")["status"].get("conditions"), "a verdict")
    assert "untolerated taint" in condition["message"]


def test_api_server_asks_the_webhook_about_unknown_tokens(sandbox):
    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            known = review["spec"]["token"] == sandbox.name
            review["status"] = {"authenticated": known, "user": {"username": "guest"}}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review).encode())

    def status(token):
        headers = {"Authorization": f"Bearer {token}"}
        return requests.get(f"{node.API_SERVER}/api", headers=headers, verify=node.CA_FILE).status_code

    address = ("127.0.0.1", node.TOKEN_WEBHOOK_PORT)
    with host.lock("webhook"), http.server.HTTPServer(address, Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        answers = status(sandbox.name), status("wrong")
        server.shutdown()
    assert answers == (200, 401)


def test_sandbox_of_a_killed_test_is_cleared_by_the_next(sandbox):
    code = "from lab.sandbox import Sandbox; print(Sandbox().pool().address)"  # and no close()
    address = host.run(sys.executable, "-c", code, cwd=host.CHECKOUT).strip()
    type(sandbox)().close()
    listening = node.run("ss", "--listening", "--tcp", "--numeric")
    assert ":443 " in listening
    assert f":{address.split(':')[1]} " not in listening


def test_tools_run_and_only_the_host_network_leads_out(sandbox):
    assert "promtool" in host.run(*programs.command("promtool"), "--version")
    assert "slurm" in node.run("slurmctld", "-V")
    links = ("cat", "/proc/net/dev")
    assert "lab0" in host.run(*links)
    assert "lab0" not in host.run(*host.host_network(), *links)
    assert subprocess.call([sys.executable, "-m", "lab", "run", "sh", "-c", "exit 7"], cwd=host.CHECKOUT) == 7
