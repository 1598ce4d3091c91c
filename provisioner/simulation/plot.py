"""Draws wait against waste as SVG: one panel a workload, with a line through the runs of each policy."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from provisioner.simulation.peers import DEFAULT_IDLE_TIMEOUT
from provisioner.simulation.runs import OURS, Row

WIDTH, HEIGHT, HEADER = 320, 240, 84  # of a panel, and of the text above them all
LEFT, RIGHT, TOP, BOTTOM = 58, 304, 24, 196  # of a panel's axes
# Colours that the colour-blind can tell apart.
COLOURS = {
    OURS: "#0072b2",
    "original": "#d55e00",
    "successor": "#cc79a7",
    "glideinwms": "#009e73",
    "keda": "#e69f00",
}


def plot(results: Sequence[Row], curve: Sequence[Row], seeds: int) -> str:
    workloads = list(dict.fromkeys(row["workload"] for row in results))
    width, height = 3 * WIDTH, HEADER + HEIGHT * math.ceil(len(workloads) / 3)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="11" role="img">',
        "<title>Mean job wait against wasted core-hours</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        *_legend(seeds, has_curve=bool(curve)),
    ]
    for index, workload in enumerate(workloads):
        rows, line = ([row for row in some if row["workload"] == workload] for some in (results, curve))
        x, y = index % 3 * WIDTH, HEADER + index // 3 * HEIGHT
        parts += [f'<g transform="translate({x} {y})">', *_panel(workload, rows, line), "</g>"]
    return "\n".join([*parts, "</svg>", ""])


def _text(x: float, y: float, text: object, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(str(text))}</text>'


def _dot(x: float, y: float, colour: str, *, radius: float = 4.5, hollow: bool = False) -> str:
    fill = "none" if hollow else colour
    return (
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{fill}" stroke="{colour}" stroke-width="1.5"/>'
    )


def _legend(seeds: int, *, has_curve: bool) -> Iterator[str]:
    yield _text(
        12, 22, "Waiting against waste, simulated. Lower left is better.", 'font-size="15" font-weight="bold"'
    )
    for index, (policy, colour) in enumerate(COLOURS.items()):
        yield _dot(18 + 150 * index, 42, colour)
        yield _text(28 + 150 * index, 46, policy if policy == OURS else f"{policy} (model)")
    limits = "A peer's line joins its idle limits; the hollow dot is 20 minutes."
    note = f"{limits} Ours is labelled with scaling.work_per_pilot." if has_curve else limits
    yield _text(12, 68, f"{note} Logarithmic axes. Seeds: {seeds}.")


def _axis(values: Sequence[float], start: float, end: float) -> tuple[Callable[[float], float], list[float]]:
    """A logarithmic scale, and its ticks."""
    low, high = math.log10(max(0.1, min(values)) / 1.3), math.log10(max(0.1, *values) * 1.3)
    steps = (1, 2, 3, 5, 7) if high - low < 0.8 else (1, 2, 5) if high - low < 1.8 else (1,)
    ticks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high)) for step in steps]

    def position(value: float) -> float:
        return start + (end - start) * (math.log10(max(0.1, value)) - low) / (high - low)

    return position, [tick for tick in ticks if low <= math.log10(tick) <= high]


def _panel(workload: str, rows: Sequence[Row], line: Sequence[Row]) -> Iterator[str]:
    x_of, x_ticks = _axis([row["wasted_core_hours"] for row in (*rows, *line)], LEFT, RIGHT)
    y_of, y_ticks = _axis([row["mean_wait_s"] for row in (*rows, *line)], BOTTOM, TOP)

    def point(row: Row) -> tuple[float, float]:
        return x_of(row["wasted_core_hours"]), y_of(row["mean_wait_s"])

    middle = 'text-anchor="middle"'
    yield _text(LEFT, TOP - 7, workload, 'font-size="13" font-weight="bold"')
    yield _text((LEFT + RIGHT) / 2, BOTTOM + 28, "wasted core-hours", middle)
    yield _text(-(TOP + BOTTOM) / 2, 16, "mean wait, s", f'{middle} transform="rotate(-90)"')
    for tick in x_ticks:
        yield f'<path d="M{x_of(tick):.0f} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>'
        yield _text(x_of(tick), BOTTOM + 14, f"{tick:g}", middle)
    for tick in y_ticks:
        yield f'<path d="M{LEFT} {y_of(tick):.0f}H{RIGHT}" stroke="#e4e4e4"/>'
        yield _text(LEFT - 4, y_of(tick) + 4, f"{tick:g}", 'text-anchor="end"')
    yield f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="#777"/>'
    by_limit = sorted(rows, key=lambda row: row["idle_timeout_s"])
    for policy, colour in COLOURS.items():
        joined = line if policy == OURS else [row for row in by_limit if row["policy"] == policy]
        points = " ".join("{:.1f},{:.1f}".format(*point(row)) for row in joined)
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.2"/>'
    labelled: list[tuple[float, float]] = []
    for row in line:
        x, y = point(row)
        yield _dot(x, y, COLOURS[OURS], radius=1.5)
        if all(math.dist((x, y), other) > 14 for other in labelled):
            labelled.append((x, y))
            yield _text(
                x - 7, y + 10, f"{row['work_per_pilot']:g}", f'text-anchor="end" fill="{COLOURS[OURS]}"'
            )
    for row in reversed(rows):
        is_ours = row["policy"] == OURS
        hollow = not is_ours and row["idle_timeout_s"] == DEFAULT_IDLE_TIMEOUT
        radius = 4.5 if is_ours or hollow else 1.5
        yield _dot(*point(row), COLOURS[row["policy"]], radius=radius, hollow=hollow)
