"""The stage for the Slurm backend: a cluster of its own, and a ledger that is compared with Slurm's jobs."""

import socket
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from benchmarks.chaos.drains import RandomDrains
from benchmarks.chaos.slurm_commands import Commands
from benchmarks.chaos.slurm_watch import LOST, SlurmWatch
from benchmarks.chaos.stage import HTCONDOR, SETTINGS, Stage, require
from lab import host, images, node
from lab.host import wait_for
from lab.sandbox import Sandbox
from lab.service import BACKEND
from lab.slurm import Slurm

KILL_WAIT = 10  # seconds that a job may outlive the end that Slurm gives it
SLURM = f"SlurmdTimeout=20\nReturnToService=1\nKillWait={KILL_WAIT}"
UPDATE_INTERVAL = 5  # of a pilot's slot in the collector
HEARD_LATELY = f"time() - LastHeardFrom < {2 * UPDATE_INTERVAL}"
FLAVORS = {
    "real": {"sbatch_options": ["--comment=real"]},
    "parked": {"sbatch_options": ["--comment=parked"], "partition": "waiting", "job_filter": "Parked"},
    # Like `parked`, for pilots that are to be withdrawn.
    "brief": {"sbatch_options": ["--comment=brief"], "partition": "waiting", "job_filter": "!Parked"},
}
# The causes that a pilot may have, by the last state of its job. Any pilot may end by itself first.
CAUSES = {"CANCELLED": "withdrawn", "PREEMPTED": "preempted", "NODE_FAIL": "vanished", LOST: "vanished"}
OWN_CAUSES = ("drained", "idle")
SLACK = 2  # seconds for each pilot: Slurm and the job's script note the same moment apart


def _seconds(pilot: sqlite3.Row) -> float:
    return float(pilot["ended"] - (pilot["placed"] or pilot["ended"]))


class SlurmStage(Stage):
    watch: SlurmWatch
    # Both are as docs/backends/slurm.md advises, for pilots that are killed with no warning.
    htcondor = HTCONDOR | {"NEGOTIATOR_SLOT_CONSTRAINT": HEARD_LATELY}
    job_lines = "on_exit_remove = !ExitBySignal || ExitSignal != 15"

    def __init__(self, sandbox: Sandbox, seed: int) -> None:
        super().__init__(sandbox, seed)
        self.slurm = Slurm(sandbox.folder / "slurm", SLURM).start()
        self.commands, self.watch = Commands(self.slurm), SlurmWatch(self.slurm)
        self.unsaved: set[str] = set()  # pilots whose latest changes the controller may have lost
        self._database, self._gates = sandbox.folder / "ledger.db", ExitStack()
        table = self.slurm.backend_settings(self.pool.pilot_token_file)
        self.drains = RandomDrains(table, seed)
        self.service.settings["backends"][BACKEND] = table | {"command_prefix": self.commands.prefix}
        updates = {"UPDATE_INTERVAL": str(UPDATE_INTERVAL)}
        self.service.settings["pilot"] |= {"image": str(images.PILOT.rootfs()), "htcondor_config": updates}
        self.service.configure(SETTINGS).configure(
            {"service": {"database": str(self._database)}, "backends": {BACKEND: {"flavors": FLAVORS}}}
        )

    def close(self) -> None:
        if sys.exception():
            jobs = (" ".join(job[:-1]) for job in self.watch.seen.values())
            print("\n=== Slurm", *jobs, host.tail(self.slurm.folder / "log", 60), sep="\n")
        super().close()
        self._gates.close()

    def as_root(self, *command: str) -> str:
        return self.slurm.run(*command, user="root")

    @contextmanager
    def busy_pilot(self) -> Iterator[str]:
        """Gives the name of a pilot whose job runs until the block ends, if nothing stops it."""
        gate = self._gates.enter_context(socket.socket())
        gate.bind((node.ADDRESS, 0))
        address, port = gate.getsockname()
        wait = f"until echo >/dev/tcp/{address}/{port}; do sleep 1; done"
        self.submit(
            f"""executable = /bin/bash\narguments = "-c '{wait}'"\nrequest_memory = 256\n+Gate = {port}
            job_machine_attrs = PilotName"""
        )

        def running() -> str | None:
            query = f"Gate == {port} && JobStatus == 2 && JobCurrentStartExecutingDate > 0"
            jobs = (job for schedd in self.schedds for job in schedd.jobs(query))
            return next((job["MachineAttrPilotName0"] for job in jobs), None)

        yield wait_for(running, "a job to run")
        gate.listen()

    def excuse_running_jobs(self) -> None:
        """The pilots are about to be ended. Jobs that wait may still start on them."""
        self.excuse_jobs(*self.schedds)

    def wait_for_orphans(self) -> None:
        """A pilot whose job Slurm has lost or ended takes jobs until its node kills it."""

        def gone() -> bool:
            self.watch.read()
            running = {job.pilot for job in self.watch.live("real") if job.node}
            return all(slot["PilotName"] in running for slot in self.pool.slots(HEARD_LATELY))

        wait_for(gone, "the pilots that Slurm no longer knows to be killed", 120)

    def ledger(self, query: str) -> list[sqlite3.Row]:
        with closing(sqlite3.connect(f"file:{self._database}?mode=ro", uri=True, timeout=60)) as database:
            database.row_factory = sqlite3.Row
            return database.execute(query).fetchall()

    def causes(self) -> Counter[str]:
        return Counter(row["cause"] for row in self.ledger("SELECT cause FROM pilots WHERE flavor = 'real'"))

    def stored(self) -> str:
        return self.as_root("scontrol", "show", "jobs") + (self.slurm.folder / "log").read_text()

    def expect_ending(self, pilot: str, cause: str) -> None:
        query = "SELECT name, cause, detail FROM pilots WHERE ended"
        [row] = wait_for(
            lambda: [row for row in self.ledger(query) if row["name"] == pilot], f"{pilot} to end"
        )
        require(row["cause"] == cause, f"{pilot} is not {cause} but {row['cause']}: {row['detail']}")

    def settle(self) -> None:
        def void() -> list[str]:
            self.watch.read()
            return [job.pilot for job in self.watch.seen.values() if job.state == "PENDING" and job.is_void]

        wait_for(lambda: not void(), "queued jobs that can start no pilot to be cancelled", 60)
        super().settle()

    def finish(self) -> None:
        super().finish()
        self._check_ledger()

    def expect_nothing_left(self) -> None:
        """The service keeps the last pilots that worked, for a restart to learn from."""

        def left() -> list[str]:
            causes = {row["name"]: row["cause"] for row in self.ledger("SELECT name, cause FROM pilots")}
            folders = self.slurm.home.glob("pilots/*/*/*")
            found = [folder for folder in folders if causes.get(folder.name) not in OWN_CAUSES]
            found += [*self.slurm.home.glob("pilots/*/*/*/token"), *self.slurm.home.glob("pilot.*")]
            return [*map(str, found), *(name for name, cause in causes.items() if not cause)]

        def clean() -> bool:
            assert not (found := left()), found
            return True

        wait_for(clean, "folders and tokens to be deleted, and the ledger to have each ending", 60)
        ended = 'SELECT DISTINCT schedd, job FROM runs WHERE "end"'
        wait_for(lambda: len(self.ledger(ended)) == self.submitted, "the ledger to have each job's run")

    def _check_ledger(self) -> None:
        """It has each pilot and each job's run once, with the right cause, and for no longer than Slurm."""
        rows = {row["name"]: row for row in self.ledger("SELECT * FROM pilots")}
        for name, job in self.watch.seen.items():
            is_late, row = name in self.watch.late, rows.get(name)
            if not row:
                require(is_late or not job.node, f"the ledger lacks {job}")
                continue
            allowed = [CAUSES.get(job.state), *OWN_CAUSES, "vanished" if name in self.unsaved else None]
            if name in self.watch.revived:
                allowed += CAUSES.values()
            if job.state == LOST and not job.node:  # if sbatch's reply was lost too, no sign of a job is left
                allowed.append("withdrawn")
            if name not in self.watch.started:  # a job that starts just after its withdrawal ends at once
                allowed.append("withdrawn")
            require(is_late or row["cause"] in allowed, f"{job} ended as {row['cause']}: {row['detail']}")
            if job.node and name not in self.unsaved | self.watch.revived:
                most = int(job.end) - int(job.start) + SLACK + (KILL_WAIT if job.state != "COMPLETED" else 0)
                require(0 <= _seconds(row) <= most, f"the ledger has {_seconds(row):.0f} s for {job}")
                require(is_late or row["cpus"] == int(job.cpus), f"the ledger has another size for {job}")
        held = sum(_seconds(row) * row["cpus"] for row in rows.values())
        [(total,)] = self.ledger("SELECT sum(cpu_hours) * 3600 FROM totals WHERE kind = 'held'")
        require(abs(total - held) < 1, f"the ledger's total is {total:.0f} CPU seconds, and not {held:.0f}")
        runs = self.ledger("SELECT schedd || '#' || job FROM runs")
        twice = {job for job, count in Counter(job for (job,) in runs).items() if count > 1} - self.excused
        require(not twice, f"the ledger has two runs of {twice}")
