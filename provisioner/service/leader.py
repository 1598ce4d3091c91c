"""Leader election, so that replicas never launch together."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from typing import Any

from provisioner.backend import Backend
from provisioner.service.sources import answer, describe, start_thread

log = logging.getLogger(__name__)

LEASE_DURATION = 15
RENEW_INTERVAL = 2
MARGIN = 3  # we stop this long before another may begin


def _now() -> float:
    # Unlike the monotonic clock, this one goes on while the machine sleeps.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Election:
    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend
        self._lease = backend.lease(f"{socket.gethostname()}-{secrets.token_hex(4)}", LEASE_DURATION)
        self._held = (0, 0.0)  # the term, and when it ends unless renewed
        self.error: str | None = None

    def term(self) -> int | None:
        """Safe in any thread. A process that was frozen finds its term over without asking anybody."""
        term, until = self._held
        return term if _now() < until else None

    async def campaign(self, elected: asyncio.Event) -> None:
        leading, call = False, None
        while True:
            if call is None or call.done():
                began, call = _now(), start_thread(self._lease.hold)
            try:
                held, self.error = await answer(call, LEASE_DURATION), None
                term = self.term() or self._held[0] + 1
                self._held = (term, began + LEASE_DURATION - MARGIN if held else 0)
            except Exception as error:
                if not self.error:
                    log.warning("the lease cannot be read or renewed: %s", describe(error))
                self.error = describe(error)
            if leading != (leading := self.term() is not None):
                log.info("this replica is %s the leader", "now" if leading else "no longer")
                elected.set()
            await asyncio.sleep(RENEW_INTERVAL)

    async def resign(self) -> None:
        """Lets another replica take over at once."""
        if self.term() is not None:
            self._held = (self._held[0], 0)
            with contextlib.suppress(Exception):  # the lease expires anyway
                await answer(start_thread(self._lease.release), 2)
        start_thread(self._backend.close)
