"""A small client of the Kubernetes API: plain JSON, with retries."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import tenacity

from provisioner.backend import BackendError, Deadline, HttpClient, HttpError, HttpStream, time_left
from provisioner_kubernetes.clock import ClockSkew
from provisioner_kubernetes.credentials import Access, Credentials

Json = dict[str, Any]
T = TypeVar("T")

ATTEMPTS = 5
PAGE = 100  # objects in one reply. A pod takes about 70 KiB of memory until it is converted
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_GROUPS = {"jobs": "/apis/batch/v1", "leases": "/apis/coordination.k8s.io/v1"}
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.2, min=0.05, max=3)


class ApiError(BackendError):
    """`status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, text: str, reason: str = "", retry_after: float | None = None) -> None:
        super().__init__(text)
        self.status, self.reason, self.retry_after = status, reason, retry_after
        self.may_have_worked = False  # this attempt, or an earlier one, may have taken effect

    @property
    def retryable(self) -> bool:
        if self.status == 409:  # two creates raced to update the quota's count
            return self.reason == "Conflict" and "resourcequotas" in str(self)
        return self.reason != "TLS" and (self.status in (0, 429) or self.status >= 500)


class Api:
    def __init__(self, credentials: Credentials, namespace: str | None, timeout: float) -> None:
        self.credentials, self._namespace, self.timeout = credentials, namespace, timeout
        self.skew = ClockSkew()
        self._lock = threading.Lock()
        self._client: tuple[tuple[object, ...], HttpClient] | None = None  # with what it was made from
        self._route = ""  # for errors

    @property
    def namespace(self) -> str:
        return self._namespace or self.credentials.access().namespace or "default"

    def path(self, resource: str, *names: str) -> str:
        """The URL path of a resource in our namespace, or of one of its objects."""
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

    def may(self, verb: str, resource: str, group: str = "") -> bool:
        """Whether this account has a right. Every account may ask."""
        name, _, part = resource.partition("/")
        what = {"verb": verb, "group": group, "resource": name, "subresource": part}
        what["namespace"] = "" if name == "nodes" else self.namespace
        review = {"spec": {"resourceAttributes": what}}
        reply = self.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(reply.get("status", {}).get("allowed"))

    def fetch(self, method: str, path: str, body: Json | None = None, **query: object) -> bytes:
        may_have_worked = False

        def attempt() -> bytes:
            nonlocal may_have_worked
            try:
                with self._open(method, path, body, query) as reply:
                    return b"".join(reply.chunks)
            except ApiError as error:
                error.may_have_worked = may_have_worked = (
                    may_have_worked or error.status == 0 or error.status >= 500
                )
                raise

        with Deadline(self.timeout):
            return _RETRYING(attempt)

    def list_all(self, path: str, convert: Callable[[Json], T], **query: object) -> tuple[list[T], str]:
        """All the objects, each converted when its page arrives, and the version of the list."""

        def attempt() -> tuple[list[T], str]:
            items: list[T] = []
            for page in self.pages(path, **query):
                items += map(convert, page["items"] or ())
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
                    0, f"the reply to {path} is not a Kubernetes list; is the server's address right?"
                )
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    def watch(self, path: str, handle: Callable[[str, Json], None], seconds: int, **query: object) -> None:
        """Returns when the server ends the watch normally, after `seconds` at most."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        with Deadline(seconds + self.timeout), self._open("GET", path, None, query) as reply:
            rest = b""
            for data in reply.chunks:
                *lines, rest = (rest + data).split(b"\n")
                for event in map(_parse, filter(None, lines)):
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                    handle(event["type"], event["object"])

    def close(self) -> None:
        with self._lock:
            if self._client:
                self._client[1].close()

    @contextmanager
    def _open(
        self, method: str, path: str, body: Json | None, query: Mapping[str, object]
    ) -> Iterator[HttpStream]:
        access = self.credentials.access()
        target = f"{quote(path)}?{urlencode(query)}" if query else quote(path)
        data = None if body is None else _encode(body).encode()
        try:
            for first_try in (True, False):
                began = time.monotonic()
                headers = _headers(access, method, data)
                with self._client_for(access).stream(method, target, headers, data) as reply:
                    self.skew.note(reply.headers.get("Date", ""), time.monotonic() - began)
                    if reply.status < 300:
                        yield reply
                        return
                    error = _status_error(reply)
                refused = access
                if error.status == 401 and first_try:
                    access = self.credentials.access(refused)
                if access == refused:
                    raise error
        except HttpError as failure:
            problem = "did not answer in time" if failure.timed_out else f"cannot be reached: {failure}"
            reason = "TLS" if failure.bad_certificate else ""
            raise ApiError(0, f"the API server at {access.server}{self._route} {problem}", reason) from None

    def _client_for(self, access: Access) -> HttpClient:
        key = access.server, access.tls, access.server_name, access.proxy
        with self._lock:
            if self._client and self._client[0] == key:
                return self._client[1]
            if self._client:
                self._client[1].close()
            proxy = HttpClient.proxy_for(access.server) if access.proxy is None else access.proxy
            self._route = " (through a proxy; NO_PROXY can exempt it)" if proxy and not access.proxy else ""
            client = HttpClient(access.server, access.tls, tls_name=access.server_name, proxy=proxy)
            self._client = key, client
            return client


def _headers(access: Access, method: str, body: bytes | None) -> dict[str, str]:
    headers = {"Accept": "application/json, */*"}
    if access.authorization:
        headers["Authorization"] = access.authorization
    if body is not None:
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
    return headers


def _retry_delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return getattr(error, "retry_after", None) or _BACK_OFF(state)


def _give_up(state: tenacity.RetryCallState) -> bool:
    return state.attempt_number >= ATTEMPTS or state.upcoming_sleep >= time_left()


# All threads can share this, because tenacity keeps the state of a call for each thread.
_RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.retryable),
    wait=_retry_delay,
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


def _status_error(reply: HttpStream) -> ApiError:
    data = b"".join(reply.chunks)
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
