"""HTTP connections that obey the overall deadline, and can be cut from another thread.

A socket's timeout bounds one read, so a reply that trickles in would never meet it.
"""

import http.client
import io
import math
import socket
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from provisioner_kubernetes.credentials import Access
from provisioner_kubernetes.deadline import expired, time_left

KEPT_CONNECTIONS = 16
SLACK = 0.05  # seconds by which a read may outlast the deadline


class Line:
    """A thread's requests, which another thread may end."""

    def __init__(self) -> None:
        self.is_cut = False
        self.socket: socket.socket | None = None  # set only while the thread waits on it

    def cut(self) -> None:
        self.is_cut = True
        if waiting := self.socket:
            with suppress(OSError):
                socket.socket.shutdown(waiting, socket.SHUT_RDWR)  # under TLS, whose state is the reader's


LINE: ContextVar[Line | None] = ContextVar("line", default=None)


class _Reader(io.RawIOBase):
    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._file = sock, sock.makefile("rb", buffering=0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        line = LINE.get() or Line()
        line.socket = self._socket
        try:
            if expired() or line.is_cut:
                raise TimeoutError
            # Each system call hands the interpreter to another thread, which costs more than the call.
            if abs((self._socket.gettimeout() or math.inf) - time_left()) > SLACK:
                self._socket.settimeout(time_left())
            return self._file.readinto(buffer)
        finally:
            line.socket = None

    def close(self) -> None:
        self._file.close()
        super().close()


class _Reply(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp.close()
        self.fp = io.BufferedReader(_Reader(sock), 65536)


class _Plain(urllib3.HTTPConnectionPool):
    class ConnectionCls(HTTPConnection):
        response_class = _Reply


class _Secure(urllib3.HTTPSConnectionPool):
    class ConnectionCls(HTTPSConnection):
        response_class = _Reply


def connect(access: Access) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": KEPT_CONNECTIONS, "retries": False}
    if access.server.startswith("https"):
        options |= {"ssl_context": access.tls, "cert_reqs": access.tls.verify_mode}
        options |= {"server_hostname": access.server_name}
    pools = urllib3.ProxyManager(access.proxy, **options) if access.proxy else urllib3.PoolManager(**options)
    pools.pool_classes_by_scheme = {"http": _Plain, "https": _Secure}
    return pools
