import argparse
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial

from benchmarks.chaos.play import FULL, play
from benchmarks.chaos.soak import soak
from benchmarks.chaos.stage import Broken
from lab.host import LabError
from lab.sandbox import Sandbox


def main() -> int:
    faults = {fault.__name__: fault for fault in FULL}
    parser = argparse.ArgumentParser(
        "python -m lab run python -m benchmarks.chaos",
        description="Injects faults. Two stop the lab's API server, so use the lab for nothing else.",
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cycles", type=int, default=10_000, help="of the soak")
    parser.add_argument("--only", nargs="+", choices=[*faults, "soak"], default=[*faults, "soak"])
    options = parser.parse_args()
    parts: list[Callable[[Sandbox], None]] = []
    if chosen := [faults[name] for name in options.only if name in faults]:
        parts.append(partial(play, faults=chosen, seed=options.seed))
    if "soak" in options.only:
        parts.append(partial(soak, cycles=options.cycles, seed=options.seed))
    for part in parts:
        with closing(Sandbox()) as sandbox:
            try:
                part(sandbox)
            except (Broken, LabError) as error:
                print(f"\nFAILED with seed {options.seed}: {error}", flush=True)
                print(sandbox.report())
                return 1
    print("Every promise held.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
