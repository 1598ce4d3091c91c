"""A loopback proxy for the lab's API server. It injects faults for its own clients, and no others."""

import json
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from lab import node

TRICKLE_PAUSE = 0.2  # between two bytes, so that no single read times out
LONGEST_FAULT = 300


class Request(NamedTuple):
    method: str
    target: str  # the path and the query

    @property
    def is_watch(self) -> bool:
        return "watch=true" in self.target

    @property
    def is_read(self) -> bool:
        """A question about one's own rights is a POST, and changes nothing."""
        return self.method == "GET" or "/selfsubjectaccessreviews" in self.target

    @property
    def is_create(self) -> bool:
        return self.method == "POST" and not self.is_read


@dataclass(eq=False)
class Fault:
    spoil: "Spoiler"
    applies: Callable[[Request], bool]
    most: float
    hits: int = 0
    over: bool = False

    def wait(self) -> None:
        deadline = time.monotonic() + LONGEST_FAULT
        while not self.over and time.monotonic() < deadline:
            time.sleep(0.05)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Proxy"
    body: bytes

    def _handle(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.take(Request(self.command, self.path))
        if self.command != "GET":
            self.server.writes.add(self)
        try:
            fault.spoil(self, fault) if fault else self.relay()
        except (OSError, HTTPException):
            self.hang_up()
        finally:
            self.server.writes.discard(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _handle

    def handle(self) -> None:
        """Each of a client's connections has its own to the server, and a failure ends both."""
        self._line = HTTPSConnection(node.ADDRESS, context=self.server.tls, timeout=LONGEST_FAULT)
        with closing(self._line):
            super().handle()

    def upstream(self) -> HTTPResponse:
        headers = {key: value for key, value in self.headers.items() if key != "Host"}
        self._line.request(self.command, self.path, self.body, headers)
        return self._line.getresponse()

    def relay(self, cut: Callable[[bytes], list[bytes]] = lambda data: [data], pause: float = 0) -> None:
        with self.upstream() as reply:
            self._begin(reply.status, reply.headers.get("Retry-After"))
            with self.server.streaming(self):
                while data := reply.read1(65536):
                    for part in cut(data):
                        self.send_chunk(part)
                        time.sleep(pause)
            self.send_chunk(b"")

    def answer(self, status: int, retry_after: str | None = None) -> None:
        self._begin(status, retry_after)
        self.send_chunk(json.dumps(_status(status)).encode())
        self.send_chunk(b"")

    def _begin(self, status: int, retry_after: str | None) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()

    def send_chunk(self, data: bytes) -> None:
        self.connection.sendall(b"%x\r\n%s\r\n" % (len(data), data))

    def hang_up(self) -> None:
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, format: str, *args: Any) -> None:
        pass


Spoiler = Callable[[Exchange, Fault], None]


def _status(code: int) -> dict[str, object]:
    return {"kind": "Status", "status": "Failure", "code": code, "message": f"injected {code}"}


def refuse(status: int, retry_after: int | None = None) -> Spoiler:
    return lambda exchange, _: exchange.answer(status, str(retry_after) if retry_after else None)


def hang_up(exchange: Exchange, _: Fault) -> None:
    exchange.hang_up()


def delay(exchange: Exchange, fault: Fault) -> None:
    """The request is carried out when the fault is over, even if its sender has given up by then."""
    fault.wait()
    exchange.relay()


def lose_reply(exchange: Exchange, _: Fault) -> None:
    with exchange.upstream() as reply:
        reply.read()
    exchange.hang_up()


def trickle(exchange: Exchange, _: Fault) -> None:
    exchange.relay(lambda data: [bytes([byte]) for byte in data], TRICKLE_PAUSE)


def short_page(exchange: Exchange, _: Fault) -> None:
    """A server may return fewer objects than were asked for."""
    exchange.path = exchange.path.replace("limit=100", "limit=1")
    exchange.relay()


class Proxy(ThreadingHTTPServer):
    block_on_close = False
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tls = ssl.create_default_context(cafile=node.CA_FILE)
        self.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self.requests: list[Request] = []
        self.writes: set[Exchange] = set()  # that are under way
        self._lock = threading.Lock()
        self._faults: list[Fault] = []
        self._watches: set[Exchange] = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @contextmanager
    def inject(
        self, spoil: Spoiler, applies: Callable[[Request], bool] = lambda _: True, most: float = float("inf")
    ) -> Iterator[Fault]:
        """Spoils the requests that it applies to, or the first so many."""
        fault = Fault(spoil, applies, most)
        self._faults = [*self._faults, fault]
        try:
            yield fault
        finally:
            self._faults = [other for other in self._faults if other is not fault]
            fault.over = True

    def take(self, request: Request) -> Fault | None:
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                if fault.hits < fault.most and fault.applies(request):
                    fault.hits += 1
                    return fault
        return None

    @contextmanager
    def streaming(self, exchange: Exchange) -> Iterator[None]:
        if Request(exchange.command, exchange.path).is_watch:
            self._watches.add(exchange)
        try:
            yield
        finally:
            self._watches.discard(exchange)

    def end_watches(self, status: int | None = None) -> int:
        """Cuts the open watches, after an error event if there is a status. Returns their number."""
        watches = list(self._watches)
        for exchange in watches:
            if status:
                event = {"type": "ERROR", "object": _status(status)}
                with suppress(OSError):
                    exchange.send_chunk(json.dumps(event).encode() + b"\n")
            exchange.hang_up()
            self._watches.discard(exchange)
        return len(watches)

    def handle_error(self, request: Any, client_address: Any) -> None:
        pass  # clients are killed on purpose

    def close(self) -> None:
        self.shutdown()
        self.end_watches()
        self.server_close()
