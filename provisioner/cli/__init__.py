"""The `provisioner` command. Exit 0 is success, 2 bad usage or settings, 1 any other failure."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from provisioner.cli import (
    checking,
    draining,
    explaining,
    importing,
    running,
    session,
    simulating,
    starting,
    status,
    usage,
)
from provisioner.cli.common import Failure
from provisioner.config.loading import SettingsError
from provisioner.errors import error_text
from provisioner.text import printable

app = typer.Typer(
    name="provisioner",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(running.run)
app.command()(running.plan)
app.command()(checking.check)
app.command()(status.status)
app.command()(explaining.explain)
app.command()(draining.drain)
app.command()(usage.report)
app.add_typer(session.app, name="session")
app.command()(checking.render)
app.command()(starting.init)
app.command()(simulating.simulate)
app.command()(starting.schema)
app.command()(importing.import_config)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"pilot-provisioner {version('pilot-provisioner')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Starts HTCondor pilots: as many as waiting jobs can use, and no more."""


def main() -> None:
    try:
        app(prog_name="provisioner")
    except Exception as error:
        if os.environ.get("PROVISIONER_DEBUG"):
            raise
        text = str(error) if isinstance(error, SettingsError | Failure) else error_text(error)
        for line in text.split("\n") if isinstance(error, SettingsError) else [text]:
            print(f"provisioner: {printable(line)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else getattr(error, "exit_code", 1))
