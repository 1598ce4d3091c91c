"""What was written for the last release still works. That release is installed from git, and asked."""

import asyncio
import json
import os
import re
import sqlite3
import sys
import time
from contextlib import closing

import either_version
import pytest
import tomlkit
import yaml

from engines import Process
from lab import host, release
from lab.lancium import Lancium
from paths import ROOT
from provisioner.backend import make_backend
from provisioner.config.loading import load
from provisioner.model import FlavorId


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return release.install(tmp_path_factory.mktemp("release") / "source")


@pytest.fixture(scope="session")
def plug_in(source, tmp_path_factory):
    """A folder with the backend and the test from the release's guide, unchanged and installed."""
    written, target = tmp_path_factory.mktemp("written"), tmp_path_factory.mktemp("installed")
    guide = (source / "docs/backends/writing-a-backend.md").read_text()
    for name, text in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", guide, re.MULTILINE | re.DOTALL):
        (written / name).parent.mkdir(exist_ok=True)
        (written / name).write_text(text)
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile")
    host.run(sys.executable, "-m", "pip", "install", *offline, "--target", target, written)
    (written / "test_table.py").rename(target / "test_table.py")
    return target


@pytest.fixture
def released(source, plug_in):
    """Calls a function of `either_version` in the release."""

    def call(function, *arguments):
        line = (source / ".venv/bin/python", either_version.__file__, function.__name__, *arguments)
        return json.loads(host.run(*line, env=os.environ | {"PYTHONPATH": str(plug_in)}))

    return call


def test_this_version_has_a_higher_number(source):
    """From a wheel or a git URL, pip installs nothing over a version with the same number."""
    old, new = (
        tomlkit.loads((top / "pyproject.toml").read_text())["project"]["version"] for top in (source, ROOT)
    )
    assert [*map(int, new.split("."))] > [*map(int, old.split("."))]
    chart = yaml.safe_load((ROOT / "deploy/chart/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == new


def test_its_public_names_take_the_same_arguments(released):
    old, new = released(either_version.names), either_version.names()
    assert "Backend.drain" in new["parameters"].keys() - old["parameters"].keys()  # two versions answered
    assert old["parameters"].keys() - new["parameters"].keys() == set()
    assert set(new["abstract"]) <= set(old["abstract"])
    for name, before in old["parameters"].items():
        now = new["parameters"][name]
        by_position = [each[:2] for each in before if each[1] != "KEYWORD_ONLY"]
        assert [each[:2] for each in now[: len(by_position)]] == by_position, name
        assert {key for key, _, _ in before} <= {key for key, _, _ in now}, name
        required = [{key for key, _, is_required in each if is_required} for each in (now, before)]
        assert required[0] <= required[1], name


def test_its_commands_take_the_same_flags(released):
    old, new = released(either_version.flags), either_version.flags()
    assert "run --once" in old and old.keys() - new.keys() == set()
    commands = {flag.partition(" ")[0] for flag in old}
    assert [f for f in new if f.partition(" ")[0] in commands and new[f] and not old.get(f)] == []


def test_its_commands_print_the_same_json_keys(released, source):
    file = source / "configs/minimal.toml"
    old = set(released(either_version.json_keys, file))
    assert {"check/checks/result", "render/text"} < old
    assert old - set(either_version.json_keys(file)) == set()


def changes(old, new, path=""):
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        return {found for key in old for found in changes(old[key], new.get(key, ...), f"{path}/{key}")}
    return set() if old == new else {path}


def test_its_settings_files_mean_the_same_and_their_revisions_are_recognised(released, source, tmp_path):
    start = '[pool]\ncollectors = ["cm"]\n[pilot]\nimage = "{}"\n[backends.b]\n'
    eks = 'type = "eks"\ncluster = "c"\nregion = "us-east-1"\nnamespace = "n"\nca_file = "ca"\n'
    cognito = 'cognito = { client_id = "a", username = "b", password_file = "password" }'
    (tmp_path / "eks-with-files.toml").write_text(start.format("pilot:1") + eks + cognito)
    (tmp_path / "init.toml").write_text(host.run(source / ".venv/bin/provisioner", "init"))
    # HPK runs this image if its cache has pilot_1.sif.
    (tmp_path / "hpk.toml").write_text(start.format("oras://site/pilot:1") + 'type = "kubernetes"\nhpk = {}')
    files = [*source.glob("configs/*.toml"), *tmp_path.glob("*.toml")]
    old, new = released(either_version.settings, *files), either_version.settings(*map(str, files))

    translated = set()
    for file in files:
        before, now = old[str(file)], new[str(file)]
        assert changes(before["values"], now["values"]) <= {"/scaling/first_burst"}, file.name
        loaded = load(file)
        for flavor, revision in before["revisions"].items():
            assert loaded.policy(FlavorId(*flavor.split("/"))).old_revision == revision, file.name
            if now["revisions"][flavor] != revision:
                translated.add(file.stem)
    assert translated == {"slurm", "lancium", "eks-with-files"}  # as docs/upgrading.md says


def test_it_names_the_newer_keys_that_it_refuses(released, source, tmp_path):
    file = tmp_path / "provisioner.toml"
    file.write_text((source / "configs/minimal.toml").read_text() + "drain = true\nprice.cpu_hour = 1\n")
    assert either_version.problems(file) == []
    named = [problem.partition(": unknown key")[0] for problem in released(either_version.problems, file)]
    assert named == ["[backends.cluster] drain", "[backends.cluster] price"]


def test_its_plug_in_passes_the_contract(plug_in):
    variables = os.environ | {"PYTHONPATH": str(plug_in), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    report = host.run(sys.executable, "-m", "pytest", "test_table.py", cwd=plug_in, env=variables)
    assert int(re.search(r"(\d+) passed", report)[1]) >= 10  # the size of the release's suite


@pytest.fixture
def table(plug_in, tmp_path, monkeypatch):
    """The plug-in's settings, and a function that counts the pilots at its site."""
    monkeypatch.syspath_prepend(plug_in)
    with closing(sqlite3.connect(tmp_path / "site.db", isolation_level=None)) as db:
        db.execute("CREATE TABLE work (name UNIQUE, owner, job, created, started, ended, output)")
        settings = {"type": "table", "database": str(tmp_path / "site.db")}
        yield settings, lambda: len(db.execute("SELECT name FROM work").fetchall())


@pytest.fixture
def lancium(tmp_path):
    (tmp_path / "pilot.token").write_text("a.pool.token")
    with Lancium(tmp_path / "lancium", {"pilot:1": lambda _: []}, start_jobs=False) as server:
        yield server.backend_settings(tmp_path / "pilot.token"), lambda: len(server.jobs)


class OnRealBackends(Process):
    _backend = staticmethod(make_backend)


@pytest.mark.parametrize("kind", ["table", "lancium"])
def test_its_queued_pilots_keep_their_place_and_it_reads_ours(kind, request, released, tmp_path):
    settings, count = request.getfixturevalue(kind)
    settings |= {"quota": {"pilots": 3}, "withdraw": True}
    settings |= {"flavors": {"two": {"shapes": [{"cpus": 2, "memory": "4Gi"}]}}}
    file = tmp_path / "provisioner.toml"
    common = {"pool": {"collectors": ["cm"]}, "pilot": {"image": "pilot:1"}}
    file.write_text(tomlkit.dumps(common | {"backends": {"site": settings}}))
    old = released(either_version.pilots, file, "default-old1", "default-old2")

    async def upgrade():
        process = OnRealBackends(site=settings)
        process.time[0] = time.time()
        for jobs, expected in ((2, 2), (9, 3)):
            process.waiting = {2: jobs}
            for _ in range(6):
                cycle = await process.cycle()
                assert (cycle.plan.removals, count()) == ((), expected)
        inventory = cycle.evidence.pilots
        assert all(inventory.is_current(each.pilot) for each in inventory.active.values())

        await process.reload(site=settings | {"pilot": {"lifetime": "2h"}, "withdraw": False})
        inventory = (await process.cycle()).evidence.pilots
        assert all(inventory.is_outdated(each.pilot) for each in inventory.active.values())
        await process.backends.close()
        return inventory.active.keys()

    names = asyncio.run(upgrade())
    assert len(names) == 3 and names > old.keys()
    assert released(either_version.pilots, file) == {name: ["queued", "site", "two", 2] for name in names}
