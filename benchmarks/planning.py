"""The CPU time of one plan, beside the last release's: `python -m benchmarks.planning`.

Every job class fits all of 36 flavors, and a quota of 100 pilots is free. Each figure is the least of
several runs, each in a process of its own, and the two versions take turns.
"""

import json
import os
import sys
from pathlib import Path

from benchmarks.scale.results import Figures, Results
from lab import host, release
from lab.host import CHECKOUT

CLASSES = 5000
RUNS = 3
ONE_PLAN = Path(__file__).with_name("one_plan.py")


def measure(classes: int, sizes: int, environment: dict[str, str]) -> float:
    command = (sys.executable, ONE_PLAN, str(classes), str(sizes))
    figures: Figures = json.loads(host.run(*command, env={**os.environ, **environment}))
    assert figures["granted"] == 100 and figures["jobs"] == classes, figures
    return figures["cpu"]


def main() -> int:
    results, ours = Results(), {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT / 'backends'}"}
    for sizes in (1, 200):
        runs = [
            (
                measure(CLASSES, sizes, release.environment()),
                *(measure(n * CLASSES, sizes, ours) for n in (1, 10)),
            )
            for _ in range(RUNS)
        ]
        old, new, tenfold = map(min, zip(*runs, strict=True))
        figures = {"release": old, "now": new, "now, with ten times the classes": tenfold}
        results.show(f"CPU seconds for {CLASSES:,} classes of {sizes} size(s)", figures)
        results.target("times less CPU than the release", old / new, least=8)
        results.target("times the CPU for ten times the classes", tenfold / new, most=12)
    return bool(results.missed)


if __name__ == "__main__":
    sys.exit(main())
