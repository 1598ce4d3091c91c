"""Sends one backend the removals of a plan, or its requests to drain."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal

from provisioner.backend import Changed
from provisioner.model import DrainReason, Pilot
from provisioner.service.call_log import CallLog
from provisioner.service.open_backend import NotLeader, OpenBackend
from provisioner.sources import cancel

log = logging.getLogger(__name__)


class PilotCalls:
    def __init__(
        self,
        kind: Literal["remove", "drain"],
        opened: OpenBackend,
        calls: CallLog,
        is_read: Callable[[], bool],
    ) -> None:
        self._kind, self._opened, self._calls, self._is_read = kind, opened, calls, is_read
        self._unsent: deque[tuple[Pilot, str]] = deque()
        self._task: asyncio.Task[None] | None = None

    def send(self, pilots: Iterable[tuple[Pilot, str]]) -> None:
        """Each pilot comes with the reason. Returns at once. These replace what the last plan left undone."""
        self._unsent = deque(pilots)
        if not self._unsent:
            self._calls.clear(self._kind)
        elif not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        senders = min(len(self._unsent), self._opened.backend.concurrency)
        await asyncio.gather(*(self._send_until_empty() for _ in range(senders)))

    async def _send_until_empty(self) -> None:
        opened = self._opened
        while self._unsent and self._is_read():
            try:
                await opened.call(opened.as_leader(self._call_backend, *self._unsent.popleft()))
            except (Changed, NotLeader):
                continue
            except Exception as error:
                self._calls.failed(self._kind, error)
                self._unsent.clear()  # the backend is not asked again in this cycle
            else:
                self._calls.clear(self._kind)

    def _call_backend(self, pilot: Pilot, reason: str) -> None:
        if self._kind == "drain":
            self._opened.backend.drain(pilot, reason)
            if reason != DrainReason.UNNEEDED:  # that is how most pilots end
                log.info("asked pilot %s to drain (%s)", pilot.name, reason)
        else:
            self._opened.backend.remove(pilot)
            if reason != "ended":
                log.info("withdrew pilot %s, which was %s", pilot.name, reason)

    async def finish(self) -> None:
        if self._task:
            await self._task

    async def stop(self) -> None:
        self._unsent.clear()
        await cancel([self._task])
