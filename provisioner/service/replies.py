"""What a route is given, and what it returns."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from provisioner.reporting.viewer import Viewer


class Incoming(NamedTuple):
    """A request as it arrived."""

    method: str
    target: str
    headers: Sequence[tuple[str, bytes]]  # with names in lower case
    address: str

    def header(self, name: str) -> list[bytes]:
        return [value for key, value in self.headers if key == name.lower()]


class Request(NamedTuple):
    query: Mapping[str, str]
    viewer: Viewer


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"


Route = Callable[[Request], Reply]  # it runs in one of the server's threads


class Refusal(Exception):
    """A route raises it to answer with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status

    @property
    def reply(self) -> Reply:
        return json_reply({"error": str(self)}, self.status)


def json_reply(document: object, status: int = 200) -> Reply:
    return Reply(status, json.dumps(document).encode() + b"\n")
