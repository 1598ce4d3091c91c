"""A client of the Lancium API. It signs in, and retries reads."""

import hashlib
import json
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tenacity import Retrying, retry_if_exception, stop_after_attempt, stop_before_delay, wait_exponential

from provisioner.backend import (
    BackendError,
    HttpClient,
    HttpError,
    HttpReply,
    Rejected,
    read_secret,
    time_left,
)

RENEW_AFTER = 55 * 60  # an access token lasts an hour; one that ends sooner is replaced when it is refused


class ApiError(BackendError):
    """`status` is None if there was no answer."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.status in (None, 429, 500, 502, 503, 504)


class Api:
    """Make each call inside a `Deadline`."""

    def __init__(self, url: str, key_file: Path) -> None:
        self._url, self._key_file = url, key_file
        self._client: HttpClient | None = None  # made at the first sign-in, since that reads files
        self._lock = threading.Lock()
        self._token, self._signed_in = "", 0.0

    def close(self) -> None:
        if self._client:
            self._client.close()

    def call(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> HttpReply:
        """A `body` that is not bytes is sent as JSON. Only GET is retried: a POST could make a second job."""
        headers = dict(headers or {})
        if body is not None and not isinstance(body, bytes):
            body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        retrying = Retrying(
            retry=retry_if_exception(_is_retryable),
            stop=stop_after_attempt(3 if method == "GET" else 1) | stop_before_delay(time_left()),
            wait=wait_exponential(multiplier=0.1),
            reraise=True,
        )
        return retrying(self._send_signed_in, method, path, body, headers)

    def fetch(self, method: str, path: str, key: str, body: object = None) -> Any:
        """One field of a JSON reply."""
        reply = self.call(method, path, body)
        try:
            return json.loads(reply.body)[key]
        except (ValueError, KeyError, TypeError):
            raise BackendError(
                f"{method} {self._url}{path} gave no `{key}`; is `url` the API's base?"
            ) from None

    def upload(self, path: str, content: bytes) -> None:
        """The whole content of a file that has been declared."""
        headers = {
            "Content-Type": "application/octet-stream",
            "Upload-Offset": "0",
            "Upload-Checksum": hashlib.md5(content, usedforsecurity=False).hexdigest(),
        }
        self.call("PATCH", path, content, headers)

    def _send_signed_in(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> HttpReply:
        token = self._access_token()
        try:
            return self._send(method, path, token, body, headers)
        except ApiError as error:
            if error.status != 401:
                raise
        # The token may have been revoked. A request that got 401 had no effect, so it is safe to repeat.
        return self._send(method, path, self._access_token(refused=token), body, headers)

    def _access_token(self, refused: str = "") -> str:
        if not self._lock.acquire(timeout=time_left()):
            raise ApiError(f"signing in to {self._url}: no answer in time")
        try:
            if self._token == refused or time.monotonic() - self._signed_in > RENEW_AFTER:
                self._token, self._signed_in = self._sign_in(), time.monotonic()
            return self._token
        finally:
            self._lock.release()

    def _sign_in(self) -> str:
        key = read_secret(self._key_file)
        # Otherwise the HTTP library would show the key in its error message.
        if not (key.isascii() and key.isprintable()):
            raise Rejected(f"{self._key_file} must hold the API key alone, on one line")
        try:
            reply = self._send("POST", "/access_tokens", key, None, {})
        except ApiError as error:
            if error.status == 401:
                raise Rejected(f"the API key was refused; put a current one in {self._key_file}") from None
            raise
        if token := reply.headers.get("Authorization", "").removeprefix("Bearer").strip():
            return token
        raise BackendError(f"{self._url}/access_tokens gave no access token; is `url` the API's base?")

    def _send(
        self, method: str, path: str, token: str, body: bytes | None, headers: dict[str, str]
    ) -> HttpReply:
        request = f"{method} {self._url}{path}"
        headers = {"Accept": "*/*", "Authorization": f"Bearer {token}", **headers}
        try:
            self._client = self._client or HttpClient.from_environment(self._url)
            reply = self._client.request(method, quote(path), headers, body)
        except HttpError as error:
            raise ApiError(f"{request}: {error}") from None
        if reply.status >= 300:  # a redirect too: it could take the pilots' token to another host
            text = " ".join(reply.body.decode(errors="replace").replace(token, "[secret]").split())
            raise ApiError(f"{request}: {reply.status} {text[:300]}", reply.status)
        return reply
