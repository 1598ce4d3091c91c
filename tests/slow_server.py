"""A server on loopback whose replies never end."""

import socketserver
import threading
from contextlib import contextmanager, suppress

HEADERS_FOREVER = b"HTTP/1.1 200 OK\r\nX:"
BODY_FOREVER = b"HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n"


@contextmanager
def slow_server(start):
    """Gives its port. It sends `start` to each client, and then one byte at a time."""
    done = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                self.request.sendall(start)
                while not done.wait(0.01):
                    self.request.sendall(b"1")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            done.set()
            server.shutdown()
