"""What the commands share: options, JSON output, and calls to a running service."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from provisioner.config.settings import Settings
from provisioner.files import Unreadable
from provisioner.reporting.report import from_json
from provisioner.service.identity import operator_headers

T = TypeVar("T")
DEFAULT_SETTINGS = Path("/etc/pilot-provisioner/provisioner.toml")

SettingsOption = Annotated[
    Path,
    typer.Option("--config", "-c", metavar="FILE", envvar="PROVISIONER_CONFIG", help="The settings file."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UrlOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A running service, such as http://127.0.0.1:9410.")
]


class Failure(Exception):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class NoService(Failure):
    pass


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def service_url(settings: Settings) -> str:
    if not settings.service.listen:
        raise NoService("[service] listen is empty, so the service cannot be asked; set it, or use `plan`")
    host, _, port = settings.service.listen.rpartition(":")
    return f"http://{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{port}"


class Service(NamedTuple):
    url: str
    headers: Mapping[str, bytes] = {}

    @classmethod
    def of(cls, settings: Settings) -> "Service":
        """Whoever can read the settings' secret asks as an operator."""
        try:
            return cls(service_url(settings), operator_headers(settings.service))
        except Unreadable as error:
            raise Failure(
                f"[service] proxy_secret_file {error}. Without it, `status --url` shows the totals"
            ) from None


def ask_service(service: Service, route: str, kind: type[T], **query: str) -> tuple[T, dict[str, Any]]:
    """Also returns the JSON as it came, since a newer service may send keys that `kind` lacks."""
    import requests

    url = service.url
    address = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/status")
    try:
        with requests.Session() as session:
            session.trust_env = not address.startswith(("http://127.", "http://localhost", "http://[::1]"))
            reply = session.get(address + route, params=query, headers=service.headers, timeout=(5, 70))
        document = reply.json()
    except requests.JSONDecodeError:
        raise NoService(f"{address} is not a provisioner; check the address") from None
    except requests.RequestException:
        raise NoService(f"no service answers at {address}; start it, or check its address") from None
    if not reply.ok:
        error = document.get("error") if isinstance(document, dict) else None
        raise Failure(str(error or reply.reason), 2 if reply.status_code == 400 else 1)
    try:
        return from_json(kind, document), document
    except ValueError:
        raise Failure(f"{address} is not a provisioner; check the address") from None
