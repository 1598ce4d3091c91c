"""What the lab downloads. A part is cached under a hash of its recipe, and fetched on first use."""

import hashlib
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from lab.host import CACHE, CHECKOUT, LabError, host_network, lock, run, say

USERS = {"alice": 2001, "bob": 2002}
"""Ordinary accounts on the node, to submit jobs as."""
DEFAULT_SUITE, OLDER_SUITE = "trixie", "bookworm"
SUITE = os.environ.get("PROVISIONER_LAB_SUITE") or DEFAULT_SUITE
"""The Debian release of the node and the images, and so the version of HTCondor."""


@dataclass(frozen=True)
class Part:
    name: str
    packages: tuple[str, ...]

    def path(self) -> Path:
        """The folder that holds this part, fetched if need be."""
        key = hashlib.sha256(repr(self).encode()).hexdigest()[:10]
        folder = CACHE / "parts" / f"{self.name}-{key}"
        done = folder.with_suffix(".done")
        with lock(folder.name):
            if not done.exists():
                say(f"fetching {self.name} (once)")
                shutil.rmtree(folder, ignore_errors=True)
                folder.parent.mkdir(exist_ok=True)
                self.fetch(folder)
                done.touch()
        return folder

    def fetch(self, folder: Path) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Debian(Part):
    """A root file system."""

    suite: str = SUITE
    setup: tuple[str, ...] = ()
    variant: ClassVar[str] = "apt"

    def fetch(self, folder: Path) -> None:
        with lock("apt"):
            keyring = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
            if not (shutil.which("mmdebstrap") and keyring.exists()):
                run(*host_network(), "apt-get", "update")
                needed = ("mmdebstrap", "debian-archive-keyring")
                run(*host_network(), "apt-get", "install", "-y", "--no-install-recommends", *needed)
        try:
            self._bootstrap(folder)
        except LabError as error:
            if self.suite in (DEFAULT_SUITE, OLDER_SUITE):
                raise
            # The errors of apt and mmdebstrap start with "E: ".
            said = [line for line in str(error).splitlines() if line.startswith("E: ")] or [str(error)]
            raise LabError(
                f"cannot fetch the Debian suite {self.suite!r}, which PROVISIONER_LAB_SUITE names. "
                f"Unset that variable to use {DEFAULT_SUITE!r}. The cause:\n" + "\n".join(said)
            ) from None

    def _bootstrap(self, folder: Path) -> None:
        run(
            *sealed(),
            "mmdebstrap",
            f"--variant={self.variant}",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
            *(f"--include={package}" for package in self.packages),
            *(f'--customize-hook=chroot "$1" {command}' for command in self.setup),
            self.suite,
            folder,
        )


@dataclass(frozen=True)
class Unpacked(Debian):
    """Only these packages and what they depend on, unpacked and not set up. That is much faster."""

    variant = "extract"


@dataclass(frozen=True)
class Conda(Part):
    """A conda-forge environment."""

    def fetch(self, folder: Path) -> None:
        run(*sealed(), sys.executable, "-m", "lab.conda", folder, *self.packages, cwd=CHECKOUT)


def sealed() -> list[str]:
    """A prefix for a command that may download. What it mounts or starts ends with it or its caller."""
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*host_network(), "setpriv", "--pdeathsig=KILL", *unshare]


NODE = Debian(
    "node",
    (
        "mount,hostname,procps,iproute2,iptables,openssl,tini,busybox-static",
        "containerd,runc,containernetworking-plugins,etcd-server",
        "condor,openssh-client",
        "slurmctld,slurmd,slurm-client,munge",
        "prometheus,promtool",
    ),
    setup=tuple(f"useradd --create-home --uid {uid} {user}" for user, uid in USERS.items()),
)
BASE = Debian("base", ())
GUEST = Debian(
    "guest",
    ("qemu-system-x86,e2fsprogs", "linux-image-amd64,initramfs-tools,zstd,busybox-static"),
    suite=DEFAULT_SUITE,
    setup=(
        "sh -c 'echo MODULES=list >/etc/initramfs-tools/conf.d/guest'",
        "sh -c 'printf \"%s\\n\" 9p 9pnet_virtio virtio_blk ext4 overlay >>/etc/initramfs-tools/modules'",
        "update-initramfs -u",
    ),
)
REGISTRY = Unpacked("registry", ("docker-registry,musl,tcc",))
OLDER_DEBIAN = Unpacked("older", ("base-files,bash,coreutils,dash,grep,hostname,sed",), suite=OLDER_SUITE)
KUBERNETES = Conda("kubernetes", tuple(f"kubernetes-{p} 1.34.3.*" for p in ("server", "node", "client")))
BUILDAH = Conda("buildah", ("buildah", "netavark"))
HELM = Conda("helm", ("kubernetes-helm",))
APPTAINER = Conda("apptainer", ("apptainer",))
