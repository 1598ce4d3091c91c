"""A daemon's configuration, as it gives it to a client with the right READ. Runs in a worker."""

import math
from collections.abc import Mapping
from typing import Any

import classad2

from provisioner.pool.syntax import syntax_error


class DaemonConfig:
    def __init__(self, settings: Mapping[str, str], daemon: str) -> None:
        """Each value in `settings` may cost a query. A name such as SCHEDD.X overrides X."""
        self._settings, prefix = settings, f"{daemon}."
        spellings = {name.upper(): name for name in settings}
        own = {name.removeprefix(prefix): each for name, each in spellings.items() if name.startswith(prefix)}
        self._spellings = spellings | own
        self.names = self._spellings.keys()  # in upper case

    def text(self, name: str) -> str:
        found = self._spellings.get(name.upper())
        value = self._settings[found] if found else ""
        return "" if value == "Not defined" else value

    def value(self, name: str) -> Any:
        """Settings are expressions, such as `100/5`."""
        source = self.text(name)
        return None if syntax_error(source) else classad2.ExprTree(source).eval()

    def number(self, name: str) -> float | None:
        value = self.value(name)
        return float(value) if type(value) in (int, float) and math.isfinite(value) else None

    def is_on(self, name: str) -> bool:
        """For a setting whose default is true."""
        return bool(self.value(name) != 0)
