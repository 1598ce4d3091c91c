"""`drain`."""

import asyncio
import difflib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import typer

from provisioner.cli.common import DEFAULT_SETTINGS, Failure, JsonOption, SettingsOption, print_json
from provisioner.cli.tables import ago
from provisioner.cli.terminal import Block, Table, print_blocks
from provisioner.config.loading import load
from provisioner.config.settings import Settings
from provisioner.engine import Cycle
from provisioner.model import Pilot
from provisioner.reporting.pilots import live_row, pilot_row
from provisioner.reporting.report import LivePilotRow, to_json
from provisioner.service.draining import BadSelection, Outcome, Selection, expected_outcome, send
from provisioner.service.provisioner import Provisioner

_RESULTS = {
    "would_drain": "would be asked to drain",
    "would_evict": "would be evicted",
    "asked": "asked to drain",
    "evicted": "evicted",
    "leaving": "already leaving",
    "ended": "already ended",
    "cannot": "not possible",
    "failed": "failed",
}
_NO_COLLECTOR = "no collector answered, so the pilots' jobs are not known, nor whether their image can drain"


@dataclass(frozen=True, kw_only=True)
class ResultRow(LivePilotRow):
    """A pilot as it was before the command, and what the command did."""

    result: str
    error: str | None
    remedy: str | None


def drain(
    pilots: Annotated[
        list[str] | None, typer.Argument(metavar="PILOT", help="Names, as `status --pilots` lists them.")
    ] = None,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="The pilots of this backend.")] = None,
    flavor: Annotated[str | None, typer.Option(metavar="NAME", help="The pilots of this flavor.")] = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="The pilots on this node.")] = None,
    outdated: Annotated[bool, typer.Option("--outdated", help="Those made from older settings.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="All pilots of this service.")] = False,
    now: Annotated[bool, typer.Option("--now", help="End them at once, and evict their jobs.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them, and change nothing.")] = False,
    config: SettingsOption = DEFAULT_SETTINGS,
    as_json: JsonOption = False,
) -> None:
    """Ask pilots to finish their jobs and end.

    They take no new job. A pilot is chosen if it matches all the options. The service need not run.
    """
    names = tuple(name.strip() for name in pilots or ())
    backend, flavor, node = (text and text.strip() for text in (backend, flavor, node))
    selection = Selection(names, backend, flavor, node, outdated)
    if selection == Selection() and not everything:
        raise Failure("name some pilots, or give --backend, --flavor, --node, --outdated or --all", 2)
    if names and everything:
        raise Failure("give either pilots' names or --all, but not both", 2)
    if selection.node == "":
        raise Failure("--node is empty; give it a node's name", 2)
    settings = load(config)
    if selection.backend not in (None, *settings.backends):
        raise Failure(f"there is no backend {backend!r}; choose from {', '.join(settings.backends)}", 2)
    # The question is asked while no event loop runs, since a loop would take the first Ctrl-C.
    with asyncio.Runner() as runner:
        provisioner = runner.run(_connect(settings))
        try:
            cycle = runner.run(provisioner.cycle(None))
            backends = {name: each.opened for name, each in provisioner.backends.connections.items()}
            chosen = _choose(selection, cycle)
            outcomes = {
                pilot.name: expected_outcome(pilot, cycle, backends[pilot.group.backend].backend, evict=now)
                for pilot in chosen
            }
            todo = [
                pilot for pilot in chosen if outcomes[pilot.name].result in ("would_drain", "would_evict")
            ]
            if todo and not dry_run:
                if now and sys.stdin and sys.stdin.isatty():
                    _confirm([_row(pilot, cycle, outcomes[pilot.name]) for pilot in todo])
                outcomes |= runner.run(send(todo, backends, evict=now))
        finally:
            runner.run(provisioner.close())
    _conclude([_row(pilot, cycle, outcomes[pilot.name]) for pilot in chosen], cycle, selection, now, as_json)


async def _connect(settings: Settings) -> Provisioner:
    """It has no term as leader, so its cycle changes nothing."""
    provisioner = Provisioner(settings, lambda: None)
    provisioner.pool.slots_only = True
    return provisioner


def _choose(selection: Selection, cycle: Cycle) -> list[Pilot]:
    try:
        return selection.pilots(cycle)
    except BadSelection as error:
        raise Failure(f"{error}. Nothing was changed", 2) from None


def _row(pilot: Pilot, cycle: Cycle, outcome: Outcome) -> ResultRow:
    active = cycle.evidence.pilots.active.get(pilot.name)
    row = live_row(active, cycle) if active else pilot_row(LivePilotRow, pilot, problem=None, running_jobs=0)
    return ResultRow(
        **vars(row), result=outcome.result, error=outcome.cause or None, remedy=outcome.remedy or None
    )


def _confirm(rows: Sequence[ResultRow]) -> None:
    counts = [row.running_jobs for row in rows]
    jobs = "any jobs" if None in counts else f"the {sum(filter(None, counts))} job(s)"
    print(
        f"End {len(rows)} pilot(s) now, and evict {jobs} on them? [y/N] ", end="", file=sys.stderr, flush=True
    )
    with suppress(KeyboardInterrupt):
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise Failure("not confirmed; nothing was changed")


def _conclude(
    rows: Sequence[ResultRow], cycle: Cycle, selection: Selection, now: bool, as_json: bool
) -> None:
    errors = [f"backend {name} cannot be read: {text}" for name, text in selection.unread(cycle).items()]
    if missed := sum(bool(row.error) for row in rows):
        errors.append(f"{missed} of {len(rows)} pilot(s) cannot be {'evicted' if now else 'asked to drain'}")
    warnings = [] if cycle.answered("collector") or not rows else [_NO_COLLECTOR]
    nodes = sorted({each.pilot.node for each in cycle.evidence.pilots.active.values()} - {""})
    if selection.node and nodes and selection.node not in nodes:
        similar = difflib.get_close_matches(selection.node, nodes, n=5, cutoff=0)
        warnings.append(
            f"no pilot is on node {selection.node!r}; nodes with pilots include {', '.join(similar)}"
        )
    if as_json:
        print_json(
            {"ok": not errors, "pilots": [*map(to_json, rows)], "errors": errors, "warnings": warnings}
        )
    elif rows:
        print_blocks([*_blocks(rows, cycle.snapshot.now), *(f"warning: {text}" for text in warnings)])
    elif not errors:
        print_blocks(["No live pilot matches.", *(f"warning: {text}" for text in warnings)])
    if errors:
        raise Failure("; ".join(errors))


def _blocks(rows: Sequence[ResultRow], time: float) -> Iterator[Block]:
    yield Table(
        ("Pilot", "Flavor", "Image", "Age", "Jobs", "Node", "Result"),
        [
            (p.name, p.flavor_id, p.image, ago(p.created, time), p.running_jobs, p.node, _RESULTS[p.result])
            for p in rows
        ],
    )
    yield ""
    for (result, error, remedy), count in Counter((p.result, p.error, p.remedy) for p in rows).items():
        yield f"{count} pilot(s): {_RESULTS[result]}" + (f": {error}" if error else "")
        if remedy:
            yield f"  remedy: {remedy}"
