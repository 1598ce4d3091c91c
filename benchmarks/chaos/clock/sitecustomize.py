"""On PYTHONPATH, this adds the seconds in a file to a process's wall clock. The host's stays as it is.

libfaketime would reach C libraries too, but Debian 12's makes Python's `time.sleep` fail.
"""

import os
import time
from pathlib import Path

_true_time, _offset = time.time, Path(os.environ["CLOCK_OFFSET_FILE"])
time.time = lambda: _true_time() + float(_offset.read_text())
