"""The `provisioner` command. Exit 0 is success, 2 bad usage or settings, 1 any other failure."""

import atexit
import gc
import os
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from provisioner.errors import error_text
from provisioner.text import printable

_COMMANDS = {
    "run": "running.run",
    "plan": "running.plan",
    "check": "checking.check",
    "status": "status.status",
    "explain": "explaining.explain",
    "drain": "draining.drain",
    "report": "usage.report",
    "render": "checking.render",
    "init": "starting.init",
    "simulate": "simulating.simulate",
    "schema": "starting.schema",
    "import-config": "importing.import_config",
    "session": "session.app",
}


class _Commands(TyperGroup):
    """Imports only the command that is run. All of them together take most of a second."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:  # all, to suggest the nearest
            module, _, attribute = _COMMANDS[name].partition(".")
            found = getattr(import_module(f"{__name__}.{module}"), attribute)
            one = typer.Typer(rich_markup_mode=None)
            if isinstance(found, typer.Typer):
                one.add_typer(found, name=name)
            else:
                one.command(name)(found)
            self.commands.update(typer.main.get_group(one).commands)
        return self.commands.get(cmd_name)


app = typer.Typer(
    cls=_Commands,
    name="provisioner",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
    # By default, garbage collection during the imports and at the exit takes a fifth of a short command.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    from provisioner.cli.common import Failure
    from provisioner.config.loading import SettingsError

    try:
        app(prog_name="provisioner")
    except Exception as error:
        if os.environ.get("PROVISIONER_DEBUG"):
            raise
        text = str(error) if isinstance(error, SettingsError | Failure) else error_text(error)
        for line in text.split("\n") if isinstance(error, SettingsError) else [text]:
            print(f"provisioner: {printable(line)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else getattr(error, "exit_code", 1))
