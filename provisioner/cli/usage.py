"""`report`."""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, cast, get_args

import typer

from provisioner.cli.common import DEFAULT_SETTINGS, Failure, JsonOption, SettingsOption, print_json
from provisioner.cli.terminal import Block, Table, print_blocks
from provisioner.config.loading import load
from provisioner.config.values import parse_duration
from provisioner.ledger.answers import OWNER, Dimension, Hours, LedgerError, Usage
from provisioner.ledger.database import KEEP_IT, Database
from provisioner.ledger.periods import named_period
from provisioner.reporting.usage_report import kind_of, to_document, write_csv
from provisioner.text import printable
from provisioner.usage import Period

MOST_GAPS = 20
DIMENSIONS = get_args(Dimension)


def report(
    config: SettingsOption = DEFAULT_SETTINGS,
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="The first day or month, such as 2026-11, or a duration.")
    ] = "30d",
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="The last day or month. Default: today.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="WHAT", help=f"{', '.join(DIMENSIONS)}. It can be repeated. Default: user."),
    ] = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show who used what, and at what cost, in whole days of UTC."""
    if as_json and as_csv:
        raise Failure("choose one of --json and --csv", 2)
    period, dimensions = _period(since, until, time.time()), _dimensions(by or ["user"])
    database = Database.of_command(load(config))
    if database.is_in_memory:
        raise Failure(f"the ledger is only in the service's memory, where its page shows it; {KEEP_IT}")
    from provisioner.ledger.store import Ledger

    try:
        usage = Ledger(database).usage(period, dimensions)
    except LedgerError as error:
        raise Failure(str(error)) from None
    if as_json:
        print_json(to_document(usage, database.where))
    elif as_csv:
        write_csv(usage, sys.stdout)
        for line in _gap_lines(usage):
            print(printable(line), file=sys.stderr)
    else:
        print_blocks(_blocks(usage, database.where))


def _period(since: str, until: str | None, now: float) -> Period:
    try:
        end = now if until is None else named_period(until).end
    except ValueError:
        raise Failure(
            f"--until: {until!r} is not a date; write one such as 2026-11-30 or 2026-11", 2
        ) from None
    try:
        start = named_period(since).start if "-" in since else min(end, now) - parse_duration(since)
    except ValueError:
        problem = f"--since: {since!r} is not a date, or a duration of up to ten years"
        raise Failure(f"{problem}; write one such as 2026-11-01, 2026-11 or 30d", 2) from None
    if start >= end:
        raise Failure(f"--since {since} is not before {f'the end of {until}' if until else 'now'} in UTC", 2)
    return Period(start, end)


def _dimensions(given: Sequence[str]) -> list[Dimension]:
    names = [name.strip().lower() for each in given for name in each.split(",")]
    if wrong := [name for name in names if name not in DIMENSIONS]:
        raise Failure(f"--by: {wrong[0]!r} is not known; choose from {', '.join(DIMENSIONS)}", 2)
    return cast(list[Dimension], names)


class _Figure(float):
    """A number, so that its column is aligned to the right."""

    def __str__(self) -> str:
        return "<0.01" if 1e-6 < self < 0.005 else f"{abs(self):,.2f}"


def _blocks(usage: Usage, where: str) -> Iterator[Block]:
    first, last = (_time(time, "%Y-%m-%d") for time in (usage.period.start, usage.period.end - 1))
    yield f"Usage from {first} to {last} (UTC), in the ledger {where}"
    yield ""
    yield _table(usage) if usage.rows else "No pilot is recorded in this period."
    if lines := list(_gap_lines(usage)):
        yield ""
        yield from lines


def _table(usage: Usage) -> Table:
    def figures(hours: Hours) -> list[_Figure]:
        return [_Figure(amount) for amount in hours[: 4 if usage.total.cost else 3]]

    rows = usage.rows
    if not any(name in OWNER for name in usage.by):  # each place's idle time follows its used time
        rows = tuple(sorted(rows, key=lambda row: tuple(row.key.values())))
    cells: list[list[object]] = [
        [*(row.key.get(name, "-") or "(none)" for name in usage.by), kind_of(row), *figures(row.hours)]
        for row in rows
    ]
    cells.append([*[""] * len(usage.by), "total", *figures(usage.total)])
    headings = ["CPU HOURS", "GIB HOURS", "GPU HOURS", "COST"][: len(figures(usage.total))]
    return Table([*(name.upper() for name in usage.by), "TIME", *headings], cells)


def _gap_lines(usage: Usage) -> Iterator[str]:
    if usage.gaps:
        yield "Usage may be missing in these gaps:"
    for gap in usage.gaps[:MOST_GAPS]:
        yield f"  {_time(gap.start)} to {_time(gap.end)}, {gap.source}: {gap.why}"
    if len(usage.gaps) > MOST_GAPS:
        yield f"  and {len(usage.gaps) - MOST_GAPS} more, which --json lists"


def _time(time: float, form: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(form)
