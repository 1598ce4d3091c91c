"""A real JupyterHub on the access point, with its proxy, the idle culler and the spawner `htcondor-pilot`."""

import secrets
import subprocess
from pathlib import Path
from typing import Any

import requests

from lab import host, node
from lab.access_point import AccessPoint
from lab.daemons import new_port
from lab.host import LabError, wait_for


class Hub:
    """All users have the same `password`. `config` adds settings, such as "PilotSpawner.profiles"."""

    def __init__(self, folder: Path, ap: AccessPoint, config: dict[str, Any]) -> None:
        folder.mkdir(mode=0o700)
        self.ap, self.folder, self.log_file = ap, folder, folder / "log"
        self.port, self.password, self._token = new_port(), secrets.token_hex(6), secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.port}"
        self._process: subprocess.Popen[bytes] | None = None
        self.config = {
            "JupyterHub.spawner_class": "htcondor-pilot",
            "JupyterHub.cleanup_servers": False,
            "JupyterHub.bind_url": self.url,
            "JupyterHub.hub_bind_url": f"http://127.0.0.1:{new_port()}",
            "JupyterHub.pid_file": str(folder / "pid"),
            "JupyterHub.authenticator_class": "shared-password",
            "SharedPasswordAuthenticator.user_password": self.password,
            "Authenticator.allowed_users": set(ap.users),
            "ConfigurableHTTPProxy.api_url": f"http://127.0.0.1:{new_port()}",
            # The lab has no route out.
            "Spawner.args": ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"],
            **config,
        }

    def start(self, cull_after: int = 3600) -> "Hub":
        culler = [
            f"{self.ap.programs}/python",
            "-m",
            "jupyterhub_idle_culler",
            f"--timeout={cull_after}",
            "--cull-every=5",
        ]
        services = [
            {"name": "lab", "api_token": self._token},
            {"name": "culler", "command": culler, "environment": self.ap.environment},
        ]
        culling = ["list:users", "read:users:activity", "read:servers", "delete:servers"]
        roles = [
            {"name": "admin", "services": ["lab"]},
            {"name": "cull", "scopes": culling, "services": ["culler"]},
        ]
        config = self.config | {"JupyterHub.services": services, "JupyterHub.load_roles": roles}
        text = "".join(f"c.{name} = {value!r}\n" for name, value in config.items())
        host.write_secret(self.folder / "jupyterhub_config.py", text)
        with self.log_file.open("a") as log:
            command = ("env", f"--chdir={self.folder}", self.ap.programs / "jupyterhub")
            process = self._process = self.ap.start(
                "root", *command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        wait_for(lambda: process.poll() is not None or self.api("GET", "/info").ok, "the hub")
        if process.returncode is not None:
            raise LabError(f"the hub exited with {process.returncode}:\n{host.tail(self.log_file)}")
        return self

    def stop(self, signal: str = "TERM") -> None:
        assert self._process
        node.run("kill", f"-{signal}", (self.folder / "pid").read_text().strip())
        self._process.wait(120)

    def api(self, method: str, route: str, **options: Any) -> requests.Response:
        """As an administrator."""
        session = requests.Session()
        session.trust_env = False  # no proxy
        session.headers["Authorization"] = f"token {self._token}"
        address = self.url + (route if route.startswith("/user/") else f"/hub/api{route}")
        return session.request(method, address, timeout=120, **options)

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")
