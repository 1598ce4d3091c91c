"""HTCondor daemons on the node. They run with no master, which starts faster and restarts none."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab import host, node
from lab.host import RUN, LabError, wait_for

Ad = dict[str, Any]
Config = Mapping[str, object]

DOMAIN = "lab"
COMMON: Config = {
    "RELEASE_DIR": "/usr",
    "LIBEXEC": "/usr/libexec/condor",
    "LOCAL_CONFIG_DIR": "",
    "LOG": "$(LOCAL_DIR)/log",
    "LOCK": "$(LOG)",
    "RUN": "$(LOG)",
    "SPOOL": "$(LOCAL_DIR)/spool",
    "NETWORK_INTERFACE": node.ADDRESS,
    "NO_DNS": True,
    "DEFAULT_DOMAIN_NAME": DOMAIN,
    "TRUST_DOMAIN": DOMAIN,
    "UID_DOMAIN": DOMAIN,
    "USE_SHARED_PORT": False,
    "USE_PROCD": False,
    "BASE_CGROUP": "",
    "DISCARD_SESSION_KEYRING_ON_STARTUP": False,
    "CONDOR_FSYNC": False,
    "MAIL": "/bin/true",
    "COLLECTOR_BOOTSTRAP_SSL_CERTIFICATE": False,
    "SEC_PASSWORD_DIRECTORY": "$(LOCAL_DIR)/keys",
    "SEC_TOKEN_POOL_SIGNING_KEY_FILE": "$(SEC_PASSWORD_DIRECTORY)/POOL",
    "SEC_USE_FAMILY_SESSION": False,  # a master would hand that session out
    "SEC_DEFAULT_AUTHENTICATION": "REQUIRED",
    # FS works only on the node: neither pods nor the host share its /tmp.
    "SEC_DEFAULT_AUTHENTICATION_METHODS": "FS, IDTOKENS",
    "ALLOW_READ": "*",
    "ALLOW_WRITE": f"*@{DOMAIN}",
    "ALLOW_DAEMON": "condor@*, root@*",
    "ALLOW_ADVERTISE_MASTER": f"$(ALLOW_DAEMON), pilot@{DOMAIN}",
    "ALLOW_ADVERTISE_STARTD": "$(ALLOW_ADVERTISE_MASTER)",
    "ALLOW_NEGOTIATOR": "condor@*",
    "ALLOW_ADMINISTRATOR": "condor@*, root@*",
    "NEGOTIATOR_INTERVAL": 3,
    "NEGOTIATOR_CYCLE_DELAY": 1,
    "NEGOTIATOR_MIN_INTERVAL": 1,
    "SCHEDD_INTERVAL": 5,
    "SCHEDD_MIN_INTERVAL": 1,
    "JOB_EPOCH_HISTORY": "$(SPOOL)/epoch_history",  # the default from 23.10 on
    "MAX_JOBS_PER_OWNER": 2_000_000,
    "MAX_JOBS_PER_SUBMISSION": 1_000_000,
}


def new_port() -> int:
    """A port that the lab has not given out lately, below those that the kernel picks."""
    counter = RUN / "ports"
    with host.lock("ports"):
        count = int(counter.read_text()) + 1 if counter.exists() else 0
        counter.write_text(str(count))
    return 11_000 + count % 19_000  # Kubernetes has some just above 10,000


class Daemons:
    """The daemons that share one configuration, as those of one real host would."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_file = folder / "condor_config"
        self._options: dict[str, str] = {}

    def _install(self, config: Config, signing_key: str) -> None:
        for name in ("log", "spool", "keys"):
            (self.folder / name).mkdir(parents=True)
        accounts = node.run("id", "-u", "condor")
        for name in ("log", "spool"):
            os.chown(self.folder / name, int(accounts), -1)
        host.write_secret(self.folder / "keys" / "POOL", signing_key)
        self._configure({"LOCAL_DIR": self.folder, **COMMON, **config})

    def _configure(self, config: Config) -> None:
        with self.config_file.open("a") as file:
            file.writelines(f"{name} = {value}\n" for name, value in config.items())

    def condor(self, *command: str | Path, user: str = "root", **options: Any) -> str:
        """Run any command on the node, with this configuration, and return its output."""
        return node.run(*command, user=user, env={"CONDOR_CONFIG": str(self.config_file)}, **options)

    def _ads(self, *command: str, constraint: str = "") -> list[Ad]:
        only = ("-constraint", constraint) if constraint else ()
        return list(json.loads(self.condor(*command, "-json", *only).strip() or "[]"))

    def reconfigure(self, config: Config) -> None:
        """Add settings, and have the running daemons read them."""
        self._configure(config)
        self._signal_all("HUP")

    def start(self, daemon: str) -> None:
        pid_file = self._pid_file(daemon)
        output = pid_file.with_suffix(".out")  # not a pipe, which the daemon would hold open
        program = f"setsid condor_{daemon} -b {self._options.get(daemon, '')}"
        background = program + ' -pidfile "$0" >"$1" 2>&1 || { cat "$1"; exit 1; }'
        self.condor("sh", "-c", background, pid_file, output, timeout=120)
        wait_for(pid_file.read_text, f"the {daemon} to start (its log is in {pid_file.parent})")

    def stop(self, daemon: str, signal: str = "KILL") -> None:
        """End a daemon. By default it crashes, so its ad stays in the collector; TERM removes it."""
        pid = self._pid(daemon)
        node.run("sh", "-c", f"kill -{signal} {pid}; kill -CONT {pid}", check=False)
        wait_for(lambda: not Path(f"/proc/{node.pid()}/root/proc/{pid}").exists(), f"the {daemon} to end")
        self._pid_file(daemon).unlink(missing_ok=True)

    def restart(self, daemon: str) -> None:
        self.stop(daemon)
        self.start(daemon)

    def freeze(self, daemon: str) -> None:
        """Make a daemon accept connections and never answer."""
        node.run("kill", "-STOP", self._pid(daemon))

    def resume(self, daemon: str) -> None:
        node.run("kill", "-CONT", self._pid(daemon))

    def log(self, name: str) -> str:
        """The text of a log, such as "NegotiatorLog"."""
        return (self.folder / "log" / name).read_text(errors="replace")

    def close(self) -> None:
        """End these daemons, those in the folders below, and their shadows; delete their files."""
        end_processes(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _pid_file(self, daemon: str) -> Path:
        return self.folder / "log" / f"{daemon}.pid"

    def _pid(self, daemon: str) -> str:
        if not self._pid_file(daemon).exists():
            raise LabError(f"no {daemon} is running in {self.folder}")
        return self._pid_file(daemon).read_text().strip()

    def _signal_all(self, signal: str) -> None:
        if pids := [self._pid(file.stem) for file in self.folder.glob("log/*.pid")]:
            node.run("kill", f"-{signal}", *pids)


def end_processes(folder: Path) -> None:
    """Kill the node's processes whose HTCondor configuration is in this folder."""
    mark = f"CONDOR_CONFIG={folder}/".encode()

    def ours(process: Path) -> bool:
        try:
            return mark in (process / "environ").read_bytes()
        except OSError:
            return False

    def all_ended() -> bool:
        pids = [p.name for p in Path(f"/proc/{node.pid()}/root/proc").glob("[0-9]*") if ours(p)]
        if pids:
            node.run("kill", "-KILL", *pids, check=False)
        return not pids

    wait_for(all_ended, f"the daemons in {folder} to end")
