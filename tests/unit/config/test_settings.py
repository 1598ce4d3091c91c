"""The settings file, and the commands that need nothing else."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from pydantic import BaseModel

from paths import ROOT
from provisioner.config import backends, pilot, settings
from provisioner.config.loading import SettingsError, load
from provisioner.config.values import parse_duration, parse_size
from provisioner.model import FlavorId

BASE = """
[pool]
collectors = ["cm.example.org"]
[pilot]
image = "pilot:1"
attributes = { Site = "Zürich", Tier = 2 }
[backends.k]
type = "kubernetes"
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "provisioner.toml"


def loaded(file, text=BASE):
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(file)


def problems(file, text):
    with pytest.raises(SettingsError) as raised:
        loaded(file, text)
    return raised.value.problems


def command(*arguments):
    line = [sys.executable, "-m", "provisioner", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("example", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_every_example_loads(example):
    assert load(example).backends


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("2d", 172800), (" 1.5 H ", 5400)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(("text", "mib"), [("512Mi", 512), ("4Gi", 4096), ("4GB", 3814), ("1.5 GiB", 1536)])
def test_sizes(text, mib):
    assert parse_size(text) == mib


@pytest.mark.parametrize("value", [15, "15", "-1s", "1w", "", True, "4,5Gi", "512m "])
def test_a_value_whose_unit_would_be_a_guess_is_refused(value):
    with pytest.raises(ValueError, match="with a unit"):
        (parse_size if value == "512m " else parse_duration)(value)


def test_all_errors_come_at_once_with_their_tables_and_remedies(file):
    text = BASE.replace("collectors", "colectors") + (
        'image = "x"\nquota = { pilots = -1 }\n'
        '[backends.k.flavors.max]\nmax = { cpu = 4, memory = 64 }\njob_filter = "a =="\n'
        '[backends.other]\ntype = "kubernets"\n[servce]\n'
    )
    found = "\n".join(problems(file, text))
    for part in (
        "[pool] colectors: unknown key; did you mean `collectors`?",
        "[pool] collectors: is required",
        "[backends.k] image: unknown key; it belongs in [backends.k.pilot]",
        "[backends.k.quota] pilots: should be greater than or equal to 0",
        "[backends.k.flavors.max.max] cpu: unknown key; did you mean `cpus`?",
        "[backends.k.flavors.max.max] memory: 64 is not a size",
        "[backends.k.flavors.max] job_filter: 'a ==' is not a ClassAd expression",
        "[backends.other] type: must be one of",
        "[servce]: unknown key; did you mean `service`?",
    ):
        assert part in found


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            BASE + '[scaling]\npoll_interval = "5s"',
            "[scaling] poll_interval: unknown key; it belongs in [service]",
        ),
        (BASE + "first_burst = 5", "[backends.k] first_burst: unknown key; it belongs in [scaling]"),
        (BASE + "[scaling]\nquota = {}", "it belongs in [backends.NAME]"),
        (BASE + 'gpu = "nvidia.com/gpu"', "it belongs in a flavor, such as [backends.k.flavors.NAME]"),
        (BASE + "quota = { name = 1 }", "[backends.k.quota] name: unknown key; the keys here are cpus,"),
        (BASE.replace("[backends.k]", "[backends]"), "[backends] type: belongs in a backend's table"),
        (
            BASE.replace('["cm.example.org"]', '"cm"'),
            "[pool] collectors: should be a list; write it in square",
        ),
        (BASE + 'quota.pilots = "20"', "pilots: should be a whole number, with no quotes"),
        (BASE + "pilot.image = 1", "image: should be text; put it in quotes"),
        (BASE + 'paused = "maybe"', "paused: should be true or false"),
        (BASE + '[service]\nname = " "', "[service] name: is empty; give it a value"),
        (BASE.replace('["cm.example.org"]', "[]"), "[pool] collectors: is empty; give it a value"),
        (BASE + '[scaling]\nfirst_burst = "big"', 'write one such as 20, or "auto"'),
    ],
    ids=range(13),
)
def test_a_key_in_the_wrong_table_or_a_value_of_the_wrong_kind_has_its_remedy(file, text, problem):
    [found] = problems(file, text)
    assert problem in found


def test_a_missing_image_is_reported_beside_other_errors(file):
    found = problems(file, BASE.replace('image = "pilot:1"', "lifetime = 5"))
    assert [problem.split(":")[0] for problem in found] == ["[pilot] lifetime", "[pilot] image"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", " \t\r").encode(),
        lambda text: text.replace('"kubernetes"', '" Kubernetes "').replace('.org"', '.org "').encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(file, save):
    assert loaded(file, save(BASE)) == loaded(file)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (BASE.encode("latin-1"), "is not UTF-8 on line 6"),
        (BASE.replace('"pilot:1"', "\u201cpilot:1\u201d"), "curly quotes"),
        (BASE.replace("image =", "image\u00a0="), "no-break"),
        (BASE.replace("[pool]", "[Pool]"), "did you mean `pool`?"),
        ("[DEFAULT]\nsleep_time=1\n[k8s]\nk8s_image=a/b", "import-config"),
        ("#" * (2**20 + 1), "larger than the limit of 1 MiB"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("", "there is no backend"),
        (f"```toml{BASE}```", "remove the lines with ```"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_says_why(file, data, cause):
    assert cause in "\n".join(problems(file, data))


def test_pilot_settings_are_overridden_key_by_key(file):
    more = 'pilot.lifetime = "2h"\nflavors.f.pilot = { attributes = { Tier = 3 }, ccb = [] }\n'
    found = loaded(file, BASE + more).policy(FlavorId("k", "f")).pilot
    assert (found.image, found.lifetime, found.attributes) == ("pilot:1", 7200, {"Site": "Zürich", "Tier": 3})
    assert (found.collectors, found.ccb) == (["cm.example.org"], [])


def test_paths_are_relative_to_the_file_or_name_a_systemd_credential(file, tmp_path, monkeypatch):
    text = BASE.replace("[pilot]", 'token_file = "read.token"\n[pilot]')
    (credentials := tmp_path / "credentials").mkdir()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(credentials))
    assert loaded(file, text).pool.token_file == tmp_path / "read.token"
    (credentials / "read.token").touch()
    assert loaded(file, text).pool.token_file == credentials / "read.token"


def test_the_reference_has_every_key():
    text = (ROOT / "docs/settings.md").read_text()
    tables = [each for module in (settings, pilot, backends) for each in vars(module).values()]
    keys = {key for t in tables if isinstance(t, type) and issubclass(t, BaseModel) for key in t.model_fields}
    assert keys - set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text)))) == set()


def test_init_gives_settings_that_check_and_render(file):
    file.write_text(command("init", "--namespace", "mine").stdout)
    assert json.loads(command("check", "--offline", "--json", "-c", file).stdout)["ok"]
    pod = yaml.safe_load(command("render", "-c", file, "--cpus", 7, "--memory", "5000Mi").stdout)
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    assert (pod["metadata"]["namespace"], limits["memory"]) == ("mine", "5632Mi")
    refused = command("render", "-c", file, "--gpus", 1)
    assert (refused.returncode, "has no GPU" in refused.stderr) == (2, True)


def test_render_writes_utf_8_in_any_locale(file, monkeypatch):
    loaded(file, BASE + 'namespace = "pilots"\nannotations = { site = "Zürich" }\n')
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "site: Zürich" in command("render", "-c", file).stdout


def test_render_lists_the_flavors_even_if_the_backend_cannot_be_asked(file):
    loaded(file, BASE + 'kubeconfig = "missing"\n[backends.k.flavors.cpu]\n')
    refused = command("render", "-c", file, "--flavor", "cpus")
    assert refused.returncode == 2
    assert re.search("the flavors are: k/cpu; backend k cannot be asked", refused.stderr)


def test_bad_usage_and_bad_settings_exit_with_2_and_no_traceback(file):
    assert command("--version").stdout.startswith("pilot-provisioner 0.")
    for arguments in (["plan", "-c", file], ["explain", "one"], ["frobnicate"]):
        result = command(*arguments)
        assert (result.returncode, "Traceback" in result.stderr) == (2, False)


def test_editors_schema_takes_the_examples_and_no_unknown_key():
    import jsonschema
    import tomli

    schema = json.loads(command("schema").stdout)
    validator = jsonschema.Draft202012Validator(schema)
    for example in (ROOT / "configs").glob("*.toml"):
        validator.validate(tomli.loads(example.read_text()))
    assert not validator.is_valid(tomli.loads(BASE + 'namespce = "x"'))


def test_the_shell_completes_commands(monkeypatch):
    for name, value in {
        "_PROVISIONER_COMPLETE": "complete_bash",
        "COMP_WORDS": "provisioner ch",
        "COMP_CWORD": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert command().stdout.split() == ["check"]


@pytest.mark.parametrize("table", ['type = "kubernetes"\ninterlink = {}'])
@pytest.mark.parametrize(("more", "where"), [("", "x"), ("[backends.x.flavors.f]", "x.flavors.f")])
def test_drain_is_refused_where_it_can_never_work(file, table, more, where):
    text = f"{BASE}drain = true\n[backends.x]\n{table}\n{more}\n"
    assert loaded(file, f"{text}drain = false").backends["k"].drain
    [problem] = problems(file, f"{text}drain = true")
    assert problem.startswith(f"[backends.{where}] drain: this backend cannot") and "paused = true" in problem
