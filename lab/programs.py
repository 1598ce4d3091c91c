"""Programs that the lab fetches, for use on the host."""

import platform
from pathlib import Path

from lab import recipe
from lab.host import LabError

FROM_CONDA = {"kubectl": recipe.KUBERNETES, "helm": recipe.HELM, "apptainer": recipe.APPTAINER}


def command(name: str) -> list[str]:
    """The command line that runs kubectl, helm, apptainer, or a program of the node's tree.

    The last suits programs that need no other file of that tree, such as promtool and
    prometheus. Run HTCondor and Slurm on the node itself, with `node.run`.
    """
    if name in FROM_CONDA:
        return [str(FROM_CONDA[name].path() / "bin" / name)]
    return in_tree(recipe.NODE.path(), name)


def in_tree(tree: Path, name: str) -> list[str]:
    """The command line that runs a program of a Debian tree, with that tree's libraries."""
    libraries = tree / f"usr/lib/{platform.machine()}-linux-gnu"
    loader: Path = next(libraries.glob("ld-linux*"))  # the host's C library may be too old
    for folder in ("usr/bin", "usr/sbin"):
        if (tree / folder / name).exists():
            return [str(loader), "--library-path", str(libraries), str(tree / folder / name)]
    raise LabError(f"the lab has no program {name!r}: add its package to lab/recipe.py")
