"""Runs a measuring process, and prints figures beside their targets."""

import json
import os
import sys
from pathlib import Path

from lab import host
from lab.host import CHECKOUT

Figures = dict[str, float]


def measure(module: str, *arguments: str | Path) -> Figures:
    command = (sys.executable, "-m", f"benchmarks.scale.{module}", *arguments)
    return dict(json.loads(host.run(*command, env={**os.environ, "PYTHONPATH": str(CHECKOUT)})))


class Results:
    def __init__(self) -> None:
        self.missed = 0

    def show(self, title: str, figures: Figures) -> None:
        numbers = (f"{key} {round(value, 3 if value < 100 else None):,}" for key, value in figures.items())
        print(f"{title}: {', '.join(numbers)}", flush=True)

    def target(self, title: str, value: float, *, least: float = 0, most: float = float("inf")) -> None:
        met = least <= value <= most
        self.missed += not met
        bound = f"at least {least:g}" if least else f"at most {most:g}"
        print(f"  {'met   ' if met else 'MISSED'} {title}: {value:.2f} ({bound})", flush=True)

    def tenfold(self, before: Figures, after: Figures) -> None:
        for key in ("wall", "cpu", "memory"):
            self.target(f"times the {key}", after[key] / before[key], most=10)
