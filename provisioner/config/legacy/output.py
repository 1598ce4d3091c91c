"""Collects the imported settings, and writes them as TOML with comments."""

import textwrap
from typing import Any

import tomlkit
from tomlkit.items import Array, Item, Table

from provisioner.text import printable

WIDTH = 100
HEADER = "Imported from a legacy provisioner's INI file. `provisioner check` tests these settings."


class Output:
    def __init__(self) -> None:
        self.to_do: list[str] = []
        self._tables: dict[str, Table] = {}

    def put(self, table: str, key: str, value: object, comment: str = "") -> None:
        """Nothing is written for an absent or empty value."""
        if value in (None, "", [], {}):
            return
        keys = self._tables.setdefault(table, tomlkit.table())
        for line in textwrap.wrap(printable(comment), WIDTH - 2):
            keys.add(tomlkit.comment(line))
        item = _item(value)
        if isinstance(item, Array):
            item.multiline(len(f"{key} = {item.as_string()}") > WIDTH)
        keys.add(key, item)

    def put_table(self, table: str, values: dict[str, str]) -> None:
        """Unlike `put`, this keeps empty values."""
        for key, value in values.items():
            self._tables.setdefault(table, tomlkit.table()).add(key, _item(value))

    def put_to_do(self, table: str, key: str, placeholder: object, request: str) -> None:
        """A value that the operator has to supply."""
        self.put(table, key, placeholder, f"TO DO: {request}")
        self.to_do.append(f"[{table}] {key}: {request}")

    def text(self) -> str:
        tables = (tomlkit.dumps(_nested(name, table)) for name, table in self._tables.items())
        return "\n".join([f"# {HEADER}\n", *tables])


def _nested(dotted_name: str, table: Table) -> dict[str, Any]:
    outer, _, inner = dotted_name.partition(".")
    return {outer: _nested(inner, table) if inner else table}


def _item(value: Any) -> Item:
    """A value that fits on its key's line: tables in it are inline."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _item(each) for key, each in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_item, value))
        return array
    if isinstance(value, str):
        # Expressions and patterns are easier to read in single quotes, where nothing is escaped.
        literal = value.isprintable() and "'" not in value and ('"' in value or "\\" in value)
        return tomlkit.string(value, literal=literal)
    item: Item = tomlkit.item(value)
    return item
