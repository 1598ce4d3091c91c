"""Lines and tables for a terminal or a pipe. Any text may be untrusted, so none is read as markup.

Rich is imported only when it is used, since the service does not need it.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from provisioner.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType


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
    for column, heading in enumerate(block.headings):
        cells = [row[column] for row in block.rows if row[column] is not None]
        numeric = cells and all(isinstance(cell, int | float) for cell in cells)
        result.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in block.rows:
        result.add_row(*(renderable("" if cell is None else str(cell)) for cell in row))
    return result


def say(*parts: object) -> None:
    print(*map(printable, parts))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows are wrapped only on a terminal, so that a pipe gets each on one line."""
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(renderable(Table(headings, list(rows))))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_blocks(blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, str):
            say(block)
        else:
            print_table(*block)
