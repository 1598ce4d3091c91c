"""An SQLite ledger on a full disk, and one that several accounts use."""

import os
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from lab.host import wait_for
from ledgers import at, batch, cpu_hours, pilot, settings
from provisioner.ledger import keeper
from provisioner.ledger.answers import LedgerError
from provisioner.ledger.database import Database
from provisioner.ledger.keeper import Keeper
from provisioner.ledger.store import Ledger
from small_disk import small_disk

SERVICE, STRANGER = 61001, 61002


def test_a_full_disk_is_reported_can_be_read_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "RETRY", 0.05)
    with small_disk(tmp_path / "disk", "1m") as disk:
        with disk.full():
            kept = Keeper(settings({"cpu_hours": 9}, database=str(disk.path / "ledger.db")))
            kept.write(batch(1, pilot("a", 0, 1)))
            assert "its disk is full; free some space" in str(wait_for(lambda: kept.state.error, "an error"))
        with closing(kept):
            wait_for(lambda: kept.state.written and kept.spent, "the ledger to be made")
            with disk.full():
                kept.write(batch(2, pilot("b", 0, 1)))
                assert "its disk is full" in str(wait_for(lambda: kept.state.error, "an error"))
                assert (kept.spent, kept.read(cpu_hours, 60)) == ({}, {"idle": 4})
            wait_for(lambda: kept.state.written == at(2) and kept.spent, "it to recover")
            assert kept.read(cpu_hours, 60) == {"idle": 8}


@contextmanager
def account(uid):
    os.setegid(uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def test_root_can_read_the_services_ledger_and_others_only_if_they_are_let():
    Ledger(Database()).write(batch(1, pilot()))  # the other accounts may be unable to import our modules
    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name), Path(name, "ledger.db")
        os.chown(folder, SERVICE, SERVICE)
        ledger = Ledger(Database(str(file)))
        ledger.prepare()
        os.chown(file, SERVICE, SERVICE)
        with account(SERVICE):
            ledger.write(batch(1, pilot()))
        assert (cpu_hours(ledger), list(folder.iterdir())) == ({"idle": 4}, [file])
        with account(SERVICE):
            ledger.write(batch(2))
        with account(STRANGER), pytest.raises(LedgerError, match=r"you may not read.*as root"):
            ledger.users()
        folder.chmod(0o755)
        file.chmod(0o644)
        with account(STRANGER):
            assert cpu_hours(ledger) == {"idle": 8}
            with pytest.raises(LedgerError, match=r"cannot be written.*owns the file"):
                ledger.write(batch(3))
