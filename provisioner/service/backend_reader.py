"""Keeps the latest reading of one backend."""

import asyncio
from dataclasses import replace

from provisioner.model import Observation, Pilot
from provisioner.pool.access import tokens_in
from provisioner.service.open_backend import OpenBackend
from provisioner.service.pending import PendingLaunches, on_backend
from provisioner.service.tokens import latest_expiry
from provisioner.sources import Source, cancel

TOKEN_INTERVAL = 600


class BackendReader:
    def __init__(
        self, opened: OpenBackend, pending: PendingLaunches, previous: "BackendReader | None" = None
    ) -> None:
        """The readings of a previous reader are shown, but not acted on, until this one has its own."""
        self.source: Source[Observation] = previous.source if previous else Source("backend", opened.name)
        self.token_expiry: float | None = previous.token_expiry if previous else None
        self._opened, self._pending = opened, pending
        self._opened_at = opened.runtime.now()
        self._first_listed: frozenset[str] | None = None  # the pilots in its first reading
        self._token_task: asyncio.Task[None] | None = None
        self._token_due = -float("inf")

    @property
    def is_read(self) -> bool:
        return self.source.ok and self._first_listed is not None

    def observation(self) -> Observation:
        return self.source.value or Observation(self._opened.backend.flavors())

    def may_hold(self, pilot: Pilot) -> bool:
        """Whether a pilot with this backend's name may be in the place that the backend has now.

        False means that the backend was pointed at another place after the pilot was launched.
        """
        first = self._first_listed
        return first is None or pilot.name in first or pilot.created >= self._opened_at

    def refresh(self) -> None:
        """Starts a reading, unless one is under way."""
        self.source.refresh(self._read)

    async def _read(self) -> Observation:
        opened, name = self._opened, self._opened.name
        began = opened.runtime.monotonic()
        observation = await opened.call_one_at_a_time("observe", opened.backend.observe)
        self._pending.confirm(name, observation, began)
        if self._first_listed is None:
            self._first_listed = frozenset(pilot.name for pilot in observation.pilots)
        if began >= self._token_due:
            self._token_due = began + TOKEN_INTERVAL
            self._token_task = asyncio.create_task(self._read_token())
        if all(pilot.group.backend == name for pilot in observation.pilots):
            return observation
        # A pilot whose metadata is damaged still counts here.
        return replace(observation, pilots=tuple(on_backend(pilot, name) for pilot in observation.pilots))

    async def _read_token(self) -> None:
        try:
            text = await self._opened.call_one_at_a_time("token", self._opened.backend.pilot_token)
            self.token_expiry = latest_expiry(tokens_in(text or ""))
        except Exception:  # the service works without the right to read it
            self.token_expiry = None

    async def finish(self) -> None:
        if self._token_task:
            await self._token_task

    async def stop(self) -> None:
        await cancel([self.source.task, self._token_task])
