"""What has become of the calls that change one backend."""

import logging
import threading

from provisioner.backend import NoCapacity, Refusal
from provisioner.errors import error_text
from provisioner.model import LaunchResult, Pilot
from provisioner.reasons import Reason, Why

log = logging.getLogger(__name__)

LAUNCH_ERROR_SHOWN = 600  # unless a launch succeeds sooner


class CallLog:
    """It outlives reloads and leader terms, and is safe in any thread."""

    def __init__(self, backend: str) -> None:
        self.launches = 0  # that the backend has accepted
        self.launches_in_flight: set[str] = set()  # pilot names
        self._backend = backend
        self._errors: dict[str, str] = {}  # the latest of each kind of call
        self._launch_error_until = 0.0
        self._results: list[LaunchResult] = []
        self._lock = threading.RLock()

    def failed(self, kind: str, error: Exception) -> None:
        with self._lock:
            if kind not in self._errors:
                log.warning("backend %s: %s failed: %s", self._backend, kind, error_text(error))
            self._errors[kind] = error_text(error)

    def clear(self, kind: str) -> None:
        with self._lock:
            self._errors.pop(kind, None)

    def launch_accepted(self, pilot: Pilot, now: float) -> None:
        with self._lock:
            self.launches += 1
            self._results.append(LaunchResult(pilot.group, now, made_for=pilot.made_for))
            self.clear("launch")

    def launch_failed(self, pilot: Pilot, now: float, error: Exception) -> LaunchResult:
        if isinstance(error, Refusal):
            why, retry_after = Why(error.reason, str(error)), error.retry_after or 0
            result = LaunchResult(pilot.group, now, why, retry_after, bool(retry_after), pilot.made_for)
        else:
            result = LaunchResult(pilot.group, now, Why(Reason.LAUNCH_FAILED, error_text(error)), 0, True)
        with self._lock:
            self._results.append(result)
            if not isinstance(error, NoCapacity):  # a full backend is a reason to wait, not an error
                self._launch_error_until = now + result.retry_after + LAUNCH_ERROR_SHOWN
                self.failed("launch", error)
        return result

    def take_launch_results(self) -> list[LaunchResult]:
        with self._lock:
            results, self._results = self._results, []
        return results

    def error_text(self, now: float) -> str:
        """Every kind of call that fails. Empty if none does."""
        with self._lock:
            if now > self._launch_error_until:
                self.clear("launch")
            return "; ".join(f"{kind} failed: {text}" for kind, text in sorted(self._errors.items()))
