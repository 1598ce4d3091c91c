import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from functools import reduce
from pathlib import Path
from unittest.mock import patch

import tomlkit
from sqlalchemy import func, select

from benchmarks.ledger import cycle, year
from benchmarks.scale.results import Results
from lab import host
from provisioner.config.loading import load
from provisioner.ledger import tables
from provisioner.ledger.answers import Hours
from provisioner.ledger.backlog import _joined
from provisioner.ledger.counting import DAY
from provisioner.ledger.database import Database
from provisioner.ledger.keeper import CYCLES_PER_WRITE, Keeper
from provisioner.ledger.store import Ledger
from provisioner.ledger.transactions import Transactions
from provisioner.usage import HOUR, Period

RUNS = 5


def median_seconds(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(RUNS):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def write_settings(file: Path, service: dict[str, str]) -> None:
    backend = {"type": "kubernetes", "budget": {"cpu_hours": 1e9}}
    backends = dict.fromkeys(year.BACKENDS, backend)
    file.write_text(
        tomlkit.dumps(
            {
                "service": service,
                "pool": {"collectors": ["cm"]},
                "pilot": {"image": "x"},
                "backends": backends,
            }
        )
    )


def an_hour_of_cycles(file: Path, start: float) -> float:
    """The mean CPU time that the service's thread spends on a cycle, with its hourly roll-up."""
    first, *others = year.cycles(start, HOUR)
    gathered = [
        reduce(_joined, others[n : n + CYCLES_PER_WRITE]) for n in range(0, len(others), CYCLES_PER_WRITE)
    ]
    with closing(Keeper(load(file))) as keeper:
        keeper.resume(60)
        began = 0.0
        for batch in (first, *gathered):
            before = keeper.spent
            keeper.write(batch)
            while keeper.spent == before or keeper.state.written != batch.at:
                if error := keeper.state.error:
                    raise error
                time.sleep(0.02)
            began = began or time.process_time() - time.thread_time()
        return (time.process_time() - time.thread_time() - began) / len(others)


def size(database: Database, results: Results) -> None:
    with Transactions(database).begin() as connection:
        counted = (tables.pilots, tables.runs, tables.totals, tables.samples)
        figures = {
            table.name: connection.scalar(select(func.count()).select_from(table)) or 0 for table in counted
        }
        if database.is_postgresql:
            total = connection.scalar(select(func.pg_database_size(func.current_database())))
        else:
            total = Path(database.where).stat().st_size
    results.show("rows, and size in MB", {**figures, "size": (total or 0) / 1e6})


def reports(database: Database, file: Path, results: Results, a_day: Hours) -> None:
    ledger, now = Ledger(database), time.time()
    month = Period.around(Period.around(now, "month").start - 2 * DAY, "month")
    name = datetime.fromtimestamp(month.start, UTC).strftime("%Y-%m")
    command = (sys.executable, "-m", "provisioner", "report", "-c", file, "--since", name, "--until", name)
    document = json.loads(host.run(*command, "--json"))
    right = a_day.cost * (month.end - month.start) / DAY
    if len(document["rows"]) != year.USERS + 1 or not math.isclose(
        document["total"]["cost"], right, rel_tol=0.01
    ):
        raise SystemExit(f"the report has {len(document['rows'])} rows and {document['total']}, not {right}")
    recent, user = Period(now - 30 * DAY, now), "user7@example.org"
    queries: dict[str, Callable[[], object]] = {
        "a month by user": lambda: ledger.usage(month),
        "by user, project and backend": lambda: ledger.usage(month, ["user", "project", "backend"]),
        "a year by user": lambda: ledger.usage(Period(now - 365 * DAY, now)),
        "one user's month": lambda: ledger.usage(recent, ["day"], user=user),
        "their runs": lambda: ledger.runs(user),
        "their pilots": lambda: ledger.pilots(user=user),
        "failed pilots": lambda: ledger.pilots(causes=["failed"]),
        "all users' names": ledger.users,
        "a month's chart": lambda: ledger.series(recent),
    }
    results.show("seconds for a query", {title: median_seconds(query) for title, query in queries.items()})
    results.show(
        "seconds to start", {"--version": median_seconds(lambda: host.run(*command[:3], "--version"))}
    )
    results.target(
        "seconds for `report` of a month, with its start", median_seconds(lambda: host.run(*command)), most=1
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m lab run python -m benchmarks.ledger")
    parser.add_argument(
        "--database", default="ledger.db", help="an empty PostgreSQL database, in place of SQLite"
    )
    parser.add_argument("--password-file")
    parser.add_argument("--no-cycle", action="store_true", help="do not measure a cycle, which needs the lab")
    options, results = parser.parse_args(), Results()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, patch.dict(os.environ):
        file = Path(folder, "provisioner.toml")
        service = {"database": options.database, "database_password_file": options.password_file}
        service["poll_interval"] = "1ms"  # an hour's writes follow each other at once
        os.environ["PYTHONPYCACHEPREFIX"] = folder  # an installed command has its byte code
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        write_settings(file, {key: value for key, value in service.items() if value})
        database, start = Database.of_service(load(file).service), time.time() - HOUR
        a_day = year.fill(database, Period.around(start - 2 * year.LIFETIME, "day").start, start)
        cpu = an_hour_of_cycles(file, start)
        results.show("the ledger's CPU for each cycle", {"ms": 1000 * cpu})
        size(database, results)
        reports(database, file, results, a_day)
    if not options.no_cycle:
        figures = cycle.measure()
        results.show("CPU in the lab, in ms", {title: 1000 * value for title, value in figures.items()})
        results.target(
            "the ledger's part beside a cycle", (cpu + figures["feeding"]) / figures["cycle"], most=0.1
        )
    return bool(results.missed)


if __name__ == "__main__":
    sys.exit(main())
