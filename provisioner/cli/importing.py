"""`import-config`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from provisioner.config import legacy
from provisioner.text import printable


class Profile(StrEnum):
    PRP = "prp"
    OSG = "osg"
    NATIVE = "native"


def import_config(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE", help="INI files. A later file overrides an earlier one."),
    ],
    collector: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="The old Deployment's CONDOR_HOST. May be repeated."),
    ] = None,
    namespace: Annotated[str, typer.Option(help="The old Deployment's K8S_NAMESPACE.")] = "",
    cvmfs_mounts: Annotated[str, typer.Option(help="The old Deployment's CVMFS_MOUNTS.")] = "",
    query_insecure: Annotated[
        bool, typer.Option("--query-insecure", help="The old Deployment has HTCONDOR_QUERY_INSECURE=yes.")
    ] = False,
    profile: Annotated[
        Profile | None,
        typer.Option(case_sensitive=False, help="The kind of image. Default: guessed from the file."),
    ] = None,
) -> None:
    """Convert a legacy INI file to settings. Notes on the differences go to standard error."""
    kind = profile.value if profile else None
    options = legacy.Options(",".join(collector or ()), namespace, cvmfs_mounts, query_insecure, kind)
    imported = legacy.convert(files, options)
    typer.echo(imported.toml.encode(), nl=False)  # TOML is UTF-8 in any locale
    for label, lines in (("note", imported.notes), ("to do", imported.to_do), ("error", imported.problems)):
        for line in lines:
            print(f"{label}: {printable(line)}", file=sys.stderr)
    if imported.problems:
        raise typer.Exit(2)
