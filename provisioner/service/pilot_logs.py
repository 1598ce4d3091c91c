"""Fetches the last lines of ended pilots' logs, before the pilots are removed."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterable
from functools import partial

from provisioner.errors import error_text
from provisioner.model import FAILURES, Pilot
from provisioner.service.backends import BackendSet
from provisioner.sources import Pace, cancel

log = logging.getLogger(__name__)

PATIENCE = 60  # a pilot waits this long for its turn, and then is removed without it
PAUSE = 1  # mean seconds between the calls to one backend. The unused share of PATIENCE is kept for later
OF_A_FAILURE, OF_OTHERS = 4000, 600  # characters
_TOKEN = re.compile(r"eyJ[\w-]{5,}(\.[\w-]*){0,2}|(?<=\.)[\w-]{43}(?![\w-])")  # or its signature alone


class PilotLogs:
    def __init__(self, backends: BackendSet, on_log: Callable[[Pilot, str], None]) -> None:
        self._backends, self._on_log = backends, on_log
        self._wanted: dict[str, dict[str, Pilot]] = {}  # by backend and name
        self._until: dict[str, float] = {}  # by pilot
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._paces: dict[str, Pace] = {}

    def fetch(self, pilots: Iterable[Pilot]) -> None:
        """Returns at once. Each backend gets one call at a time, for failed pilots first."""
        for pilot in pilots:
            if pilot.placed or pilot.started:
                self._wanted.setdefault(backend := pilot.group.backend, {})[pilot.name] = pilot
                self._until[pilot.name] = time.monotonic() + PATIENCE
                if backend not in self._tasks or self._tasks[backend].done():
                    self._tasks[backend] = asyncio.create_task(self._run(backend))

    def is_needed(self, pilot: Pilot) -> bool:
        return time.monotonic() < self._until.get(pilot.name, 0)

    async def _run(self, backend: str) -> None:
        wanted, pace = self._wanted[backend], self._paces.setdefault(backend, Pace())
        while wanted:
            await asyncio.sleep(pace.due - time.monotonic() if pace.due > time.monotonic() else 0)
            for name in [name for name, pilot in wanted.items() if not self.is_needed(pilot)]:
                del wanted[name], self._until[name]
            if pilot := max(wanted.values(), key=_has_failed, default=None):
                pace.add(time.monotonic(), PAUSE, saved=PATIENCE)
                await self._fetch(pilot)
                del wanted[pilot.name], self._until[pilot.name]

    async def _fetch(self, pilot: Pilot) -> None:
        try:
            opened = self._backends.connections[pilot.group.backend].opened
            report = await opened.call_one_at_a_time("log", partial(opened.backend.report, pilot))
        except Exception as error:
            log.debug("the log of pilot %s cannot be read: %s", pilot.name, error_text(error))
        else:
            text = report.log or "\n".join(report.events)  # a pilot that never ran has only events
            if text := last_lines(text, OF_A_FAILURE if _has_failed(pilot) else OF_OTHERS):
                self._on_log(pilot, text)

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks.values())

    async def stop(self) -> None:
        await cancel(self._tasks.values())


def _has_failed(pilot: Pilot) -> bool:
    return bool(pilot.ending and pilot.ending.cause in FAILURES)


def last_lines(text: str, most: int) -> str:
    """At most so many characters, with no token in them."""
    text = _TOKEN.sub("[token]", text[-2 * OF_A_FAILURE :]).rstrip()
    return text if len(text) <= most else text[-most:].split("\n", 1)[-1]
