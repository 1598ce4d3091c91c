"""Shares the time that the routes may take between clients. It runs in the HTTP server's event loop."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from provisioner.service.replies import Refusal, Reply
from provisioner.sources import start_thread

BURST = 30  # a client may use the share of so many seconds at once
LONGEST_CHARGE = 5  # a request that takes longer is only waiting, for a schedd that hangs
LONGEST_WAIT = 20
MOST_WAITING = 96  # requests of one kind
MOST_OF_ONE_CLIENT = 24
MOST_REMEMBERED = 1000  # clients


class Limits(NamedTuple):
    """For all clients together. One client may have half of the threads, and half of the share."""

    threads: int
    share: float  # of the time
    least_charge: float  # for one request, in seconds
    clock: Callable[[], float]  # measures a request, in its thread


CHEAP = Limits(threads=2, share=0.2, least_charge=0.001, clock=time.thread_time)
# These wait for a schedd or the database, whose time counts too.
COSTLY = Limits(threads=4, share=0.4, least_charge=0.02, clock=time.monotonic)


@dataclass
class _Account:
    threads: asyncio.Semaphore  # serves in order of arrival
    share: float
    paid_until: float = float("-inf")
    requests: int = 0

    def charge(self, seconds: float) -> None:
        self.paid_until = max(self.paid_until, time.monotonic() - BURST) + seconds / self.share

    async def wait_until_paid(self) -> None:
        while (left := self.paid_until - time.monotonic()) > 0:
            await asyncio.sleep(left)


class Rationing:
    """A request waits first for its own client's earlier requests, and only then for those of others."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._all = _Account(asyncio.Semaphore(limits.threads), limits.share)
        self._clients: dict[str, _Account] = {}

    async def run(self, client: str, answer: Callable[[], Reply]) -> Reply:
        """Calls `answer` in a thread, or raises `Refusal`."""
        own, everyone = self._account(client), self._all
        too_many = Refusal(429, "you have sent too many requests; try again in a few seconds")
        busy = Refusal(503, "the service is busy with other requests; try again in a few seconds")
        if own.requests >= MOST_OF_ONE_CLIENT:
            raise too_many
        # Clients who fill the queue must leave room for the first requests of others.
        if everyone.requests >= (MOST_WAITING // 2 if own.requests > 1 else MOST_WAITING):
            raise busy
        own.requests += 1
        everyone.requests += 1
        refusal = too_many
        try:
            async with asyncio.timeout(LONGEST_WAIT) as waiting, own.threads:
                await own.wait_until_paid()
                refusal = busy
                async with everyone.threads:
                    await everyone.wait_until_paid()
                    waiting.reschedule(None)
                    reply, seconds = await start_thread(lambda: self._timed(answer))
                    own.charge(seconds)
                    everyone.charge(seconds)
                    return reply
        except TimeoutError:
            raise refusal from None
        finally:
            own.requests -= 1
            everyone.requests -= 1

    def _timed(self, answer: Callable[[], Reply]) -> tuple[Reply, float]:
        began = self._limits.clock()
        reply = answer()
        return reply, min(max(self._limits.clock() - began, self._limits.least_charge), LONGEST_CHARGE)

    def _account(self, client: str) -> _Account:
        if client not in self._clients:
            if len(self._clients) >= MOST_REMEMBERED:
                self._clients = {name: each for name, each in self._clients.items() if each.requests}
            threads = asyncio.Semaphore(self._limits.threads // 2)
            self._clients[client] = _Account(threads, self._limits.share / 2)
        return self._clients[client]
