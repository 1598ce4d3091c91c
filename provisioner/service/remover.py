"""Removes the pilots that the plan names from one backend."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable

from provisioner.backend import Changed
from provisioner.planning.results import Removal
from provisioner.service.call_log import CallLog
from provisioner.service.open_backend import NotLeader, OpenBackend
from provisioner.sources import cancel

log = logging.getLogger(__name__)


class Remover:
    def __init__(self, opened: OpenBackend, calls: CallLog, is_read: Callable[[], bool]) -> None:
        self._opened, self._calls, self._is_read = opened, calls, is_read
        self._removals: deque[Removal] = deque()
        self._task: asyncio.Task[None] | None = None

    def remove(self, removals: Iterable[Removal]) -> None:
        """Returns at once. These replace the removals that the last plan left undone."""
        self._removals = deque(removals)
        if not self._removals:
            self._calls.clear("remove")
        elif not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        await asyncio.gather(*(self._remove_until_empty() for _ in range(self._opened.backend.concurrency)))

    async def _remove_until_empty(self) -> None:
        opened = self._opened
        while self._removals and self._is_read():
            pilot, reason = self._removals.popleft()
            try:
                await opened.call(opened.as_leader(opened.backend.remove, pilot))
            except (Changed, NotLeader):
                continue
            except Exception as error:
                self._calls.failed("remove", error)
                self._removals.clear()  # the backend is not asked again in this cycle
            else:
                self._calls.clear("remove")
                if reason != "ended":
                    log.info("withdrew pilot %s, which was %s", pilot.name, reason)

    async def finish(self) -> None:
        if self._task:
            await self._task

    async def stop(self) -> None:
        self._removals.clear()
        await cancel([self._task])
