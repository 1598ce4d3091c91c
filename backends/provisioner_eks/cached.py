"""A cache of AWS replies. It refreshes in the background, so no caller waits past its deadline."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from provisioner.backend import BackendError, Deadline, time_left

T = TypeVar("T")

THREAD = "aws-read"
RETRY_AFTER = 15
ABANDON_AFTER = 300  # a credential helper can hang for ever
MAX_THREADS = 4  # of one cache; an abandoned thread cannot be stopped


@dataclass(frozen=True, repr=False)
class Entry(Generic[T]):
    value: T
    fresh_for: float  # after this it is refreshed, but can still be used
    usable_for: float


class Cached(Generic[T]):
    """Each load runs in a thread, because the SDK has no timeout for a whole call or for credentials."""

    def __init__(self, what: str, load: Callable[[], Entry[T]], timeout: float) -> None:
        self._what, self._load, self._timeout = what, load, timeout
        self._lock = threading.Lock()
        self._entry: Entry[T] | None = None
        self._attempt: Future[T] = Future()
        self._read_at = self._next_attempt = -math.inf
        self._threads = 0
        self.error = ""  # why the latest attempt failed

    def get(self) -> T:
        with self._lock:
            now, entry = time.monotonic(), self._entry
            age = now - self._read_at
            stale = not (entry and age < entry.fresh_for)
            if stale and now >= self._next_attempt and self._threads < MAX_THREADS:
                self._threads += 1
                self._attempt, self._next_attempt = Future(), now + ABANDON_AFTER
                threading.Thread(target=self._run, args=(self._attempt,), name=THREAD, daemon=True).start()
            if entry and age < entry.usable_for:
                return entry.value
            attempt = self._attempt
        with Deadline(self._timeout):
            try:
                error = attempt.exception(time_left())
            except TimeoutError:
                raise BackendError(f"AWS did not give {self._what} in time") from None
        if error:
            raise BackendError(str(error))
        return attempt.result()

    def discard(self, older_than: float) -> None:
        with self._lock:
            if time.monotonic() - self._read_at >= older_than:
                self._entry = None

    def _run(self, attempt: Future[T]) -> None:
        began = time.monotonic()
        try:
            entry = self._load()
        except Exception as error:
            known = isinstance(error, BackendError)
            with self._lock:
                self._threads -= 1
                self.error = str(error) if known else f"{self._what} cannot be read: {error!r}"
                self._next_attempt = time.monotonic() + RETRY_AFTER
                attempt.set_exception(BackendError(self.error))
        else:
            with self._lock:
                self._threads -= 1
                self._entry, self._read_at, self._next_attempt, self.error = entry, began, -math.inf, ""
                attempt.set_result(entry.value)
