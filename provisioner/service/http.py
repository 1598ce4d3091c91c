"""The read-only HTTP routes. They have threads of their own, so they answer even if the loop stalls."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from importlib.resources import files
from urllib.parse import parse_qsl, urlsplit

from provisioner.engine import Cycle
from provisioner.errors import error_text
from provisioner.model import PoolView
from provisioner.reporting.accounts import Accounts
from provisioner.reporting.explain import NotFound
from provisioner.reporting.history import History
from provisioner.reporting.making import make_report
from provisioner.reporting.metrics import CONTENT_TYPE, Metrics
from provisioner.reporting.public import for_viewer, metrics_for
from provisioner.reporting.report import Report, ServiceState, Status, to_json
from provisioner.reporting.viewer import OPERATOR, Viewer
from provisioner.service.daemon import Daemon
from provisioner.service.explaining import JobLists, look_up_job, look_up_pilot
from provisioner.service.identity import Identities
from provisioner.service.ledger_routes import ledger_routes
from provisioner.service.provisioner import Provisioner
from provisioner.service.rationing import CHEAP, COSTLY, Rationing
from provisioner.service.replies import Incoming, Refusal, Reply, Request, Route, json_reply
from provisioner.service.server import Server

log = logging.getLogger(__name__)

EXPLAIN_TIMEOUT = 60
_FILE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_LookUp = Callable[[Provisioner, Cycle, str, Viewer], Coroutine[None, None, object]]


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
        self.identities = Identities(daemon.provisioner.settings)
        daemon.observers += [self._refresh_identities, self._history, Accounts(metrics.registry)]
        self._costly = {"/explain", "/jobs"}
        self._job_lists = JobLists()
        page = dict(_page())
        self.immediate = {*page, "/healthz", "/readyz"}  # they cost nothing, and are the same for all
        self.table: dict[str, Route] = {
            **page,
            "/viewer": lambda request: json_reply(to_json(request.viewer)),
            "/metrics": lambda request: Reply(
                200, metrics.text(partial(metrics_for, request.viewer)), CONTENT_TYPE
            ),
            "/healthz": lambda _: self._probe(daemon.is_healthy()),
            "/readyz": lambda _: self._probe(daemon.is_ready()),
            "/status": self._status,
            "/explain": self._explain,
            "/jobs": self._jobs,
        }
        for path, route in ledger_routes(daemon.ledger).items():
            self.add(path, route, costly=True)

    def add(self, path: str, route: Route, *, costly: bool = False) -> None:
        """A costly route reads the ledger, a schedd or a backend."""
        self.table[path] = route
        if costly:
            self._costly.add(path)

    def is_costly(self, target: str) -> bool:
        path, query = _split(target)
        return path in self._costly or (path, query.get("pilots")) == ("/status", "all")

    def _refresh_identities(self, _: Report) -> None:
        cycle = self._daemon.latest
        self.identities.refresh(
            self._daemon.provisioner.settings, cycle.snapshot.pool if cycle else PoolView()
        )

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
        service, report = self._current()
        if request.query.get("pilots") == "all" and (cycle := self._daemon.latest):
            report = make_report(cycle, all_pilots=True)
        if not report:
            return json_reply({"error": "the first cycle has not ended yet"}, 503)
        status = Status.of(report, service, self._history.columns())
        return json_reply(to_json(for_viewer(status, request.viewer)))

    def answer(self, target: str, viewer: Viewer = OPERATOR) -> Reply:
        path = ""
        try:
            path, query = _split(target)
            if path not in self.table:
                raise Refusal(404, "no such route; try /, /status or /metrics")
            return self.table[path](Request(query, viewer))
        except Refusal as refusal:
            return refusal.reply
        except Exception as error:
            log.error("%s failed: %s", path, error_text(error), exc_info=error)
            return json_reply({"error": "the service failed to answer; see its log"}, 500)

    def _explain(self, request: Request) -> Reply:
        if "pilot" in request.query:
            return self._look_up(look_up_pilot, request.query["pilot"], request.viewer)
        return self._look_up(look_up_job, request.query.get("job", ""), request.viewer)

    def _jobs(self, request: Request) -> Reply:
        return self._look_up(self._job_lists.look_up, request.query.get("q", ""), request.viewer)

    def _look_up(self, look_up: _LookUp, subject: str, viewer: Viewer) -> Reply:
        daemon, cycle = self._daemon, self._daemon.latest
        if not cycle:
            raise Refusal(503, "the service is starting; try again")
        future = asyncio.run_coroutine_threadsafe(
            look_up(daemon.provisioner, cycle, subject, viewer), daemon.loop
        )
        try:
            return json_reply(to_json(future.result(EXPLAIN_TIMEOUT)))
        except (NotFound, ValueError) as error:
            raise Refusal(404 if isinstance(error, NotFound) else 400, str(error)) from None
        except TimeoutError:
            future.cancel()
            raise Refusal(504, f"no answer in {EXPLAIN_TIMEOUT} s") from None


def _split(target: str) -> tuple[str, dict[str, str]]:
    try:
        url = urlsplit("/" + target.lstrip("/") if target.startswith("/") else target)
        return url.path, dict(parse_qsl(url.query, max_num_fields=100))
    except ValueError:
        raise Refusal(400, "that is not a URL, or it has over 100 parameters") from None


def serve(listen: str, routes: Routes) -> Server:
    """Raises OSError if it cannot listen on the address."""
    cheap, costly = Rationing(CHEAP), Rationing(COSTLY)

    async def respond(request: Incoming) -> Reply:
        if request.target.partition("?")[0] in routes.immediate:
            return routes.answer(request.target, Viewer())
        viewer = routes.identities.viewer(request)
        client = f"user {viewer.name}" if viewer.name else f"address {request.address} {viewer.sees_all}"
        rationing = costly if routes.is_costly(request.target) else cheap
        return await rationing.run(client, partial(routes.answer, request.target, viewer))

    return Server(listen, respond)
