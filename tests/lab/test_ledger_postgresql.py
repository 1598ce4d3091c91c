"""The ledger on a real PostgreSQL server, and that server's faults."""

import json
import subprocess
import sys
from contextlib import closing

import pytest
import tomlkit

from lab.host import wait_for
from ledgers import at, batch, cpu_hours, document, pilot, settings, write_example
from postgres import PASSWORD, postgres, postgres_server  # noqa: F401
from provisioner.deadline import Deadline
from provisioner.ledger import keeper, postgresql, transactions
from provisioner.ledger.answers import LedgerError, NoLedger
from provisioner.ledger.checking import check_ledger
from provisioner.ledger.keeper import Keeper
from provisioner.ledger.store import Ledger
from small_disk import small_disk
from unit.ledger.test_store import Behaviour


@pytest.fixture
def place(postgres):  # noqa: F811
    return postgres


class TestPostgreSQL(Behaviour):
    @pytest.fixture
    def database(self, place):
        return place.database


def findings(**service):
    return [f"{each.problem}; {each.remedy}" for each in check_ledger(settings(**service)) if each.problem]


def test_check_names_what_is_wrong_and_makes_no_table(place, tmp_path):
    assert findings(**place.settings()) == []
    with pytest.raises(NoLedger):
        Ledger(place.database).users()
    (tmp_path / "wrong").write_text("hunter2")
    [wrong] = findings(**place.settings() | {"database_password_file": str(tmp_path / "wrong")})
    assert "password authentication failed" in wrong and "`database_password_file`" in wrong
    assert "hunter2" not in wrong
    [missing] = findings(**place.settings() | {"database": place.database.where + "x"})
    assert "does not exist" in missing
    [not_ours] = findings(**place.server.new_database("").settings())
    assert "permission denied" in not_ours and "the owner of the database" in not_ours
    with place.connect() as admin:
        admin.execute("CREATE TABLE users (name text)")
        with pytest.raises(LedgerError, match="another program's table 'users'"):
            Ledger(place.database).write(batch(1))
        assert admin.execute("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").fetchone() == (1,)


def test_report_reads_it(place, tmp_path):
    write_example(Ledger(place.database))
    (tmp_path / "p.toml").write_text(tomlkit.dumps(document(**place.settings())))
    command = [
        sys.executable,
        "-m",
        "provisioner",
        "report",
        "-c",
        tmp_path / "p.toml",
        "--since=2026-03",
        "--json",
    ]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["rows"]
    assert [(row["user"], row["cost"]) for row in rows] == [
        ("alice@lab", 3.91),
        ("bob@lab", 0),
        ("(idle)", 8.41),
    ]


def test_a_server_that_stops_or_falls_silent_is_reported_and_nothing_is_lost(place, monkeypatch, caplog):
    monkeypatch.setattr(keeper, "RETRY", 0.05)
    monkeypatch.setattr(postgresql, "CONNECT_WAIT", 2)
    caplog.set_level("DEBUG")
    with closing(Keeper(settings({"cpu_hours": 9}, **place.settings()))) as kept:

        def fails(hour, words):
            kept.write(batch(hour, pilot(f"p{hour}", 0, 1)))
            assert words in str(wait_for(lambda: kept.state.error, "an error"))
            assert kept.spent == {}

        def recovers(hour):
            wait_for(lambda: kept.state.written == at(hour) and kept.spent, "it to recover")
            assert kept.read(cpu_hours, 60) == {"idle": 4 * hour}

        assert kept.resume(60)
        place.server.stop()
        try:
            fails(1, "Connection refused")
        finally:
            place.server.start()
        recovers(1)
        with place.server.frozen():
            fails(2, "did not answer in time")
        recovers(2)
    assert PASSWORD not in caplog.text and "s3cret" not in caplog.text


def test_silence_in_the_middle_of_a_transaction_ends_at_the_deadline(place):
    ledger = Ledger(place.database)
    ledger.write(batch(1, pilot()))
    silent = pytest.raises(LedgerError, match="did not answer in time")
    with silent, Deadline(2), ledger._begin(write=True) as connection, place.server.frozen():
        connection.exec_driver_sql("DELETE FROM pilots")
    ledger.write(batch(2))
    assert cpu_hours(ledger) == {"idle": 8}


def test_a_frozen_replica_does_not_keep_the_others_from_writing(place, monkeypatch):
    ledger = Ledger(place.database)
    ledger.prepare()
    script = (
        "import os, signal, sys, pathlib\n"
        "from provisioner.ledger.store import *; from provisioner.deadline import Deadline\n"
        "ledger = Ledger(Database(sys.argv[1], pathlib.Path(sys.argv[2])))\n"
        "with Deadline(3), ledger._begin(write=True): print(flush=True); os.kill(os.getpid(), signal.SIGSTOP)"
    )
    with subprocess.Popen([sys.executable, "-c", script, *place.database], stdout=subprocess.PIPE) as frozen:
        try:
            assert frozen.stdout.readline() == b"\n"
            monkeypatch.setattr(transactions, "LONGEST", 30)
            assert ledger.write(batch(1))
        finally:
            frozen.kill()


def test_a_full_disk_is_reported_and_the_write_succeeds_later(place):
    server = place.server
    with small_disk(server.folder / "small", "16m", server.account.pw_uid) as disk, server.connect() as admin:
        admin.execute(f"CREATE TABLESPACE small LOCATION '{disk.path}'")
        small = server.new_database("OWNER keeper TABLESPACE small")
        try:
            ledger = Ledger(small.database)
            ledger.write(batch(1))
            many = batch(2, *[pilot(f"p{number}", 0, 1) for number in range(200)])
            with disk.full(), pytest.raises(LedgerError, match=r"No space left.*free some space"):
                ledger.write(many)
            ledger.write(many)
            assert cpu_hours(ledger) == {"idle": 800}
        finally:
            admin.execute(f"DROP DATABASE {small.name} (FORCE)")
            admin.execute("DROP TABLESPACE small")
