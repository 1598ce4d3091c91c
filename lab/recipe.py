"""What the lab downloads. A part is cached under a hash of its recipe, and fetched on first use."""

import asyncio
import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from lab.host import CACHE, LabError, lock, run, say

USERS = {"alice": 2001, "bob": 2002}
"""Ordinary accounts on the node, to submit jobs as."""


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

    suite: str = "trixie"
    setup: tuple[str, ...] = ()

    def fetch(self, folder: Path) -> None:
        with lock("apt"):
            keyring = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
            if not (shutil.which("mmdebstrap") and keyring.exists()):
                run("apt-get", "update")
                needed = ("mmdebstrap", "debian-archive-keyring")
                run("apt-get", "install", "-y", "--no-install-recommends", *needed)
        run(
            *sealed(),
            "mmdebstrap",
            "--variant=apt",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
            *(f"--include={package}" for package in self.packages),
            *(f'--customize-hook=chroot "$1" {command}' for command in self.setup),
            self.suite,
            folder,
        )


@dataclass(frozen=True)
class Conda(Part):
    """A conda-forge environment."""

    def fetch(self, folder: Path) -> None:
        import rattler  # slow to import, and needed only on the first start

        async def install() -> None:
            host = rattler.VirtualPackage.detect()
            index = rattler.Gateway(cache_dir=CACHE / "conda-index")
            records = await rattler.solve(["conda-forge"], self.packages, index, virtual_packages=host)
            await rattler.install(records, folder, cache_dir=CACHE / "conda", show_progress=False)

        try:
            asyncio.run(install())
        except Exception as error:  # rattler's errors have no common base class
            raise LabError(f"could not fetch {self.name} from conda-forge: {error}") from error


def sealed() -> list[str]:
    """A command prefix: whatever the command mounts or starts ends with it, or with its caller."""
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["setpriv", "--pdeathsig=KILL", *unshare]


NODE = Debian(
    "node",
    (
        "mount,hostname,procps,iproute2,iptables,openssl,tini,busybox-static",
        "containerd,runc,containernetworking-plugins,etcd-server",
        "condor",
        "slurmctld,slurmd,slurm-client,munge",
        "prometheus,promtool",
    ),
    setup=tuple(f"useradd --create-home --uid {uid} {user}" for user, uid in USERS.items()),
)
BASE = Debian("base", ())
KUBERNETES = Conda("kubernetes", tuple(f"kubernetes-{p} 1.34.3.*" for p in ("server", "node", "client")))
BUILDAH = Conda("buildah", ("buildah", "netavark"))
HELM = Conda("helm", ("kubernetes-helm",))
APPTAINER = Conda("apptainer", ("apptainer",))
