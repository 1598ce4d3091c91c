"""Follows every change to the pilots' pods, straight from the API server, and notes broken promises."""

import json
import threading
import time
from collections import Counter

import requests

from lab import cluster
from lab.cluster import Namespace, Object
from lab.host import LabError
from provisioner.backend import read_exit_record


def flavor(pod: Object) -> str:
    return str(pod["metadata"]["labels"]["pilot-provisioner/flavor"])


def has_ended(pod: Object) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def _container(pod: Object) -> Object:
    return dict(next((each["state"] for each in pod["status"].get("containerStatuses", ())), {}))


class PodWatch:
    def __init__(self, namespace: Namespace) -> None:
        self.quotas: dict[str, int] = {}  # the most live pods that a flavor may have
        self.peaks: Counter[str] = Counter()
        self.broken: list[str] = []
        self.seen: dict[str, Object] = {}  # the last state of every pod there has been
        self._present: dict[str, Object] = {}
        self._path, self._closed = namespace.path("Pod"), False
        self._version = self._list()
        threading.Thread(target=self._follow, daemon=True).start()

    def live(self, name: str) -> list[Object]:
        return [pod for pod in list(self._present.values()) if flavor(pod) == name and not has_ended(pod)]

    def made(self, name: str) -> int:
        return sum(flavor(pod) == name for pod in list(self.seen.values()))

    def causes(self) -> Counter[str]:
        """In the exit records."""
        ended = (_container(pod).get("terminated") for pod in list(self.seen.values()))
        records = (read_exit_record(each.get("message", ""), 0) for each in ended if each)
        return Counter(record.cause.value if record else "no record" for record in records)

    def close(self) -> None:
        self._closed = True

    def _list(self) -> str:
        listing = cluster.request("GET", self._path).json()
        self._present = {pod["metadata"]["uid"]: pod for pod in listing["items"]}
        for pod in listing["items"]:
            self._note("MODIFIED", pod)
        return str(listing["metadata"]["resourceVersion"])

    def _follow(self) -> None:
        while not self._closed:
            try:
                self._version = self._version or self._list()
                query = {"watch": "true", "resourceVersion": self._version, "timeoutSeconds": 10}
                with cluster.request("GET", self._path, params=query, stream=True) as stream:
                    for event in map(json.loads, stream.iter_lines()):
                        if event["type"] == "ERROR":  # a restarted server has forgotten its history
                            self._version = ""
                            break
                        self._version = event["object"]["metadata"]["resourceVersion"]
                        self._note(event["type"], event["object"])
            except (requests.RequestException, LabError, ValueError):
                time.sleep(0.5)

    def _note(self, kind: str, pod: Object) -> None:
        uid, name = pod["metadata"]["uid"], pod["metadata"]["name"]
        self.seen[uid] = self._present[uid] = pod
        if kind == "DELETED":
            del self._present[uid]
        if "running" in _container(pod) and (kind == "DELETED" or "deletionTimestamp" in pod["metadata"]):
            self.broken.append(f"pilot {name} was removed while it ran")
        live, most = len(self.live(flavor(pod))), self.quotas.get(flavor(pod), 0)
        self.peaks[flavor(pod)] = max(live, self.peaks[flavor(pod)])
        if kind == "ADDED" and live > most:
            self.broken.append(f"{name} made {live} {flavor(pod)} pilots, where {most} is the most")
