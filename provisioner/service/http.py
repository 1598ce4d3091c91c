"""The read-only HTTP routes. They have threads of their own, so they answer even if the loop stalls."""

import asyncio
import json
import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from provisioner.service.daemon import Daemon
from provisioner.service.explain import NotFound, explain_job, explain_pilot
from provisioner.service.report import report

EXPLAIN_TIMEOUT = 60


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"


def json_reply(document: object, status: int = 200) -> Reply:
    return Reply(status, json.dumps(document).encode() + b"\n")


class Routes:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._explaining = threading.Semaphore(2)  # each costs a schedd or a backend a query
        self.table: dict[str, Callable[[Mapping[str, str]], Reply]] = {
            "/healthz": lambda _: self._probe(daemon.is_healthy()),
            "/readyz": lambda _: self._probe(daemon.is_ready()),
            "/status": self._status,
            "/explain": self._explain,
        }

    def _probe(self, ok: bool) -> Reply:
        return json_reply({"ok": ok}, 200 if ok else 503)

    def _status(self, _: Mapping[str, str]) -> Reply:
        daemon = self._daemon
        if not daemon.latest:
            return json_reply({"error": "the first cycle has not ended yet"}, 503)
        document = report(daemon.latest)
        document.update(healthy=daemon.is_healthy(), dry_run=daemon.dry_run)
        if daemon.reload_error:
            document["warnings"].append(f"new settings were refused: {daemon.reload_error}")
        if daemon.election and daemon.election.error:
            document["warnings"].append(f"the lease cannot be renewed: {daemon.election.error}")
        return json_reply(document)

    def _explain(self, query: Mapping[str, str]) -> Reply:
        daemon, cycle = self._daemon, self._daemon.latest
        if not cycle or not self._explaining.acquire(timeout=5):
            return json_reply({"error": "the service is starting or busy; try again"}, 503)
        try:
            explain, subject = (
                (explain_pilot, query["pilot"]) if "pilot" in query else (explain_job, query.get("job", ""))
            )
            future = asyncio.run_coroutine_threadsafe(
                explain(daemon.provisioner, cycle, subject), daemon.loop
            )
            return json_reply(future.result(EXPLAIN_TIMEOUT))
        except (NotFound, ValueError) as error:
            return json_reply({"error": str(error)}, 404 if isinstance(error, NotFound) else 400)
        except TimeoutError:
            future.cancel()
            return json_reply({"error": f"no answer in {EXPLAIN_TIMEOUT} s"}, 504)
        finally:
            self._explaining.release()


def serve(listen: str, routes: Routes) -> ThreadingHTTPServer:
    """Raises OSError if the address cannot be had."""
    host, _, port = listen.rpartition(":")

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            url = urlsplit(self.path)
            route = routes.table.get(url.path)
            reply = (
                route(dict(parse_qsl(url.query))) if route else json_reply({"error": "no such route"}, 404)
            )
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.content_type)
            self.send_header("Content-Length", str(len(reply.body)))
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(reply.body)

        do_HEAD = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        block_on_close = False

    server = Server((host.strip("[]"), int(port)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
