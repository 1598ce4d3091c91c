"""A minimal Debian host with a booted systemd, in the lab's network. What is written in it is thrown away."""

import shlex
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import cgroups, host, node, recipe
from lab.host import RUN, wait_for

# None for the clock, modules, the network, the kernel's log or its audit.
CAPABILITIES = "-all,+" + ",+".join(
    (
        *("chown", "dac_override", "dac_read_search", "fowner", "fsetid", "kill", "mknod"),
        *("setfcap", "setgid", "setpcap", "setuid", "sys_admin", "sys_chroot", "sys_ptrace"),
    )
)
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

SMALLEST = recipe.Unpacked(
    "systemd",
    ("systemd,base-files,base-passwd,bash,coreutils,dash,findutils,libc-bin,passwd,util-linux",),
    suite=recipe.OLDER_SUITE,
)
"""Debian 12 has systemd 252, as EL9 does. This tree has no apt, procps, D-Bus or Python."""


@dataclass(frozen=True)
class Machine:
    pid: int

    def path(self, path: str) -> Path:
        """The host's way to one of its files."""
        return Path(f"/proc/{self.pid}/root{path}")

    def enter(self) -> list[str]:
        """A command prefix that runs a program there as root, in the caller's network."""
        spaces = ["nsenter", f"--target={self.pid}", "--mount", "--pid", "--uts", "--ipc", "--wd"]
        return [
            *spaces,
            "setpriv",
            f"--bounding-set={CAPABILITIES}",
            "env",
            "-i",
            f"PATH={PATH}",
            "HOME=/root",
        ]

    def run(self, script: str, **options: Any) -> str:
        return host.run(*self.enter(), "bash", "-euo", "pipefail", "-c", script, **options)

    def show(self, unit: str, *properties: str) -> list[str]:
        lines = self.run(f"systemctl show {unit} --property={','.join(properties)}").splitlines()
        values = dict(line.split("=", 1) for line in lines)
        return [values[name] for name in properties]

    def journal(self, unit: str = "") -> str:
        return self.run(f"journalctl --sync; journalctl --output=cat {unit and '--unit=' + unit}")


@contextmanager
def booted(folder: Path, root: Path, shared: Mapping[str, Path] | None = None) -> Iterator[Machine]:
    """Boot that tree. `shared` gives it folders of the host, read-only, by their paths in the machine."""
    folder.mkdir()
    name = "-".join(folder.parts[-2:])
    groups = [Path(line, name) for line in (RUN / "cgroups").read_text().splitlines()]
    joins = "".join(f"echo $$ >{shlex.quote(str(group / 'cgroup.procs'))}; " for group in groups)
    mounts = [word for there, here in (shared or {}).items() for word in (str(here), there)]
    # It ends with its caller, and with the lab, whose process namespace holds its own.
    mortal = "setpriv --pdeathsig=KILL"
    unshare = "unshare --mount --pid --cgroup --uts --ipc --fork --kill-child"
    line = f'{joins}exec {mortal} nsenter --target={node.pid()} --pid {mortal} {unshare} bash "$@"'
    told = {"ROOT": str(root), "FOLDER": str(folder), "ADDRESS": node.ADDRESS, "CAPABILITIES": CAPABILITIES}
    with ExitStack() as stack:
        stack.callback(wait_for, lambda: all(map(cgroups.remove, groups)), "the machine's processes to end")
        for group in groups:
            cgroups.create(group)
        log = stack.enter_context((folder / "boot.log").open("w"))
        process = subprocess.Popen(
            ["sh", "-ec", line, "sh", Path(__file__).with_suffix(".sh"), *mounts],
            env={"PATH": PATH, **told},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)

        def machine() -> Machine | None:
            if process.poll() is not None:
                raise RuntimeError(f"systemd did not start:\n{host.tail(folder / 'boot.log')}")
            found = Machine(int((folder / "pid").read_text() or 0))
            # Until systemd runs, its root may still be the host's.
            is_systemd = Path(f"/proc/{found.pid}/comm").read_text() == "systemd\n"
            return found if is_systemd and found.run("systemctl is-system-running") else None

        yield wait_for(machine, "systemd to boot")
