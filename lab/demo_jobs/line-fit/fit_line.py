#!/usr/bin/env python3
"""Fit a line to points. The lab's GPU is simulated, so the job counts its GPUs and computes on the CPU."""

import os
import statistics
import sys
from pathlib import Path

gpus = [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name.startswith("GPU-")]
points = [line.split(",") for line in Path(sys.argv[1]).read_text().splitlines()]
slope, intercept = statistics.linear_regression([float(x) for x, _ in points], [float(y) for _, y in points])
print(f"y = {slope:.2f} x + {intercept:.2f}; given {len(gpus)} GPU")
