"""Asks pilots to drain at random moments, and reads from the jobs' event logs whether any job suffered."""

import random
import re
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any

from lab.pool import Schedd
from lab.service import BACKEND
from provisioner.backend import BackendError, DrainReason
from provisioner.testing import make_backend

EVENTS = "events"  # the jobs' log file
LONGEST_GAP = 20  # seconds between two requests
_EVENT_NAMES = {"001": "started", "004": "evicted", "005": "ended", "007": "shadow failed", "012": "held"}


class RandomDrains:
    """It bypasses the service's faults, as `provisioner drain` on another host would."""

    def __init__(self, table: dict[str, Any], seed: int) -> None:
        self.asked: list[str] = []
        self._backend = make_backend(table | {"timeout": "5s"}, name=BACKEND, service="default")
        self._random, self._closed = random.Random(seed), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        self._backend.close()

    def ask(self, name: str = "") -> None:
        """The pilot of this name, or else any that runs."""
        pilots = [p for p in self._backend.observe().pilots if p.started and not (p.ending or p.drain)]
        if pilots := [pilot for pilot in pilots if name in ("", pilot.name)]:
            pilot = self._random.choice(pilots)
            self._backend.drain(pilot, DrainReason.OPERATOR)
            self.asked.append(pilot.name)

    def _run(self) -> None:
        while not self._closed.wait(self._random.uniform(0, LONGEST_GAP)):
            with suppress(BackendError):  # the API server or the controller may be down
                self.ask()


def job_events(schedd: Schedd) -> dict[str, list[str]]:
    log, events = schedd.home() / EVENTS, defaultdict(list)
    text = log.read_text() if log.exists() else ""
    for code, cluster, process in re.findall(r"^(\d{3}) \((\d+)\.(\d+)\.", text, re.MULTILINE):
        if code in _EVENT_NAMES:
            events[f"{schedd.name}#{int(cluster)}.{int(process)}"].append(_EVENT_NAMES[code])
    return events
