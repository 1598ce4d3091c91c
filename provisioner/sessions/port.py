"""A loopback port that relays to a tunnel, for one account only.

Browsers and the hub's proxy need a TCP port, and one that ssh opened would admit every user of the host.
"""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from provisioner.sessions.tunnel import Streams

Address = tuple[str, int]

_ESTABLISHED = "01"  # a socket that its owner has closed may show the uid 0
_REFUSAL = b"HTTP/1.0 403 Forbidden\r\nContent-Type: text/plain\r\n\r\nThis port belongs to another user.\n"


@asynccontextmanager
async def private_port(
    address: Address, uids: Container[int | None], connect: Callable[[], Awaitable[Streams]]
) -> AsyncIterator[int]:
    """Yields the port's number. Raises OSError if it is taken."""
    writers: set[asyncio.StreamWriter] = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers.add(writer)
        try:
            with suppress(OSError, asyncio.CancelledError):
                ends = writer.get_extra_info("peername"), writer.get_extra_info("sockname")
                if None not in ends and await asyncio.to_thread(owner, *ends) in uids:
                    await relay((reader, writer), await connect())
                else:
                    await asyncio.wait_for(reader.read(65536), 5)  # unread input would reset the connection
                    writer.write(_REFUSAL)
        finally:
            writers.discard(writer)
            writer.close()

    server = await asyncio.start_server(serve, *address)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for writer in list(writers):
            writer.close()


def owner(local: Address, remote: Address) -> int | None:
    """The uid of this host's open TCP socket with these IPv4 ends."""
    for table, prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")):
        wanted = [_as_in_table(local, prefix), _as_in_table(remote, prefix), _ESTABLISHED]
        with suppress(FileNotFoundError), Path("/proc/net", table).open() as lines:
            for fields in map(str.split, lines):
                if fields[1:4] == wanted:
                    return int(fields[7])
    return None


def _as_in_table(address: Address, prefix: bytes) -> str:
    packed = prefix + socket.inet_aton(address[0])
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{address[1]:04X}"


async def relay(near: Streams, far: Streams) -> None:
    sending = asyncio.create_task(_copy(near[0], far[1]))
    try:
        await _copy(far[0], near[1])
    finally:
        sending.cancel()
        far[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.close()
