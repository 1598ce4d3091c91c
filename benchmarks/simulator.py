"""The CPU time of `provisioner simulate`, beside the last release's: `python -m benchmarks.simulator`.

Each figure is of the whole command, with the start of Python, at the default settings.
"""

import json
import os
import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.scale.results import Results
from lab import host, release
from lab.host import CHECKOUT

HOUR = 3600


def job(number: int, submitted: int, seconds: int) -> dict[str, object]:
    return {
        "QDate": 1_700_000_000 + submitted,
        "RemoteWallClockTime": seconds,
        "RequestCpus": 1 + number % 4,
        "RequestMemory": 1024 * (1 + number % 7),
        "Owner": f"user{number % 10}",
    }


LONG = [job(i, 60 * i, HOUR * (1 + i % 40)) for i in range(1002)]
HISTORIES = {
    "2,000 jobs of up to 5 hours, one every 15 minutes": [
        job(i, 900 * i, 600 * (1 + i % 30)) for i in range(2000)
    ],
    "1,002 jobs of up to 40 hours, one a minute": LONG,
    "the same, but one fits no pilot": [LONG[0] | {"RequestCpus": 9999}, *LONG[1:]],
}


def measure(history: Path, environment: dict[str, str]) -> tuple[float, float]:
    """The CPU seconds, and the jobs that completed."""
    command = (sys.executable, "-m", "provisioner", "simulate", "--json", "--history", history)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = host.run(*command, env=os.environ | environment, cwd=history.parent, timeout=HOUR)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    [row] = json.loads(output)["results"]
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, row["completed_jobs"]


def main() -> int:
    results, ours = Results(), {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT / 'backends'}"}
    with TemporaryDirectory() as folder:
        history = Path(folder, "history.json")
        for name, jobs in HISTORIES.items():
            history.write_text(json.dumps(jobs))
            (old, old_jobs), (new, new_jobs) = (
                measure(history, each) for each in (release.environment(), ours)
            )
            assert old_jobs == new_jobs >= len(jobs) - 1, (old_jobs, new_jobs)
            results.show(f"CPU seconds for {name}", {"release": old, "now": new})
            results.target("times less CPU than the release", old / new, least=10)
    return bool(results.missed)


if __name__ == "__main__":
    sys.exit(main())
