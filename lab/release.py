"""The last release, taken from git, for tests of what must keep working beside it."""

import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from lab import images, recipe
from lab.host import CHECKOUT, run

COMMIT = "b4538e4"


def install(folder: Path) -> Path:
    """Put the release's files in a new folder, and install it from git in `.venv` there.

    The libraries that it needs come from our own environment, so nothing is downloaded.
    """
    folder.mkdir()
    # The lab runs as root, often in a checkout that belongs to someone else.
    (folder / "gitconfig").write_text(f"[safe]\ndirectory = {CHECKOUT}\ndirectory = {CHECKOUT}/.git\n")
    variables = os.environ | {"GIT_CONFIG_GLOBAL": str(folder / "gitconfig")}
    archive, venv = folder / "source.tar", folder / ".venv"
    run("git", "archive", f"--output={archive}", COMMIT, cwd=CHECKOUT, env=variables)
    run("tar", "--extract", f"--file={archive}", cwd=folder)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip = (venv / "bin/python", "-m", "pip", "install", "--ignore-installed")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    run(*pip, *offline, f"git+{CHECKOUT.as_uri()}@{COMMIT}", env=variables)
    return folder


@dataclass(frozen=True)
class _Installed(recipe.Part):
    def fetch(self, folder: Path) -> None:
        install(folder)


def source() -> Path:
    return _Installed("release", (COMMIT, sysconfig.get_path("purelib"))).path()


def program() -> Path:
    """The release's `provisioner` command."""
    return source() / ".venv/bin/provisioner"


def environment() -> dict[str, str]:
    """With these variables, our Python imports the release's code."""
    return {"PYTHONPATH": f"{source()}:{source() / 'backends'}"}


def pilot() -> images.Image:
    return images.Image("pilot", source() / "images/pilot/Containerfile", source() / "images/pilot")


def pilot_on_own_htcondor() -> images.Image:
    """Today's pilot image, on a base that stands in for a site's image with another HTCondor."""
    base = images.Image(
        "own-htcondor", CHECKOUT / "lab/own-htcondor.Containerfile", CHECKOUT / "lab", pilot()
    )
    return images.Image("pilot", images.PILOT.containerfile, images.PILOT.context, base)
