"""A request to drain is a file in the job's working directory. Nothing else of a running job can change."""

import math
import time
from collections.abc import Collection
from contextlib import suppress

from provisioner.backend import BackendError, DrainReason
from provisioner_lancium.api import Api, ApiError
from provisioner_lancium.jobs import DRAIN_FILE

READ_EVERY = 120  # for the requests of another process, such as `provisioner drain`. Each job takes a call


class DrainRequests:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._reasons: dict[int, str] = {}
        self._read_at: dict[int, float] = {}

    def reason(self, job_id: int) -> str:
        return self._reasons.get(job_id, "")

    def write(self, job_id: int, reason: str) -> None:
        folder, content = f"/jobs/{job_id}/working_directory/", f"{reason}\n".encode()
        wanted = {"path": DRAIN_FILE, "source_type": "file", "source": DRAIN_FILE, "size": len(content)}
        self._api.call("POST", folder, {**wanted, "force": True})
        self._api.upload(folder + DRAIN_FILE, content)
        self._reasons[job_id] = reason

    def refresh(self, running: Collection[int], listed: Collection[int]) -> None:
        """Reads as many files as the deadline allows, beginning with those that have waited longest."""
        for known in (self._reasons, self._read_at):
            for job_id in known.copy().keys() - listed:
                known.pop(job_id, None)
        unasked = {job: self._read_at.get(job, -math.inf) for job in running if job not in self._reasons}
        for job_id in sorted(unasked, key=unasked.__getitem__):
            if time.monotonic() - unasked[job_id] < READ_EVERY:
                return
            self._read_at[job_id] = time.monotonic()
            try:
                self._read(job_id)
            except BackendError as error:
                if not (isinstance(error, ApiError) and error.status):  # there was no answer
                    return

    def _read(self, job_id: int) -> None:
        path = f"/jobs/{job_id}/working_directory/{DRAIN_FILE}"
        reply = self._api.call("GET", path, headers={"Range": "bytes=-100"})
        if reply.status == 202:  # ask again
            self._read_at.pop(job_id, None)
        with suppress(ValueError):  # the pilot's jobs can write there too
            self._reasons[job_id] = DrainReason(reply.body.decode().strip())
