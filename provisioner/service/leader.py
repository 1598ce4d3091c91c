"""Leader election, so that replicas never launch together."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from typing import Any

from provisioner.backend import Backend
from provisioner.errors import error_text
from provisioner.sources import answer, start_thread

log = logging.getLogger(__name__)

LEASE_DURATION = 15
RENEW_INTERVAL = 2
MARGIN = 3  # we stop this long before another may begin
RESIGN_TIMEOUT = 2


def _now() -> float:
    # Unlike the monotonic clock, this one goes on while the machine sleeps.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Election:
    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend
        self._lease = backend.lease(f"{socket.gethostname()}-{secrets.token_hex(4)}", LEASE_DURATION)
        self._held = (0, 0.0)  # the term, and when it ends unless renewed
        self._call: asyncio.Future[bool] | None = None
        self._began = 0.0  # when that call did
        self.error: str | None = None

    def term(self) -> int | None:
        """Safe in any thread. A process that was frozen finds its term over without asking anybody."""
        term, until = self._held
        return term if _now() < until else None

    async def campaign(self, elected: asyncio.Event) -> None:
        """Sets `elected` whenever a term begins or ends."""
        told = None
        while True:
            await self._renew()
            if (term := self.term()) != told:
                if told:
                    log.info("this replica is no longer the leader")
                if term:
                    log.info("this replica is now the leader")
                told = term
                elected.set()
            await asyncio.sleep(RENEW_INTERVAL)

    async def _renew(self) -> None:
        if self._call is None or self._call.done():
            self._began, self._call = _now(), start_thread(self._lease.hold)
        try:
            held = await answer(self._call, LEASE_DURATION)
        except Exception as error:  # the term runs out by itself
            if not self.error:
                log.warning("the lease cannot be read or renewed: %s", error_text(error))
            self.error = error_text(error)
            return
        self.error = None
        # After any gap another may have led, so a new term begins, in which the backends are listed afresh.
        term = self.term() or self._held[0] + 1
        self._held = (term, self._began + LEASE_DURATION - MARGIN if held else 0)

    async def resign(self) -> None:
        """Lets another replica take over at once. The campaign must have been cancelled."""
        self._held = (self._held[0], 0)
        if self._call:
            with contextlib.suppress(Exception):  # the lease expires anyway
                # A renewal that is under way could take the lease again after its release.
                if await answer(self._call, RESIGN_TIMEOUT):
                    await answer(start_thread(self._lease.release), RESIGN_TIMEOUT)
        start_thread(self._backend.close)
