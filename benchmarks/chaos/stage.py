"""A pool with two schedds, a service with one backend, and what must hold whatever happens to them.

Real jobs flow through pilots of the flavor `real`, under a tight quota. *Parked* jobs get pilots that no node
takes, so the right number of those is always known: one for each job, made once and never withdrawn.
Real pilots are asked to drain all the while: by the service when they are idle, and at random moments.
"""

import os
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any, Protocol

from benchmarks import processes
from benchmarks.chaos.drains import EVENTS, RandomDrains, job_events
from lab import host
from lab.daemons import Config
from lab.host import wait_for
from lab.pool import Schedd
from lab.sandbox import Sandbox
from lab.service import BACKEND

QUOTA = 3
POLL_SECONDS = 0.5
DEADLINE = 3  # of each call
# Claims and leases are short, so that HTCondor itself recovers from a crashed schedd in seconds.
HTCONDOR = {"ALIVE_INTERVAL": 5, "MAX_CLAIM_ALIVES_MISSED": 4, "JOB_DEFAULT_LEASE_DURATION": 20}
SETTINGS = {
    "service": {"poll_interval": f"{POLL_SECONDS}s"},
    "pool": {"timeout": f"{DEADLINE}s"},
    "pilot": {"idle_timeout": "auto"},
    "scaling": {"first_burst": 1000, "work_per_pilot": 0, "spill_after": "1d", "first_pause": "10s"},
    "backends": {
        BACKEND: {
            "timeout": f"{DEADLINE}s",
            "flavors": {
                "real": {"job_filter": "Parked is undefined", "quota": {"pilots": QUOTA}},
                "parked": {"job_filter": "Parked isnt undefined"},
            },
        }
    },
}


class Broken(Exception):
    """The service did not keep a promise."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


class Watch(Protocol):
    """Follows the pilots in the backend's own system, past the service and the faults. Names are flavors'."""

    quotas: dict[str, int]
    peaks: Counter[str]
    broken: list[str]

    def live(self, name: str) -> Sized: ...

    def made(self, name: str) -> int: ...

    def close(self) -> None: ...


class Stage(ABC):
    watch: Watch
    drains: RandomDrains
    htcondor: Config = HTCONDOR
    job_lines = ""  # more lines for each real job's submit file

    def __init__(self, sandbox: Sandbox, seed: int) -> None:
        self.random = random.Random(seed)
        self.pool = sandbox.pool(self.htcondor)
        self.second = self.pool.add_schedd("ap2")  # the one that faults hit
        self.schedds = (self.pool.schedd, self.second)
        self.namespace = sandbox.namespace(self.pool)
        self.service = sandbox.service(self.pool, self.namespace)
        self.submitted = self.parked = 0
        self.excused: set[str] = set()
        self.secrets = [self.pool.read_token_file.read_text(), self.pool.pilot_token_file.read_text()]
        self.temporary = sandbox.folder / "tmp"
        self.temporary.mkdir()
        self._clock = sandbox.folder / "clock"
        self.set_clock(0)

    @abstractmethod
    def causes(self) -> Counter[str]:
        """Of the real pilots' endings."""

    @abstractmethod
    def stored(self) -> str:
        """What the backend's system shows of the pilots. No token may be in it."""

    def expect_nothing_left(self) -> None:  # noqa: B027
        """Of the ended pilots, in the backend's system."""

    def open(self) -> None:
        self.watch.quotas["real"] = QUOTA
        self.start_service()
        self.park(3, self.second, "request_cpus = 16")  # a size of their own, or others would borrow them
        self.settle()
        self.drains.start()

    def close(self) -> None:
        self.drains.close()
        self.watch.close()

    def start_service(self) -> None:
        path = [str(Path(__file__).with_name("clock")), *filter(None, [os.environ.get("PYTHONPATH")])]
        hook = {"PYTHONPATH": os.pathsep.join(path), "CLOCK_OFFSET_FILE": str(self._clock)}
        self.service.start(env={**os.environ, **hook, "TMPDIR": str(self.temporary)})

    def set_clock(self, ahead: float) -> None:
        host.write_secret(self._clock, str(ahead))

    @property
    def pid(self) -> int:
        assert self.service.process
        return self.service.process.pid

    def workers(self) -> list[int]:
        return processes.children(self.pid)

    def feed(self, count: int = 0) -> None:
        """A few real jobs, of sizes that differ enough for pilots to keep coming and going."""
        count, seconds = count or self.random.randint(1, 2), self.random.randint(1, 4)
        size = f"request_memory = {self.random.choice((256, 256, 1024, 1500))}"
        self.submit(f"executable = /bin/sleep\narguments = {seconds}\n{size}", count)

    def submit(self, lines: str, count: int = 1) -> None:
        schedd = self.random.choice(self.schedds)
        # HTCondor's own ways to drain would evict a job that asks for no retirement time.
        more = f"log = {EVENTS}\nmax_job_retirement_time = 0\n{self.job_lines}"
        schedd.submit(f"{lines}\n{more}\nqueue {count}")
        self.submitted += count

    def excuse_jobs(self, *schedds: Schedd) -> None:
        """The jobs that these schedds have now may start again, because of a fault."""
        for schedd in schedds:
            jobs = schedd.jobs("Parked is undefined")
            self.excused.update(f"{schedd.name}#{job['ClusterId']}.{job['ProcId']}" for job in jobs)

    def park(self, count: int = 1, schedd: Schedd | None = None, size: str = "") -> None:
        self.watch.quotas["parked"] = self.parked = self.parked + count
        (schedd or self.pool.schedd).submit(
            f"executable = /bin/true\n+Parked = true\n{size}\n"
            f'requirements = TARGET.PilotFlavor == "parked"\nqueue {count}'
        )

    def sources(self) -> dict[str, bool]:
        """Whether the service says that it can read each: schedds by name, the others by kind."""
        rows = self.service.status()["sources"]
        return {row["name" if row["kind"] == "schedd" else "kind"]: row["ok"] for row in rows}

    def expect_unread(self, source: str) -> None:
        """The service must be healthy, and ready unless no collector or no backend answers."""
        ready = 503 if source in ("collector", "backend") else 200
        wait_for(lambda: self.sources().get(source) is False, f"{source} to be shown as unread")
        wait_for(lambda: self.service.get("/readyz").status_code == ready, f"/readyz to give {ready}")
        require(self.service.get("/healthz").ok, f"/healthz fails while {source} is unread")

    def expect_status(self, shows: Callable[[Any], object], what: str) -> None:
        wait_for(lambda: shows(self.service.status()), f"the status to show {what}")

    def expect_reason(self, *reasons: str) -> None:
        self.expect_status(
            lambda status: {row["reason"] for row in status["reasons"]} & {*reasons}, reasons[0]
        )

    def expect_served(self) -> None:
        wait_for(lambda: self.watch.made("parked") >= self.parked, "each parked job to get its pilot")

    def cycles(self, count: int) -> None:
        times: set[float] = set()

        def passed() -> bool:
            times.add(self.service.status()["time"])
            return len(times) > count

        wait_for(passed, f"{count} cycles")

    def settle(self) -> None:
        """After a fault, the service reads everything again and serves new jobs, with no help."""
        everything = dict.fromkeys(("collector", "backend", "ledger", *(s.name for s in self.schedds)), True)
        wait_for(lambda: self.sources() == everything, "every source to be read")
        self.park()
        self.expect_served()
        wait_for(lambda: self.service.get("/readyz").ok, "the service to be ready")
        require(not self.watch.broken, "; ".join(self.watch.broken))
        pilots = (self.watch.made("parked"), len(self.watch.live("parked")))
        require(
            pilots == (self.parked,) * 2,
            f"{self.parked} parked jobs have had {pilots[0]} pilots, and keep {pilots[1]}",
        )

    def completed(self) -> int:
        return sum(len(schedd.history("JobStatus == 4 && ExitCode == 0")) for schedd in self.schedds)

    def disturbed(self) -> dict[str, list[str]]:
        """Each job that did not simply start and end, with its events."""
        logged = {job: events for schedd in self.schedds for job, events in job_events(schedd).items()}
        require(len(logged) == self.submitted, f"the event logs have {len(logged)} of {self.submitted} jobs")
        return {job: events for job, events in logged.items() if events != ["started", "ended"]}

    def finish(self) -> None:
        """Every job completes after one start, every pilot ends, and nothing is left behind."""
        wait_for(lambda: self.completed() == self.submitted, f"all {self.submitted} jobs to complete", 400)
        self.drains.close()
        disturbed = {job: events for job, events in self.disturbed().items() if job not in self.excused}
        require(not disturbed, f"jobs were evicted or started twice: {disturbed}")
        for schedd in self.schedds:
            schedd.condor("condor_rm", "-constraint", "Parked", check=False)
        wait_for(lambda: not self.watch.live("parked"), "the parked pilots to be withdrawn")
        wait_for(lambda: not self.watch.live("real"), "the pilots to end themselves", 200)
        wait_for(lambda: self.causes()["drained"], "a pilot that ended because it was asked to")
        require(not self.watch.broken, "; ".join(self.watch.broken))
        self.expect_nothing_left()
        self.expect_status(
            lambda status: not any("failed" in text for text in status["warnings"]), "no error"
        )
        workers = self.workers()
        require(self.service.stop() == 0, "the service did not stop cleanly")
        require(not any(map(processes.is_alive, workers)), "a worker outlived the service")
        require(not list(self.temporary.glob("*/token")), "a copy of the service's token was left behind")
        log = self.service.log()
        require("Traceback" not in log and "the cycle failed" not in log, "the log shows a crash")
        shown = log + self.stored()
        require(
            not any(secret.strip() in shown for secret in self.secrets), "a token is in the log or a pilot"
        )
