#!/usr/bin/env python
import statistics
import sys

print(statistics.median(map(float, sys.argv[1:])))
