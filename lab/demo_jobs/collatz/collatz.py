#!/usr/bin/env python3
"""Find the longest Collatz sequence that starts below a limit, with a process for each CPU of the slot."""

import multiprocessing
import os
import sys


def steps(number: int) -> int:
    count = 0
    while number != 1:
        number = 3 * number + 1 if number % 2 else number // 2
        count += 1
    return count


if __name__ == "__main__":
    cpus = int(os.environ["OMP_NUM_THREADS"])  # HTCondor sets it
    with multiprocessing.Pool(cpus) as pool:
        counts = pool.map(steps, range(1, int(sys.argv[1])))
    print(f"{counts.index(max(counts)) + 1} takes {max(counts)} steps; found by {cpus} processes")
