"""How fast pods are made, and how soon after a job."""

import json
import statistics
import time

import urllib3

from benchmarks.scale import load
from benchmarks.scale.results import Figures, Results, measure
from lab import node
from lab.cluster import Namespace, Object
from lab.host import LabError, wait_for
from lab.sandbox import Sandbox
from lab.service import Service

PILOTS = 1000
ROUNDS = 5
JOBS = 3  # for the latency
POLL_SECONDS = 5
# No scheduler has this name, so the pods stay as they were made, and cost the machine nothing more.
UNSCHEDULED = {"backends": {"lab": {"pod_patch": {"spec": {"schedulerName": "none"}}}}}


def _bare_client(namespace: Namespace, pod: Object, count: int) -> Figures:
    """The same account, pods and number of threads. The bodies are made beforehand."""
    url = node.API_SERVER + namespace.path("Pod")
    bodies = [json.dumps(load.copy_of(pod, f"bare-{number}")) for number in range(count)]
    headers = {"Authorization": f"Bearer {namespace.account_token()}", "Content-Type": "application/json"}
    with urllib3.PoolManager(maxsize=load.THREADS, ca_certs=str(node.CA_FILE), headers=headers) as client:

        def create(body: str) -> None:
            if (reply := client.request("POST", url, body=body)).status != 201:
                raise LabError(reply.data.decode())

        began, cpu = time.monotonic(), time.process_time()
        load.in_threads(create, bodies)
        return {"wall": time.monotonic() - began, "cpu": time.process_time() - cpu}


def rate(sandbox: Sandbox, results: Results, size: float) -> None:
    count, pool = round(PILOTS * size), sandbox.pool()
    namespace = sandbox.namespace(pool)
    service = sandbox.service(pool, namespace).configure(UNSCHEDULED | {"scaling": {"first_burst": count}})
    load.submit(pool.schedd, count, 1)
    ours, bare = [], []
    for _ in range(ROUNDS):
        figures = measure("ours", "launching", service.settings_file)
        pods = namespace.pods()
        if not figures["pilots"] == len(pods) == count:
            raise LabError(f"{len(pods)} pods were made, not {count}")
        ours.append(figures)
        load.remove_pods(namespace)
        bare.append(_bare_client(namespace, pods[0], count))
        load.remove_pods(namespace)
    rates = {}
    for name, rounds in {"ours": ours, "bare": bare}.items():
        each = [count / figures["wall"] for figures in rounds]
        rates[name] = statistics.median(each)
        cpu = 1000 * statistics.median(figures["cpu"] for figures in rounds) / count
        spread = {"slowest": min(each), "fastest": max(each), "ms of CPU a pod": cpu}
        results.show(f"{count} pods, {name}", {"a second": rates[name], **spread})
    results.target("per cent of the bare client's rate", 100 * rates["ours"] / rates["bare"], least=70)


def _just_after_a_cycle(service: Service) -> None:
    last = wait_for(service.status, "a cycle")["time"]
    deadline = time.monotonic() + 60
    while service.status()["time"] == last and time.monotonic() < deadline:
        time.sleep(0.02)


def latency(sandbox: Sandbox, results: Results, _: float) -> None:
    """Each job is submitted at the worst moment of the cycle, and has a new job class."""
    pool = sandbox.pool()
    namespace = sandbox.namespace(pool)
    service = sandbox.service(pool, namespace)
    service.configure(UNSCHEDULED | {"service": {"poll_interval": f"{POLL_SECONDS}s"}}).start()
    waits = []
    for jobs in range(1, JOBS + 1):
        _just_after_a_cycle(service)
        began = time.monotonic()
        pool.submit(f"executable = /bin/true\nrequest_cpus = {jobs}\nqueue")
        while len(namespace.pods()) < jobs and time.monotonic() - began < 60:
            time.sleep(0.02)
        waits.append(time.monotonic() - began)
    results.show("from condor_submit to the pod", {"poll interval": POLL_SECONDS, "longest": max(waits)})
    results.target("seconds", max(waits), most=POLL_SECONDS + 1)
