"""A launch is four calls: create, declare the token file, upload it, submit. It can stop after any."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from provisioner.backend import (
    Backend,
    BackendError,
    Changed,
    Deadline,
    Finding,
    Flavor,
    Launch,
    NoCapacity,
    Observation,
    Pilot,
    PilotReport,
    Refusal,
    Rejected,
    State,
    read_secret,
)
from provisioner_lancium.api import Api, ApiError
from provisioner_lancium.checks import problems_of
from provisioner_lancium.draining import DrainRequests
from provisioner_lancium.jobs import TOKEN_FILE, Job, ending_of, in_blocks, job_for, pilot_named, timestamp
from provisioner_lancium.settings import LanciumSettings

WAITING = ("created", "submitted", "queued", "ready")
ENDED = ("finished", "error")
GONE = "delete pending"
OUTPUT_TIMEOUT = 600  # seconds that an ended job's output may take to arrive, from the first request


class Entry(NamedTuple):
    """One of the service's jobs in the account's list."""

    id: int
    status: str
    pilot: Pilot


class LanciumBackend(Backend[LanciumSettings]):
    settings_model = LanciumSettings
    concurrency = 4

    def __init__(self, name: str, settings: LanciumSettings, service: str) -> None:
        super().__init__(name, settings, service)
        self._api = Api(settings.url, settings.api_key_file)
        self._drains = DrainRequests(self._api)
        self._started: dict[int, float] = {}  # the API has no start time, so this is when we first saw it run
        self._ended: dict[int, Pilot] = {}
        self._output_asked_at: dict[
            int, float
        ] = {}  # when an ended job's output was first found not to be ready

    def flavors(self) -> tuple[Flavor, ...]:
        return tuple(map(in_blocks, super().flavors()))

    def observe(self) -> Observation:
        # An ending takes two calls. Those that are not read in half the time wait for the next cycle.
        endings_deadline = Deadline(self.settings.timeout / 2)
        with self._deadline():
            entries = self._list()
        ids = {entry.id for entry in entries}
        self._started = {key: value for key, value in self._started.copy().items() if key in ids}
        self._ended = {key: value for key, value in self._ended.copy().items() if key in ids}
        self._output_asked_at = {
            key: value for key, value in self._output_asked_at.copy().items() if key in ids
        }
        originals = _without_duplicates(entries)
        # We never finish another backend's half-made launch, so it must not count as a pilot on its way.
        others = [entry for entry in originals if not self._is_ours(entry) and entry.status != "created"]
        running = [entry.id for entry in originals if entry.status == "running" and entry.pilot.drainable]
        with Deadline(self.settings.timeout / 10):
            self._drains.refresh(running, ids)
        with endings_deadline:
            pilots = tuple(map(self._pilot, filter(self._is_ours, originals)))
            renamed = tuple(map(self._pilot, others))
        return Observation(self.flavors(), pilots, others=renamed, cannot_drain="")

    def launch(self, launch: Launch) -> None:
        job, token = job_for(launch, self.settings, self.service), self.pilot_token()
        with self._deadline():
            for entry in _without_duplicates(self._list()):
                if entry.pilot.name == launch.pilot.name:
                    self._resume(entry, token)
                    return
            try:
                made = self._api.fetch("POST", "/jobs", "job", {"job": job})
            except ApiError as error:
                raise _refusal(error) or error from None
            self._submit(made, token)

    def maintain(self) -> None:
        with self._deadline():
            entries = list(filter(self._is_ours, self._list()))
            originals = {entry.id for entry in _without_duplicates(entries)}
            for entry in (entry for entry in entries if entry.status == "created"):
                if entry.id in originals:
                    token = self.pilot_token()
                    with suppress(Refusal):  # the job is deleted, and the next launch reports the reason
                        self._resume(entry, token)
                else:
                    self._delete(entry.id, ("created",))

    def remove(self, pilot: Pilot) -> None:
        assert isinstance(pilot.handle, int)
        with self._deadline():
            self._delete(pilot.handle, ENDED if pilot.state is State.ENDED else WAITING)

    def drain(self, pilot: Pilot, reason: str) -> None:
        assert isinstance(pilot.handle, int)
        with self._deadline():
            try:
                self._drains.write(pilot.handle, reason)
            except ApiError as error:
                if error.status not in (404, 409):
                    raise _refusal(error) or error from None
                if self._status(pilot.handle) not in (*ENDED, GONE):
                    raise Changed(f"job {pilot.handle} can be asked only once it runs; try again") from None

    def evict(self, pilot: Pilot) -> None:
        """A terminated job keeps no output. So it is deleted too, or it would count as a failed pilot."""
        assert isinstance(pilot.handle, int)
        with self._deadline():
            for method, path, body in (("POST", "/terminate", {}), ("DELETE", "", None)):
                try:
                    self._api.call(method, f"/jobs/{pilot.handle}{path}", body)
                except ApiError as error:
                    if error.status not in (404, 409):  # it is gone, or is neither queued nor running
                        raise

    def render(self, launch: Launch) -> str:
        return json.dumps({"job": job_for(launch, self.settings, self.service)}, indent=2)

    def check(self, launches: Sequence[Launch]) -> Iterator[Finding]:
        try:
            with self._deadline():
                self._list()
            yield Finding(f"API at {self.settings.url}")
            for launch in launches:
                subject = f"flavor {launch.pilot.group.flavor}"
                job = job_for(launch, self.settings, self.service)
                with self._deadline():
                    problems = list(problems_of(job, self._api))
                yield from [Finding(subject, *problem) for problem in problems] or [Finding(subject)]
        except BackendError as error:
            yield Finding(f"API at {self.settings.url}", str(error), "check `url` and `api_key_file`")

    def report(self, pilot: Pilot) -> PilotReport:
        assert isinstance(pilot.handle, int)
        with self._deadline():
            job = self._api.fetch("GET", f"/jobs/{pilot.handle}", "job")
            streams = ("stderr.txt", "stdout.txt") if job.get("status") in ENDED else ()
            log = "".join(self._output(pilot.handle, stream) or "" for stream in streams)
        fields = ("id", "status", "submitted_at", "completed_at", "exit_code", "error_string", "cost")
        return PilotReport(tuple(f"{key}: {job[key]}" for key in fields if job.get(key) is not None), log)

    def pilot_token(self) -> str:
        return read_secret(self.settings.token_file)

    def close(self) -> None:
        self._api.close()

    def _deadline(self) -> Deadline:
        return Deadline(self.settings.timeout)

    def _is_ours(self, entry: Entry) -> bool:
        return entry.pilot.group.backend == self.name

    def _list(self) -> list[Entry]:
        jobs = self._api.fetch("GET", "/jobs", "jobs")
        try:
            return [
                Entry(int(job["id"]), job["status"], pilot)
                for job in jobs
                if (pilot := pilot_named(job["name"], self.service)) and job["status"] != GONE
            ]
        except (KeyError, TypeError, ValueError):
            raise BackendError(f"{self.settings.url}/jobs is not a list of jobs; check `url`") from None

    def _pilot(self, entry: Entry) -> Pilot:
        pilot = replace(entry.pilot, handle=entry.id, drain=self._drains.reason(entry.id))
        if entry.status in WAITING:
            return replace(pilot, detail="not submitted yet" if entry.status == "created" else entry.status)
        # A status that we do not know counts as running, so that the pilot is never removed.
        if entry.status not in ENDED:
            started = self._started.setdefault(entry.id, time.time())
            return replace(pilot, state=State.STARTING, placed=started, started=started)
        with suppress(BackendError):
            if ended := self._ended.get(entry.id) or self._read_ending(entry.id, pilot):
                self._ended[entry.id] = ended
                return ended
        started = self._started.get(entry.id, pilot.created)
        return replace(pilot, state=State.STARTING, placed=started, started=started, terminating=True)

    def _read_ending(self, job_id: int, pilot: Pilot) -> Pilot | None:
        job = self._api.fetch("GET", f"/jobs/{job_id}", "job")
        output = self._output(job_id, "stdout.txt")
        now = time.monotonic()
        if output is None and now - self._output_asked_at.setdefault(job_id, now) < OUTPUT_TIMEOUT:
            return None
        started = self._started.get(job_id) or (timestamp(job, "submitted_at") if output else None)
        ending = ending_of(job, output or "")
        return replace(pilot, state=State.ENDED, placed=started, started=started, ending=ending)

    def _output(self, job_id: int, stream: str) -> str | None:
        """The end of a stream. None means "ask again"."""
        try:
            reply = self._api.call("GET", f"/jobs/{job_id}/output/{stream}", headers={"Range": "bytes=-8192"})
        except ApiError as error:
            if error.status is None:
                raise
            return "" if error.status in (301, 404, 416) else None
        return None if reply.status == 202 else reply.body[-8192:].decode(errors="replace")

    def _resume(self, entry: Entry, token: str) -> None:
        # Finishing is safer than deleting: a submit that got no answer may still be on its way.
        if entry.status == "created":
            job = self._api.fetch("GET", f"/jobs/{entry.id}", "job")
            self._submit(job, token)

    def _submit(self, job: Job, token: str) -> None:
        path = f"/jobs/{job['id']}"
        try:
            self._upload(job, f"{token}\n".encode())
            self._api.call("POST", f"{path}/submit", {})
        except ApiError as error:
            if error.status == 409:  # submitted already; if not, `maintain` finds it again
                return
            if not (refusal := _refusal(error)):
                raise
            with suppress(Changed):  # the refusal came from a proxy, and the job was submitted
                self._delete(job["id"], ("created",))
                raise refusal from None

    def _upload(self, job: Job, content: bytes) -> None:
        path = f"/jobs/{job['id']}/data"
        for record in job.get("input_files") or ():
            if record.get("upload_complete"):
                return
            self._api.call("DELETE", f"{path}/{record['id']}")  # the token may have changed size
        wanted = {"name": TOKEN_FILE, "source_type": "file", "source": TOKEN_FILE, "size": len(content)}
        record = self._api.fetch("POST", path, "input_file", {"input_file": {**wanted, "cache": False}})
        self._api.upload(f"{path}/{record['id']}", content)

    def _status(self, job_id: int) -> object:
        try:
            return self._api.fetch("GET", f"/jobs/{job_id}", "job").get("status")
        except ApiError as error:
            if error.status != 404:
                raise
            return GONE

    def _delete(self, job_id: int, only_if: Sequence[str]) -> None:
        if (status := self._status(job_id)) not in (*only_if, GONE):
            raise Changed(f"job {job_id} is now {status}")
        try:
            if status != GONE:
                self._api.call("DELETE", f"/jobs/{job_id}")
        except ApiError as error:
            if error.status != 404:
                raise


def _without_duplicates(entries: list[Entry]) -> list[Entry]:
    """One job for each pilot. A create that arrives after its retry makes a copy, which we never submit."""
    first: dict[str, Entry] = {}
    for entry in sorted(entries, key=lambda entry: (entry.status == "created", entry.id)):
        first.setdefault(entry.pilot.name, entry)
    return list(first.values())


def _refusal(error: ApiError) -> Refusal | None:
    if error.status in (429, 503):
        return NoCapacity(f"Lancium cannot meet this QoS now ({error})")
    if error.status == 402:
        return Rejected(f"the account has no billing details; add them ({error})", reason="billing")
    return Rejected(str(error)) if error.status in (400, 403) else None
