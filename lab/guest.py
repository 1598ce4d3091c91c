"""Run a command in a QEMU guest that has Debian's kernel, and so cgroup v2, whatever the host has.

The guest has no network. It sees the host's files at their usual paths, and what it writes to them
is thrown away at the end.
"""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from lab import host, images, programs, recipe
from lab.host import CACHE, RUN, LabError

FOLDER = CACHE / "guest"
SHARE = FOLDER / "share"
"""The only folder of the host that the guest can write to."""
DISK = FOLDER / "disk"
DISK_BYTES = 40 * 2**30  # the file is sparse
MEMORY = "10G"
PASSED_ON = ("PATH", "HOME", "LANG", "PROVISIONER_LAB_DIR", "PROVISIONER_LAB_SUITE")


def run(command: Sequence[str]) -> int:
    """Boot the guest, show the command's output as it comes, and return its exit code."""
    if platform.machine() != "x86_64":
        raise LabError("the guest needs an x86-64 host")
    tree = recipe.GUEST.path()
    recipe.KUBERNETES.path()
    with host.lock("guest"):
        shutil.rmtree(FOLDER, ignore_errors=True)
        SHARE.mkdir(parents=True)
        (SHARE / "command").write_text(script(command))
        (SHARE / "output").touch()
        # Only on request: some virtual machines have a /dev/kvm on which the guest hangs as it boots.
        kvm = os.environ.get("PROVISIONER_LAB_KVM") == "1"
        try:
            _make_disk(tree)
            host.say("starting the guest" + ("" if kvm else " on an emulated CPU, which is slow"))
            began = time.monotonic()
            _follow(_qemu(tree, kvm))
        finally:
            DISK.unlink(missing_ok=True)
        host.say(f"the guest ran for {time.monotonic() - began:.0f} s; its logs are in {SHARE}")
        return exit_code(SHARE)


def script(command: Sequence[str]) -> str:
    """A shell script that runs the command in the caller's folder, with the variables that it needs."""
    variables = [f"{name}={os.environ[name]}" for name in PASSED_ON if name in os.environ]
    line = shlex.join(["env", "-i", "PYTHONUNBUFFERED=1", *variables, *command])
    return f"cd {shlex.quote(str(Path.cwd()))} && exec {line}\n"


def exit_code(share: Path) -> int:
    if not (share / "exit-code").exists():
        said = "\n".join(host.tail(share / name) for name in ("console.log", "qemu.log"))
        raise LabError(f"the guest ended before its command did:\n{said.strip()}")
    return int((share / "exit-code").read_text())


def _make_disk(tree: Path) -> None:
    with DISK.open("w") as disk:
        disk.truncate(DISK_BYTES)
    with tempfile.TemporaryDirectory(dir=FOLDER) as files:
        images.unpack_for_guest(Path(files, "containerd"))
        host.run(*programs.in_tree(tree, "mke2fs"), "-t", "ext4", "-O", "^has_journal", "-d", files, DISK)


def _follow(qemu: list[str]) -> None:
    # With the death signal, the guest ends with this process, however that ends.
    line = ["setpriv", "--pdeathsig=KILL", *qemu]
    with (SHARE / "qemu.log").open("w") as log:
        guest = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    with subprocess.Popen(["tail", "-n+1", "-f", f"--pid={guest.pid}", SHARE / "output"]):
        try:
            guest.wait()
        finally:
            guest.kill()
            guest.wait()


def _qemu(tree: Path, kvm: bool) -> list[str]:
    if kvm:
        processor = ["-accel", "kvm", "-cpu", "host", "-smp", str(len(os.sched_getaffinity(0)))]
    else:
        # The guest's clock counts instructions, 1 ns for each. The guest then sees a CPU of ordinary
        # speed, so the time-outs of the lab, HTCondor and Kubernetes need no change.
        processor = ["-accel", "tcg", "-cpu", "Nehalem", "-icount", "shift=0"]
    kernel = [
        "console=ttyS0 quiet panic=-1 mitigations=off",
        "root=host rootfstype=9p rootflags=trans=virtio,cache=loose,msize=512000 ro",
        f"init={Path(__file__).with_name('guest.sh')} TREE={tree} RUN={RUN}",
    ]
    shared = "local,security_model=none,multidevs=remap"
    return [
        *programs.in_tree(tree, "qemu-system-x86_64"),
        *("-L", f"{tree}/usr/share/qemu", "-L", f"{tree}/usr/share/seabios"),
        *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-m", MEMORY, *processor),
        *("-kernel", f"{tree}/vmlinuz", "-initrd", f"{tree}/initrd.img", "-append", " ".join(kernel)),
        *("-serial", f"file:{SHARE}/console.log"),
        *("-drive", f"file={DISK},format=raw,if=virtio,cache=unsafe"),
        *("-virtfs", f"{shared},mount_tag=host,path=/,readonly=on"),
        *("-virtfs", f"{shared},mount_tag=share,path={SHARE}"),
    ]
