"""How fast pods are made, and how soon after a job."""

import json
import statistics
import time

import urllib3

from benchmarks.scale import load
from benchmarks.scale.cycles import HTCONDOR, JOBS
from benchmarks.scale.results import Figures, Results, measure
from lab import node
from lab.cluster import Namespace, Object
from lab.host import LabError
from lab.pool import Pool
from lab.sandbox import Sandbox

PILOTS = 1000
ROUNDS = 5
PAUSES = (0, 0, 0, 2.2, 3.4, 5.6, 7.8)  # from one job's pod to the next submission. 0 is just after a cycle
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


def latency(sandbox: Sandbox, results: Results, size: float) -> None:
    """At the default poll interval: in an empty pool, and then beside many jobs that fit nothing."""
    pool = sandbox.pool(HTCONDOR)
    namespace = sandbox.namespace(pool)
    service = sandbox.service(pool, namespace)
    del service.settings["service"]["poll_interval"]
    service.configure(UNSCHEDULED).start()
    for queued in (0, round(JOBS * size)):
        if queued:
            pool.submit(f"executable = /bin/true\nrequirements = false\nqueue {queued}")
        _until_its_pod(pool, namespace)  # the service has then started, and read all jobs so far
        waits = []
        for pause in PAUSES:
            time.sleep(pause)
            waits.append(_until_its_pod(pool, namespace))
        figures = {"queued jobs": queued, "median": statistics.median(waits), "longest": max(waits)}
        results.show("from condor_submit to the pod", figures)
        results.target("seconds", max(waits), most=3)


def _until_its_pod(pool: Pool, namespace: Namespace) -> float:
    """The job has a new job class."""
    pods, began = len(namespace.pods()), time.monotonic()
    pool.submit(f"executable = /bin/true\nrequest_memory = {500 + pods}\nqueue")
    while len(namespace.pods()) == pods and time.monotonic() - began < 60:
        time.sleep(0.02)
    return time.monotonic() - began
