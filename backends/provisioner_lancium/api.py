"""The HTTP side: signing in, deadlines and retries."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

import requests
from tenacity import Retrying, retry_if_exception, stop_after_attempt, stop_before_delay, wait_exponential

from provisioner.backend import BackendError, Rejected, read_secret

RENEW_AFTER = 55 * 60  # an access token lasts an hour; one that ends sooner is replaced when it is refused


class ApiError(BackendError):
    """`status` is None if there was no answer."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


def _is_passing(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.status in (None, 429, 500, 502, 503, 504)


def _read_body(reply: requests.Response, deadline: float) -> None:
    """The timeout of `requests` is for each read, so a reply that trickles would outlast it."""

    def cut() -> None:
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # it has just been read
            reply.raw.shutdown()

    timer = threading.Timer(deadline - time.monotonic(), cut)
    timer.daemon = True
    timer.start()
    try:
        reply.content  # noqa: B018
    finally:
        timer.cancel()
        if time.monotonic() >= deadline:
            raise requests.Timeout


class Api:
    """Deadlines are values of `time.monotonic`, so that the calls of one launch can share one."""

    def __init__(self, url: str, key_file: Path) -> None:
        self._url, self._key_file = url, key_file
        self._session = requests.Session()
        self._lock = threading.Lock()
        self._token, self._signed_in = "", 0.0

    def close(self) -> None:
        self._session.close()

    def call(self, method: str, path: str, deadline: float, **options: Any) -> requests.Response:
        """Only reads are retried: a second create would make a second job."""
        retrying = Retrying(
            retry=retry_if_exception(_is_passing),
            stop=stop_after_attempt(3 if method == "GET" else 1)
            | stop_before_delay(deadline - time.monotonic()),
            wait=wait_exponential(multiplier=0.1),
            reraise=True,
        )
        return retrying(self._signed, method, path, deadline, **options)

    def fetch(self, method: str, path: str, key: str, deadline: float, **options: Any) -> Any:
        """One field of a JSON reply."""
        reply = self.call(method, path, deadline, **options)
        try:
            return reply.json()[key]
        except (ValueError, KeyError, TypeError):
            raise BackendError(f"{method} {reply.url} gave no `{key}`; is `url` the API's base?") from None

    def _signed(self, method: str, path: str, deadline: float, **options: Any) -> requests.Response:
        token = self._access_token(deadline)
        try:
            return self._send(method, path, token, deadline, **options)
        except ApiError as error:
            if error.status != 401:
                raise
        # A token may be revoked, and a 401 has done nothing.
        return self._send(method, path, self._access_token(deadline, refused=token), deadline, **options)

    def _access_token(self, deadline: float, refused: str = "") -> str:
        if not self._lock.acquire(timeout=max(0, deadline - time.monotonic())):
            raise ApiError(f"signing in to {self._url}: no answer in time")
        try:
            if self._token == refused or time.monotonic() - self._signed_in > RENEW_AFTER:
                self._token, self._signed_in = self._sign_in(deadline), time.monotonic()
            return self._token
        finally:
            self._lock.release()

    def _sign_in(self, deadline: float) -> str:
        key = read_secret(self._key_file)
        # An HTTP library quotes a header that it cannot send.
        if not (key.isascii() and key.isprintable()):
            raise Rejected(f"{self._key_file} must hold the API key alone, on one line")
        try:
            reply = self._send("POST", "/access_tokens", key, deadline)
        except ApiError as error:
            if error.status == 401:
                raise Rejected(f"the API key was refused; put a current one in {self._key_file}") from None
            raise
        if token := reply.headers.get("Authorization", "").removeprefix("Bearer").strip():
            return token
        raise BackendError(f"{reply.url} gave no access token; is `url` the API's base?")

    def _send(self, method: str, path: str, token: str, deadline: float, **options: Any) -> requests.Response:
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {token}"  # as `auth`, or ~/.netrc would win
            return request

        url = self._url + path
        try:
            if (left := deadline - time.monotonic()) <= 0:
                raise requests.Timeout
            # A redirect could take the pool token to another host.
            reply = self._session.request(
                method, url, auth=sign, timeout=left, allow_redirects=False, stream=True, **options
            )
            _read_body(reply, deadline)
        except requests.Timeout:
            raise ApiError(f"{method} {url}: no answer in time") from None
        except requests.RequestException as error:
            raise ApiError(f"{method} {url}: {error}") from None
        if reply.status_code >= 300:
            said = " ".join(reply.text.replace(token, "[secret]").split())[:300]
            raise ApiError(f"{method} {url}: {reply.status_code} {said}", reply.status_code)
        return reply
