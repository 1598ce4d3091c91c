"""The read-only HTTP routes. They have threads of their own, so they answer even if the loop stalls."""

import asyncio
import logging
import socket
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from provisioner.errors import error_text
from provisioner.reporting.accounts import Accounts
from provisioner.reporting.explain import NotFound
from provisioner.reporting.history import History
from provisioner.reporting.making import make_report
from provisioner.reporting.metrics import CONTENT_TYPE, Metrics
from provisioner.reporting.report import Report, ServiceState, Status, to_json
from provisioner.reporting.viewer import OPERATOR, Viewer
from provisioner.service.daemon import Daemon
from provisioner.service.explaining import look_up_job, look_up_pilot
from provisioner.service.replies import Refusal, Reply, Request, Route, json_reply

log = logging.getLogger(__name__)

EXPLAIN_TIMEOUT = 60
_FILE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    # The page loads only its own files, and the browser refuses to make markup of any string.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
}


def _page() -> Iterator[tuple[str, Route]]:
    for file in files("provisioner.reporting").joinpath("page").iterdir():
        if kind := _FILE_TYPES.get(file.name.rpartition(".")[2]):
            reply = Reply(200, file.read_bytes(), f"{kind}; charset=utf-8")
            yield "/" + file.name.removesuffix("index.html"), partial(_fixed, reply)


def _fixed(reply: Reply, _: Request) -> Reply:
    return reply


class Routes:
    """Also subscribes the history and the counters to the daemon's reports."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._history, metrics = History(), Metrics(self._current)
        daemon.observers += [self._history, Accounts(metrics.registry)]
        self._explaining = threading.Semaphore(2)  # each costs a schedd or a backend a query
        self._costly: set[str] = set()
        self.table: dict[str, Route] = {
            **dict(_page()),
            "/viewer": lambda request: json_reply(to_json(request.viewer)),
            "/metrics": lambda _: Reply(200, metrics.text(), CONTENT_TYPE),
            "/healthz": lambda _: self._probe(daemon.is_healthy()),
            "/readyz": lambda _: self._probe(daemon.is_ready()),
            "/status": self._status,
            "/explain": self._explain,
        }

    def add(self, path: str, route: Route, *, costly: bool = False) -> None:
        """A costly route reads the ledger, a schedd or a backend."""
        self.table[path] = route
        if costly:
            self._costly.add(path)

    def _probe(self, ok: bool) -> Reply:
        return json_reply({"ok": ok}, 200 if ok else 503)

    def _current(self) -> tuple[ServiceState, Report | None]:
        daemon = self._daemon
        service = ServiceState(
            name=daemon.provisioner.settings.service.name,
            now=time.time(),
            healthy=daemon.is_healthy(),
            dry_run=daemon.dry_run,
            reload_error=daemon.reload_error,
            lease_error=daemon.election.error if daemon.election else None,
        )
        return service, daemon.report

    def _status(self, request: Request) -> Reply:
        query = request.query
        service, report = self._current()
        if query.get("pilots") == "all" and (cycle := self._daemon.latest):
            report = make_report(cycle, all_pilots=True)
        if not report:
            return json_reply({"error": "the first cycle has not ended yet"}, 503)
        return json_reply(to_json(Status.of(report, service, self._history.columns())))

    def answer(self, target: str, viewer: Viewer = OPERATOR) -> Reply:
        try:
            url = urlsplit(target)
        except ValueError:
            return json_reply({"error": "that is not a URL"}, 400)
        if url.path not in self.table:
            return json_reply({"error": "no such route; try /, /status or /metrics"}, 404)
        try:
            return self.table[url.path](Request(dict(parse_qsl(url.query)), viewer))
        except Refusal as refusal:
            return json_reply({"error": str(refusal)}, refusal.status)
        except Exception as error:
            log.error("%s failed: %s", url.path, error_text(error), exc_info=error)
            return json_reply({"error": "the service failed to answer; see its log"}, 500)

    def _explain(self, request: Request) -> Reply:
        query = request.query
        daemon, cycle = self._daemon, self._daemon.latest
        if not cycle or not self._explaining.acquire(timeout=5):
            return json_reply({"error": "the service is starting or busy; try again"}, 503)
        try:
            look_up, subject = (
                (look_up_pilot, query["pilot"]) if "pilot" in query else (look_up_job, query.get("job", ""))
            )
            future = asyncio.run_coroutine_threadsafe(
                look_up(daemon.provisioner, cycle, subject), daemon.loop
            )
            return json_reply(to_json(future.result(EXPLAIN_TIMEOUT)))
        except (NotFound, ValueError) as error:
            return json_reply({"error": str(error)}, 404 if isinstance(error, NotFound) else 400)
        except TimeoutError:
            future.cancel()
            return json_reply({"error": f"no answer in {EXPLAIN_TIMEOUT} s"}, 504)
        finally:
            self._explaining.release()


def serve(listen: str, routes: Routes) -> ThreadingHTTPServer:
    """Raises OSError if it cannot listen on the address."""
    host, _, port = listen.rpartition(":")

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            reply = routes.answer(self.path)
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.content_type)
            self.send_header("Content-Length", str(len(reply.body)))
            for name, value in _HEADERS.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(reply.body)

        do_HEAD = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        block_on_close = False
        request_queue_size = 64

        def server_bind(self) -> None:
            TCPServer.server_bind(self)  # HTTPServer's own looks the host's name up, which can hang

        def handle_error(self, request: Any, client_address: Any) -> None:
            log.debug("a client went away", exc_info=sys.exception())  # the default prints a traceback

    server = Server((host.strip("[]"), int(port)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
