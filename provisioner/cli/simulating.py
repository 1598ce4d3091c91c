"""`simulate`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from provisioner.cli.common import Failure, JsonOption, print_json
from provisioner.cli.terminal import print_table, say
from provisioner.config.loading import load
from provisioner.config.values import parse_duration
from provisioner.simulation.scenario import Scenario
from provisioner.simulation.workloads import WORKLOADS

if TYPE_CHECKING:
    from provisioner.simulation.runs import Case, Row

_COLUMNS = {
    "Mean wait, s": "mean_wait_s",
    "95% wait, s": "p95_wait_s",
    "Wasted core-h": "wasted_core_hours",
    "Wasted GPU-h": "wasted_gpu_hours",
    "Pilots": "pilots_started",
    "Useless": "useless_pilots",
    "Unserved jobs": "unserved_jobs",
}


def _seconds(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if not 1 <= seconds <= 6 * 3600:
        raise typer.BadParameter(f"{text!r} is not between 1s and 6h")
    return seconds


def _duration(text: str) -> Any:
    return typer.Option(parser=_seconds, metavar="DURATION", help=text)


def simulate(
    config: Annotated[
        Path | None,
        typer.Option(
            "--config", "-c", metavar="FILE", help="Your settings. Default: every default, no quota."
        ),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", metavar="NAME", help=f"{', '.join(WORKLOADS)}. Default: all."),
    ] = None,
    history: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Replay condor_history -json or -long, or an SWF trace."),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run models of four other provisioners too.")
    ] = False,
    peer_idle_limit: Annotated[
        list[float] | None, _duration("Compare at this idle limit; may be repeated. Default: 20m, and yours.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.svg", help="Compare, vary scaling.work_per_pilot, and draw wait against waste."
        ),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=100, help="Runs to average. Default: 5, or 1 for a history.")
    ] = None,
    first_seed: Annotated[int, typer.Option(min=1, help="The seed of the first run.")] = 1,
    start_up: Annotated[float | None, _duration("From getting a node to a running pilot.")] = None,
    negotiation_period: Annotated[float | None, _duration("Between negotiation cycles.")] = None,
    cpus: Annotated[int | None, typer.Option(min=1, help="The capacity of each backend.")] = None,
    match_limit: Annotated[
        int | None,
        typer.Option(min=1, help="Matches for a submitter in a negotiation cycle: 20 from HTCondor 25.11."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Try settings on a workload, with no pool or cluster."""
    from provisioner.simulation import runs

    if plot and (plot.suffix.lower() != ".svg" or not plot.parent.is_dir()):
        raise Failure(f"--plot {plot}: name a file that ends in .svg, in a folder that exists", 2)
    settings, seeds = load(config) if config else runs.default_settings(), seeds or (1 if history else 5)
    scenarios = {
        name: [
            replace(_adjusted(make(seed), start_up, negotiation_period, cpus), match_limit=match_limit)
            for seed in range(first_seed, first_seed + seeds)
        ]
        for name, make in workloads(workload or [], history).items()
    }
    peers = bool(compare or plot or peer_idle_limit)
    cases = [
        case
        for name, some in scenarios.items()
        for case in runs.cases(name, some[0], settings, peers=peers, idle_limits=peer_idle_limit or ())
    ]
    curve = [case for name, some in scenarios.items() if plot for case in runs.curve(name, some[0], settings)]
    rows = run([replace(case, first_seed=first_seed) for case in (*cases, *curve)], scenarios, seeds)
    results, points = rows[: len(cases)], rows[len(cases) :]
    if as_json:
        print_json({"seeds": seeds, "results": results} | ({"curve": points} if plot else {}))
    else:
        _print(results, seeds)
    if plot:
        from provisioner.simulation.plot import plot as draw

        try:
            plot.write_text(draw(results, points, seeds), encoding="utf-8")
        except OSError as error:
            raise Failure(f"{plot} cannot be written: {error.strerror}; check its rights") from None


def workloads(names: Sequence[str], path: Path | None) -> dict[str, Callable[[int], Scenario]]:
    from provisioner.simulation.history import read_history
    from provisioner.simulation.traces.records import BadHistory

    names = [name.strip().lower() for name in names] or ([] if path else list(WORKLOADS))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise Failure(
            f"there is no workload {unknown[0]!r}; use --history, or one of {', '.join(WORKLOADS)}", 2
        )
    found: dict[str, Callable[[int], Scenario]] = {name: WORKLOADS[name].scenario for name in names}
    if path:
        try:
            history = read_history(path)
        except BadHistory as error:
            raise Failure(f"{path}: {error}", 2) from None
        for line in history.skipped.lines():
            print(f"provisioner: {line}", file=sys.stderr)
        found["history"] = lambda _: Scenario(history.jobs, start=history.start)
    return found


def _adjusted(scenario: Scenario, start_up: float | None, period: float | None, cpus: int | None) -> Scenario:
    site = replace(
        scenario.site, start_up=start_up or scenario.site.start_up, cpus=cpus or scenario.site.cpus
    )
    return replace(scenario, site=site, negotiation_period=period or scenario.negotiation_period)


def run(cases: Sequence["Case"], scenarios: dict[str, list[Scenario]], seeds: int) -> list["Row"]:
    from rich.console import Console
    from rich.progress import Progress

    from provisioner.simulation import runs

    console, rows, shown = Console(stderr=True), [], ""
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(cases) * seeds)
        with closing(runs.rows(cases, scenarios, lambda done: progress.update(task, completed=done))) as made:
            for index, case in enumerate(cases):
                label = f"{case.workload}: {case.policy}"
                progress.update(task, description=f"{label:24}", completed=index * seeds)
                if not console.is_terminal and label != shown:
                    print(f"simulating {index + 1} of {len(cases)}, {label}", file=sys.stderr, flush=True)
                shown = label
                rows.append(next(made))
    return rows


def _print(results: Sequence["Row"], seeds: int) -> None:
    has_cost = any(row["cost"] for row in results)
    print_table(
        ("Workload", "Policy", "Idle limit, s", *_COLUMNS, *["Cost"] * has_cost),
        (
            (
                row["workload"],
                row["policy"] + ("" if row["policy"] == "ours" else " (model)"),
                *(round(row[key]) for key in ("idle_timeout_s", *_COLUMNS.values())),
                *[row["cost"]] * has_cost,
            )
            for row in results
        ),
    )
    say()
    say(f"Simulated; seeds: {seeds}. Useless pilots ran no job.")
    if lost := round(max(row["lost_core_hours"] for row in results if row["policy"] == "ours")):
        say(f"Our waste includes up to {lost} core-hours of evicted jobs.")
    if any(row["overlong_jobs"] for row in results):
        say(
            "Some unserved jobs run for longer than a pilot's lifetime and retirement; raise them in [pilot]."
        )
    if any(row["unserved_jobs"] > row["overlong_jobs"] for row in results):
        say("Unserved jobs match no pilot, or find no flavor, quota, budget or capacity for them.")
