"""How far the demo has got, by the word of HTCondor and Kubernetes rather than of the service."""

import json
import statistics
import threading
from collections import Counter
from collections.abc import Iterable

import requests
from rich import box
from rich.table import Table

from lab import cluster
from lab.cases import Case
from lab.cluster import Namespace, Object
from lab.daemons import Ad
from lab.host import LabError
from provisioner.backend import read_exit_record
from provisioner.model import Cause, Ending
from provisioner_kubernetes import identity

JOB_STATES = ("waiting", "running", "completed")
PILOT_STATES = ("queued", "starting", "idle", "busy", "ended")
DELETED = "deleted"
"""A key that `PodWatch` adds to the last state of a pod that is gone."""


class PodWatch:
    """The last state of every pod there has been. Polling would miss those that are soon cleared."""

    def __init__(self, namespace: Namespace) -> None:
        self._pods: dict[str, Object] = {}
        path = namespace.path("Pod")
        stream = cluster.request("GET", path, params={"watch": "true"}, stream=True, timeout=None)
        self._reader = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._reader.start()

    def pods(self) -> list[Object]:
        if not self._reader.is_alive():
            raise LabError("the API server ended the watch on the pods")
        return list(self._pods.values())

    def _read(self, stream: requests.Response) -> None:
        try:
            for event in map(json.loads, stream.iter_lines()):
                pod = event["object"]
                self._pods[pod["metadata"]["name"]] = {**pod, DELETED: event["type"] == "DELETED"}
        except requests.RequestException:
            return  # as when the lab ends


class Progress:
    def __init__(
        self,
        cases: dict[int, Case],
        jobs: list[Ad],
        pods: list[Object],
        claims: dict[str, int],
        seconds: float,
    ) -> None:
        """`cases` is by cluster id, `claims` by registered pilot. Of two ads of one job, the later counts."""
        self.cases = cases
        self.jobs = {(job["ClusterId"], job["ProcId"]): job for job in jobs}
        self.seconds = seconds
        self._claims = claims
        self.withdrawn = [pod for pod in pods if pod[DELETED] and not pod["spec"].get("nodeName")]
        self.pods = [pod for pod in pods if pod not in self.withdrawn]

    def finished(self) -> bool:
        pilots = {self._pilot_state(pod) for pod in self.pods}
        return self._job_counts()["completed"] == self._total() and pilots == {"ended"}

    def problems(self) -> list[str]:
        found = [
            f"job {cluster_id}.{number} did not complete: "
            + str(job.get("HoldReason") or f"status {job['JobStatus']}, exit code {job.get('ExitCode')}")
            for (cluster_id, number), job in self.jobs.items()
            if _job_state(job) == "failed"
        ]
        for cluster_id, case in self.cases.items():
            if self._job_counts(cluster_id)["completed"] == case.expected.jobs:
                found += [f"{case.name} gave a wrong result: {words}" for words in case.wrong_files()]
        for pod in self.pods:
            ending = _ending(pod)
            by_itself = ending and ending.cause in (Cause.IDLE, Cause.LIFETIME)
            if self._pilot_state(pod) == "ended" and not by_itself:
                why = f"{ending.cause} {ending.detail}".strip() if ending else "it left no exit record"
                found.append(f"pilot {pod['metadata']['name']} did not end on its own limits: {why}")
        return found

    def line(self) -> str:
        counts = {"jobs": self._job_counts(), "pilots": Counter(map(self._pilot_state, self.pods))}
        return " | ".join(
            f"{what}: " + (", ".join(f"{count[s]} {s}" for s in states if count[s]) or "none")
            for (what, count), states in zip(counts.items(), (JOB_STATES, PILOT_STATES), strict=True)
        )

    def tables(self) -> list[Table]:
        jobs = _table(f"Jobs, at {self.seconds:.0f} s", ("name", "each asks for"), JOB_STATES)
        for cluster_id, case in self.cases.items():
            job = self.jobs.get((cluster_id, 0))
            size = _size(job["RequestCpus"], job["RequestMemory"], job.get("RequestGPUs", 0)) if job else ""
            jobs.add_row(case.name, size, *_cells(self._job_counts(cluster_id), JOB_STATES))
        groups: dict[tuple[str, str], Counter[str]] = {}
        for pod in self.pods:
            _, flavor, shape = identity.read(pod).group
            size = _size(shape.cpus, shape.memory_mib, shape.gpus)
            groups.setdefault((flavor, size), Counter())[self._pilot_state(pod)] += 1
        pilots = _table("Pilots", ("flavor", "shape"), PILOT_STATES)
        for names, count in sorted(groups.items()):
            pilots.add_row(*names, *_cells(count, PILOT_STATES))
        return [jobs, pilots]

    def results(self) -> Table:
        """The files that have arrived on the access point."""
        table = _table("Output", ("file", "text"), ())
        for case in self.cases.values():
            for file in (case.folder / name for name in case.expected.files):
                if file.is_file():
                    text = "; ".join(file.read_text(errors="replace").splitlines())
                    table.add_row(f"{case.name}/{file.name}", text)
        return table

    def summary(self) -> str:
        completed = self._job_counts()["completed"]
        lines = [f"{completed} of {self._total()} jobs completed, in a run of {self.seconds:.0f} s."]
        started = [job for job in self.jobs.values() if "JobStartDate" in job]
        if waits := [job["JobStartDate"] - job["QDate"] for job in started]:
            lines.append(f"They waited {statistics.median(waits):.0f} s (median), {max(waits)} s at most.")
        endings = [ending for pod in self.pods if (ending := _ending(pod))]
        causes = ", ".join(f"{n} {cause}" for cause, n in Counter(e.cause for e in endings).items())
        unused = sum(not ending.jobs_run for ending in endings)
        lines.append(f"{len(self.pods)} pilots started, of which {unused} ran no job.")
        lines.append(f"Their exit records: {causes or 'none'}.")
        if self.withdrawn:
            lines.append(f"{len(self.withdrawn)} more were withdrawn while they were still queued.")
        return "\n".join(lines)

    def _total(self) -> int:
        return sum(case.expected.jobs for case in self.cases.values())

    def _job_counts(self, only: int | None = None) -> Counter[str]:
        return Counter(_job_state(job) for job in self.jobs.values() if only in (None, job["ClusterId"]))

    def _pilot_state(self, pod: Object) -> str:
        if pod[DELETED] or pod["status"]["phase"] in ("Succeeded", "Failed"):
            return "ended"
        if not pod["spec"].get("nodeName"):
            return "queued"
        claims = self._claims.get(pod["metadata"]["name"])
        return "starting" if claims is None else "busy" if claims else "idle"


def _job_state(job: Ad) -> str:
    if job["JobStatus"] == 4 and job.get("ExitCode") == 0:
        return "completed"
    return {1: "waiting", 2: "running", 6: "running"}.get(job["JobStatus"], "failed")


def _ending(pod: Object) -> Ending | None:
    for container in pod["status"].get("containerStatuses", ()):
        return read_exit_record(container["state"].get("terminated", {}).get("message", ""), 0)
    return None


def _size(cpus: int, memory_mib: int, gpus: int) -> str:
    return f"{cpus} CPU, {memory_mib} MiB" + (f", {gpus} GPU" if gpus else "")


def _table(title: str, names: Iterable[str], states: Iterable[str]) -> Table:
    table = Table(*names, title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for state in states:
        table.add_column(state, justify="right")
    return table


def _cells(count: Counter[str], states: Iterable[str]) -> list[str]:
    return [str(count[state] or "") for state in states]
