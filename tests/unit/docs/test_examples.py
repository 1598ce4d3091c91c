"""The docs' settings, commands and defaults are those of the product."""

import re

import pytest
import tomli
import typer

from lab.pool import PILOT_SCOPES
from paths import ROOT
from provisioner.cli import app
from provisioner.config.loading import validate

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
}
TOML = [
    pytest.param(block, id=page)
    for page, text in sorted(PAGES.items())
    for block in re.findall(r"^```toml\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    if "[build-system]" not in block
]


def load(text):
    """Adds what a part of a settings file takes for granted."""
    document = tomli.loads(text)
    document.setdefault("pool", {}).setdefault("collectors", ["cm.example.org"])
    document.setdefault("pilot", {}).setdefault("image", "registry.example.org/pilot:1")
    document["users"] = {"schedds": "ap1", "domain": "example.org"} | document.get("users", {})
    for backend in document.setdefault("backends", {"cluster": {}}).values():
        backend.setdefault("type", "kubernetes")
    if "spares" in text:
        document["pilot"]["job_images"] = [".*"]
    return validate(document, ROOT / "provisioner.toml")


@pytest.mark.parametrize("block", TOML)
def test_settings_load(block):
    if block.startswith("["):
        assert load(block).backends
    else:  # keys of a backend. Those of the two virtual kubelets exclude each other
        for keys in re.split(r"^(?=hpk =)", block, flags=re.MULTILINE):
            assert load(f"[backends.cluster]\n{keys}").backends


def test_writing_out_a_documented_default_changes_nothing():
    rows = []
    for heading, text in re.findall(
        r"^## `(.+)`\n((?:(?!## ).*\n)*)", PAGES["docs/settings.md"], re.MULTILINE
    ):
        table = heading.replace("NAME", "cluster")
        for keys, values in re.findall(r"^\| (`.+?) \| ((?:(?:`[^`]+`|\d+)(?:, )?)+) \|", text, re.MULTILINE):
            pairs = zip(*(each.replace("`", "").split(", ") for each in (keys, values)), strict=True)
            rows += [(table, f"{key} = {value}") for key, value in pairs]
    assert len(rows) > 30
    for table, line in rows:
        assert load(f"{table}\n{line}").model_dump() == load(table).model_dump(), line


def options(command, name=()):
    """Of the command and of each one below it, by their words."""
    found = {name: {flag for each in command.params for flag in each.opts if flag.startswith("--")}}
    for word in command.list_commands(None) if hasattr(command, "list_commands") else ():
        found |= options(command.get_command(None, word), (*name, word))
    return found


def test_the_docs_have_every_command_and_option_and_no_other():
    known = options(typer.main.get_command(app))
    text = "\n".join(PAGES.values()).replace("\\\n", "")
    for words, rest in re.findall(
        r"(?:`|^\$? ?|-- )provisioner ((?:session )?[a-z][a-z-]*)([^`#|\n]*)", text, re.M
    ):
        assert set(re.findall(r"--[a-z-]+", rest)) <= known[tuple(words.split())], words + rest
    table = PAGES["README.md"].partition("| Command |")[2].partition("\n\n")[0]
    for name, flags in list(known.items())[1:]:
        assert re.search(rf"`(provisioner )?{name[0]}\b", table), name
        assert flags - {"--config"} <= set(re.findall(r"--[a-z-]+", text)), name


def test_the_pilots_token_has_the_same_scopes_everywhere():
    """The lab's tests show that `check` accepts a token with these."""
    text = "\n".join(PAGES.values()).replace("\\\n", "").replace(",\n", ", ")
    lines = [line for line in text.splitlines() if re.search(r"\bADVERTISE_(STARTD|MASTER)", line)]
    assert lines
    for line in lines:
        assert set(re.findall(r"\b(?:READ|WRITE|DAEMON|ADVERTISE_\w+)\b", line)) == set(PILOT_SCOPES), line
