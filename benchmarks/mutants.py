"""Mutation testing of `provisioner/planning`: `make mutants`.

mutmut makes one small change at a time, and runs the planner's tests. Afterwards `mutmut results` lists the
changes that no test found, and `mutmut show NAME` prints one.
"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.scale.results import Results
from lab.host import CHECKOUT


def main() -> int:
    for command in ("run", "export-cicd-stats"):
        subprocess.run([Path(sys.executable).with_name("mutmut"), command], cwd=CHECKOUT, check=True)
    counts = json.loads((CHECKOUT / "mutants/mutmut-cicd-stats.json").read_text())
    results = Results()
    results.show("Mutants", {key: count for key, count in counts.items() if count})
    results.target(
        "share that the tests find", (counts["killed"] + counts["timeout"]) / counts["total"], least=0.9
    )
    return bool(results.missed)


if __name__ == "__main__":
    sys.exit(main())
