"""Converts the legacy provisioner's INI file to settings with the same meaning."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tomli

from provisioner.config.legacy import backends, common, pilot
from provisioner.config.legacy.common import Conversion, Options
from provisioner.config.legacy.ini import Ini
from provisioner.config.loading import SettingsError, validate

__all__ = ["Imported", "Options", "convert"]


@dataclass(frozen=True)
class Imported:
    toml: str
    notes: Sequence[str]  # what has no equivalent, or changes meaning
    to_do: Sequence[str]  # what the operator must supply; the settings load with placeholders
    problems: Sequence[str]  # why the settings do not load


def convert(paths: Sequence[Path], options: Options) -> Imported:
    """Later files override earlier ones. Raises SettingsError if one cannot be understood."""
    work = Conversion(Ini(paths), options)
    common.service(work)
    common.pool(work)
    env = pilot.convert(work)
    common.scaling(work)
    (backends.lancium if work.lancium else backends.kubernetes)(work, env)
    if work.ini.problems:
        raise SettingsError(paths[-1], work.ini.problems)
    text = work.out.text()
    problems: Sequence[str] = ()
    document = tomli.loads(text)
    if work.undecided:  # find the other errors too
        del document["pilot"]["osg_pool"]
    try:
        validate(document, paths[-1])
    except SettingsError as error:
        problems = error.problems
    notes = dict.fromkeys((*work.ini.notes, *work.ini.unused(), *work.notes))
    return Imported(text, list(notes), work.out.to_do, [*work.undecided, *problems])
