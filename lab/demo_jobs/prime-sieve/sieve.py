#!/usr/bin/env python3
"""Count the primes below a limit. It takes a byte of memory for each number."""

import math
import sys

limit = int(sys.argv[1])
is_prime = bytearray(b"\1") * limit
is_prime[:2] = b"\0\0"
for factor in range(2, math.isqrt(limit) + 1):
    if is_prime[factor]:
        is_prime[factor * factor :: factor] = bytes(len(range(factor * factor, limit, factor)))
print(is_prime.count(1), "primes")
