"""The last release, taken from git, for tests of what must keep working beside it."""

from dataclasses import dataclass
from pathlib import Path

from lab import images, recipe
from lab.host import CHECKOUT, run

COMMIT = "b4538e4"


@dataclass(frozen=True)
class _Commit(recipe.Part):
    def fetch(self, folder: Path) -> None:
        folder.mkdir()
        archive = folder / "source.tar"
        # The lab runs as root, often in a checkout that belongs to someone else.
        run("git", "-c", f"safe.directory={CHECKOUT}", "archive", f"--output={archive}", COMMIT, cwd=CHECKOUT)
        run("tar", "--extract", f"--file={archive}", cwd=folder)


def source() -> Path:
    return _Commit("release", (COMMIT,)).path()


def environment() -> dict[str, str]:
    """With these variables, the `provisioner` command runs the release's code."""
    return {"PYTHONPATH": f"{source()}:{source() / 'backends'}"}


def pilot() -> images.Image:
    return images.Image("pilot", source() / "images/pilot/Containerfile", source() / "images/pilot")


def pilot_on_own_htcondor() -> images.Image:
    """Today's pilot image, on a base that stands in for a site's image with another HTCondor."""
    base = images.Image(
        "own-htcondor", CHECKOUT / "lab/own-htcondor.Containerfile", CHECKOUT / "lab", pilot()
    )
    return images.Image("pilot", images.PILOT.containerfile, images.PILOT.context, base)
