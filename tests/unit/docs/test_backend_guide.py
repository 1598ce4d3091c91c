"""The guide's backend installs and passes the contract, and the contract fails it once it is broken."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from paths import ROOT

GUIDE = ROOT / "docs/backends/writing-a-backend.md"


def python(*arguments, installed, folder):
    environment = {**os.environ, "PYTHONPATH": str(installed), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the installed package and the guide's test, away from the source."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for name, text in re.findall(
        r"^`(\S+)`:\n\n```\w+\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    done = python("-m", "pip", "install", *offline, "--target", target, ".", installed=target, folder=source)
    assert done.returncode == 0, done.stderr
    shutil.copy(source / "test_table.py", target)
    return target


def test_the_guides_backend_passes_the_contract(installed):
    done = python("-m", "pytest", "test_table.py", installed=installed, folder=installed)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("right", "wrong", "caught_by"),
    [
        ("INSERT OR IGNORE", "INSERT", "repeated_launch"),
        ("started IS ?", "? IS NULL", "started_since"),
        ("WHERE owner = ?", "WHERE owner LIKE ? || '%'", "other_owners"),
        ("raise api.NoCapacity", "raise api.Rejected", "refusal"),
        (
            'raise api.BackendError(f"{self.settings.database}: {error}") from None',
            "return []",
            "silent_site",
        ),
    ],
)
def test_the_contract_catches_a_broken_backend(installed, tmp_path, right, wrong, caught_by):
    copy = shutil.copytree(installed, tmp_path / "copy")
    module = copy / "provisioner_table/__init__.py"
    module.write_text(module.read_text().replace(right, wrong))
    done = python("-m", "pytest", "-k", caught_by, "test_table.py", installed=copy, folder=copy)
    assert "1 failed" in done.stdout, done.stdout
