"""Keeping a session's web server reachable on a local port, while tunnels come and go."""

import asyncio
import time
from collections.abc import Callable

from provisioner.sessions.client import PATIENCE, Client
from provisioner.sessions.errors import NoAnswer
from provisioner.sessions.login import Place
from provisioner.sessions.notes import notes
from provisioner.sessions.session import Session
from provisioner.sessions.tunnel import Streams, Tunnel, open_tunnel


class WebServer:
    def __init__(self, client: Client, start: str = "", back: str = "") -> None:
        self._client, self._start, self._back = client, start, back
        self._tunnel: Tunnel | None = None

    async def connect(self) -> Streams:
        if not self._tunnel:
            raise ConnectionError("the tunnel is closed")
        return await self._tunnel.connect()

    async def keep_reachable(
        self, on_ready: Callable[[Session, Place], None], patience: float = PATIENCE
    ) -> None:
        """Calls `on_ready` whenever the server answers on a new tunnel. It only ends by raising."""
        client, worked = self._client, time.monotonic()
        while True:
            is_first = not client.was_entered
            session, place = await client.enter(self._start, patience)
            if is_first:
                worked = time.monotonic()  # the wait for a machine is no failure
                for note in notes(session, place):
                    client.tell(note)
            try:
                async with open_tunnel(client.account, client.number, place, self._back) as self._tunnel:
                    await self._use(self._tunnel, lambda: on_ready(session, place))  # noqa: B023
                worked = time.monotonic()
            except NoAnswer:
                if time.monotonic() - worked > patience:
                    raise
            finally:
                self._tunnel = None
            await asyncio.sleep(0.5)

    async def _use(self, tunnel: Tunnel, on_ready: Callable[[], None]) -> None:
        closed = asyncio.create_task(tunnel.closed())
        try:
            while not closed.done():
                if await tunnel.answers():
                    on_ready()
                    await closed
                else:
                    self._client.tell("Starting Jupyter.")
                    await asyncio.wait([closed], timeout=0.25)
        finally:
            closed.cancel()
