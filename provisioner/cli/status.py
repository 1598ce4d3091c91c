"""`status`."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from provisioner.cli import common
from provisioner.cli.common import DEFAULT_SETTINGS, Failure, JsonOption, Service, SettingsOption, UrlOption
from provisioner.cli.tables import status_blocks
from provisioner.cli.terminal import Block, print_blocks, renderable
from provisioner.config.loading import load
from provisioner.reporting.report import Status

WATCH_INTERVAL = 2


def status(
    config: SettingsOption = DEFAULT_SETTINGS,
    url: UrlOption = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each new cycle, until Ctrl-C.")] = False,
    pilots: Annotated[bool, typer.Option("--pilots", help="List every live pilot, and ended ones.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what the running service sees."""
    service = Service(url) if url else Service.of(load(config))
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(service, pilots, as_json)
        return
    current, document = _ask(service, pilots)
    if as_json:
        common.print_json(document)
    else:
        print_blocks(status_blocks(current, pilots=pilots))
    if not current.healthy:
        raise Failure("the service's loop has stalled; read its log, and restart it")


def _ask(service: Service, pilots: bool) -> tuple[Status, dict[str, Any]]:
    return common.ask_service(service, "/status", Status, **{"pilots": "all"} if pilots else {})


def _changes(service: Service, pilots: bool) -> Iterator[tuple[dict[str, Any], list[Block]]]:
    """Each new status or error, as JSON and for people. It goes on while the service restarts."""
    shown = None
    while True:
        try:
            current, document = _ask(service, pilots)
            blocks = list(status_blocks(current, pilots=pilots))
        except Failure as error:
            document, blocks = {"error": str(error)}, [f"{error} (trying again)"]
        if (latest := [document.get(key) for key in ("time", "healthy", "error")]) != shown:
            shown = latest
            yield document, blocks
        time.sleep(WATCH_INTERVAL)


def _watch(service: Service, pilots: bool, as_json: bool) -> None:
    from rich.console import Console, Group
    from rich.live import Live

    changes, console = _changes(service, pilots), Console()
    if as_json:
        for document, _ in changes:
            print(json.dumps(document), flush=True)
    elif sys.stdout.isatty() and console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            for _, blocks in changes:
                live.update(Group(*map(renderable, blocks)), refresh=True)
    else:
        for _, blocks in changes:
            print_blocks(blocks)
            print(flush=True)
