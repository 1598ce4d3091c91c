"""A case: a folder of a user's files that is submitted as it is, and the result that it must give.

The folder has `job.sub` or `workflow.dag`, and `expected.toml` with the fields of `Expected`.
"""

import shutil
import tomllib
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from lab import recipe
from lab.pool import Schedd

USER = "alice"
SUBMIT_FILE = "job.sub"
DAG_FILE = "workflow.dag"
EXPECTED_FILE = "expected.toml"


class Expected(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    jobs: int = 1
    """How many jobs the submission makes. Of a DAG, only DAGMan counts."""
    files: dict[str, str] = {}
    """The text of the files that arrive on the access point, by their path in the folder."""
    constraint: str = ""
    """A ClassAd expression that is true of each job in the history."""
    running: bool = False
    """The files arrive while the jobs still run. Otherwise the jobs complete, with exit code 0."""
    reason: str = ""
    """The jobs stay idle, and the service gives this reason."""
    detail: str = ""
    """Words that the service says with that reason."""


class Case:
    def __init__(self, source: Path, home: Path) -> None:
        """Copy the folder `source` into the user's `home`."""
        self.name = source.name
        self.expected = Expected(**tomllib.loads((source / EXPECTED_FILE).read_text(encoding="utf-8")))
        self.folder = home / self.name
        shutil.copytree(source, self.folder, ignore=shutil.ignore_patterns(EXPECTED_FILE, "__pycache__"))

    def submit(self, schedd: Schedd, environment: Mapping[str, str] | None = None) -> int:
        """Submit it as the user would from a login shell, and return the cluster id."""
        uid = recipe.USERS[USER]
        for path in (self.folder, *self.folder.rglob("*")):
            shutil.chown(path, uid, uid)
        login = {"HOME": str(self.folder.parent), "USER": USER, "LOGNAME": USER, **(environment or {})}
        is_dag = (self.folder / DAG_FILE).exists()
        reply = schedd.condor(
            *("env", f"--chdir={self.folder}", *(f"{name}={value}" for name, value in login.items())),
            *(("condor_submit_dag", DAG_FILE) if is_dag else ("condor_submit", SUBMIT_FILE)),
            user=USER,
        )
        return int(reply.partition("submitted to cluster ")[2].partition(".")[0])

    def wrong_files(self) -> list[str]:
        """A sentence for each expected file that is missing or has another text."""
        found = []
        for name, right in self.expected.files.items():
            file = self.folder / name
            if not file.is_file():
                found.append(f"{name} is missing")
            elif (text := file.read_text(encoding="utf-8", errors="replace")) != right:
                found.append(f"{name} has {text[:500]!r} and should have {right!r}")
        return found


def copy_cases(parent: Path, schedd: Schedd) -> list[Case]:
    """Every case in the folder `parent`, ready to submit."""
    return [Case(source, schedd.home(USER)) for source in sorted(parent.iterdir()) if source.is_dir()]
