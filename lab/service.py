"""The provisioner itself, run as an operator would: a settings file and the real command."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import requests
import tomlkit

from lab import host, images
from lab.cluster import TOKEN_SECRET, Namespace
from lab.daemons import new_port
from lab.host import LabError, wait_for
from lab.pool import Pool

Settings = Mapping[str, Any]

BACKEND = "lab"
PROGRAM = Path(sys.executable).with_name("provisioner")


def merge(base: Settings, changes: Settings) -> dict[str, Any]:
    """Merge tables at every depth. A value of None removes its key."""
    merged = dict(base)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping):
            before = merged.get(key)
            merged[key] = merge(before if isinstance(before, Mapping) else {}, value)
        else:
            merged[key] = value
    return merged


def backend_settings(namespace: Namespace) -> dict[str, Any]:
    return {
        "type": "kubernetes",
        "kubeconfig": str(namespace.kubeconfig),
        "namespace": namespace.name,
        "token_secret": TOKEN_SECRET,
        "cpu_request_fraction": 0.01,  # many pilots share the machine's few cores
    }


class Service:
    def __init__(self, folder: Path, pool: Pool, namespace: Namespace) -> None:
        folder.mkdir(exist_ok=True)
        self.settings_file = folder / "provisioner.toml"
        self.log_file = folder / "provisioner.log"
        self.program = PROGRAM
        self.process: subprocess.Popen[bytes] | None = None
        self.settings: dict[str, Any] = {
            "service": {"poll_interval": "1s", "listen": f"127.0.0.1:{new_port()}"},
            "pool": {"collectors": [pool.address], "token_file": str(pool.read_token_file)},
            "pilot": {"idle_timeout": "15s", "connect_timeout": "20s"},
            "backends": {BACKEND: backend_settings(namespace)},
        }

    def configure(self, changes: Settings | None = None) -> "Service":
        """Merge changes into the settings so far, and write the file."""
        self.settings = merge(self.settings, changes or {})
        pilot = self.settings.setdefault("pilot", {})
        if "image" not in pilot:
            pilot["image"] = images.PILOT.load()
        self.settings_file.write_text(tomlkit.dumps(self.settings))
        return self

    def command(self, *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run `provisioner ARGUMENTS -c FILE` to its end, whatever its exit code."""
        line = self._line(*arguments)
        options = {"timeout": 180, **options}
        return subprocess.run(line, capture_output=True, text=True, check=False, **options)

    def json(self, *arguments: str) -> Any:
        """What a command such as "plan" prints with --json. It must succeed."""
        return json.loads(host.run(*self._line(*arguments, "--json"), timeout=180))

    def start(self, *arguments: str, **options: Any) -> "Service":
        """Start `provisioner run`, and wait until it answers over HTTP."""
        # With the death signal, a killed test run leaves no service behind.
        line = ["setpriv", "--pdeathsig=KILL", *self._line("run", *arguments)]
        with self.log_file.open("a") as log:
            process = self.process = subprocess.Popen(
                line, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
            )
        wait_for(lambda: process.poll() is not None or self.get("/healthz") is not None, "the service")
        if process.returncode is not None:
            raise LabError(f"the service exited with {process.returncode}:\n{host.tail(self.log_file)}")
        return self

    def send(self, number: signal.Signals) -> None:
        self._running().send_signal(number)

    def reload(self, changes: Settings | None = None) -> None:
        self.configure(changes).send(signal.SIGHUP)

    def stop(self) -> int:
        """Send SIGTERM, and return the exit code."""
        self.send(signal.SIGTERM)
        return self._running().wait(60)

    def kill(self) -> None:
        """kill -9, if it is running."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    @property
    def url(self) -> str:
        return f"http://{self.settings['service']['listen']}"

    def get(self, route: str) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            return session.get(self.url + route, timeout=30)

    def status(self) -> Any:
        reply = self.get("/status")
        reply.raise_for_status()
        return reply.json()

    def _line(self, *arguments: str) -> list[str]:
        if not self.settings_file.exists():
            self.configure()
        return [str(self.program), *arguments, "-c", str(self.settings_file)]

    def _running(self) -> subprocess.Popen[bytes]:
        if self.process is None:
            raise LabError("the service has not been started")
        return self.process
