"""The original provisioner's way to read, written anew: one ad a job, and all pods in the client's models.

A process of its own, so that its memory is its own. It imports nothing of ours.
"""

import json
import os
import sys
import time
from collections import Counter
from typing import Any

import htcondor2
import kubernetes

from benchmarks import processes

REQUESTS = ["RequestCPUs", "RequestMemory", "RequestDisk", "RequestDiskVolumes", "RequestGPUs"]
REQUESTS += ["RequestGPUTypes", "RequestLabels"]
OF_SCHEDDS = ["Name", "AuthenticatedIdentity", "MyAddress", "AddressV1", "Machine", "CondorVersion"]
OF_JOBS = ["ClusterId", "ProcId", "JobStatus", "RequestK8SNamespace", *REQUESTS]
OF_SLOTS = ["PilotService", "PilotBackend", "PilotFlavor", "PilotName"]
OF_SLOTS += ["Name", "AuthenticatedIdentity", "State", "Activity"]


def plain(ads: list[Any]) -> list[dict[str, str]]:
    return [{name.lower(): str(ad.eval(name)) for name in ad} for ad in ads]


def cycle(collector: Any, api: Any, namespace: str) -> dict[str, int]:
    jobs = []
    for location in collector.query(htcondor2.AdType.Schedd, "true", OF_SCHEDDS):
        jobs += plain(htcondor2.Schedd(location).query("JobStatus =?= 1", OF_JOBS))
    slots = plain(collector.query(htcondor2.AdType.Startd, 'PilotService =?= "default"', OF_SLOTS))
    pods = api.list_namespaced_pod(namespace, label_selector="app.kubernetes.io/instance=default").items
    groups = Counter(tuple(job.get(name.lower()) for name in REQUESTS) for job in jobs)
    registered = {slot["pilotname"] for slot in slots}
    return {"jobs": groups.total(), "pilots": sum(pod.metadata.name in registered for pod in pods)}


def main(address: str, tokens: str, kubeconfig: str, namespace: str) -> None:
    htcondor2.param["SEC_TOKEN_DIRECTORY"] = htcondor2.param["SEC_TOKEN_SYSTEM_DIRECTORY"] = tokens
    htcondor2.param["SEC_CLIENT_AUTHENTICATION"] = "REQUIRED"
    kubernetes.config.load_kube_config(kubeconfig)
    api = kubernetes.client.CoreV1Api()
    began, cpu = time.monotonic(), time.process_time()
    seen = cycle(htcondor2.Collector(address), api, namespace)
    figures = {"wall": time.monotonic() - began, "cpu": time.process_time() - cpu}
    print(json.dumps(seen | figures | {"memory": processes.memory_mib(os.getpid(), "VmHWM")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
