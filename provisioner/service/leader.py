"""Leader election, so that replicas never launch together."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from provisioner.backend import Backend
from provisioner.errors import error_text
from provisioner.runtime import Runtime
from provisioner.service.open_backend import CLOSE_TIMEOUT, OpenBackend
from provisioner.sources import answer, cancel

log = logging.getLogger(__name__)

LEASE_DURATION = 15
RENEW_INTERVAL = 2
MARGIN = 3  # the leader stops acting this long before another replica may take the lease
RESIGN_TIMEOUT = 2


def _uptime() -> float:
    # Unlike the monotonic clock, this one goes on while the machine sleeps.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Election:
    def __init__(self, backend: Backend[Any], clock: Callable[[], float] = _uptime) -> None:
        self._opened = OpenBackend(backend, Runtime(), self.term, None)
        self._clock = clock
        self._lease = backend.lease(f"{socket.gethostname()}-{secrets.token_hex(4)}", LEASE_DURATION)
        self._held = (0, 0.0)  # the term, and when it ends unless renewed
        self._call: asyncio.Future[bool] | None = None
        self._began = 0.0  # when that call began
        self.error: str | None = None

    def term(self) -> int | None:
        """Safe in any thread. It needs no call, so a frozen process sees at once that its term is over."""
        term, until = self._held
        return term if self._clock() < until else None

    async def run(self, changed: asyncio.Event) -> None:
        """Sets `changed` whenever a term begins or ends."""
        logged = None
        while True:
            await self._renew()
            if (term := self.term()) != logged:
                if logged:
                    log.info("this replica is no longer the leader")
                if term:
                    log.info("this replica is now the leader")
                logged = term
                changed.set()
            await asyncio.sleep(RENEW_INTERVAL)

    async def _renew(self) -> None:
        if self._call is None or self._call.done():
            self._began, self._call = self._clock(), self._opened.start(self._lease.hold)
        try:
            held = await answer(self._call, LEASE_DURATION)
        except Exception as error:  # the term then ends when the lease would
            if not self.error:
                log.warning("the lease cannot be read or renewed: %s", error_text(error))
            self.error = error_text(error)
            return
        self.error = None
        # After any gap another replica may have led. So a new term begins, and backends are read again.
        term = self.term() or self._held[0] + 1
        self._held = (term, self._began + LEASE_DURATION - MARGIN if held else 0)

    async def resign(self) -> None:
        """Lets another replica take over at once. Cancel `run` first."""
        self._held = (self._held[0], 0)
        if self._call:
            with contextlib.suppress(Exception):  # the lease expires anyway
                # A renewal that is under way could take the lease again after its release.
                if await answer(self._call, RESIGN_TIMEOUT):
                    await answer(self._opened.start(self._lease.release), RESIGN_TIMEOUT)
        closing = self._opened.close()
        await asyncio.wait([closing], timeout=CLOSE_TIMEOUT)
        await cancel([closing])
