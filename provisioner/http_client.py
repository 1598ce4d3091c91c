"""An HTTP client for one server. It keeps connections alive, and obeys the current `Deadline`.

A socket's timeout limits only one read, so it does not stop a reply that arrives byte by byte. The client
shuts the socket down instead. urllib3's pools do not give the socket, so it uses urllib3's connections.
"""

import http.client
import re
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote
from urllib.request import getproxies

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection, ProxyConfig
from urllib3.util import Url, parse_url

from provisioner.deadline import Deadline, time_left

MAX_IDLE_CONNECTIONS = 16
_FAILURES = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError)
_DEFAULT_PORTS = {"http": 80, "https": 443}


class HttpError(Exception):
    """There was no complete reply. The server may still have acted on the request."""

    def __init__(self, text: str, *, timed_out: bool = False, bad_certificate: bool = False) -> None:
        super().__init__(text)
        self.timed_out, self.bad_certificate = timed_out, bad_certificate


class HttpReply(NamedTuple):
    status: int
    headers: Mapping[str, str]  # case does not matter in the names
    body: bytes


class HttpStream(NamedTuple):
    status: int
    headers: Mapping[str, str]
    chunks: Iterator[bytes]  # the body, as it arrives


class _Connection:
    def __init__(self, http: HTTPConnection) -> None:
        self.http = http
        self.interrupted = False
        self._socket: socket.socket | None = None

    def connect(self) -> None:
        if not self._socket:
            self.http.connect()
            self.http.timeout = None  # from now on, `interrupt` enforces the deadline
            # A copy, since the library gives its socket away to a reply that ends the connection.
            self._socket = socket.fromfd(self.http.sock.fileno(), socket.AF_INET, socket.SOCK_STREAM)

    def interrupt(self) -> None:
        self.interrupted = True
        if isinstance(sock := self._socket or self.http.sock, socket.socket):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # below TLS, which is not thread-safe

    def check(self) -> None:
        """To the library, an interrupted reply can seem complete."""
        if self.interrupted:
            raise TimeoutError

    def close(self) -> None:
        self.http.close()
        if self._socket:
            self._socket.close()


class HttpClient:
    """Thread-safe. It follows no redirect, retries nothing, and returns a reply of any status.

    `tls` defaults to the system's certificate authorities. `tls_name` is the name that the server's
    certificate must have, if that is not the host in `url`.
    """

    def __init__(
        self,
        url: str,
        tls: ssl.SSLContext | None = None,
        *,
        tls_name: str | None = None,
        proxy: str | None = None,
    ) -> None:
        self._tls, self._tls_name = tls, tls_name
        self._server, self._proxy = _parse(url, "the URL"), _parse(proxy, "the proxy") if proxy else None
        self._prefix = (self._server.path or "").rstrip("/")
        self._headers = {"User-Agent": "pilot-provisioner"}
        if self._proxy and self._server.scheme == "http":  # the proxy forwards each request
            self._prefix = f"http://{self._server.netloc}{self._prefix}"
            self._headers |= _proxy_headers(self._proxy)
        self._lock = threading.Lock()
        self._idle: list[_Connection] = []

    @classmethod
    def from_environment(cls, url: str) -> Self:
        """With the proxy and the authorities of HTTPS_PROXY, NO_PROXY, REQUESTS_CA_BUNDLE and the like."""
        import requests  # slow to load, and most backends do not need it

        found = requests.Session().merge_environment_settings(url, {}, None, None, None)
        bundle = Path(
            found["verify"] if isinstance(found["verify"], str) else requests.utils.DEFAULT_CA_BUNDLE_PATH
        )
        tls = urllib3.util.create_urllib3_context()
        try:
            tls.load_verify_locations(*((None, bundle) if bundle.is_dir() else (bundle, None)))
        except OSError as error:
            raise HttpError(f"the certificate authorities in {bundle} cannot be read: {error}") from None
        return cls(url, tls, proxy=requests.utils.select_proxy(url, found["proxies"]))

    @staticmethod
    def proxy_for(url: str) -> str | None:
        """By HTTPS_PROXY, HTTP_PROXY and NO_PROXY, as kubectl reads them: loopback never has one."""
        server = _parse(url, "the URL")
        proxy = getproxies().get(str(server.scheme))
        if not proxy or re.fullmatch(r"localhost|127(\.\d+){3}|\[::1\]", str(server.host)):
            return None
        import requests

        return None if requests.utils.should_bypass_proxies(url, None) else proxy

    def request(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> HttpReply:
        """`path` is added to the client's URL, and must already be URL-encoded."""
        with self.stream(method, path, headers, body) as reply:
            return HttpReply(reply.status, reply.headers, b"".join(reply.chunks))

    @contextmanager
    def stream(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Iterator[HttpStream]:
        deadline = Deadline.current()
        if deadline.expired:
            raise HttpError("no answer in time", timed_out=True)
        for name, value in headers.items():
            if not value.isprintable():  # the library's own error would quote it, and it may be a token
                raise HttpError(f"the value of the header {name} has a line break or a control character")
        try:
            with self._borrow() as connection, deadline.on_expiry(connection.interrupt):
                connection.connect()
                headers = {**self._headers, **headers}
                connection.http.request(method, self._prefix + path, body, headers, preload_content=False)
                with connection.http.getresponse() as reply:
                    connection.check()
                    yield HttpStream(reply.status, reply.headers, _chunks(reply, connection))
                    if not reply.isclosed():  # the rest of the body would be taken for the next reply
                        connection.http.close()
        except _FAILURES as error:
            if deadline.expired:
                raise HttpError("no answer in time", timed_out=True) from None
            cause = error.__cause__ or error
            raise HttpError(str(cause), bad_certificate="CERTIFICATE" in str(cause)) from None

    def close(self) -> None:
        """Connections in use are closed when their requests end. The client can be used again."""
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    @contextmanager
    def _borrow(self) -> Iterator[_Connection]:
        idle = self._idle
        connection = self._reuse() or _Connection(self._new_connection())
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        with self._lock:
            usable = not (connection.interrupted or connection.http.is_closed)
            if usable and idle is self._idle and len(idle) < MAX_IDLE_CONNECTIONS:
                idle.append(connection)
                return
        connection.close()

    def _reuse(self) -> _Connection | None:
        while True:
            with self._lock:
                if not self._idle:
                    return None
                connection = self._idle.pop()
            if connection.http.is_connected:
                return connection
            connection.close()

    def _new_connection(self) -> HTTPConnection:
        server, proxy = self._server, self._proxy
        first_hop = proxy or server
        host, port = str(first_hop.host).strip("[]"), _port(first_hop)
        if server.scheme == "http":
            kind = HTTPSConnection if first_hop.scheme == "https" else HTTPConnection
            return kind(host, port, timeout=time_left())
        connection = HTTPSConnection(
            host,
            port,
            timeout=time_left(),
            ssl_context=self._tls,
            server_hostname=self._tls_name,
            proxy=proxy,
            proxy_config=proxy and ProxyConfig(None, False, None, None),
        )
        if proxy:
            connection.set_tunnel(str(server.host), _port(server), _proxy_headers(proxy), str(proxy.scheme))
        return connection


def _chunks(reply: urllib3.HTTPResponse, connection: _Connection) -> Iterator[bytes]:
    while data := reply.read1(65536):
        yield data
    connection.check()


def _parse(url: str, what: str) -> Url:
    """The error does not quote the URL, which may hold a password."""
    with suppress(ValueError):
        parts = parse_url(url if "://" in url else f"http://{url}")
        if parts.host and parts.scheme in _DEFAULT_PORTS:
            return parts
    raise HttpError(f"{what} is not of the form http://HOST:PORT or https://HOST:PORT")


def _port(url: Url) -> int:
    return url.port or _DEFAULT_PORTS[str(url.scheme)]


def _proxy_headers(proxy: Url) -> dict[str, str]:
    return urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth) if proxy.auth else None)
