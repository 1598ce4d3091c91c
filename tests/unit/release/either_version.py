"""Runs under either version: `python either_version.py FUNCTION ARGUMENT...` prints the result as JSON."""

import inspect
import json
import sys
from dataclasses import is_dataclass, replace
from enum import Enum
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel
from typer.testing import CliRunner

from provisioner.backend import backend_class
from provisioner.cli import app
from provisioner.config.loading import SettingsError, load
from provisioner.model import FlavorId
from provisioner.service.launches import example_launch


def _parameters(value):
    """Each as its name, its kind and whether it is required."""
    is_record = inspect.isclass(value) and (is_dataclass(value) or hasattr(value, "_fields"))
    if not (is_record or inspect.isfunction(value) or inspect.ismethod(value)):
        return []
    return [[p.name, p.kind.name, p.default is p.empty] for p in inspect.signature(value).parameters.values()]


def _members(kind):
    if issubclass(kind, Enum):
        return {f"{each.name}={each.value}": [] for each in kind}
    ours = [base for base in kind.__mro__ if base.__module__.startswith("provisioner")]
    public = {name for base in ours for name in vars(base) if name == "__init__" or name[0] != "_"}
    if issubclass(kind, BaseModel):
        public = {name for name in public if not name.startswith("model_")} | set(kind.model_fields)
    return {name: _parameters(getattr(kind, name, None)) for name in public}


def names():
    """The parameters of all that a backend's author may use, and what they must write themselves."""
    found, abstract = {}, []
    for module in map(import_module, ("provisioner.backend", "provisioner.testing")):
        for name in module.__all__:
            value = getattr(module, name)
            found[name] = _parameters(value)
            if inspect.isclass(value):
                members = _members(value).items()
                found |= {f"{name}.{key}": each for key, each in members if not key.startswith("test_")}
                abstract += [f"{name}.{key}" for key in getattr(value, "__abstractmethods__", ())]
    return {"parameters": found, "abstract": sorted(abstract)}


def flags():
    """Whether each is required, by its command and its spelling."""
    group = typer.main.get_command(app)
    commands = {"": group} | {name: group.get_command(None, name) for name in group.list_commands(None)}
    return {
        f"{name} {flag}": parameter.required
        for name, command in commands.items()
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }


def _keys(value, path):
    if isinstance(value, dict):
        return {path}.union(*(_keys(item, f"{path}/{key}") for key, item in value.items()))
    return {path}.union(*(_keys(item, path) for item in value)) if isinstance(value, list) else {path}


def json_keys(file):
    """Of the commands that need no pool. tests/lab/test_upgrade.py has those of a running service."""
    found = set()
    for line in (f"check --offline -c {file}", f"render -c {file}", "simulate -w burst --seeds 1"):
        done = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        found |= _keys(json.loads(done.stdout), line.split()[0])
    return sorted(found)


def settings(*files):
    """For each file, the value of every key, and the revision of each flavor."""
    found = {}
    for file in files:
        loaded = load(Path(file))
        tables = loaded.backends.items()
        values = loaded.model_dump(mode="json", exclude={"backends"})
        values["backends"] = {name: table.model_dump(mode="json") for name, table in tables}
        flavors = [FlavorId(name, flavor) for name, table in tables for flavor in [*table.flavors, "default"]]
        revisions = {str(flavor): loaded.policy(flavor).revision for flavor in flavors}
        found[file] = {"values": values, "revisions": revisions}
    return found


def problems(file):
    try:
        load(Path(file))
    except SettingsError as error:
        return error.problems
    return []


def pilots(file, *new_names):
    """Launches these on the file's only backend, and then lists all that it has."""
    loaded = load(Path(file))
    [(name, table)] = loaded.backends.items()
    backend = backend_class(table.type)(name, table, loaded.service.name)
    for new_name in new_names:
        launch = example_launch(backend.flavors()[0], loaded)
        backend.launch(replace(launch, pilot=replace(launch.pilot, name=new_name)))
    return {p.name: [p.state, *p.group.flavor_id, p.group.shape.cpus] for p in backend.observe().pilots}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
