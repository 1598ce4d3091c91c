import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from benchmarks.chaos.kubernetes_stage import KubernetesStage
from benchmarks.chaos.play import FULL, SLURM_FULL, Fault, S, play
from benchmarks.chaos.slurm_stage import SlurmStage
from benchmarks.chaos.soak import soak
from benchmarks.chaos.stage import Broken
from lab.host import LabError
from lab.sandbox import Sandbox


def main() -> int:
    names = [*(fault.__name__ for fault in (*FULL, *SLURM_FULL)), "soak"]
    parser = argparse.ArgumentParser(
        "python -m lab run python -m benchmarks.chaos",
        description="Injects faults. Two for Kubernetes stop the lab's API server, so use the lab for nothing"
        " else then. Those for Slurm touch only their own sandbox.",
    )
    parser.add_argument("--backend", choices=["kubernetes", "slurm"], help="default: both")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cycles", type=int, default=10_000, help="of the soak, which is on Kubernetes")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    parts: list[Callable[[Sandbox], None]] = []

    def add(kind: type[S], faults: Sequence[Fault[S]]) -> None:
        if chosen := [fault for fault in faults if fault.__name__ in options.only]:
            parts.append(lambda sandbox: play(sandbox, kind, chosen, options.seed))

    if options.backend != "slurm":
        add(KubernetesStage, FULL)
        if "soak" in options.only:
            parts.append(partial(soak, cycles=options.cycles, seed=options.seed))
    if options.backend != "kubernetes":
        add(SlurmStage, SLURM_FULL)
    if not parts:
        parser.error(f"none of these faults is for {options.backend}; leave out --backend")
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
