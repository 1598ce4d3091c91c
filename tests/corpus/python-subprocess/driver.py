#!/usr/bin/env python3
import os
import subprocess
import sys
from pathlib import Path

os.environ["PATH"] = f"{Path('bin').resolve()}:{os.environ['PATH']}"
events = subprocess.check_output(["generate-events", "12"])
subprocess.run([sys.executable, "-m", "json.tool", "--compact"], input=events, check=True)
