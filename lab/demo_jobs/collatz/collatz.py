#!/usr/bin/env python3
"""Find the longest Collatz sequence that starts below a limit, with a process for each CPU."""

import multiprocessing
import sys


def steps(number: int) -> int:
    count = 0
    while number != 1:
        number = 3 * number + 1 if number % 2 else number // 2
        count += 1
    return count


if __name__ == "__main__":
    limit, cpus = map(int, sys.argv[1:])
    with multiprocessing.Pool(cpus) as pool:
        counts = pool.map(steps, range(1, limit))
    print(f"{counts.index(max(counts)) + 1} takes {max(counts)} steps; found by {cpus} processes")
