"""A flavor's revision changes with the settings that shape its pilots, and with nothing else."""

from pathlib import Path

import pytest

from provisioner.backend import BackendSettings, FilePath, FlavorSettings, PilotSettings, Table
from provisioner.config.loading import load
from provisioner.config.revision import revision
from provisioner.model import FlavorId

BASE = """
[pool]
collectors = ["cm.example.org"]
token_file = "read.token"
[pilot]
image = "pilot:1"
attributes = { Site = "Zürich", Tier = 2 }
[backends.k]
"""
KUBERNETES = 'type = "kubernetes"\n'
EKS = 'type = "eks"\ncluster = "c"\nregion = "us-east-1"\nnamespace = "pilots"\n'


def revision_in(file, backend):
    file.write_text(BASE + backend)
    return load(file).policy(FlavorId("k", "default")).revision


@pytest.mark.parametrize(
    ("backend", "released"),
    [
        (KUBERNETES, "01257057"),
        (
            KUBERNETES + 'kubeconfig = "config"\nlabels = { a = "1" }\n'
            "pod_patch = { spec = { volumes = [], securityContext = {} } }",
            "589cdbaa",
        ),
        (
            KUBERNETES
            + 'flavors.default = { gpu = "nvidia.com/gpu", tolerations = ["gpu"], pilot.lifetime = "2h" }',
            "83a50a38",
        ),
        (EKS, "3bc424db"),
    ],
)
def test_an_upgrade_keeps_the_revision(tmp_path, backend, released):
    """The values are those of version 0.1.0. Pilots that it started carry them."""
    assert revision_in(tmp_path / "p.toml", backend) == released


def test_it_changes_only_with_what_changes_pilots(tmp_path):
    def of(more):
        return revision_in(tmp_path / "p.toml", KUBERNETES + more)

    assert of("quota.pilots = 5\npaused = true\nwithdraw = false\n") == of("")
    assert of('kubeconfig = "elsewhere"\n') == of("")
    assert of('labels = { a = "1", b = "2" }\n') == of('labels = { b = "2", a = "1" }\n')
    assert len({of(more) for more in ("", 'pilot.image = "pilot:2"\n', 'priority_class = "low"\n')}) == 3


@pytest.mark.parametrize(
    "backend",
    [
        'type = "slurm"\nstate_dir = "/home/osg"\ntoken_file = "FILE"',
        'type = "lancium"\nurl = "https://example.org"\napi_key_file = "FILE"\ntoken_file = "FILE"',
        EKS + 'ca_file = "FILE"\ncognito = { client_id = "a", username = "b", password_file = "FILE" }',
    ],
    ids=["slurm", "lancium", "eks"],
)
def test_it_does_not_depend_on_where_local_files_are(tmp_path, monkeypatch, backend):
    for name in ("p", "moved", "credentials"):
        (tmp_path / name).mkdir()
    found = {revision_in(tmp_path / path, backend) for path in ("p/p.toml", "p/../p/p.toml", "moved/p.toml")}
    found.add(revision_in(tmp_path / "p/p.toml", backend.replace("FILE", "renamed")))
    (tmp_path / "credentials/FILE").touch()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path / "credentials"))
    found.add(revision_in(tmp_path / "p/p.toml", backend))
    assert len(found) == 1


class Login(Table):
    user: str = ""
    key: FilePath | None = None


class OtherFlavor(FlavorSettings):
    certificate: FilePath | None = None


class Other(BackendSettings[OtherFlavor]):
    logins: list[Login] = []
    by_site: dict[str, FilePath] = {}
    bundle: frozenset[FilePath] = frozenset()
    port_or_socket: int | FilePath = 0
    remote_directory: Path | None = None


def other_revision(flavor=None, **keys):
    return revision(PilotSettings(), "true", Other(type="other", **keys), OtherFlavor(**flavor or {}))


def test_every_file_path_of_a_third_party_backend_is_left_out():
    paths = {"by_site": {"a": "x"}, "bundle": ["x", "y"], "port_or_socket": "x", "logins": [{"key": "x"}]}
    assert other_revision({"certificate": "x"}, **paths) == other_revision()
    assert other_revision(logins=[{"user": "a", "key": "x"}]) == other_revision(logins=[{"user": "a"}])


def test_its_other_settings_still_count():
    changes = [{}, {"logins": [{"user": "a", "key": "x"}]}, {"port_or_socket": 1}, {"remote_directory": "/a"}]
    assert len({other_revision(**keys) for keys in changes}) == len(changes)


def test_an_ordinary_dump_still_has_the_path():
    assert Login(key="/a").model_dump() == {"user": "", "key": Path("/a")}
    assert Login(key="/a").model_dump_json() == '{"user":"","key":"/a"}'
