"""Runs one small workload on the lab, replays its history in the simulator, and prints the model's error.

python -m lab run python -m benchmarks.model_check
"""

import math
import re
import sys
import time
from dataclasses import dataclass
from datetime import datetime
from random import Random
from statistics import fmean

from lab.cluster import Namespace
from lab.host import LabError
from lab.pool import Pool
from lab.sandbox import Sandbox
from provisioner.cli.terminal import print_table
from provisioner.config.loading import load
from provisioner.simulation import runs
from provisioner.simulation.history import read_history
from provisioner.simulation.scenario import Scenario, Site

WAVES = (0, 100)  # seconds; the pilots of the first have left by the second
JOBS = {1: 16, 2: 4}  # CPUs -> jobs in each wave
MEAN_RUN_TIME = 15
NEGOTIATION_PERIOD = 5
SETTINGS = {
    "service": {"poll_interval": "2s"},
    "pilot": {"idle_timeout": "20s"},
    "scaling": {"first_burst": 3},
    "backends": {"lab": {"quota": {"pilots": 8}}},
}
SEEDS = 20
DEADLINE = 900


@dataclass
class Seen:
    """One pod, as Kubernetes and its own log show it."""

    cpus: int
    placed: float
    last_alive: float
    slot_up: float | None = None


def submit_wave(pool: Pool, random: Random) -> None:
    mu = math.log(MEAN_RUN_TIME) - 0.5**2 / 2
    for (cpus, jobs), user in zip(JOBS.items(), ("alice", "bob"), strict=True):
        times = ", ".join(str(round(random.lognormvariate(mu, 0.5))) for _ in range(jobs))
        requests = f"request_cpus = {cpus}\nrequest_memory = 512\nrequest_disk = 1024"
        pool.submit(f"executable = /bin/sleep\n{requests}\nqueue arguments in ({times})", user)


def watch(pool: Pool, namespace: Namespace) -> list[Seen]:
    seen: dict[str, Seen] = {}
    began, waves, random = time.time(), list(WAVES), Random(1)
    while time.time() - began < DEADLINE:
        if waves and time.time() - began >= waves[0]:
            waves.pop(0)
            submit_wave(pool, random)
        alive = [pod for pod in namespace.pods() if pod["status"]["phase"] in ("Pending", "Running")]
        now = time.time()
        for pod in alive:
            name, shape = pod["metadata"]["name"], pod["metadata"]["annotations"]["pilot-provisioner/shape"]
            pilot = seen.setdefault(name, Seen(int(shape.split("-")[0]), now, now))
            pilot.last_alive = now
            due = not pilot.slot_up and pod["status"]["phase"] == "Running"
            if due and (line := re.search(r"(\S+) the slot is up", namespace.logs(name))):
                pilot.slot_up = datetime.fromisoformat(line[1]).timestamp() + 0.5  # it has whole seconds
        if not (waves or alive or pool.jobs()):
            return list(seen.values())
        time.sleep(0.5)
    raise LabError(f"the jobs and pilots had not ended after {DEADLINE} s")


def check(sandbox: Sandbox) -> None:
    pool = sandbox.pool(
        {"NEGOTIATOR_INTERVAL": NEGOTIATION_PERIOD, "NEGOTIATOR_CYCLE_DELAY": NEGOTIATION_PERIOD}
    )
    namespace = sandbox.namespace(pool)
    service = sandbox.service(pool, namespace).configure(SETTINGS).start()
    pilots = watch(pool, namespace)
    jobs = pool.history()
    waits = sorted(job["JobCurrentStartDate"] - job["QDate"] for job in jobs)
    held = sum((pilot.last_alive - pilot.placed) * pilot.cpus for pilot in pilots)
    used = sum(job["RemoteWallClockTime"] * job["RequestCpus"] for job in jobs)

    # The model is told what an operator would tell it: the history, the settings and the start-up time.
    file = sandbox.folder / "history.json"
    file.write_text(pool.schedd.condor("condor_history", "-json"))
    start_up = fmean(pilot.slot_up - pilot.placed for pilot in pilots if pilot.slot_up)
    site = Site(start_up, registration=0)
    scenario = Scenario(read_history(file).jobs, site, {}, NEGOTIATION_PERIOD, NEGOTIATION_PERIOD)
    outcomes = runs.simulate(load(service.settings_file), [scenario] * SEEDS)

    figures = {
        "mean wait, s": (fmean(waits), fmean(each.mean_wait_s for each in outcomes)),
        "95th percentile wait, s": (
            waits[math.ceil(0.95 * len(waits)) - 1],
            fmean(o.p95_wait_s for o in outcomes),
        ),
        "wasted core-seconds": (held - used, 3600 * fmean(each.wasted_core_hours for each in outcomes)),
        "pilots started": (len(pilots), fmean(each.pilots_started for each in outcomes)),
    }
    print(f"{len(jobs)} jobs; a pilot took {start_up:.1f} s to start")
    print_table(
        ("", "Lab", "Model", "Error"),
        (
            (name, round(lab, 1), round(model, 1), f"{model / lab - 1:+.0%}")
            for name, (lab, model) in figures.items()
        ),
    )


def main() -> None:
    sandbox = Sandbox()
    try:
        check(sandbox)
    except LabError as error:
        sys.exit(f"{error}\n{sandbox.report()}")
    finally:
        sandbox.close()


if __name__ == "__main__":
    main()
