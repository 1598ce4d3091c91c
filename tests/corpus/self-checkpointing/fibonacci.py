#!/usr/bin/env python3
"""Compute the 30th Fibonacci number, and exit for a checkpoint after every ten steps."""

import json
import sys
from pathlib import Path

checkpoint = Path("state.json")
step, this, following, runs = json.loads(checkpoint.read_text()) if checkpoint.exists() else (0, 0, 1, 0)
for _ in range(10):
    step, this, following = step + 1, following, this + following
if step < 30:
    checkpoint.write_text(json.dumps([step, this, following, runs + 1]))
    sys.exit(85)
Path("result.txt").write_text(f"{this} after {runs} checkpoints\n")
