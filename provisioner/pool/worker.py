"""A worker process: runs the calls that arrive on standard input, one at a time."""

import contextlib
import importlib
import inspect
import math
import os
import pickle
import resource
import signal
import sys
from pathlib import Path
from typing import Any, BinaryIO

import htcondor2

MEMORY_LIMIT = 4 * 2**30  # an expression can build a string of any size


def _reply(output: BinaryIO, kind: str, value: Any) -> None:
    data = pickle.dumps((kind, value), pickle.HIGHEST_PROTOCOL)
    output.write(len(data).to_bytes(8) + data)
    output.flush()


def _serve(output: BinaryIO, module: str, name: str, arguments: tuple[Any, ...], timeout: float) -> None:
    # The service kills a late worker. This ends one whose service has itself been killed.
    alarm_after = math.ceil(timeout) + 10
    signal.alarm(alarm_after)
    try:
        result = getattr(importlib.import_module(module), name)(*arguments)
        if inspect.isgenerator(result):
            for item in result:
                _reply(output, "item", item)
                signal.alarm(alarm_after)
            result = None
        _reply(output, "done", result)
    except Exception as error:
        _reply(output, "error", str(error) or type(error).__name__)
    signal.alarm(0)


def main() -> None:
    # Replies get a descriptor of their own, where no library can print.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    for key, value in pickle.load(sys.stdin.buffer).items():
        htcondor2.param[key] = value
    _reply(output, "done", None)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            _serve(output, *pickle.load(sys.stdin.buffer))
    # A service that ends normally kills its workers first. So it was killed, and has left its token file.
    with contextlib.suppress(OSError):
        Path(sys.argv[1], "token").unlink()
        Path(sys.argv[1]).rmdir()


if __name__ == "__main__":
    main()
