"""Our pods, or our Jobs, kept up to date by a watch, so that reading them costs no request."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from provisioner.backend import BackendError, CancelToken, Deadline, Pilot, time_left
from provisioner_kubernetes.api import Api, Json
from provisioner_kubernetes.states import with_earlier

WATCH_SECONDS = 20  # short, because a dead connection shows only when the watch does not end on time


class _Entry(NamedTuple):
    version: int
    pilot: Pilot


class Cache:
    """A thread lists and then watches. After any error it ends, and the next read lists again."""

    def __init__(
        self,
        api: Api,
        resource: str,
        selector: str,
        convert: Callable[[Json], Pilot],
        on_delete: Callable[[Json, Pilot | None], None] = lambda *_: None,
    ) -> None:
        self._api, self._resource, self._selector = api, resource, selector
        self._convert, self._on_delete = convert, on_delete
        self._changed = threading.Condition()
        self._entries: dict[str, _Entry] = {}  # by UID
        self._version = 0  # every change up to this one is in the entries
        self._listed = False
        self._error: BackendError | None = None
        self._stop = CancelToken()
        self._thread: threading.Thread | None = None

    def read(self) -> list[Pilot]:
        with self._changed:
            # This includes a call that `close` has cancelled. Nothing would stop a thread that it started.
            if Deadline.current().expired:
                raise BackendError(f"the API server did not list the {self._resource} in time")
            if restarted := self._thread is None or self._error is not None:
                self._listed, self._error, self._stop = False, None, CancelToken()
                name = f"watch {self._resource}"
                self._thread = threading.Thread(target=self._run, args=[self._stop], name=name, daemon=True)
                self._thread.start()
            if not self._changed.wait_for(lambda: self._listed or self._error, time_left()):
                raise BackendError(f"the API server did not list the {self._resource} in time")
            # A list that was just made is still valid, even if the watch after it has failed.
            if self._error and not (restarted and self._listed):
                raise self._error
            return [entry.pilot for entry in self._entries.values()]

    def note(self, item: Json) -> None:
        """Store the reply to our own write, which the watch may not have shown yet."""
        with self._changed:
            if self._thread and _version(item) > self._version:
                self._store(item)

    def close(self) -> None:
        with self._changed:
            thread, self._thread = self._thread, None
            self._stop.cancel()
            self._entries, self._version, self._listed = {}, 0, False
            self._fail(BackendError("the backend was closed"))
        if thread:
            thread.join(1)  # it takes longer only while it connects, and then ends by itself

    def _run(self, stop: CancelToken) -> None:
        try:
            with Deadline(math.inf, stop):
                self._list(stop)
                self._watch(stop)
        except Exception as error:
            with self._changed:
                if not stop.cancelled:
                    unexpected = BackendError(f"the {self._resource} cannot be understood: {error!r}")
                    self._fail(error if isinstance(error, BackendError) else unexpected)

    def _fail(self, error: BackendError) -> None:
        self._error = error
        self._changed.notify_all()

    def _list(self, stop: CancelToken) -> None:
        items, version = self._api.list_all(
            self._api.path(self._resource),
            lambda item: (item["metadata"]["uid"], _Entry(_version(item), self._convert(item))),
            labelSelector=self._selector,
        )
        with self._changed:
            if not stop.cancelled:
                # Keep what we wrote while the list was being read.
                newer = {uid: entry for uid, entry in self._entries.items() if entry.version > int(version)}
                self._entries, self._version, self._listed = dict(items) | newer, int(version), True
                self._changed.notify_all()

    def _watch(self, stop: CancelToken) -> None:
        def apply(kind: str, item: Json) -> None:
            with self._changed:
                if stop.cancelled:
                    return
                self._version = _version(item)
                if kind == "DELETED":
                    old = self._entries.pop(item["metadata"]["uid"], None)
                    self._on_delete(item, old.pilot if old else None)
                elif kind != "BOOKMARK":
                    self._store(item)

        while not stop.cancelled:
            began, path, version = time.monotonic(), self._api.path(self._resource), self._version
            self._api.watch(path, apply, WATCH_SECONDS, labelSelector=self._selector, resourceVersion=version)
            if time.monotonic() - began < 1:
                raise BackendError(f"the API server ended the watch of {self._resource} at once")

    def _store(self, item: Json) -> None:
        uid, version = item["metadata"]["uid"], _version(item)
        old = self._entries.get(uid)
        if not old or old.version < version:  # the watch repeats the reply to each write of ours
            pilot = self._convert(item)
            self._entries[uid] = _Entry(version, with_earlier(pilot, old.pilot) if old else pilot)


def _version(item: Json) -> int:
    return int(item["metadata"].get("resourceVersion") or 0)
