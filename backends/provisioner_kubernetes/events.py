"""Reads Events, to find why a pilot does not start or was stopped."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from provisioner.backend import Cause, Deadline, Pilot, State, time_left
from provisioner_kubernetes.api import Api, ApiError, Json
from provisioner_kubernetes.states import Handle, one_line, out_of_disk

CHECK_EVERY = 5
PAGES = 20
_BLOCKING = ("FailedMount", "FailedAttachVolume", "FailedMapVolume", "FailedCreatePodSandBox", "FailedCreate")


class StartupEvents:
    """Finds why pods do not start. The number of requests does not grow with the number of pods."""

    def __init__(self, api: Api, start_timeout: float) -> None:
        self._api, self._start_timeout = api, start_timeout
        self._known: dict[str, str] = {}  # by UID
        self._checked_at = float("-inf")

    def explain(self, pilots: Sequence[Pilot]) -> list[Pilot]:
        waiting = {uid: index for index, pilot in enumerate(pilots) if (uid := _unexplained(pilot))}
        now = time.time()
        # Most pilots start quickly, and then no Events are read.
        slow = any(now - pilots[index].created > CHECK_EVERY for index in waiting.values())
        if slow and time.monotonic() - self._checked_at > CHECK_EVERY:
            self._checked_at = time.monotonic()
            self._read_events(set(waiting))
        explained = list(pilots)
        for uid, index in waiting.items():
            pilot, detail = pilots[index], self._known.get(uid)
            if not detail and pilot.placed and now - pilot.placed > self._start_timeout:
                detail = "its container has not started within `start_timeout`"
            if detail:
                stuck = pilot.state is State.STARTING
                ours = stuck and not _may_be_jobs_fault(pilot, detail)
                explained[index] = replace(pilot, detail=detail, stuck=stuck, pilot_image_failed=ours)
        return explained

    def _read_events(self, uids: set[str]) -> None:
        known = {uid: text for uid, text in self._known.items() if uid in uids}
        try:
            with Deadline(time_left() / 2):
                for uid, event in _events(self._api, "type=Warning,reason!=FailedScheduling", uids):
                    if event.get("reason") in _BLOCKING:
                        known[uid] = one_line(event["reason"], event.get("message"))
                # A pod that is pulling its image already has its volumes and its network.
                for uid, _ in _events(self._api, "reason=Pulling", set(known)) if known else ():
                    known.pop(uid, None)
        except ApiError:
            return  # the pilots are still counted correctly, and `check` names a missing right
        self._known = known


class EvictionEvents:
    """An evicted pod that exits with 0 in time is Succeeded, and its status does not name the eviction."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._messages: dict[str, str] = {}  # by UID; empty if it was not evicted

    def explain(self, pilots: Sequence[Pilot]) -> list[Pilot]:
        stopped = {
            uid: index for index, pilot in enumerate(pilots) if (uid := _stopped_without_deletion(pilot))
        }
        messages = {uid: self._messages.get(uid, "") for uid in stopped}
        if new := stopped.keys() - self._messages.keys():
            # Without the right to list events, the cause stays `sigterm`, and `check` names the right.
            with suppress(ApiError), Deadline(time_left() / 2):
                for uid, event in _events(self._api, "reason=Evicted", new):
                    messages[uid] = event.get("message") or ""
        self._messages = messages
        explained = list(pilots)
        for uid, index in stopped.items():
            if (ending := pilots[index].ending) and (full := out_of_disk(ending, messages[uid])):
                explained[index] = replace(pilots[index], ending=full)
        return explained


def _may_be_jobs_fault(pilot: Pilot, detail: str) -> bool:
    """Whether a pilot may be stuck because of the user's own volume, or the job's image."""
    if detail.startswith(_BLOCKING):
        return bool(pilot.made_for.user) and detail.startswith("FailedMount")
    return bool(pilot.made_for.image) and isinstance(pilot.handle, Handle) and not pilot.handle.installing


def _stopped_without_deletion(pilot: Pilot) -> str | None:
    """The UID of a pod that got SIGTERM although nobody deleted it."""
    handle = pilot.handle
    if pilot.terminating or not (pilot.ending and pilot.ending.cause is Cause.SIGTERM):
        return None
    return handle.pod.uid if isinstance(handle, Handle) and handle.pod else None


def _events(api: Api, fields: str, uids: set[str]) -> Iterator[tuple[str, Json]]:
    for page in islice(api.pages(api.path("events"), fieldSelector=fields), PAGES):
        for event in page["items"] or ():
            if (uid := event["involvedObject"].get("uid")) in uids:
                yield uid, event


def _unexplained(pilot: Pilot) -> str | None:
    handle = pilot.handle
    if pilot.started or pilot.ending or pilot.stuck or pilot.terminating or not isinstance(handle, Handle):
        return None
    if handle.pod:
        return handle.pod.uid if pilot.placed else None
    return handle.job.uid if handle.job else None


def history(api: Api, names: Sequence[str]) -> tuple[str, ...]:
    """The Events of the named objects, oldest first."""
    lines: list[str] = []
    for name in dict.fromkeys(names):
        lines += api.list_all(api.path("events"), _line, fieldSelector=f"involvedObject.name={name}")[0]
    return tuple(sorted(lines, key=lambda line: line[:20]))


def _line(event: Json) -> str:
    at = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
    return f"{at} {one_line(event.get('reason'), event.get('message'))}"
