"""A small client of the Kubernetes API: plain JSON, overall deadlines and retries."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlencode

import tenacity
import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, ReadTimeoutError, SSLError

from provisioner.backend import BackendError
from provisioner_kubernetes.clock import Skew
from provisioner_kubernetes.credentials import Access, Credentials
from provisioner_kubernetes.deadline import expired, time_left, within
from provisioner_kubernetes.transport import LINE, connect

Json = dict[str, Any]
T = TypeVar("T")

ATTEMPTS = 5
PAGE = 500
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_GROUPS = {"jobs": "/apis/batch/v1", "leases": "/apis/coordination.k8s.io/v1"}
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.2, min=0.05, max=3)


class ApiError(BackendError):
    """`status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, text: str, reason: str = "", retry_after: float | None = None) -> None:
        super().__init__(text)
        self.status, self.reason, self.retry_after = status, reason, retry_after
        self.in_doubt = False  # this attempt, or an earlier one, may have taken effect

    @property
    def passing(self) -> bool:
        if self.status == 409:  # two creates raced to update the quota's count
            return self.reason == "Conflict" and "resourcequotas" in str(self)
        return self.reason != "TLS" and (self.status in (0, 429) or self.status >= 500)


class Api:
    def __init__(self, credentials: Credentials, namespace: str | None, timeout: float) -> None:
        self.credentials, self._namespace, self.timeout = credentials, namespace, timeout
        self.skew = Skew()
        self._lock = threading.Lock()
        self._pools: tuple[object, urllib3.PoolManager] | None = None

    @property
    def namespace(self) -> str:
        return self._namespace or self.credentials.access().namespace or "default"

    def path(self, resource: str, *names: str) -> str:
        """Of a resource in our namespace, or of one object of it."""
        return "/".join((_GROUPS.get(resource, "/api/v1"), "namespaces", self.namespace, resource, *names))

    def call(self, method: str, path: str, body: Json | None = None, **query: object) -> Json:
        return _parse(self.fetch(method, path, body, **query))

    def find(self, path: str) -> Json | None:
        try:
            return self.call("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def fetch(self, method: str, path: str, body: Json | None = None, **query: object) -> bytes:
        in_doubt = False

        def attempt() -> bytes:
            nonlocal in_doubt
            try:
                with self._open(method, path, body, query) as reply:
                    return reply.read()
            except ApiError as error:
                error.in_doubt = in_doubt = in_doubt or error.status == 0 or error.status >= 500
                raise

        with within(self.timeout):
            return _RETRYING(attempt)

    def list_all(self, path: str, slim: Callable[[Json], T], **query: object) -> tuple[list[T], str]:
        """All the objects, each reduced as its page arrives, and the version of the list."""

        def attempt() -> tuple[list[T], str]:
            items: list[T] = []
            for page in self.pages(path, **query):
                items += map(slim, page["items"] or ())
            return items, page["metadata"].get("resourceVersion", "")

        too_old = tenacity.retry_if_exception(
            lambda error: isinstance(error, ApiError) and error.status == 410
        )
        return tenacity.Retrying(retry=too_old, stop=tenacity.stop_after_attempt(3), reraise=True)(attempt)

    def pages(self, path: str, **query: object) -> Iterator[Json]:
        while True:
            page = self.call("GET", path, None, limit=PAGE, **query)
            if "items" not in page or "metadata" not in page:
                raise ApiError(
                    0, f"the reply to {path} is no Kubernetes list; is the server's address right?"
                )
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    def watch(self, path: str, handle: Callable[[str, Json], None], seconds: int, **query: object) -> None:
        """Returns when the server ends the watch in good order, after `seconds` at most."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        with within(seconds + self.timeout), self._open("GET", path, None, query) as reply:
            rest = b""
            while data := reply.read1(65536):
                *lines, rest = (rest + data).split(b"\n")
                for event in map(_parse, filter(None, lines)):
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                    handle(event["type"], event["object"])

    def close(self) -> None:
        with self._lock:
            if self._pools:
                self._pools[1].clear()
            self._pools = None

    @contextmanager
    def _open(
        self, method: str, path: str, body: Json | None, query: Mapping[str, object]
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        access = self.credentials.access()
        target = f"{path}?{urlencode(query)}" if query else path
        try:
            reply = self._send(access, method, target, body)
            if reply.status == 401 and (renewed := self.credentials.access(access)) != access:
                reply.drain_conn()
                reply = self._send(renewed, method, target, body)
            try:
                if reply.status >= 300:
                    raise _refusal(reply)
                yield reply
            except BaseException:
                reply.close()
                raise
            finally:
                reply.release_conn()
        except (HTTPError, OSError) as error:
            raise _unanswered(access.server, error) from None

    def _send(self, access: Access, method: str, target: str, body: Json | None) -> urllib3.BaseHTTPResponse:
        with self._lock:
            if not self._pools or self._pools[0] is not access.tls:
                self._pools = access.tls, connect(access)
            pools = self._pools[1]
        headers = {"Accept": "application/json, */*", "User-Agent": "pilot-provisioner"}
        if access.authorization:
            headers["Authorization"] = access.authorization
        if body is not None:
            headers["Content-Type"] = "application/json"
        began = time.monotonic()
        reply = pools.urlopen(
            method,
            access.server + target,
            body=None if body is None else _encode(body).encode(),
            headers=headers,
            timeout=urllib3.Timeout(total=time_left()),
            preload_content=False,
            redirect=False,
        )
        self.skew.note(reply.headers.get("Date", ""), time.monotonic() - began)
        return reply


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return getattr(error, "retry_after", None) or _BACK_OFF(state)


def _give_up(state: tenacity.RetryCallState) -> bool:
    line = LINE.get()
    return (
        state.attempt_number >= ATTEMPTS or state.upcoming_sleep >= time_left() or bool(line and line.is_cut)
    )


# One serves all threads, since tenacity keeps the state of a call for each thread.
_RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.passing),
    wait=_pause,
    stop=_give_up,
    reraise=True,
)


def _parse(data: bytes) -> Json:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ApiError(0, "the reply is not Kubernetes JSON; is the server's address right?")
    return found


def _refusal(reply: urllib3.BaseHTTPResponse) -> ApiError:
    data = reply.read()
    try:
        status = _parse(data)
    except ApiError:
        status = {}
    text = str(status.get("message") or f"HTTP {reply.status}: {data[:200].decode(errors='replace').strip()}")
    if reply.status == 401:
        text = "the API server does not accept the credentials (401); renew them"
    wait = reply.headers.get("Retry-After", "")
    return ApiError(
        reply.status, text[:1000], status.get("reason", ""), int(wait) if wait.isdecimal() else None
    )


def _unanswered(server: str, error: Exception) -> ApiError:
    if expired() or type(error) in (ReadTimeoutError, ConnectTimeoutError, TimeoutError):
        return ApiError(0, f"the API server at {server} did not answer in time")
    cause = error.__cause__ or (error.args[-1] if error.args else error)
    permanent = isinstance(error, SSLError) and "CERTIFICATE" in str(error)
    return ApiError(0, f"the API server at {server} cannot be reached: {cause}", "TLS" if permanent else "")
