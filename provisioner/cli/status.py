"""`status`."""

import contextlib
import io
import json
import shutil
import sys
import time
from typing import Annotated

import typer

from provisioner.cli import common
from provisioner.cli.common import DEFAULT_SETTINGS, Failure, JsonOption, SettingsOption, UrlOption, say
from provisioner.cli.tables import print_status
from provisioner.config.loading import load
from provisioner.reporting.report import Json

WATCH_INTERVAL = 2
_CLEAR = "\x1b[H\x1b[J"


def status(
    config: SettingsOption = DEFAULT_SETTINGS,
    url: UrlOption = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each new cycle, until Ctrl-C.")] = False,
    pilots: Annotated[bool, typer.Option("--pilots", help="List live and ended pilots too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what the running service sees."""
    address = url or common.service_url(load(config))
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(address, pilots, as_json)
        return
    document = _ask(address)
    if as_json:
        common.print_json(document)
    else:
        print_status(document, pilots=pilots)
    if not document["healthy"]:
        raise Failure("the service's loop has stalled; read its log, and restart it")


def _ask(address: str) -> Json:
    document = common.ask_service(address, "/status")
    if not (isinstance(document, dict) and {"groups", "healthy"} <= document.keys()):
        raise Failure(f"{address} is not a provisioner; check the address")
    return document


def _watch(address: str, pilots: bool, as_json: bool) -> None:
    """Outlasts a restart of the service."""
    shown = None
    while True:
        try:
            document = _ask(address)
        except Failure as error:
            document = {"error": str(error)}
        if shown != (shown := [document.get(key) for key in ("time", "healthy", "error")]):
            if as_json:
                print(json.dumps(document), flush=True)
            else:
                _show(document, pilots)
        time.sleep(WATCH_INTERVAL)


class _Frame(io.StringIO):
    """Gathers a whole screen, so that it is drawn at once."""

    def __init__(self, terminal: bool) -> None:
        super().__init__()
        self._terminal = terminal

    def isatty(self) -> bool:
        return self._terminal


def _show(document: Json, pilots: bool) -> None:
    with contextlib.redirect_stdout(_Frame(sys.stdout.isatty())) as frame:
        if "error" in document:
            say(f"{document['error']} (trying again)")
        else:
            print_status(document, pilots=pilots)
    lines = frame.getvalue().splitlines()
    if frame.isatty():
        room = max(2, shutil.get_terminal_size().lines - 2)
        more = [f"({len(lines) - room} more lines)"] if len(lines) > room else []
        print(_CLEAR + "\n".join(lines[:room] + more), flush=True)
    else:
        print("\n".join(lines), end="\n\n", flush=True)
