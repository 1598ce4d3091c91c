"""Fills the lab: real idle jobs, real pod objects and real slot ads, all copies of one real pilot."""

import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lab import cluster, host, node
from lab.cluster import Namespace, Object
from lab.host import wait_for
from lab.pool import Pool, Schedd
from lab.service import Service

T = TypeVar("T")

THREADS = 8
UPDATED = 0.05  # of the slots in a cycle: a startd reports every 5 minutes, and we poll every 15 s
SUBMISSION = 100_000  # jobs in one transaction


def in_threads(function: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(function, items))


def submit(schedd: Schedd, jobs: int, classes: int, submitters: int = 0) -> None:
    """`submitters` must divide `classes`. With none, the jobs have no accounting group."""
    group = f'user = $(Process) % {submitters}\n+AccountingGroup = "user$INT(user)"' if submitters else ""
    for done in range(0, jobs, SUBMISSION):
        schedd.submit(f"""
executable = /bin/true
cpus = 1 + $(Process) % {classes} % 4
memory = 1000 + $(Process) % {classes} * 37 % 16000
disk = 1000000 + $(Process) % {classes}
request_cpus = $INT(cpus)
request_memory = $INT(memory)
request_disk = $INT(disk)
{group}
queue {min(SUBMISSION, jobs - done)}""")


def submit_by_restart(schedd: Schedd, jobs: int, classes: int) -> None:
    """The same jobs, much sooner: one of each class is submitted, and copied in the schedd's own log."""
    submit(schedd, classes, classes)
    schedd.stop("schedd")
    log = schedd.folder / "spool" / "job_queue.log"
    text = log.read_text()
    records = ["".join(re.findall(rf"(?m)^10[13] 1\.{proc} .*\n", text)) for proc in range(classes)]
    with log.open("a") as file:
        for proc in range(classes, jobs):
            first = proc % classes
            record = records[first].replace(f" 1.{first} ", f" 1.{proc} ")
            file.write(record.replace(f" ProcId {first}\n", f" ProcId {proc}\n"))
    schedd.start("schedd")
    wait_for(lambda: schedd.condor("condor_q", "-totals"), "the schedd to load its queue", 600)


def real_pilot(pool: Pool, namespace: Namespace, service: Service) -> tuple[Object, str]:
    """The pod and the slot ad of a pilot that is running a job. It is then removed."""
    cluster_id = pool.submit("executable = /bin/sleep\narguments = 600\nqueue")
    service.start()
    busy = ("condor_status", "-long", "-constraint", "PartitionableSlot && NumDynamicSlots > 0")
    ad = wait_for(lambda: pool.condor(*busy).strip(), "a busy pilot")
    [pod] = wait_for(lambda: namespace.pods(phase="Running"), "its pod to be reported")
    service.stop()
    pool.condor("condor_rm", str(cluster_id))
    namespace.delete("Pod")
    wait_for(lambda: not (namespace.pods() or pool.slots() or pool.jobs()), "the pilot to leave")
    return pod, ad


def copy_of(pod: Object, name: str) -> Object:
    metadata = {key: pod["metadata"][key] for key in ("name", "labels", "annotations")}
    text = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]})
    return dict(json.loads(text.replace(metadata["name"], name)))


def pilot_name(number: int) -> str:
    """Of the form that the service gives."""
    return "default-" + f"{number:012}".translate(str.maketrans("0123456789", "abcdefghij"))


def add_pilots(pool: Pool, namespace: Namespace, pilot: tuple[Object, str], count: int) -> list[str]:
    """The pods are bound to a node that has no kubelet, and are given the real one's status.

    Returns a command that advertises a cycle's share of the slots again.
    """
    pod, ad = pilot
    pod["spec"]["nodeName"] = namespace.add_node("made-up")
    names = [pilot_name(number) for number in range(count)]

    def make(name: str) -> None:
        cluster.request("POST", namespace.path("Pod"), json=copy_of(pod, name))
        namespace.patch("Pod", f"{name}/status", {"status": pod["status"]})

    in_threads(make, names)
    file, batch = pool.folder / "slots", round(count * UPDATED)
    advertise = [*node.enter(), "env", f"CONDOR_CONFIG={pool.config_file}", "condor_advertise", "-multiple"]
    advertise += ["UPDATE_STARTD_AD", str(file)]
    ad = re.sub(r"(?m)^LastHeardFrom = .*\n", "", ad)  # or the collector would keep it
    for start in range(0, count, batch):
        ads = (ad.replace(pod["metadata"]["name"], name) for name in names[start : start + batch])
        file.write_text("\n\n".join(ads) + "\n")
        host.run(*advertise)
    wait_for(lambda: len(pool.condor("condor_status", "-af", "PilotName").split()) == count, "the slot ads")
    return advertise


def remove_pods(namespace: Namespace) -> None:
    """Deleting the whole collection in one call would time out."""
    while pods := cluster.request("GET", namespace.path("Pod"), params={"limit": 500}).json()["items"]:
        in_threads(lambda pod: namespace.delete("Pod", pod["metadata"]["name"], grace=0), pods)
