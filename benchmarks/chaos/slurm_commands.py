"""Scripts in the place of sbatch, scancel and squeue. They run the real commands, unless a fault is set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lab import node
from lab.slurm import Slurm

# Faults are lines of bash. `real` runs the command, and `hold` waits until the fault is taken away.
TIMED_OUT = 'echo "$name: error: Socket timed out on send/recv operation" >&2; exit 1'
LOSE_REQUEST = TIMED_OUT
LOSE_REPLY = f'real "$@" >/dev/null; {TIMED_OUT}'
HOLD_REPLY = 'reply=$(real "$@"); code=$?; hold; echo "$reply"; exit $code'
# The request is complete before it is held, so sbatch needs its script's file no more.
HOLD_SBATCH = 'script=$(cat "${@: -1}"); cd /; hold; real "${@:1:$#-1}" <<<"$script"; exit'

_SCRIPT = """\
#!/bin/bash
name=${0##*/}
real() { "/usr/bin/$name" "$@"; }
hold() { while [ -e "$0.fault" ]; do sleep 0.1; done; }
echo "$name" >>"$CALLS"
[ ! -e "$0.fault" ] || eval "$(cat "$0.fault")"
exec "/usr/bin/$name" "$@"
"""


class Commands:
    def __init__(self, slurm: Slurm) -> None:
        self._folder, self._log = slurm.folder / "commands", slurm.home / "calls"
        self._folder.mkdir()
        for name in ("sbatch", "scancel", "squeue"):
            (self._folder / name).write_text(_SCRIPT)
            (self._folder / name).chmod(0o755)
        slurm.run("touch", str(self._log))
        # As with ssh, what runs on the cluster goes on when the service kills the prefix.
        variables = [f"PATH={self._folder}:{node.PATH}", f"CALLS={self._log}"]
        self.prefix = [*slurm.prefix(), *variables, "setsid", "--fork", "--wait"]

    def calls(self, *names: str) -> int:
        return sum(line in names for line in self._log.read_text().splitlines())

    @contextmanager
    def inject(self, name: str, lines: str) -> Iterator[Callable[[], int]]:
        """Gives a function that counts the calls that the fault has hit."""
        mark, draft = f"{name}-fault", self._folder / "draft"
        before = self.calls(mark)
        draft.write_text(f'echo {mark} >>"$CALLS"\n{lines}')
        fault = draft.replace(self._folder / f"{name}.fault")
        try:
            yield lambda: self.calls(mark) - before
        finally:
            fault.unlink()
