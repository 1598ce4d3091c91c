"""The HTTP server: one GET or HEAD for each connection, with limits on its size and its time.

One thread serves all sockets, so a slow client holds no thread. Unlike the usual servers, it accepts a new
connection when it is full, and closes another. So no client can keep a probe out.
"""

import asyncio
import contextlib
import re
import socket
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from http import HTTPStatus

from provisioner.service.replies import Incoming, Refusal, Reply

MOST_CONNECTIONS = 256
LARGEST_REQUEST = 32 * 1024  # its first line and its headers
MOST_HEADERS = 100
READ_TIMEOUT = 10  # for the whole request
WRITE_TIMEOUT = 30  # for the whole reply
_FIRST_LINE = re.compile(rb"([A-Z]+) ([!-~\x80-\xff]+) HTTP/1\.[01]")
_HEADER = re.compile(rb"([\w!#$%&'*+.^`|~-]+):([^\0\r]*)")
_HEADERS = {
    "Connection": "close",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    # The page loads only its own files, and the browser refuses to make markup of any string.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
}


class Server:
    """Serves until `close`. Raises OSError if it cannot listen on the address."""

    def __init__(self, listen: str, respond: Callable[[Incoming], Awaitable[Reply]]) -> None:
        host, _, port = listen.rpartition(":")
        is_ipv6 = ":" in host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, dualstack_ipv6=is_ipv6)
        self._respond = respond
        self._connections: dict[asyncio.StreamWriter, str] = {}  # each with its address, the oldest first
        self._answering: set[asyncio.StreamWriter] = set()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            server = await asyncio.start_server(self._serve, sock=listener, limit=LARGEST_REQUEST)
            await self._closing.wait()
            server.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections[writer] = address = (writer.get_extra_info("peername") or [""])[0]
        if len(self._connections) > MOST_CONNECTIONS:
            self._close_one()
        try:
            # The client left or was too slow, or the server is closing.
            with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
                await self._exchange(reader, writer, address)
        finally:
            self._connections.pop(writer, None)
            self._answering.discard(writer)
            writer.transport.abort()

    def _close_one(self) -> None:
        """The oldest that waits for its client, of the address that has the most of those."""
        waiting = {
            each: address for each, address in self._connections.items() if each not in self._answering
        }
        [(most, _)] = Counter(waiting.values()).most_common(1)
        oldest = next(each for each, address in waiting.items() if address == most)
        del self._connections[oldest]
        oldest.transport.abort()

    async def _exchange(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, address: str
    ) -> None:
        request = None
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                request = _parse(await _read_lines(reader), address)
            self._answering.add(writer)
            reply = await self._respond(request)
        except Refusal as refusal:
            reply = refusal.reply
            self._answering.discard(writer)
            if reply.status in (429, 503):  # or a client that tries again at once would keep this thread busy
                await asyncio.sleep(1)
        self._answering.discard(writer)
        writer.transport.set_write_buffer_limits(0)  # so `drain` waits for the last byte
        writer.write(_head(reply) + (b"" if request and request.method == "HEAD" else reply.body))
        async with asyncio.timeout(WRITE_TIMEOUT):
            await writer.drain()


async def _read_lines(reader: asyncio.StreamReader) -> list[bytes]:
    lines: list[bytes] = []
    with contextlib.suppress(asyncio.LimitOverrunError):
        while len(lines) <= MOST_HEADERS + 1 and sum(map(len, lines)) <= LARGEST_REQUEST:
            if not (line := (await reader.readuntil()).rstrip(b"\r\n")):
                return lines
            lines.append(line)
    raise Refusal(431, f"a request may have at most {LARGEST_REQUEST // 1024} KiB and {MOST_HEADERS} headers")


def _parse(lines: list[bytes], address: str) -> Incoming:
    first = _FIRST_LINE.fullmatch(lines[0]) if lines else None
    headers = [found for line in lines[1:] if (found := _HEADER.fullmatch(line))]
    if not first or len(headers) < len(lines) - 1:
        raise Refusal(400, "that is not an HTTP request")
    if first[1] not in (b"GET", b"HEAD"):
        raise Refusal(501, "the routes change nothing; use GET")
    named = [(each[1].decode().lower(), each[2].strip(b" \t")) for each in headers]
    return Incoming(first[1].decode(), first[2].decode(errors="replace"), named, address)


def _head(reply: Reply) -> bytes:
    headers = {"Content-Type": reply.content_type, "Content-Length": len(reply.body), **_HEADERS}
    headers["Date"] = formatdate(usegmt=True)
    if reply.status in (429, 503):
        headers["Retry-After"] = 5
    lines = [f"{name}: {value}\r\n" for name, value in headers.items()]
    return f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}\r\n{''.join(lines)}\r\n".encode()
