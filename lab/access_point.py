"""The node as an access point: users with homes, who have the `provisioner` command and Jupyter."""

import os
import shutil
import subprocess
import sys
import tomllib
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import host, node, recipe
from lab.cluster import Namespace
from lab.host import CHECKOUT, wait_for
from lab.pool import Pool
from lab.service import Service

_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
_PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


@dataclass(frozen=True)
class Python(recipe.Conda):
    """A conda-forge environment with packages from PyPI. It works on the node and in pods."""

    from_pypi: tuple[str, ...] = ()

    def fetch(self, folder: Path) -> None:
        super().fetch(folder)
        install = ("install", "--no-compile", *self.from_pypi)
        host.run(*recipe.sealed(), *_PIP, f"--python={folder}/bin/python", *install)
        # Only root can write the compiled files, and this compiles a small part of all.
        used = (
            "jupyterhub.app, jupyterhub.singleuser, jupyterlab.labapp, ipykernel.kernelapp, typer, rich.table"
        )
        host.run(folder / "bin/python", "-I", "-c", f"import {used}")


JUPYTER = Python(
    "jupyter",
    (
        *("python {}.{}.*".format(*sys.version_info), "configurable-http-proxy", "jupyterlab 4.*"),
        *("aiohttp", "alembic", "pydantic", "typer"),  # pip would take several times as long
    ),
    (
        *("jupyterhub==6.*", "jupyterhub-idle-culler==2.*"),
        *(
            each for each in _PROJECT["dependencies"] if not each.startswith("kubernetes")
        ),  # large, and unused
    ),
)


class AccessPoint:
    """Accounts belong to the whole node, so no two tests may use the same name."""

    def __init__(self, folder: Path, pool: Pool, namespace: Namespace, service: Service, *users: str) -> None:
        self.pool, self.namespace, self.users = pool, namespace, users
        self.homes, self.passwd_file = namespace.add_homes(), folder / "passwd"
        self.programs = JUPYTER.path() / "bin"
        with host.lock("accounts"):
            for user in users:
                self._add_account(user)
        self.passwd_file.write_text(node.run("getent", "passwd", *users))
        site = folder / "site"
        host.run(
            *_PIP, "install", "--no-deps", "--no-build-isolation", "--no-index", f"--target={site}", CHECKOUT
        )
        self.environment = {
            "PATH": f"{node.PATH}:{self.programs}",
            "PYTHONPATH": str(site),
            "CONDOR_CONFIG": str(pool.schedd.config_file),
        }
        pool.schedd.reconfigure({"PILOT_PROVISIONER_URL": service.url})

    def _add_account(self, user: str) -> None:
        uid, home = 3000 + zlib.crc32(user.encode()) % 50_000, self.homes / user
        home.mkdir(mode=0o700)
        os.chown(home, uid, uid)
        node.run("userdel", "--force", user, check=False)
        node.run("groupadd", "--force", f"--gid={uid}", user)
        node.run("useradd", "--no-log-init", f"--uid={uid}", f"--gid={uid}", f"--home-dir={home}", user)

    def settings(self, **flavors: dict[str, Any]) -> dict[str, Any]:
        """For the service: pilots have Jupyter, and those of an `as_user` flavor their user's home."""
        claim = self._add_jupyter_claim()
        jupyter = {"mount_path": str(JUPYTER.path()), "pvc": claim, "read_only": True}
        home = {"mount_path": f"{self.homes}/{{user}}", "pvc": "homes", "sub_path": "{user}"}
        for flavor in flavors.values():
            flavor["volumes"] = [jupyter, *[home] * flavor.get("as_user", False)]
        return {
            "users": {"schedds": "ap1@lab", "domain": "lab", "passwd_file": str(self.passwd_file)},
            "backends": {"lab": {"env": {"PATH": f"{node.PATH}:{self.programs}"}, "flavors": flavors}},
        }

    def _add_jupyter_claim(self) -> str:
        size, common = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
        name = f"{self.namespace.name}-jupyter"
        volume = {"capacity": size, "hostPath": {"path": str(JUPYTER.path())}}
        request = {"resources": {"requests": size}, "volumeName": name}
        for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", request)):
            self.namespace.apply(
                {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": common | spec}
            )
        wait_for(
            lambda: (self.namespace.get("PersistentVolumeClaim", name) or {})["status"]["phase"] == "Bound",
            "the claim to be bound",
        )
        return name

    def start(self, user: str, *command: str | Path, **options: Any) -> subprocess.Popen[Any]:
        """A program on the node, as that user. It ends with the sandbox at the latest."""
        become = () if user == "root" else ("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups")
        env = self.environment | {"HOME": str(self.homes / user), "TERM": "xterm"}
        enter = [shutil.which("nsenter") or "nsenter", *node.enter()[1:]]
        signals = ("env", "--default-signal")  # a test run in the background would pass on an ignored SIGINT
        return subprocess.Popen([*enter, *signals, *become, *map(str, command)], env=env, **options)

    def session(self, user: str, *arguments: str, **options: Any) -> subprocess.Popen[Any]:
        return self.start(
            user, self.programs / "python", "-m", "provisioner", "session", *arguments, **options
        )

    def processes(self, user: str) -> dict[int, str]:
        """The user's own on the node, by their id there. Those of jobs, and shadows, are left out."""
        listing = node.run("ps", "-ww", "--no-headers", "-o", "pid,pidns,args", "-U", user, check=False)
        rows = (line.split(maxsplit=2) for line in listing.splitlines())
        ours = str(Path(f"/proc/{node.pid()}/ns/pid").stat().st_ino)
        return {int(pid): args for pid, space, args in rows if space == ours and "condor_shadow" not in args}
