"""Records for the tests of the ledger."""

import time
from datetime import UTC, datetime
from pathlib import Path

from provisioner.config.costs import Price
from provisioner.config.loading import validate
from provisioner.ledger.records import Batch, Cursor, Gap, PilotRecord, Sample, Source
from provisioner.model import FlavorId
from provisioner.usage import HOUR, JobRun, Period

DAY = 24 * HOUR
T = datetime(2026, 3, 10, tzinfo=UTC).timestamp()  # a Tuesday
ALWAYS = Period(0, 4e9)
BACKEND, SCHEDD = Source("backend", "cloud"), Source("schedd", "ap")
FLAVOR = FlavorId("cloud", "cpu")
PRICE = Price(cpu_hour=0.1, gib_hour=0.01, gpu_hour=1, pilot_hour=0.4)
HOSTILE = "=cmd|' /C calc'!A0;-1 \x1b[2J<b>é"


def at(hours):
    return None if hours is None else T + hours * HOUR


def pilot(name="p", placed=0, ended=None, **fields):
    """Times are hours after T. It has 4 CPUs and 8 GiB, and costs 0.88 an hour at PRICE."""
    record = PilotRecord(name, *FLAVOR, 4, 8192, 1000, 0, at(placed or 0) - 60, at(placed), ended=at(ended))
    return record._replace(**fields)


def run(job="1.0", start=0, end=None, user="alice@lab", pilot="p", **fields):
    """It has 1 CPU and 1 GiB, and costs 0.21 an hour at PRICE."""
    return JobRun("ap", job, at(start), at(end), pilot, user, cpus=1, memory_mib=1024)._replace(**fields)


def batch(hours, *records, price=PRICE):
    """The backend and the schedd have been read at that time."""
    pilots, runs, gaps, samples = (
        [each for each in records if isinstance(each, kind)] for kind in (PilotRecord, JobRun, Gap, Sample)
    )
    cursors = dict.fromkeys((BACKEND, SCHEDD), Cursor(at(hours), f"read to {hours}"))
    return Batch(at(hours), pilots, runs, cursors, {FLAVOR: price} if price else {}, gaps, samples)


def cpu_hours(ledger, by="user", period=ALWAYS, field="cpu_hours", **only):
    """By the row's name, or by "idle" and "unknown"."""
    rows = ledger.usage(period, [by], **only).rows
    names = ["unknown" if row.unknown else "idle" if row.idle else row.key[by] for row in rows]
    sums = dict.fromkeys(names, 0)
    for name, row in zip(names, rows, strict=True):
        sums[name] += getattr(row.hours, field)
    return {name: round(amount, 6) for name, amount in sums.items()}


def document(budget=None, **service):
    backend = {"type": "kubernetes", **({"budget": budget} if budget else {})}
    return {
        "service": service,
        "pool": {"collectors": ["cm"]},
        "pilot": {"image": "x"},
        "backends": {"cloud": backend},
    }


def settings(budget=None, **service):
    return validate(document(budget, **service), Path("x"))


def hours_now():
    return (time.time() - T) / HOUR


def write_example(ledger):
    """What tests/samples/ledger-0001.db.gz holds. It has a row in every table."""
    gpu = {"backend": "campus", "flavor": "gpu", "gpus": 2}
    ledger.write(batch(0))
    ledger.write(
        batch(
            30,
            pilot("ended", 0, 10, cause="idle", node="n1", log="the last line\n"),
            run("1.0", 1, 9, "alice@lab", "ended", project="climate", accounting_group="physics", cpus=2),
            pilot("gpu", 20, 28, cause="preempted", **gpu),
            run("2.0", 22, 26, "bob@lab", "gpu", project=HOSTILE, gpus=1),
            pilot("open", 26),
            run("3.0", 27, None, "alice@lab", "open"),
            Gap(SCHEDD, at(9), at(9.5), "its history was rotated"),
            Sample(at(30), idle_jobs=7, busy=1),
        )
    )
