#!/usr/bin/env python3
"""Find the square root of 2 by Newton's method."""

import sys

root = 1.0
for _ in range(2 + 4 * int(sys.argv[1])):
    root = (root + 2 / root) / 2
if abs(root * root - 2) > 1e-9:
    sys.exit("did not converge")
print(f"{root:.6f}")
