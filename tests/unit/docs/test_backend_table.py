"""The table of abilities in docs/backends/README.md says which settings each backend accepts."""

import re
import tomllib
from pathlib import Path

import pytest

from paths import ROOT
from provisioner.backend import backend_types
from provisioner.config.loading import SettingsError, validate

BASE = """
pool.collectors = ["cm"]
pilot.image = "example.org/pilot:1"
users = { schedds = "ap", domain = "example.org" }
[backends.x]
"""
BACKENDS = {
    "kubernetes": 'type = "kubernetes"',
    "eks": 'type = "eks"\ncluster = "c"\nregion = "us-east-1"\nnamespace = "n"',
    "slurm": 'type = "slurm"\nstate_dir = "/s"\ntoken_file = "t"',
    "interlink": 'type = "kubernetes"\ninterlink = {}',
    "hpk": 'type = "kubernetes"\nhpk = {}',
    "lancium": 'type = "lancium"\nurl = "http://127.0.0.1:1"\napi_key_file = "k"\ntoken_file = "t"',
}
COLUMNS = {
    "Draining": ("drain = true", "flavors.f.drain = true"),
    "Prices and budgets": ("price.cpu_hour = 1", "budget.cpu_hours = 1"),
    "Job images": ("pilot.job_images = ['a']", "pilot.base_image = 'a'"),
    "Running as a user": ("flavors.f.as_user = true", "pilot.separate_users = true"),
}


def table():
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", (ROOT / "docs/backends/README.md").read_text())
    lines = re.search(r"(^\|.*\n)+", text, re.MULTILINE)[0].splitlines()
    head, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(head, row, strict=True)) for row in rows}


def test_every_backend_has_a_row():
    assert table().keys() == BACKENDS.keys() == {*backend_types(), "interlink", "hpk"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_yes_loads_and_a_no_is_refused_by_name(backend):
    for column, settings in COLUMNS.items():
        answer = re.match(r"(yes|no)\b", table()[backend][column])[1]
        for setting in settings:
            document = tomllib.loads(f"{BASE}{BACKENDS[backend]}\n{setting}")
            if answer == "yes":
                validate(document, Path("x"))
                continue
            key = setting.split()[0].split(".")[-1]
            with pytest.raises(SettingsError, match=rf"\[backends\.x\S*\] {key}: this backend cannot .*; \w"):
                validate(document, Path("x"))
