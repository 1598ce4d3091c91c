"""`provisioner report`, the ledger's settings, and what `check` says of them."""

import csv
import io
import json
import subprocess
import sys

import pytest
import tomlkit

from ledgers import HOSTILE, batch, document, hours_now, pilot, run, settings, write_example
from provisioner.cli import main
from provisioner.config.loading import SettingsError, load
from provisioner.ledger import database
from provisioner.ledger.answers import LedgerError
from provisioner.ledger.checking import check_ledger
from provisioner.ledger.database import Database
from provisioner.ledger.store import Ledger

MARCH = ("--since", "2026-03-10", "--until", "2026-03-11")


@pytest.fixture(autouse=True)
def no_state_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setattr(database, "STATE_DIRECTORIES", tmp_path)


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "provisioner.toml"
    file.write_text(tomlkit.dumps(document(database="ledger.db")))
    return file


@pytest.fixture
def ledger(tmp_path):
    return Ledger(Database(str(tmp_path / "ledger.db")))


@pytest.fixture
def report(file, monkeypatch, capsys):
    def report(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["provisioner", "report", "-c", str(file), *arguments])
        with pytest.raises(SystemExit) as exited:
            main()
        printed = capsys.readouterr()
        assert exited.value.code == code, printed.err
        return printed

    return report


def test_the_table_shows_used_idle_and_unknown_time_and_the_gaps(report, ledger, tmp_path):
    write_example(ledger)
    assert report(*MARCH).out.splitlines() == [
        f"Usage from 2026-03-10 to 2026-03-11 (UTC), in the ledger {tmp_path}/ledger.db",
        "",
        "USER       TIME     CPU HOURS  GIB HOURS  GPU HOURS   COST",
        "alice@lab  used         19.00      11.00       0.00   3.91",
        "bob@lab    used          4.00       4.00       4.00   0.00",
        "-          idle         63.00     157.00      12.00   7.97",
        "-          unknown       2.00       4.00       0.00   0.44",
        "           total        88.00     176.00      16.00  12.32",
        "",
        "Usage may be missing in these gaps:",
        "  2026-03-10 09:00 to 2026-03-10 09:30, schedd ap: its history was rotated",
        "  2026-03-11 06:00 to 2026-03-12 00:00, service: nothing has been recorded since then",
    ]
    by_project = report(*MARCH, "--by", "project").out
    assert "(none)" in by_project and r"\x1b[2J" in by_project and "\x1b" not in by_project
    earlier = report("--since", "2026-01", "--until", "2026-02").out
    assert "No pilot is recorded" in earlier and "2026-01-01 00:00 to 2026-03-01 00:00" in earlier


def test_json_has_one_row_for_each_key_and_the_rows_add_up(report, ledger):
    write_example(ledger)

    def rows(*keys, by):
        found = json.loads(report(*MARCH, "--json", *(word for name in by for word in ("--by", name))).out)
        assert (found["since"], found["until"], len(found["gaps"])) == (
            "2026-03-10T00:00:00Z",
            "2026-03-12T00:00:00Z",
            2,
        )
        for name, total in found["total"].items():
            assert sum(row[name] for row in found["rows"]) == pytest.approx(total)
        return [tuple(row[key] for key in keys) for row in found["rows"]]

    assert rows("user", "idle", "used_cpu_hours", "used_gpu_hours", "idle_cpu_hours", "cost", by=[]) == [
        ("alice@lab", False, 19, 0, 0, 3.91),
        ("bob@lab", False, 4, 4, 0, 0),
        ("(idle)", True, 0, 0, 63, 8.41),
    ]
    keys = ("day", "backend", "used_cpu_hours", "idle_cpu_hours", "unknown_cpu_hours", "gap_hours")
    assert rows(*keys, by=["Day", "backend,day"]) == [
        ("2026-03-10", "campus", 2, 14, 0, 0.5),
        ("2026-03-10", "cloud", 16, 22, 2, 0.5),
        ("2026-03-11", "campus", 2, 14, 0, 18),
        ("2026-03-11", "cloud", 3, 13, 0, 18),
    ]


def test_no_cell_of_the_csv_is_a_formula(report, ledger):
    safe = {
        HOSTILE: r"'=cmd|' /C calc'!A0;'-1 \x1b[2J<b>é",
        "+1": "'+1",
        " @SUM(1)": "' @SUM(1)",
        "\t=1": r"\t=1",
        "a\r\n=1": r"a\r\n=1",
        'a;"=1",b': 'a;\'"=1",b',
        "\uff1d1": "'\uff1d1",
        "a-b@c": "a-b@c",
    }
    runs = [run(f"1.{number}", 0, 1e-5, project=text) for number, text in enumerate(safe)]
    ledger.write(batch(1, pilot("p", 0, 1), *runs))
    printed = report(*MARCH, "--csv", "--by", "project")
    rows = list(csv.DictReader(io.StringIO(printed.out)))
    assert {row["project"] for row in rows} == {*safe.values(), "(idle)"}
    assert (rows[0]["used_cpu_hours"], rows[0]["idle_cpu_hours"], rows[0]["gap_hours"]) == (
        "0.00001",
        "0",
        "48",
    )
    assert "the ledger had not begun" in printed.err


def test_the_default_is_the_last_30_days(report, ledger):
    now = hours_now()
    for days in (32, 29, 0):
        ledger.write(batch(now - 24 * days, pilot(f"p{days}", now - 24 * days - 1, now - 24 * days)))
    for arguments, hours in [((), 8), (("--since", "2h"), 4), (("--since", "40d"), 12)]:
        assert json.loads(report("--json", *arguments).out)["total"]["idle_cpu_hours"] == pytest.approx(hours)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--since 30", "write one such as 2026-11-01, 2026-11 or 30d"),
        ("--since 01/02/2026", "is not a date"),
        ("--until 2026-02-30", "is not a date"),
        ("--since 2026-03-02 --until 2026-03-01", "is not before the end of 2026-03-01"),
        ("--by month", "choose from user, project, group, backend, flavor, day"),
        ("--json --csv", "choose one"),
    ],
)
def test_wrong_options_are_refused(report, arguments, message):
    assert message in report(*arguments.split(), code=2).err


def test_it_finds_the_units_ledger_says_if_there_is_none_and_makes_none(report, file, tmp_path, monkeypatch):
    assert "there is no ledger in" in report(code=1).err
    assert list(tmp_path.iterdir()) == [file]
    file.write_text(tomlkit.dumps(document()))
    assert "only in the service's memory" in report(code=1).err
    (tmp_path / "pilot-provisioner").mkdir()
    assert Database.of_service(load(file).service).is_in_memory
    with monkeypatch.context() as systemd:
        systemd.setenv("STATE_DIRECTORY", f"{tmp_path}/pilot-provisioner:/other")
        write_example(Ledger(Database.of_service(load(file).service)))
    assert "alice@lab" in report(*MARCH).out


def test_other_commands_do_not_import_sqlalchemy(file):
    command = [sys.executable, "-X", "importtime", "-m", "provisioner", "check", "--offline", "-c", file]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "provisioner.ledger.keeper" in imported
    assert not [name for name in ("sqlalchemy", "alembic", "psycopg") if name in imported]


@pytest.mark.parametrize(
    ("service", "message"),
    [
        ({"database": "postgresql://me:hunter2@db/x"}, "must not hold a password"),
        ({"database": "postgresql://me:hunter2/?#@db/x"}, "must not hold a password"),
        ({"database": "postgres://db/x?user=me&pass%77ord=hunter2"}, "must not hold a password"),
        ({"database": "host=db password = hunter2"}, "must not hold a password"),
        ({"database": "mysql://me@db/hunter2"}, "must be a path such as"),
        ({"database": "sqlite:///hunter2"}, "must be a path such as"),
        ({"database": ""}, "is empty"),
        ({"database_password_file": "hunter2"}, "needs database ="),
    ],
)
def test_wrong_settings_are_refused_and_not_repeated(service, message):
    with pytest.raises(SettingsError, match=message) as raised:
        settings(**service)
    assert "hunter2" not in str(raised.value)


def test_a_password_file_may_come_from_any_editor(tmp_path):
    place = Database("postgresql://db/x", tmp_path / "password")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        place.password_file.write_bytes("a pässword \r\n\r\n".encode(encoding))
        assert place.password() == "a pässword"
    for data, message in [(b"\n", "one line"), (b"me\nhunter2", "one line"), (b"hunter2\xe4", "not UTF-8")]:
        place.password_file.write_bytes(data)
        with pytest.raises(LedgerError, match=message) as raised:
            place.password()
        assert "hunter2" not in str(raised.value)


def test_check_tries_the_ledger_and_warns_of_one_that_will_not_last(tmp_path, monkeypatch):
    def problems(budget=None, **service):
        return [
            (each.problem, each.warning) for each in check_ledger(settings(budget, **service)) if each.problem
        ]

    path = tmp_path / "ledger.db"
    assert problems(database=str(path)) == problems(database="memory") == list(tmp_path.iterdir()) == []
    assert problems() == [("it is only in memory, so a restart loses it", True)]
    assert "forgets what the budgets have spent" in problems({"cpu_hours": 1}, database="memory")[0][0]
    assert problems(database=f"{tmp_path}/no/file") == [
        (f"{tmp_path}/no does not exist, or cannot be written", False)
    ]
    [(problem, is_warning)] = problems(database=str(path), leader_election="cloud")
    assert is_warning and "each replica has a ledger of its own" in problem
    monkeypatch.setenv("PROVISIONER_REPLICAS", "1")
    assert problems(database=str(path), leader_election="cloud") == []
    path.write_text("not a database" * 100)
    assert problems(database=str(path)) == [
        (f"the ledger {path} is damaged, or is not an SQLite file", False)
    ]
