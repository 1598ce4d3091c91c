"""Reads the settings file, and reports every error in it at once."""

import difflib
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import BaseModel, ValidationError

from provisioner import files, image_names
from provisioner.backend import Backend, backend_class, backend_types
from provisioner.config.backends import DEFAULT_FLAVOR, BackendSettings, Policy
from provisioner.config.pilot import PilotSettings
from provisioner.config.settings import PoolSettings, ScalingSettings, ServiceSettings, Settings, UserSettings
from provisioner.model import FlavorId

M = TypeVar("M", bound=BaseModel)
_TABLES: dict[str, type[BaseModel]] = {
    "service": ServiceSettings,
    "pool": PoolSettings,
    "pilot": PilotSettings,
    "scaling": ScalingSettings,
    "users": UserSettings,
    "backends.NAME": Policy,
}


class SettingsError(Exception):
    def __init__(self, path: Path, problems: Sequence[str]) -> None:
        super().__init__("\n".join(f"{path}: {problem}" for problem in problems))
        self.problems = problems


def read_text(path: Path) -> str:
    """Like `files.read_text`, but raises SettingsError."""
    try:
        return files.read_text(path)
    except files.Unreadable as error:
        raise SettingsError(path, [str(error)]) from None


def load(path: Path) -> Settings:
    text = read_text(path)
    try:
        document = tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(path, [f"is not valid TOML: {error}{_toml_hint(text, str(error))}"]) from None
    return validate(document, path)


def _toml_hint(text: str, error: str) -> str:
    if re.search(r"^\[(k8s|lancium|DEFAULT)\]", text, re.MULTILINE):
        return "; it looks like a legacy INI file, which `provisioner import-config` converts"
    number = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if line.lstrip().startswith("```"):
        return "; remove the lines with ```, which were copied with the example"
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "; replace the curly quotes on that line with straight ones"
    if re.search("[\u00a0\u200b\ufeff]", line):
        return "; that line has a no-break or invisible space: type it again"
    return "; text needs quotes, and true and false are in lower case" if "Invalid value" in error else ""


def validate(document: Mapping[str, Any], path: Path) -> Settings:
    """Settings from parsed TOML. Paths in them are relative to `path`."""
    problems: list[str] = []

    def table(model: type[M], data: object, *where: str) -> M | None:
        try:
            return model.model_validate(data, context={"base": path.absolute().parent})
        except ValidationError as error:
            problems.extend(_error_message(model, where, item) for item in error.errors())
            return None

    tables = document.get("backends")
    if not isinstance(tables, dict) or not tables:
        problems.append(
            'there is no backend; add a table such as [backends.cluster] with type = "kubernetes"'
        )
        tables = {}
    backends = {}
    for name, data in tables.items():
        kind = str(data.get("type", "")).strip().lower() if isinstance(data, dict) else ""
        try:
            model = backend_class(kind).settings_model
        except KeyError:
            problems.append(_no_type(name, data))
        except ImportError as error:
            problems.append(f"[backends.{name}] type: {kind} cannot be loaded: {error}")
        else:
            if backend := table(model, {**data, "type": kind}, "backends", name):
                backends[name] = backend
    settings = table(Settings, {**document, "backends": backends})
    if settings:
        problems.extend(dict.fromkeys(_conflicts(settings, set(tables))))
    if not (isinstance(pilot := document.get("pilot", {}), dict) and "image" in pilot):
        problems.extend(
            f"[pilot] image: is required; set it there, or in [backends.{name}.pilot]"
            for name, backend in backends.items()
            if not backend.pilot.image
            and not all(f.pilot.image for f in backend.flavors.values() or [backend])
        )
    if problems or not settings:
        raise SettingsError(path, problems)
    return settings


def _no_type(name: str, data: object) -> str:
    if isinstance(data, dict):
        return f"[backends.{name}] type: must be one of {', '.join(backend_types())}"
    return f"[backends] {name}: belongs in a backend's table, such as [backends.cluster]"


def _conflicts(settings: Settings, backend_names: set[str]) -> Iterator[str]:
    if settings.service.leader_election not in {None, *backend_names}:
        yield f"[service] leader_election: must name a backend: {', '.join(sorted(backend_names))}"
    for name, backend in settings.backends.items():
        yield from _impossible_drains(name, backend)
        for flavor in backend.flavors or [DEFAULT_FLAVOR]:
            pilot = settings.policy(FlavorId(name, flavor)).pilot
            yield from (f"[pilot] {problem}" for problem in pilot.problems())
            yield from (f"[backends.{name}] {problem}" for problem in backend.problems(flavor, pilot))
            yield from _impossible_pilots(settings, FlavorId(name, flavor))
            if pilot.separate_users and not backend.can_separate_users:
                yield (
                    f"[backends.{name}] separate_users: this backend cannot start a pilot as root;"
                    f" set separate_users = false in [backends.{name}.pilot]"
                )


def _impossible_pilots(settings: Settings, flavor: FlavorId) -> Iterator[str]:
    policy = settings.policy(flavor)
    for key, empty in (
        ("base_image", "remove it, or set it only for other backends"),
        ("job_images", "set job_images = [] for it"),
    ):
        if getattr(policy.pilot, key) and not policy.backend.can_use_other_images:
            where = f"[backends.{flavor.backend}] {key}"
            yield f"{where}: this backend cannot run a pilot in other images; {empty}"
    for image in filter(None, (spares.image for spares in policy.flavor.spares)):
        if not ((name := image_names.parse(image)) and name.is_allowed(policy.pilot.job_images)):
            where = f"[backends.{flavor.backend}.flavors.{flavor.flavor}] spares"
            yield f"{where}: no job may use the image {image!r}; correct it, or add it to `job_images`"
    if policy.flavor.as_user:
        where = f"[backends.{flavor.backend}.flavors.{flavor.flavor}] as_user"
        if not policy.backend.can_run_as_user:
            yield f"{where}: this backend cannot choose a pilot's uid; remove it"
        if policy.pilot.profile != "native":
            yield f'{where}: a stock image has a uid of its own; use profile = "native"'
        if not settings.users:
            yield f"{where}: needs to know whom to trust; add a table [users] with `schedds` and `domain`"


def _impossible_drains(name: str, backend: BackendSettings[Any]) -> Iterator[str]:
    tables = {name: backend, **{f"{name}.flavors.{key}": flavor for key, flavor in backend.flavors.items()}}
    for where in (where for where, table in tables.items() if table.drain):
        if not backend.can_drain or backend_class(backend.type).drain is Backend.drain:
            yield (
                f"[backends.{where}] drain: this backend cannot ask its pilots to drain;"
                " set paused = true instead, and wait until they end"
            )


def _error_message(model: type[BaseModel], prefix: Sequence[str], error: Mapping[str, Any]) -> str:
    path = [*prefix, *(part for part in error["loc"] if part != "[key]")]
    names = [part for part in path if isinstance(part, str)]
    key, table = (names[-1], ".".join(names[:-1])) if names else ("", "")
    where = f"[{table}] {key}" if table else f"[{key}]"
    if path and isinstance(path[-1], int):
        where += f", item {path[-1] + 1}"
    if error["type"] == "missing":
        return f"{where}: is required; add it"
    if error["type"] != "extra_forbidden":
        return f"{where}: {_wrong_value(error)}"
    known = _keys_at(model, error["loc"][:-1])
    if key in PilotSettings.model_fields and "pilot" in known:
        return f"{where}: unknown key; it belongs in [{table + '.' if table else ''}pilot]"
    if "flavors" in known and key in _keys_at(model, ("flavors", "")):
        return f"{where}: unknown key; it belongs in a flavor, such as [{table}.flavors.NAME]"
    homes = [home for home, keys in _TABLES.items() if key in keys.model_fields]
    if homes and (not table or table in _TABLES or "flavors" in known):
        return f"{where}: unknown key; it belongs in {' or '.join(f'[{home}]' for home in homes)}"
    nearest = difflib.get_close_matches(key.strip().lower(), known, n=1, cutoff=0.5)
    remedy = f"did you mean `{nearest[0]}`?" if nearest else f"the keys here are {', '.join(sorted(known))}"
    return f"{where}: unknown key; {remedy}"


def _wrong_value(error: Mapping[str, Any]) -> str:
    if error["type"] == "list_type":
        return 'should be a list; write it in square brackets, such as ["one", "two"]'
    if error["type"] in ("string_too_short", "too_short") and not str(error["input"]).strip("[] \t"):
        return "is empty; give it a value"
    if error["type"] == "int_type":
        return "should be a whole number, with no quotes"
    if error["type"] == "string_type":
        return "should be text; put it in quotes"
    if error["type"] in ("bool_type", "bool_parsing"):
        return "should be true or false"
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return re.sub(r"a valid dictionary.*", "a table", message)


def _keys_at(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    parts = iter(path)
    for part in parts:
        if isinstance(part, str) and (field := model.model_fields.get(part)):
            if typing.get_origin(field.annotation) is dict:
                next(parts, None)  # the user's own name for a table, which may equal one of its keys
            model = _model_in(field.annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
