"""The routes that read the ledger: their sums, what each viewer gets, and what they refuse."""

import json
from itertools import pairwise
from urllib.parse import urlencode

import pytest

from cycles import Script, served
from provisioner.reporting import past
from provisioner.reporting.viewer import OPERATOR, Viewer
from recorded import ALICE, BOB, LOG, NASTY, date, pilot, recorded, run

AS_ALICE, AS_BOB = Viewer(name="alice", user=ALICE), Viewer(name="bob", user=BOB)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(recorded(tmp_path_factory.mktemp("ledger"))) as server:
        yield server


def get(server, path, viewer=OPERATOR, status=200, **query):
    reply = server.routes.answer(f"{path}?{urlencode(query)}", viewer)
    assert reply.status == status, reply.body
    return json.loads(reply.body)


def cpu_hours(usage):
    rows = {row["name"]: row["used"] for row in usage["rows"] if "used" in row}
    parts = rows | {name: usage[name] for name in ("others", "idle", "unknown")}
    return {name: round(hours["cpu_hours"], 6) for name, hours in parts.items() if hours}


def test_the_rows_and_the_rest_add_up_to_what_was_held(server, monkeypatch):
    rest = {"idle": 25, "unknown": 2}
    assert cpu_hours(get(server, "/usage")) == {ALICE: 16, BOB: 5, **rest}
    assert cpu_hours(get(server, "/usage", by="group")) == {"physics": 20, "": 1, **rest}
    assert cpu_hours(get(server, "/usage", by="flavor")) == {"k/default": 20, "cloud/default": 1, **rest}
    assert cpu_hours(get(server, "/usage", backend="cloud")) == {BOB: 1, "idle": 3, "unknown": 0}
    assert cpu_hours(get(server, "/usage", by="project", user="alice")) == {"climate": 16}
    day = get(server, "/usage", by="day", since=date(1), until=date(1))
    assert cpu_hours(day) == {date(1): 1, "idle": 5, "unknown": 2}
    assert [(gap["source"], gap["end"] - gap["start"]) for gap in day["gaps"]] == [("schedd ap1", 41400)]
    assert day["rows"][0]["unknown"]["cost"] == pytest.approx(0.2) and not day["in_memory"]
    monkeypatch.setattr(past, "MOST_ROWS", 1)
    assert cpu_hours(get(server, "/usage")) == {ALICE: 16, "others": 5, **rest}


def test_a_person_gets_their_own_and_the_totals_and_nothing_of_others(server):
    rest = {"others": 5, "idle": 25, "unknown": 2}
    assert cpu_hours(get(server, "/usage", AS_ALICE)) == {ALICE: 16, **rest}
    assert cpu_hours(get(server, "/usage", AS_ALICE, by="group")) == {"physics": 16, **rest}
    assert cpu_hours(get(server, "/usage", Viewer(), by="project")) == rest | {"others": 21}
    assert [each["name"] for each in get(server, "/pilots", AS_ALICE)["pilots"]] == ["shared"]
    shared = get(server, "/pilot", AS_ALICE, name="shared")
    assert ([each["job"] for each in shared["runs"]], shared["run_count"]) == (["1.0"], 2)
    assert [each["job"] for each in get(server, "/runs", AS_ALICE, user="alice")["runs"]] == ["1.0"]
    assert get(server, "/pilot", AS_BOB, name="broken")["pilot"]["log"] == LOG  # it ran as him
    assert get(server, "/pilot", AS_BOB, name="shared")["pilot"]["log"] is None

    questions = [
        *(("/usage", {"by": by}) for by in ("user", "project", "group", "backend", "flavor", "day")),
        *(("/pilot", {"name": name}) for name in ("shared", "broken")),
        *(("/pilots", {}), ("/pilots", {"failed": "yes"}), ("/runs", {"job": "2.0"})),
    ]
    for path, query in questions:
        answers = [
            server.routes.answer(f"{path}?{urlencode(query)}", viewer).body.decode()
            for viewer in (OPERATOR, AS_ALICE, Viewer())
        ]
        secrets = [json.dumps(text)[1:-1] for text in (BOB, NASTY)]
        assert [any(text in answer for text in secrets) for answer in answers] == [True, False, False], path
    for path in ("/usage", "/runs"):  # the same for a user that exists and for one that does not
        for name in (BOB, "bøb.博", "nobody", "alice@y.org"):
            assert "only your own" in get(server, path, AS_ALICE, 403, user=name)["error"]
        get(server, path, Viewer(), 403, user="alice")


def test_ended_pilots_come_in_pages_and_a_name_may_need_its_domain(tmp_path):
    pilots = [pilot(f"p{n}", 50, 1 + n / 100, cause="lifetime") for n in range(50)]
    pilots.append(pilot("live", 60, 1)._replace(ended=None))
    runs = [run("1.0", "p0", "alice@Y.org", 50, 1)._replace(schedd="ap10")]
    with served(recorded(tmp_path, pilots=pilots, runs=runs)) as server:

        def names(**query):
            answer = get(server, "/pilots", **query)
            return [each["name"] for each in answer["pilots"]], answer["more"]

        assert names() == ([f"p{n}" for n in reversed(range(50))], True)
        assert names(page=2) == (["unused", "broken", "shared"], False)
        assert names(failed="yes") == (["broken"], False)
        assert f"alice@Y.org, {ALICE}" in get(server, "/usage", status=400, user="alice")["error"]
        other = Viewer(name="alice", user="alice@y.org")
        assert cpu_hours(get(server, "/usage", other, user="alice")) == {"alice@Y.org": 1}
        for job, schedds in {"1.0": ["ap10", "ap1"], "ap1#1.0": ["ap1"], "ap#1": ["ap10", "ap1"]}.items():
            assert [each["schedd"] for each in get(server, "/runs", job=job)["runs"]] == schedds


def test_the_series_has_no_sample_while_the_service_was_down(server):
    series = get(server, "/series", Viewer(), seconds=3600)
    steps = [b["time"] - a["time"] for a, b in pairwise(series["samples"])]
    assert [step for step in steps if step != series["step"]] == [1215]
    assert len(get(server, "/series", seconds=86400)["samples"]) <= 241


@pytest.mark.parametrize(
    ("target", "status", "text"),
    [
        ("/usage?by=colour", 400, "one of user, project"),
        ("/usage?since=2026-02-30", 400, "`since` must be a date"),
        ("/usage?until=0001-01-01", 400, "from 2000 to 2999"),
        ("/usage?since=2026-02-02&until=2026-02-01", 400, "first day is after its last"),
        ("/usage?since=2000-01-01&until=2999-01-01", 400, "at most 3660 days"),
        ("/usage?user=" + "x" * 301, 400, "at most 300 characters"),
        ("/series?seconds=nan", 400, "from 60 to 2678400"),
        ("/series?seconds=" + "9" * 299, 400, "from 60 to 2678400"),
        ("/pilots?page=0", 400, "from 1 to 2000"),
        ("/pilots?page=%C2%B2", 400, "from 1 to 2000"),
        ("/pilots?failed=no", 400, "must be yes"),
        ("/pilot", 400, "give the `name`"),
        ("/pilot?name=%00%ff'--", 404, "no pilot of this name"),
        ("/runs", 400, "either a `user` or a `job`"),
        ("/runs?job=x", 400, "write 1234.0"),
        ("/runs?user=alice&limit=-1", 400, "from 1 to 1000"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(server, target, status, text):
    reply = server.routes.answer(target)
    assert reply.status == status and text in json.loads(reply.body)["error"]


def test_they_say_when_the_ledger_is_in_memory_or_cannot_be_read(tmp_path):
    with served(Script()) as server:
        assert get(server, "/usage")["in_memory"]
    (path := tmp_path / "ledger.db").write_text("not a database" * 100)
    with served(Script(service={"database": str(path)})) as server:
        assert str(path) in get(server, "/series", status=503)["error"]
        assert get(server, "/series", AS_ALICE, 503)["error"].startswith("the ledger cannot be read; if")
