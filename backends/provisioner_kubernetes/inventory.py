"""All of the service's pilots in the namespace, from their pods and their Jobs."""

import threading
from dataclasses import replace
from functools import partial

from provisioner.backend import Pilot
from provisioner_kubernetes.api import Api, ApiError, Json
from provisioner_kubernetes.cache import Cache
from provisioner_kubernetes.states import Handle, from_job, from_pod

MOST_DEPARTED = 20_000


class Inventory:
    def __init__(self, api: Api, selector: str, *, needs_jobs: bool, virtual: bool) -> None:
        self._from_pod = partial(from_pod, virtual=virtual)
        self.caches = {
            "pods": Cache(api, "pods", selector, self._from_pod, self._depart),
            "jobs": Cache(api, "jobs", selector, from_job),
        }
        self._needs_jobs, self._may_read_jobs = needs_jobs, True
        self._lock = threading.Lock()
        self._departed: dict[str, Pilot] = {}  # deleted pods, whose ending nothing else remembers
        self._accounted: set[str] = set()  # pilots that need no such report

    def read(self) -> list[Pilot]:
        jobs = {job.name: job for job in self._jobs() if not job.terminating}  # a deleted Job makes no pod
        pilots: dict[str, Pilot] = {}
        for pod in self.caches["pods"].read():
            if pod.name in pilots and isinstance(pod.handle, Handle) and pod.handle.pod:
                # Rarely, a Job makes two pods. Both count, and the first keeps the name.
                pod = replace(pod, name=f"{pod.name}-{pod.handle.pod.uid[:8]}")
            pilots[pod.name] = pod
        with self._lock:
            departed = {name: pod for name, pod in self._departed.items() if name not in pilots}
            # An ending is told for as long as its Job stays, or else once.
            self._departed = {
                name: pod for name, pod in self._departed.items() if name in jobs or name in pilots
            }
            news = {
                name: pod for name, pod in departed.items() if name in jobs or name not in self._accounted
            }
            self._accounted = {name for name in self._accounted if name in pilots or name in jobs}
            self._accounted.update(news, (name for name, pod in pilots.items() if pod.ending))
        return list((jobs | news | pilots).values())

    def find(self, name: str) -> Pilot | None:
        return next(
            (pilot for pilot in self.caches["pods"].read() + self._jobs() if pilot.name == name), None
        )

    def forget(self, name: str) -> None:
        """We removed it ourselves, so its going is no news."""
        with self._lock:
            self._accounted.add(name)

    def close(self) -> None:
        for cache in self.caches.values():
            cache.close()
        self._may_read_jobs = True

    def _jobs(self) -> list[Pilot]:
        """Read whatever the workload, as some may be left from before it was changed."""
        try:
            return self.caches["jobs"].read() if self._may_read_jobs else []
        except ApiError as error:
            if error.status != 403 or self._needs_jobs:
                raise
            self._may_read_jobs = False
            return []

    def _depart(self, pod: Json, known: Pilot | None) -> None:
        last = known if known and known.ending else self._from_pod(pod, gone=True)
        # A pod that only lost its labels is reported as deleted too, so clearing this must never touch it.
        handle = last.handle._replace(pod=None) if isinstance(last.handle, Handle) else None
        with self._lock:
            if len(self._departed) < MOST_DEPARTED:
                self._departed[last.name] = replace(last, terminating=False, handle=handle)
