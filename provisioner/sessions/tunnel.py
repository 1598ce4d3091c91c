"""An ssh tunnel to the server in a job. Both its ends are Unix sockets that only the job's owner can open."""

import asyncio
import socket
import struct
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from provisioner.sessions import login
from provisioner.sessions.account import TIMEOUT, Account

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Tunnel:
    process: Process
    path: Path
    uid: int

    async def connect(self) -> Streams:
        """The owner could put a link to any socket in its place, which root must not follow for them."""
        reader, writer = await asyncio.open_unix_connection(self.path)
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", peer)[1] != self.uid:
            writer.close()
            raise PermissionError(f"{self.path} is not a socket of the session's owner")
        return reader, writer

    async def answers(self) -> bool:
        """Whether an HTTP server is at the far end."""
        with suppress(OSError, asyncio.IncompleteReadError):
            async with asyncio.timeout(TIMEOUT):
                reader, writer = await self.connect()
                try:
                    writer.write(b"GET /api HTTP/1.0\r\nHost: localhost\r\n\r\n")
                    return await reader.readexactly(5) == b"HTTP/"
                finally:
                    writer.close()
        return False

    async def closed(self) -> None:
        assert self.process.stdout
        while await self.process.stdout.read(4096):  # ssh reports each connection that fails
            pass


@asynccontextmanager
async def open_tunnel(account: Account, number: int, place: login.Place, back: str) -> AsyncIterator[Tunnel]:
    """`back` is empty, or a HOST:PORT that the job may reach through its socket `hub`.

    The tunnel ends with its standard input, and so also when this process is killed.
    """
    async with account.private_directory() as directory:
        path = directory / "server"
        forwards = [
            "-L",
            f"{path}:{place.sockets}/server",
            *["-R", f"{place.sockets}/hub:{back}"] * bool(back),
        ]
        line = login.command(number, "hold", "-T", "-oExitOnForwardFailure=yes", *forwards)
        async with account.running(*line, stdin=PIPE, stdout=PIPE, stderr=STDOUT) as process:
            assert process.stdout
            try:
                await asyncio.wait_for(process.stdout.readuntil(b"HOLDING\n"), TIMEOUT)
            except asyncio.IncompleteReadError as end:
                raise login.no_answer(number, end.partial.decode(errors="replace")) from None
            except (TimeoutError, asyncio.LimitOverrunError):
                raise login.no_answer(number, "") from None
            yield Tunnel(process, path, account.uid)
