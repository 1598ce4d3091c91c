"""Prints our simulated results beside the peers', and says which goals they meet."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import geometric_mean

from benchmarks.scale.results import Results
from provisioner.cli.terminal import print_table
from provisioner.simulation.peers import DEFAULT_IDLE_TIMEOUT, PEERS
from provisioner.simulation.runs import OURS, Row

WAIT, WASTE, USELESS = "mean_wait_s", "wasted_core_hours", "useless_pilots"
MEASURES = {"wait": WAIT, "waste": WASTE}
MEAN = "geometric mean"
WITH_FAULTS = ("unmatchable", "broken-image")  # the workloads that the goal for useless pilots is about
SMALLEST = 0.01  # results are rounded to this, and a ratio needs more than 0


@dataclass(frozen=True)
class Series:
    """One policy at one idle limit, on every workload."""

    policy: str
    idle_limit: float | None
    rows: dict[str, Row]

    def __str__(self) -> str:
        return self.policy if self.idle_limit is None else f"{self.policy} at {self.idle_limit:g} s"

    def value(self, key: str, workload: str = MEAN) -> float:
        rows = self.rows.values() if workload == MEAN else [self.rows[workload]]
        return geometric_mean(max(SMALLEST, row[key]) for row in rows)

    def total(self, key: str) -> float:
        return float(sum(row[key] for row in self.rows.values()))

    def cell(self, workload: str) -> str:
        return f"{self.value(WAIT, workload):,.1f} / {self.value(WASTE, workload):,.1f}"

    def beats(self, other: "Series", workload: str) -> bool:
        return all(self.value(key, workload) < other.value(key, workload) for key in MEASURES.values())


def series_of(rows: Sequence[Row]) -> list[Series]:
    """Ours comes first. It is one series, although its idle limit can differ between workloads."""

    def key(row: Row) -> tuple[int, float | None]:
        return [OURS, *PEERS].index(row["policy"]), None if row["policy"] == OURS else row["idle_timeout_s"]

    return [
        Series([OURS, *PEERS][index], limit, {row["workload"]: row for row in some})
        for (index, limit), some in groupby(sorted(rows, key=key), key)
    ]


def best(some: Iterable[Series]) -> Series:
    """The lowest product of wait and waste: halving either counts the same."""
    return min(some, key=lambda series: series.value(WAIT) * series.value(WASTE))


def show(rows: Sequence[Row]) -> int:
    """Returns the number of goals missed."""
    ours, *peers = series_of(rows)
    defaults = {series.policy: series for series in peers if series.idle_limit == DEFAULT_IDLE_TIMEOUT}
    bests = {name: best(series for series in peers if series.policy == name) for name in PEERS}
    results = Results()
    _show_all(ours, peers, bests)
    _against_original(results, ours, defaults["original"])
    _against_any_peer(results, ours, peers)
    for title, keda in (("default", defaults["keda"]), ("best", bests["keda"])):
        print(f"\nAgainst {keda}, its {title} idle limit")
        results.target("our wait over its wait", ours.value(WAIT) / keda.value(WAIT), most=1.1)
        results.target("its waste over our waste", keda.value(WASTE) / ours.value(WASTE), least=3)
    return results.missed


def _show_all(ours: Series, peers: Sequence[Series], bests: dict[str, Series]) -> None:
    print("\nGeometric means over the workloads; useless pilots and unserved jobs are sums")
    print_table(
        ("Policy", "Wait, s / waste, core-h", "Times our wait", "Times our waste", "Useless", "Unserved", ""),
        (
            (
                series,
                series.cell(MEAN),
                *(f"{series.value(key) / ours.value(key):.2f}" for key in MEASURES.values()),
                *(round(series.total(key)) for key in (USELESS, "unserved_jobs")),
                "best" if series is bests.get(series.policy) else "",
            )
            for series in (ours, *peers)
        ),
    )
    print("\nWait, s / waste, core-h, with each peer at its best idle limit (the lowest wait times waste)")
    shown = [ours, *bests.values()]
    print_table(
        ("Workload", *map(str, shown)),
        ((workload, *(series.cell(workload) for series in shown)) for workload in (*ours.rows, MEAN)),
    )


def _against_original(results: Results, ours: Series, original: Series) -> None:
    def gain(key: str, workload: str = MEAN) -> float:
        return original.value(key, workload) / ours.value(key, workload)

    print(f"\nAgainst {original}, its default idle limit")
    print_table(
        ("Workload", "Ours", "Original", "Times less wait", "Times less waste", "Useless, ours / original"),
        (
            (
                workload,
                ours.cell(workload),
                original.cell(workload),
                *(f"{gain(key, workload):.2f}" for key in MEASURES.values()),
                " / ".join(f"{series.rows[workload][USELESS]:,.0f}" for series in (ours, original)),
            )
            for workload in ours.rows
        ),
    )
    results.target("times less wait", gain(WAIT), least=3)
    results.target("times less waste", gain(WASTE), least=6)
    for name, key in MEASURES.items():
        least, worst = min((gain(key, workload), workload) for workload in ours.rows)
        results.target(f"our {name} over its {name} in the worst workload, {worst}", 1 / least, most=1.05)
    for workload in [name for name in WITH_FAULTS if name in ours.rows] or ours.rows:
        fewer = original.rows[workload][USELESS] / max(1, ours.rows[workload][USELESS])
        results.target(f"times fewer useless pilots in {workload}", fewer, least=10)


def _against_any_peer(results: Results, ours: Series, peers: Sequence[Series]) -> None:
    print("\nPeers that are better on both wait and waste, at any idle limit")
    better = [(name, series) for name in ours.rows for series in peers if series.beats(ours, name)]
    for name, series in better:
        print(f"    in {name}, {series}: {series.cell(name)}, against our {ours.cell(name)}")
    results.target("in the geometric mean", sum(series.beats(ours, MEAN) for series in peers), most=0)
    results.target("in a single workload", len(better), most=0)
