"""The service's thread, on a real SQLite file."""

import shutil
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

from lab.host import wait_for
from ledgers import BACKEND, at, batch, cpu_hours, hours_now, pilot, settings
from provisioner.config.costs import Price
from provisioner.ledger import backlog, keeper, sqlite
from provisioner.ledger.answers import LedgerError
from provisioner.ledger.keeper import Keeper, read_spent
from provisioner.ledger.records import Batch
from provisioner.ledger.store import Ledger
from provisioner.usage import Period, Spent

BUDGET = {"cpu_hours": 100, "per": "year"}
NOW = int(hours_now())


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture
def start(monkeypatch, file):
    monkeypatch.setattr(keeper, "RETRY", 0.02)
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 0.05)
    started = []

    def start(budget=BUDGET, **service):
        started.append(Keeper(settings(budget, database=str(file), **service)))
        assert started[-1].must_resume and started[-1].resume(60) and not started[-1].must_resume
        return started[-1]

    yield start
    for each in started:
        each.close()


def written(kept, each):
    kept.write(each)
    wait_for(lambda: kept.state.written == each.at and not kept.state.backlog, "the batch to be written")


def read(kept, query=cpu_hours):
    def attempt():
        try:
            return [kept.read(query)]
        except LedgerError:  # the wait for a lock is very short here
            return None

    return wait_for(attempt, "an answer")[0]


@contextmanager
def locked(file):
    with closing(sqlite3.connect(file, timeout=60, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


def test_it_writes_tells_what_is_spent_and_the_next_process_goes_on(start, file):
    kept = start()
    kept.write(batch(NOW, pilot("p", NOW - 2)))
    kept.close(60)
    period = Period.around(time.time(), "year")
    hours = min(2, (at(NOW) - period.start) / 3600)
    assert kept.spent["cloud"][:2] == (period, at(NOW))
    assert kept.spent["cloud"].amounts == pytest.approx((4 * hours, 0, 0.88 * hours))
    assert read_spent(settings(BUDGET, database=str(file)), time.time()) == kept.spent
    assert start().resume(60).pilots == [pilot("p", NOW - 2)]


def test_a_command_finds_nothing_spent_where_there_is_no_ledger_and_makes_none(file):
    period = Period.around(at(0), "year")
    assert read_spent(settings(BUDGET, database=str(file)), at(0)) == {"cloud": Spent(period, period.start)}
    assert not file.exists()


def test_while_it_is_locked_nothing_is_spendable_and_afterwards_nothing_is_lost(start, file, caplog):
    kept = start()
    written(kept, batch(0))
    with locked(file):
        kept.write(batch(1, pilot("p", 0)))
        wait_for(lambda: kept.state.error, "an error")
        kept.write(batch(2, pilot("q", 0, 1)))
        kept.write(batch(3, pilot("p", 0, 3), price=Price(cpu_hour=1)))
        assert (kept.spent, kept.state.backlog) == ({}, 3)
        assert (kept.state.error.cause, bool(kept.state.error.remedy)) == (
            f"the ledger {file} is locked by another program",
            True,
        )
        with pytest.raises(LedgerError, match="locked"):
            kept.read(cpu_hours)
    wait_for(lambda: kept.spent and kept.state.written == at(3), "it to recover")
    assert read(kept, lambda ledger: cpu_hours(ledger, field="cost")) == {"idle": 6.64}
    assert (caplog.text.count("is locked"), kept.must_resume) == (1, False)


def test_a_step_that_hangs_is_an_error_until_it_ends(start, file, monkeypatch):
    kept = start()
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 60)
    monkeypatch.setattr(keeper, "STALLED", 0.05)
    with locked(file):
        kept.write(batch(1))
        assert "does not answer" in str(wait_for(lambda: kept.state.error, "an error"))
        assert (kept.spent, kept.resume()) == ({}, None)
        kept.close(0.01)
    wait_for(lambda: kept.state.written == at(1), "the step to end")


def test_a_full_backlog_keeps_the_cursor_before_what_it_refused(start, file, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_RECORDS", 3)
    kept = start()
    with locked(file):
        kept.write(batch(1, pilot("a", 0, 1)))
        wait_for(lambda: kept.state.error, "an error")
        kept.write(batch(2, pilot("b", 0, 1)))
        kept.write(batch(3, *[pilot(f"refused{number}", 0, 1) for number in range(3)]))
        kept.write(batch(4, pilot("c", 0, 1)))
        assert (kept.must_resume, kept.resume(), kept.state.backlog) == (True, None, 3)
    assert kept.resume(60).cursors[BACKEND].until == at(2)
    assert {each.name for each in read(kept, lambda ledger: ledger.pilots())} == {"a", "b", "c"}


@pytest.mark.parametrize("budget", [None, BUDGET])
@pytest.mark.parametrize("restored", [False, True])
def test_a_lost_ledger_is_begun_again_but_does_not_refill_a_budget(start, file, budget, restored):
    kept = start(budget)
    written(kept, batch(1, pilot("a", 0, 1)))
    backup = shutil.copy(file, file.with_name("backup"))
    written(kept, batch(2, pilot("b", 0, 1)))
    backup.replace(file) if restored else file.unlink()
    written(kept, batch(3, pilot("c", 0, 1)))
    assert kept.must_resume
    assert [cursor.until for cursor in kept.resume(60).cursors.values()] == [at(1)] * 2 * restored
    assert read(kept) == {"idle": 8 if restored else 4}
    if budget:
        assert (kept.spent, "restart the service" in kept.state.error.remedy) == ({}, True)
        assert "cloud" in wait_for(lambda restarted=start(): restarted.spent, "a restart to accept it")  # noqa: B008
    else:
        wait_for(lambda: not kept.state.error, "no error")


def test_it_starts_on_a_damaged_file_and_goes_on_when_that_is_moved_away(file, start):
    file.write_bytes(b"damaged" * 1000)
    with closing(Keeper(settings(BUDGET, database=str(file)))) as kept:
        kept.write(batch(1, pilot("a", 0, 1)))
        assert "is damaged" in str(wait_for(lambda: kept.state.error, "an error"))
        file.unlink()
        assert (kept.resume(60).written, read(kept)) == (at(1), {"idle": 4})


def test_a_reload_changes_the_budgets_and_the_database(start, file):
    kept = start(None)
    written(kept, batch(1, pilot("a", 0, 1)))
    kept.reconfigure(settings(BUDGET, database=str(file)))
    wait_for(lambda: kept.spent, "the new budget")
    kept.reconfigure(settings({"cpu_hours": 1, "per": "day"}, database="memory"))
    assert (kept.must_resume, kept.resume(60).written, kept.state.is_in_memory) == (True, None, True)
    assert kept.spent["cloud"].period == Period.around(time.time(), "day")


def test_batches_that_come_faster_than_cycles_are_gathered_but_not_left_at_the_stop(start, monkeypatch):
    monkeypatch.setattr(keeper, "BURST", 0)
    monkeypatch.setattr(keeper, "REFRESH", 3600)
    kept, write, sizes = start(poll_interval="1h"), Ledger.write, []

    def counted(ledger, each, after):
        sizes.append(len(each.pilots) if each else 0)
        return write(ledger, each, after)

    monkeypatch.setattr(Ledger, "write", counted)
    for number in range(5):
        kept.write(batch(1, pilot(f"p{number}", 0, 1)))
        assert read(kept) == {}
    kept.close(60)
    assert (sizes, read(kept)) == ([5], {"idle": 20})


def test_a_batch_that_can_never_be_written_does_not_block_the_next(start, caplog):
    kept = start()
    kept.write(Batch(at(1), samples=[None]))
    wait_for(lambda: "report this as a bug" in caplog.text, "an error")
    written(kept, batch(2, pilot("a", 0, 1)))
    assert kept.must_resume
