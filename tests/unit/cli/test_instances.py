"""Commands for one of several services on a host. tests/lab/test_systemd.py runs the units."""

import json
import re

import pytest
from typer.testing import CliRunner

from paths import ROOT
from provisioner.cli import app
from provisioner.config.loading import load
from provisioner.ledger import database
from provisioner.ledger.database import Database


def settings(folder, name="default", listen="127.0.0.1:9410"):
    folder.mkdir()
    file = folder / "provisioner.toml"
    file.write_text(CliRunner().invoke(app, ["init", "--name", name, "--listen", listen]).stdout)
    return file


def warnings(file):
    result = CliRunner().invoke(app, ["check", "--offline", "--json", "-c", str(file)])
    rows = json.loads(result.stdout)["checks"]
    return [row["subject"] for row in rows if "provisioner.toml has" in (row["problem"] or "")]


@pytest.mark.parametrize(
    ("first", "name", "listen", "expected"),
    [
        ("127.0.0.1:9410", "default", "127.0.0.1:9410", ["[service] name", "[service] listen"]),
        ("127.0.0.1:9410", "two", "0.0.0.0:9410", ["[service] listen"]),
        ("127.0.0.1:9410", "two", "localhost:9410", ["[service] listen"]),
        ("127.0.0.1:9410", "two", "127.0.0.2:9410", []),
        ("127.0.0.1:9410", "two", "127.0.0.1:9411", []),
        ("", "two", "", []),
    ],
)
def test_check_warns_of_a_name_or_port_that_another_instance_has(tmp_path, first, name, listen, expected):
    main = settings(tmp_path / "pilot-provisioner", listen=first)
    instance = settings(tmp_path / "pilot-provisioner@two", name, listen)
    settings(tmp_path / "pilot-provisioner@broken").write_text("[")
    assert warnings(main) == warnings(instance) == expected
    assert warnings(settings(tmp_path / "elsewhere")) == []


def test_a_command_never_reads_the_ledger_of_another_unit(tmp_path, monkeypatch):
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setattr(database, "STATE_DIRECTORIES", tmp_path / "lib")
    instance = load(settings(tmp_path / "pilot-provisioner@two"))
    (tmp_path / "lib/pilot-provisioner").mkdir(parents=True)
    assert Database.of_command(instance).is_in_memory
    (tmp_path / "lib/pilot-provisioner@two").mkdir()
    assert Database.of_command(instance).where == f"{tmp_path}/lib/pilot-provisioner@two/ledger.db"


def test_the_template_differs_from_the_unit_only_in_its_name():
    unit, template = (ROOT / f"systemd/pilot-provisioner{mark}.service" for mark in ("", "@"))
    assert not template.is_symlink()  # systemd rejects a link from a template to a plain unit
    _, _, text = template.read_text().partition("\n")
    assert text.replace("@%i", "").replace(" (%i)", "") == unit.read_text()
    assert not re.search(r"(/etc/|Directory=)pilot-provisioner(?!@%i)", text)
