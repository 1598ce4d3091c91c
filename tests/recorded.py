"""A service whose ledger has a few days in it, for the tests of the page and of its routes."""

import time

from cycles import HOSTILE, Script
from provisioner.config.costs import Price
from provisioner.ledger.database import Database
from provisioner.ledger.records import Batch, Cursor, Gap, PilotRecord, Sample, Source
from provisioner.ledger.store import Ledger
from provisioner.model import FlavorId
from provisioner.usage import HOUR, JobRun

DAY = 24 * HOUR
FIRST = (time.time() // DAY - 3) * DAY  # the start of the first day that has usage
HEADER, OLGA = "X-User", "olga@x.org"
ALICE, BOB = "alice@x.org", "bøb.博@x.org"
NASTY = HOSTILE + "W" * 120
LOG = f"the job of {BOB} started\n\tcafé ☕\n{NASTY}\nout of memory\n"


def date(days):
    """So many days after the first."""
    return time.strftime("%Y-%m-%d", time.gmtime(FIRST + days * DAY))


def pilot(name, start, hours, backend="k", gpus=0, **fields):
    """It has 4 CPUs. `start` is in hours after the first day's start."""
    placed = FIRST + start * HOUR
    times = {"placed": placed, "started": placed, "ended": placed + hours * HOUR}
    return PilotRecord(name, backend, "default", 4, 4096, 4096, gpus, placed - 60, **times, **fields)


def run(job, pilot, user, start, hours, cpus=1, **fields):
    begin = FIRST + start * HOUR
    return JobRun("ap1", job, begin, begin + hours * HOUR, pilot, user, cpus=cpus, memory_mib=1024, **fields)


def recorded(folder, *, pilots=(), runs=(), service=None, **backend):
    """On k, 44 CPU hours are held: alice used 16, bob 4, 22 were idle, and 2 are in a gap.

    On cloud, 4 are held, and bob used 1. An hour costs 0.1. The service was down from 40 to 20 minutes ago.
    """
    now, path = time.time(), str(folder / "ledger.db")
    ledger, schedd = Ledger(Database(path)), Source("schedd", "ap1")
    prices = {FlavorId(name, "default"): Price(cpu_hour=0.1) for name in ("k", "cloud")}
    ledger.write(Batch(FIRST - 2 * DAY, prices=prices))
    failure = {"cause": "failed", "detail": f"{BOB} {NASTY}", "log": LOG, "for_user": BOB, "image": BOB}
    pilots = [
        pilot("shared", 0, 10, cause="idle", node="n1", log=LOG),
        pilot("broken", 24, 1, "cloud", gpus=1, **failure),
        pilot("unused", 36, 1, cause="drained"),
        *pilots,
    ]
    runs = [
        run("1.0", "shared", ALICE, 1, 8, cpus=2, project="climate", accounting_group="physics"),
        run("2.0", "shared", BOB, 0.5, 4, project=NASTY, accounting_group="physics"),
        run("3.0", "broken", BOB, 24, 1, gpus=1, project=NASTY),
        *runs,
    ]
    gap = Gap(schedd, FIRST + 36.5 * HOUR, FIRST + 48 * HOUR, f"a job of {BOB} cannot be read")
    ages = [*range(DAY, HOUR, -300), *range(HOUR, 2400, -15), *range(1200, -1, -15)]
    samples = [Sample(now - age, idle_jobs=2, busy=1) for age in ages]
    cursors = dict.fromkeys([schedd, Source("backend", "k"), Source("backend", "cloud")], Cursor(now))
    ledger.write(Batch(now, pilots, runs, cursors, prices, [gap], samples))
    script = Script(step=1, service={"database": path, **(service or {})}, **backend)
    script.now = now  # its cycles follow the last sample, however long the writing took
    return script
