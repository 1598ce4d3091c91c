"""Files that are not what they should be. tests/lab/test_ledger_files.py has the faults that need root."""

import gzip
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ledgers import ALWAYS, HOSTILE, SCHEDD, at, batch, cpu_hours, pilot, run
from paths import ROOT
from provisioner.deadline import Deadline
from provisioner.ledger.answers import LedgerError
from provisioner.ledger.database import Database
from provisioner.ledger.records import Sample
from provisioner.ledger.store import Ledger
from provisioner.usage import Period


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture
def ledger(file):
    return Ledger(Database(str(file)))


def execute(file, script):
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript(script)


def test_the_stored_ledger_of_the_first_format_opens(file, ledger):
    """Never make this file again: it stands for the ledgers that sites have."""
    file.write_bytes(gzip.decompress((ROOT / "tests/samples/ledger-0001.db.gz").read_bytes()))
    unfinished = ledger.unfinished()
    assert (unfinished.pilots, unfinished.runs) == ([pilot("open", 26)], [run("3.0", 27, None, pilot="open")])
    assert unfinished.cursors[SCHEDD] == (at(30), "read to 30")
    assert cpu_hours(ledger) == {"alice@lab": 19, "bob@lab": 4, "idle": 63, "unknown": 2}
    assert cpu_hours(ledger, "project", field="gpu_hours", backend="campus") == {HOSTILE: 4, "idle": 12}
    assert ledger.spent({"cloud": "month"}, at(30))["cloud"].amounts == pytest.approx((56, 0, 14 * 0.88))
    assert ledger.pilot("ended").pilot.log == "the last line\n"
    assert "its history was rotated" in [gap.why for gap in ledger.usage(ALWAYS).gaps]
    assert ledger.series(Period(at(29), at(30))).samples == (Sample(at(30), idle_jobs=7, busy=1),)
    ledger.write(batch(32, pilot("open", 26, 31), pilot("ended", 0, 9)))
    assert cpu_hours(ledger) == {"alice@lab": 20, "bob@lab": 4, "idle": 64}


def newer(file):
    Ledger(Database(str(file))).write(batch(1))
    execute(file, "UPDATE ledger_version SET version_num = '0002x'; PRAGMA journal_mode = WAL")


def truncated(file):
    Ledger(Database(str(file))).write(batch(1))
    file.write_bytes(file.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "is from a newer version.*; run that version"),
        (lambda file: execute(file, "CREATE TABLE alembic_version (version_num)"), "is not a ledger.*; set"),
        (lambda file: execute(file, "CREATE TABLE pilots (name)"), "another program's table 'pilots'"),
        (lambda file: file.write_text("[service]\n" * 100), "not an SQLite file; restore a backup"),
        (truncated, "is damaged"),
    ],
)
def test_a_file_that_is_not_our_ledger_is_refused_untouched(file, ledger, make, message):
    make(file)
    before = file.read_bytes()
    for call in (lambda: ledger.write(batch(2, pilot())), ledger.unfinished, ledger.users):
        with pytest.raises(LedgerError, match=message):
            call()
    assert (file.read_bytes(), list(file.parent.iterdir())) == (before, [file])


def test_a_reader_makes_no_file_and_a_writer_makes_no_directory(tmp_path, file, ledger):
    with pytest.raises(LedgerError, match="there is no ledger"):
        ledger.users()
    with pytest.raises(LedgerError, match=r"cannot be made: No such file.*its directory exists"):
        Ledger(Database(str(tmp_path / "missing/ledger.db"))).write(batch(1))
    with pytest.raises(LedgerError, match="cannot be opened"):
        Ledger(Database(str(tmp_path))).write(batch(1))
    assert list(tmp_path.iterdir()) == []
    ledger.write(batch(1))
    assert (ledger.users(), list(tmp_path.iterdir()), file.stat().st_mode & 0o007) == ([], [file], 0)


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_endless_query_ends_at_its_deadline(ledger, in_memory):
    ledger = Ledger(Database()) if in_memory else ledger
    ledger.write(batch(1, pilot()))
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x FROM n) SELECT count(*) FROM n"
    with (
        pytest.raises(LedgerError, match="did not answer in time"),
        Deadline(0.05),
        ledger._begin() as connection,
    ):
        connection.exec_driver_sql(endless)
    assert cpu_hours(ledger) == {"idle": 4}


def test_a_reader_undoes_the_write_of_a_killed_process(file, ledger):
    ledger.write(batch(1, pilot("p", 0, 1)))
    before = file.read_bytes()
    script = (
        "import os, sqlite3, sys; ledger = sqlite3.connect(sys.argv[1]);"
        "ledger.execute('PRAGMA cache_size = 1');"
        "ledger.execute('UPDATE totals SET cpu_hours = 99');"
        "ledger.execute('UPDATE pilots SET log = hex(zeroblob(500000))'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, file], check=False).returncode == -signal.SIGKILL
    assert file.read_bytes() != before
    assert (cpu_hours(ledger), list(file.parent.iterdir())) == ({"idle": 4}, [file])
