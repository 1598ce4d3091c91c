"""The machine that the lab runs on: where its files go, running programs, locks and waiting."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("PROVISIONER_LAB_DIR") or "/var/cache/pilot-provisioner-lab").resolve()
RUN = CACHE / "run"
"""The running lab's state and logs. The next start empties it."""
HOST_NETWORK = "PROVISIONER_LAB_HOST_NETWORK"


class LabError(Exception):
    """A failure whose message is enough for the reader."""


def require_root_on_linux() -> None:
    if sys.platform != "linux" or not shutil.which("apt-get"):
        raise LabError(
            "the lab needs Linux with apt (Debian or Ubuntu) and root. "
            "Run it in a virtual machine of that kind; the unit tests need no lab."
        )
    if os.geteuid() != 0:
        raise LabError(
            "the lab needs root, to make namespaces and run a container runtime in them. "
            f"Try: sudo {sys.executable} -m lab ..."
        )


def say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, check: bool = True, timeout: float = 900, **options: Any) -> str:
    """Run a program and return its output. A failure raises, with the end of what it printed."""
    words = [str(word) for word in command]
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    try:
        done = subprocess.run(
            words, capture_output=True, errors="replace", timeout=timeout, check=False, **options
        )
    except subprocess.TimeoutExpired:
        raise LabError(f"`{shlex.join(words)}` did not end in {timeout:g} s") from None
    if check and done.returncode:
        said = (done.stdout[-3000:] + done.stderr[-3000:]).strip()
        raise LabError(f"`{shlex.join(words)}` exited with {done.returncode}:\n{said}")
    return str(done.stdout)


def host_network() -> list[str]:
    """A command prefix that leads out of the lab's network again, say for `pip install`."""
    way_back = os.environ.get(HOST_NETWORK)
    return ["nsenter", f"--net={way_back}"] if way_back else []


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Exclude every other process that uses the same cache folder."""
    (CACHE / "locks").mkdir(parents=True, exist_ok=True)
    with (CACHE / "locks" / name).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 180) -> T:
    """Return the first true value of `condition`.

    A `LabError`, `OSError` or failed assertion in it means "not yet"; the last one is reported.
    """
    deadline = time.monotonic() + timeout
    pause = 0.05
    while True:
        try:
            if value := condition():
                return value
            last = f"it last gave {value!r}"
        except (LabError, OSError, AssertionError) as error:
            last = f"it last raised {type(error).__name__}: {error}"
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout:g} s in vain for {what}; {last}")
        time.sleep(pause)
        pause = min(pause * 1.5, 1.0)


def tail(path: Path, lines: int = 40) -> str:
    text = path.read_text(errors="replace") if path.exists() else ""
    return "\n".join(text.splitlines()[-lines:])


def write_secret(path: Path, text: str) -> Path:
    """Write a file that only its owner can read, and that no reader finds half written."""
    draft = path.with_name(f".{path.name}.draft")
    draft.touch(mode=0o600)
    draft.write_text(text)
    return draft.replace(path)
