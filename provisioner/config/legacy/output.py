"""Writes TOML with comments, which no TOML library that we depend on does."""

import re
import textwrap

from provisioner.text import printable

WIDTH = 100


class Output:
    def __init__(self) -> None:
        self.blanks: list[str] = []
        self._tables: dict[str, list[str]] = {}

    def put(self, table: str, key: str, value: object, comment: str = "") -> None:
        """Nothing is written for an absent or empty value."""
        if value in (None, "", [], {}):
            return
        lines = self._tables.setdefault(table, [])
        lines += (f"# {line}" for line in textwrap.wrap(printable(comment), WIDTH - 2))
        line = f"{_key(key)} = {_value(value)}"
        if len(line) > WIDTH and isinstance(value, list):
            line = f"{_key(key)} = [\n" + "".join(f"    {_value(item)},\n" for item in value) + "]"
        lines.append(line)

    def put_table(self, table: str, values: dict[str, str]) -> None:
        """Unlike `put`, this keeps empty values."""
        if values:
            self._tables[table] = [f"{_key(key)} = {_value(value)}" for key, value in values.items()]

    def blank(self, table: str, key: str, placeholder: object, request: str) -> None:
        """A value that the operator has to supply."""
        self.put(table, key, placeholder, f"TO DO: {request}")
        self.blanks.append(f"[{table}] {key}: {request}")

    def text(self) -> str:
        head = "# Imported from a legacy provisioner's INI file. `provisioner check` tests these settings.\n"
        return head + "".join(
            f"\n[{table}]\n" + "\n".join(lines) + "\n" for table, lines in self._tables.items()
        )


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if value.isprintable() and "'" not in value and re.search(r'["\\]', value):
        return f"'{value}'"
    escaped = re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", "\\n")
    return '"' + "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in escaped) + '"'
