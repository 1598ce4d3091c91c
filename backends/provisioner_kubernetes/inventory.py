"""All of the service's pilots in the namespace, from their pods and their Jobs."""

import threading
from dataclasses import replace
from functools import partial

from provisioner.backend import Pilot
from provisioner_kubernetes.api import Api, ApiError, Json
from provisioner_kubernetes.cache import Cache
from provisioner_kubernetes.states import Handle, Ref, from_job, from_pod

MAX_DELETED = 20_000


class Inventory:
    def __init__(self, api: Api, selector: str, *, needs_jobs: bool, virtual: bool) -> None:
        self._from_pod = partial(from_pod, virtual=virtual)
        self.caches = {
            "pods": Cache(api, "pods", selector, self._from_pod, self._on_pod_deleted),
            "jobs": Cache(api, "jobs", selector, from_job),
        }
        self._needs_jobs, self._may_read_jobs = needs_jobs, True
        self._lock = threading.Lock()
        self._deleted: dict[str, Pilot] = {}  # the endings of deleted pods
        self._reported: set[str] = set()  # pilots whose deletion need not be reported

    def read(self) -> list[Pilot]:
        jobs = {job.name: job for job in self._jobs() if not job.terminating}  # a deleted Job makes no pod
        pilots: dict[str, Pilot] = {}
        for pod in self.caches["pods"].read():
            if pod.name in pilots and isinstance(pod.handle, Handle) and pod.handle.pod:
                # Rarely, a Job makes two pods. Both count, and the first keeps the name.
                pod = replace(pod, name=f"{pod.name}-{pod.handle.pod.uid[:8]}")
            pilots[pod.name] = pod
        with self._lock:
            deleted = {name: pod for name, pod in self._deleted.items() if name not in pilots}
            # A deleted pod's ending is reported while its Job exists. Without a Job, it is reported once.
            self._deleted = {
                name: pod for name, pod in self._deleted.items() if name in jobs or name in pilots
            }
            unreported = {
                name: pod for name, pod in deleted.items() if name in jobs or name not in self._reported
            }
            self._reported = {name for name in self._reported if name in pilots or name in jobs}
            self._reported.update(unreported, (name for name, pod in pilots.items() if pod.ending))
        return list((jobs | unreported | pilots).values())

    def find(self, name: str) -> Pilot | None:
        return next(
            (pilot for pilot in self.caches["pods"].read() + self._jobs() if pilot.name == name), None
        )

    def job_at_rest(self, job: Ref) -> Ref | None:
        """The Job's version, if it is suspended or finished."""
        handles = (pilot.handle for pilot in self._jobs() if isinstance(pilot.handle, Handle))
        return next((each.job for each in handles if each.job_at_rest and _is_of(each, job)), None)

    def has_other_pod(self, job: Ref, pod: Ref) -> bool:
        """Whether the Job has made another pod, which has not ended."""
        live = (pilot.handle for pilot in self.caches["pods"].read() if not pilot.ending)
        return any(
            isinstance(each, Handle) and _is_of(each, job) and each.pod and each.pod.uid != pod.uid
            for each in live
        )

    def forget(self, name: str) -> None:
        """We removed this pilot ourselves, so do not report its deletion."""
        with self._lock:
            self._reported.add(name)

    def close(self) -> None:
        for cache in self.caches.values():
            cache.close()
        self._may_read_jobs = True

    def _jobs(self) -> list[Pilot]:
        """Jobs are read with `workload = "pod"` too: some may be left from an earlier setting."""
        try:
            return self.caches["jobs"].read() if self._may_read_jobs else []
        except ApiError as error:
            if error.status != 403 or self._needs_jobs:
                raise
            self._may_read_jobs = False
            return []

    def _on_pod_deleted(self, pod: Json, known: Pilot | None) -> None:
        last = known if known and known.ending else self._from_pod(pod, gone=True)
        # A pod that only lost its labels also shows as deleted. So `remove` must not delete the pod.
        handle = last.handle._replace(pod=None) if isinstance(last.handle, Handle) else None
        with self._lock:
            if len(self._deleted) < MAX_DELETED:
                self._deleted[last.name] = replace(last, terminating=False, handle=handle)


def _is_of(handle: Handle, job: Ref) -> bool:
    return handle.job is not None and handle.job.uid == job.uid
