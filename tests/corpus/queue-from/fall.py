#!/usr/bin/env python3
"""Print the time of a free fall."""

import math
import sys

gravity, height = map(float, sys.argv[1:])
print(f"{math.sqrt(2 * height / gravity):.2f} s")
