import argparse
import sys
from collections.abc import Callable
from contextlib import closing

from benchmarks.scale import launches
from benchmarks.scale.cycles import Cycles
from benchmarks.scale.million import million
from benchmarks.scale.results import Results
from benchmarks.scale.usage import usage
from lab.host import LabError
from lab.sandbox import Sandbox

PARTS: dict[str, Callable[[Sandbox, Results, float], None]] = {
    "latency": launches.latency,
    "rate": launches.rate,
    "cycles": lambda sandbox, results, size: Cycles(sandbox, results, size).run(),
    "million": million,
    "usage": usage,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m lab run python -m benchmarks.scale",
        description="Measures the service at scale. Times are in seconds, and memory in MiB.",
    )
    parser.add_argument("--size", type=float, default=1, help="a part of the full size, such as 0.1")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options, results = parser.parse_args(), Results()
    for name in options.only:
        with closing(Sandbox()) as sandbox:
            try:
                PARTS[name](sandbox, results, options.size)
            except LabError as error:
                print(f"FAILED: {error}")
                return 1
    print(f"Targets missed: {results.missed}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
