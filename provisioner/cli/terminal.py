"""Lines and tables for a terminal or a pipe. Any text may be untrusted, so none is read as markup.

Rich is imported only when it is used, since the service does not need it.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from provisioner.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

MOST_WRAPPED = 200  # rows; Rich takes over a second for each thousand


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


Block = str | Table
"""One line, or one table."""


def renderable(block: Block) -> "RenderableType":
    from rich import table, text

    if isinstance(block, str):
        return text.Text(printable(block))
    result = table.Table(box=None, pad_edge=False)
    for heading, numeric in zip(block.headings, _numeric(block), strict=True):
        result.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in block.rows:
        result.add_row(*(renderable("" if cell is None else str(cell)) for cell in row))
    return result


def say(*parts: object) -> None:
    print(*map(printable, parts))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows are wrapped only on a terminal, so that a pipe gets each on one line."""
    from rich.console import Console

    table = Table(headings, list(rows))
    if sys.stdout.isatty() and len(table.rows) <= MOST_WRAPPED:
        console = Console()
        with console.capture() as captured:
            console.print(renderable(table))
        lines = captured.get().splitlines()
    else:
        lines = _unwrapped(table)
    print("\n".join(line.rstrip() for line in lines))


def _numeric(table: Table) -> list[bool]:
    """For each column."""
    columns = ([row[n] for row in table.rows if row[n] is not None] for n in range(len(table.headings)))
    return [bool(cells) and all(isinstance(cell, int | float) for cell in cells) for cells in columns]


def _unwrapped(table: Table) -> list[str]:
    rows = [
        ["" if cell is None else printable(cell) for cell in row] for row in (table.headings, *table.rows)
    ]
    formats = [
        f"{'>' if numeric else '<'}{max(map(len, column))}"
        for numeric, column in zip(_numeric(table), zip(*rows, strict=True), strict=True)
    ]
    return ["  ".join(map(format, row, formats)) for row in rows]


def print_blocks(blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, str):
            say(block)
        else:
            print_table(*block)
