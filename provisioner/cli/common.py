"""What the commands share: options, output, and calls to a running service."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from provisioner.config.settings import Settings
from provisioner.text import printable

DEFAULT_SETTINGS = Path("/etc/pilot-provisioner/provisioner.toml")

SettingsOption = Annotated[
    Path,
    typer.Option("--config", "-c", metavar="FILE", envvar="PROVISIONER_CONFIG", help="The settings file."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UrlOption = Annotated[str | None, typer.Option(help="A running service, such as http://127.0.0.1:9410.")]


class Failure(Exception):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class NoService(Failure):
    pass


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def say(*parts: object) -> None:
    print(*map(printable, parts))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers go to the right. Only a terminal's lines are wrapped, so that pipes get whole rows."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=None, pad_edge=False)
    for column, heading in enumerate(headings):
        numeric = all(isinstance(row[column], int | float) for row in rows)
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size_text(mib: int) -> str:
    return f"{mib / 1024:g}Gi" if mib % 256 == 0 and mib >= 1024 else f"{mib}Mi"


def shape_text(shape: Mapping[str, Any]) -> str:
    text = f"{shape['cpus']} CPU, {size_text(shape['memory_mib'])}, {size_text(shape['disk_mib'])} disk"
    return f"{text}, {shape['gpus']} GPU" if shape["gpus"] else text


def service_url(settings: Settings) -> str:
    if not settings.service.listen:
        raise NoService("[service] listen is empty, so the service cannot be asked; set it, or use `plan`")
    host, _, port = settings.service.listen.rpartition(":")
    return f"http://{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{port}"


def ask_service(url: str, route: str, **query: str) -> Any:
    import requests

    address = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/status")
    try:
        with requests.Session() as session:
            session.trust_env = not address.startswith(("http://127.", "http://localhost", "http://[::1]"))
            reply = session.get(address + route, params=query, timeout=(5, 70))
        document = reply.json()
    except requests.JSONDecodeError:
        raise NoService(f"{address} is not a provisioner; check the address") from None
    except requests.RequestException:
        raise NoService(f"no service answers at {address}; start it, or check its address") from None
    if not reply.ok:
        error = document.get("error") if isinstance(document, dict) else None
        raise Failure(str(error or reply.reason), 2 if reply.status_code == 400 else 1)
    return document
