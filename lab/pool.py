"""A real HTCondor pool with token authentication: a collector, a negotiator and schedds."""

import json
import secrets
import shutil
import time
from pathlib import Path

from lab import host, node, recipe
from lab.daemons import DOMAIN, Ad, Config, Daemons, new_port
from lab.host import wait_for

PILOT_SCOPES = ("READ", "ADVERTISE_MASTER", "ADVERTISE_STARTD")
SUBMIT_DEFAULTS = "should_transfer_files = yes\ntransfer_executable = false\n"
ANONYMOUS_READS: Config = {
    "SEC_READ_AUTHENTICATION": "NEVER",
    "SEC_READ_ENCRYPTION": "OPTIONAL",
    "SEC_READ_INTEGRITY": "OPTIONAL",
    "SEC_DEFAULT_AUTHENTICATION_METHODS": "FS",
}


class Schedd(Daemons):
    @property
    def name(self) -> str:
        return f"{self.folder.name}@{DOMAIN}"

    def home(self, user: str = "alice") -> Path:
        """Where this user's jobs are submitted from, and their output arrives."""
        return self.folder / user

    def submit(self, text: str, user: str = "alice", timeout: float = 900) -> int:
        """Submit a submit file's text, and return the cluster id.

        Unless the text says otherwise, files are transferred but the executable is the pilot's.
        """
        reply = self.condor(
            *("env", f"--chdir={self.home(user)}", "condor_submit", "-terse"),
            user=user,
            input=SUBMIT_DEFAULTS + text + "\n",
            timeout=timeout,
        )
        return int(reply.split(".")[0])

    def jobs(self, constraint: str = "") -> list[Ad]:
        return self._ads("condor_q", "-allusers", constraint=constraint)

    def history(self, constraint: str = "") -> list[Ad]:
        if not (self.folder / "spool" / "history").exists():
            return []
        return self._ads("condor_history", constraint=constraint)


class Pool(Daemons):
    """The central manager. `submit`, `jobs`, `history` and `condor` use the first schedd."""

    def __init__(self, folder: Path, port: int) -> None:
        super().__init__(folder)
        self.address = f"{node.ADDRESS}:{port}"
        self._options["collector"] = f"-p {port}"
        self.read_token_file = folder / "read.token"
        self.pilot_token_file = folder / "pilot.token"
        self.schedd = Schedd(folder / "ap1")
        self.submit = self.schedd.submit
        self.jobs = self.schedd.jobs
        self.history = self.schedd.history

    def create(self, config: Config | None = None, signing_key: str = "") -> None:
        """Start the pool. `config` goes to every daemon, later schedds included."""
        self._start_manager(config or {}, signing_key or secrets.token_hex(32))
        host.write_secret(self.read_token_file, self.token("provisioner", "READ"))
        host.write_secret(self.pilot_token_file, self.token("pilot", *PILOT_SCOPES))
        self.add_schedd(self.schedd.folder.name)

    def _start_manager(self, config: Config, signing_key: str) -> None:
        local = {  # for condor_q and condor_history
            "SCHEDD_NAME": self.schedd.name,
            "SCHEDD_DAEMON_AD_FILE": self.schedd.folder / "spool" / ".schedd_classad",
            "HISTORY": self.schedd.folder / "spool" / "history",
        }
        self._install({"COLLECTOR_HOST": self.address, **local, **config}, signing_key)
        (self.folder / "extra.json").write_text(json.dumps(dict(config), default=str))
        self.start("collector")
        self.start("negotiator")

    def start(self, daemon: str) -> None:
        super().start(daemon)
        if daemon == "collector":  # a daemon that found none would not advertise again for minutes
            wait_for(lambda: self.slots() is not None, "the collector to answer")

    def token(self, identity: str, *scopes: str) -> str:
        limits = [word for scope in scopes for word in ("-authz", scope)]
        return self.condor("condor_token_create", "-identity", f"{identity}@{DOMAIN}", *limits)

    def add_schedd(self, name: str, config: Config | None = None, anonymous: bool = False) -> Schedd:
        """Start a schedd named NAME@lab. An `anonymous` one authenticates no reader."""
        schedd = Schedd(self.folder / name)
        settings = {
            "COLLECTOR_HOST": self.address,
            "SCHEDD_NAME": schedd.name,
            "SCHEDD_ADDRESS_FILE": "$(SPOOL)/.schedd_address",
            **json.loads((self.folder / "extra.json").read_text()),
            **(ANONYMOUS_READS if anonymous else {}),
            **(config or {}),
        }
        schedd._install(settings, self._signing_key())
        for user, uid in recipe.USERS.items():
            schedd.home(user).mkdir()
            shutil.chown(schedd.home(user), uid, uid)
        schedd.start("schedd")
        wait_for(
            lambda: self.ads("schedd", f'Name == "{schedd.name}"'),
            f"{schedd.name} to reach the collector (its log is in {schedd.folder})",
        )
        return schedd

    def add_flocking_schedd(self, name: str, config: Config | None = None, anonymous: bool = False) -> Schedd:
        """Start another pool, which has no workers, with a schedd that flocks to this one.

        The two share a signing key, so this pool's read token is good for that schedd too.
        """
        home = Pool(self.folder / f"{name}-pool", new_port())
        home._start_manager({}, self._signing_key())
        return home.add_schedd(name, {"FLOCK_TO": self.address, **(config or {})}, anonymous)

    def start_static_slots(self, count: int, cpus: int = 1) -> None:
        """Start a startd that is no pilot. Each slot has these CPUs and 8 GiB, whatever the node has."""
        startd = Daemons(self.folder / "worker")
        settings = {
            "COLLECTOR_HOST": self.address,
            "EXECUTE": "$(LOCAL_DIR)/spool",
            "NUM_CPUS": count * cpus,
            "MEMORY": 8192 * count,
            "SLOT_TYPE_1": f"cpus={cpus}",
            "SLOT_TYPE_1_PARTITIONABLE": False,
            "NUM_SLOTS_TYPE_1": count,
            "RUNBENCHMARKS": False,
            "UPDATE_INTERVAL": 5,
            "STARTD_CRON_JOBLIST": "",
            "SINGULARITY": "",
            "MOUNT_UNDER_SCRATCH": "",
        }
        startd._install(settings, self._signing_key())
        startd.start("startd")
        wait_for(lambda: len(self.slots("PilotName is undefined")) == count, "the static slots")

    def ads(self, kind: str, constraint: str = "") -> list[Ad]:
        """The collector's ads of a kind, as condor_status names them: "schedd", "master", ..."""
        return self._ads("condor_status", f"-{kind}", constraint=constraint)

    def slots(self, constraint: str = "") -> list[Ad]:
        return self._ads("condor_status", constraint=constraint)

    def advertise(self, *slots: Ad) -> None:
        """Advertise made-up slots, each with at least a `Name`.

        Values are literals, or expressions in the form that `slots` returns: "/Expr(a > b)/".
        """
        common = {
            "MyType": "Machine",
            "MyAddress": f"<{node.ADDRESS}:9>",  # nothing listens there
            "DaemonStartTime": int(time.time()),
        }
        texts = [
            "".join(f"{name} = {_literal(value)}\n" for name, value in (common | slot).items())
            for slot in slots
        ]
        self.condor("condor_advertise", "-multiple", "UPDATE_STARTD_AD", input="\n".join(texts))
        names = {slot["Name"] for slot in slots}
        wait_for(lambda: names <= {slot["Name"] for slot in self.slots()}, "the made-up slots")

    def report(self) -> str:
        """The queue and the slots, for the reader of a failed test."""
        quick = ("timeout", "5")  # the test may have left a daemon frozen
        queue = self.condor(*quick, "condor_q", "-allusers", "-nobatch", "-limit", "20", check=False)
        return queue + self.condor(*quick, "condor_status", check=False)

    def _signing_key(self) -> str:
        return (self.folder / "keys" / "POOL").read_text()


def _literal(value: object) -> str:
    if isinstance(value, str) and value.startswith("/Expr(") and value.endswith(")/"):
        return value.removeprefix("/Expr(").removesuffix(")/")
    if isinstance(value, list):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if isinstance(value, dict):
        return "[" + "; ".join(f"{name} = {_literal(item)}" for name, item in value.items()) + "]"
    return "undefined" if value is None else json.dumps(value, ensure_ascii=False)
