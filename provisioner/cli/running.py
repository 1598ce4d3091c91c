"""`run` and `plan`."""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

import typer

from provisioner.cli.common import DEFAULT_SETTINGS, Failure, JsonOption, SettingsOption, print_json
from provisioner.cli.tables import report_blocks
from provisioner.cli.terminal import print_blocks
from provisioner.config.loading import load
from provisioner.config.settings import Settings
from provisioner.engine import Cycle
from provisioner.reporting import journal, logs
from provisioner.reporting.making import make_report
from provisioner.reporting.report import to_json
from provisioner.service import http
from provisioner.service.daemon import Daemon

log = logging.getLogger(__name__)


def run(
    config: SettingsOption = DEFAULT_SETTINGS,
    once: Annotated[
        bool, typer.Option("--once", help="Do one cycle, wait for its launches, and exit.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Change nothing on any backend.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --once, print JSON.")] = False,
) -> None:
    """Run the service."""
    settings = load(config)
    logs.configure(settings.service.log_format)
    if once:
        _conclude(asyncio.run(_once(config, settings, dry_run)), as_json)
    else:
        asyncio.run(_serve(config, settings, dry_run))


def plan(config: SettingsOption = DEFAULT_SETTINGS, as_json: JsonOption = False) -> None:
    """Show what one cycle would do, and change nothing."""
    _conclude(asyncio.run(_once(config, load(config), dry_run=True)), as_json)


async def _serve(path: Path, settings: Settings, dry_run: bool) -> None:
    daemon = Daemon(path, settings, dry_run=dry_run)
    daemon.observers.append(journal.Journal(dry_run=dry_run))
    routes = http.Routes(daemon)
    if listen := settings.service.listen:
        try:
            http.serve(listen, routes)
        except OSError as error:
            await daemon.close()
            raise Failure(f"cannot listen on {listen}: {error.strerror}; change [service] listen") from None
    log.info("service %s started%s", settings.service.name, ", as a dry run" if dry_run else "")
    await daemon.run()


async def _once(path: Path, settings: Settings, dry_run: bool) -> Cycle:
    daemon = Daemon(path, settings, dry_run=dry_run, is_single=True)
    try:
        cycle = await daemon.once()
        if not (dry_run or cycle.acted):
            log.warning("nothing was changed, since this process did not get the lease")
        return cycle
    finally:
        await daemon.close()


def _conclude(cycle: Cycle, as_json: bool) -> None:
    report = make_report(cycle)
    if as_json:
        print_json(to_json(report))
    else:
        print_blocks(report_blocks(report))
    if silent := [kind for kind in ("collector", "backend") if not cycle.answered(kind)]:
        raise Failure(f"no {' and no '.join(silent)} answered; `provisioner check` gives the remedy")
    if cycle.errors:
        raise Failure("; ".join(f"backend {name}: {error}" for name, error in cycle.errors.items()))
