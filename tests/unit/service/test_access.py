"""Who sees what: the header, and what each route leaves out."""

import asyncio
import json
import threading
from dataclasses import dataclass, fields, replace

import pytest
import tomlkit
from typer.testing import CliRunner

from cycles import FLAVOR, GROUP, Script, ended, families, jobs, running, schedd, served
from lab.host import wait_for
from provisioner.cli import app
from provisioner.config.loading import SettingsError
from provisioner.model import Cause, MadeFor, PoolView
from provisioner.planning.results import Pause
from provisioner.pool.job_listing import Alike, QueuePart, Selection
from provisioner.pool.schedd import Job, NotMaterialized
from provisioner.reasons import Why
from provisioner.reporting import public
from provisioner.reporting.job_list import MOST_ROWS, job_list, parse_selection
from provisioner.reporting.report import Status, from_json
from provisioner.reporting.viewer import OPERATOR, Viewer
from provisioner.service import explaining, identity
from provisioner.service.replies import Incoming, Refusal

HEADER, SECRET = "X-Forwarded-User", "0123456789abcdef"
SERVICE = {"user_header": HEADER, "operators": ["olga@x.org"]}
ALICE = Viewer(name="alice", user="alice@x.org")


@pytest.fixture
def secret_file(tmp_path):
    (tmp_path / "secret").write_text(f"{SECRET}\r\n")
    return str(tmp_path / "secret")


@pytest.fixture
def script(secret_file):
    return Script(service=SERVICE | {"proxy_secret_file": secret_file}, quota={"pilots": 3})


def viewer(identities, *headers, address="127.0.0.1"):
    """Or the status of the refusal."""
    named = [(name.lower(), text.encode(errors="surrogateescape")) for name, text in headers]
    try:
        return identities.viewer(Incoming("GET", "/", named, address))
    except Refusal as refusal:
        return refusal.status


def test_the_header_is_believed_only_with_the_secret(script):
    known, proxy, olga = (
        identity.Identities(script.settings),
        ("X-Proxy-Secret", SECRET),
        (HEADER, "olga@x.org"),
    )
    assert viewer(known, olga, proxy, address="10.0.0.9") == Viewer(name=olga[1], user=olga[1], sees_all=True)
    assert viewer(known, olga) == viewer(known, olga, ("X-Proxy-Secret", SECRET[:-1])) == 403
    assert viewer(known, olga, (HEADER, "bob"), proxy) == viewer(known, (HEADER, "j\udcfcrgen"), proxy) == 400
    for nobody in ([], [proxy], [proxy, (HEADER, "")], [proxy, ("X_Forwarded_User", olga[1])]):
        assert viewer(known, *nobody) == Viewer()
    for name in ("olga", "Olga@x.org", "olga@y.org", "bob, olga@x.org"):
        assert not viewer(known, (HEADER, name), proxy).sees_all
    assert viewer(known, ("Authorization", f"Bearer {SECRET}")) == OPERATOR
    assert viewer(known, ("Authorization", "Bearer a-token-of-the-login")) == Viewer()

    script.settings.service.proxy_secret_file.write_text("")
    known.refresh(script.settings, PoolView())
    assert viewer(known, olga, proxy) == viewer(known, olga, ("X-Proxy-Secret", "")) == 403
    assert viewer(known, ("Authorization", "Bearer ")) == Viewer()


def test_without_a_secret_it_is_believed_from_loopback_and_without_a_header_all_see_all():
    known, olga = identity.Identities(Script(service=SERVICE).settings), (HEADER, "olga@x.org")
    assert all(
        viewer(known, olga, address=each).sees_all for each in ("127.0.0.1", "::1", "::ffff:127.0.0.1")
    )
    assert viewer(known, olga, ("X-Forwarded-For", "127.0.0.1"), address="10.0.0.9") == 403
    assert viewer(identity.Identities(Script().settings), (HEADER, "bob"), address="10.0.0.9") == OPERATOR


def test_a_name_without_a_domain_gets_the_only_one():
    settings = Script(service=SERVICE).settings
    known = identity.Identities(settings)

    def user_of(name, **domains):
        known.refresh(settings, PoolView(uid_domains=domains))
        return viewer(known, (HEADER, name)).user

    assert user_of("jürgen") is None
    assert user_of("jürgen", ap1="X.org", ap2="x.org", unread="") == "jürgen@x.org"
    assert user_of("jürgen", flocking="y.org") is None  # although ap1 and ap2 are gone
    assert user_of("Bob@Y.org") == "Bob@y.org"
    assert ALICE.is_user("alice@X.ORG")
    assert not any(map(ALICE.is_user, ("Alice@x.org", "alice@y.org", "alice", "", None)))
    assert not Viewer().may_see(None) and not Viewer().may_see("")


def check(**service):
    return [
        (f.subject, f.warning)
        for f in identity.findings(Script(service=service).settings.service)
        if f.problem
    ]


def test_check_and_the_settings_name_what_is_open(secret_file):
    for listen in ("0.0.0.0:9410", "[::]:9410", "host.example.org:9410"):
        assert check(listen=listen) == [("[service] listen", True)]
    for listen in ("127.0.0.1:9410", "[::1]:9410", "localhost:9410", ""):
        assert check(listen=listen) == []
    assert check(**SERVICE) == [("[service] user_header", True)]
    assert check(**SERVICE, listen="0.0.0.0:1", proxy_secret_file=secret_file) == []
    assert check(**SERVICE, proxy_secret_file=secret_file + "2") == [("[service] proxy_secret_file", False)]
    with pytest.raises(SettingsError, match="hides nothing without `user_header`"):
        check(operators=["olga"])
    with pytest.raises(SettingsError, match="cannot be the header"):
        check(user_header="X-User:")


def with_others(script):
    """A cycle in which every text that can be bob's has his name."""
    made_for = MadeFor("registry/bob", "bob@x.org")
    pilots = [
        running("p1", script.now, stuck=True, detail="bob's volume", made_for=made_for),
        running("p2", script.now, stuck=True, detail="alice's volume", made_for=MadeFor(user=ALICE.user)),
        ended("p3", script.now, Cause.FAILED, "bob's log", made_for=made_for),
    ]
    classes = [
        replace(jobs(4, "b", no='Site == "bob"'), submitter="bob@x.org", first_job="4242.0"),
        replace(jobs(9, "c"), submitter="alice@bob.org", first_job="4242.1"),
        replace(jobs(5, "a"), submitter=ALICE.user, ad="[a = 1]"),
    ]
    cycle = script.next(classes, pilots, schedds=[schedd("ap1"), schedd("ap2", "bob")], errors={"k": "bob"})
    why = Why("pilots_failing", "bob")
    pauses = [
        Pause(GROUP, why, 0, "", "b"),
        Pause(GROUP, why, 0, "", made_for=made_for),
        Pause(GROUP, why, 0, ""),
    ]
    pauses += [Pause(GROUP, why, 0, "", submitter=name) for name in ("bob@x.org", ALICE.user)]
    waiting = [row if row.group is None else row._replace(why=why) for row in cycle.plan.waiting]
    return replace(cycle, plan=replace(cycle.plan, pauses=pauses, warnings=("bob",), waiting=waiting))


def test_a_user_sees_the_totals_and_what_is_their_own(script, server):
    server.show(with_others(script))
    for route in ("/status", "/status?pilots=all", "/metrics"):
        assert b"bob" in server.routes.answer(route).body
        for who in (ALICE, Viewer()):
            body = server.routes.answer(route, who).body
            assert b"bob" not in body and b"#4242" not in body
            assert (b"alice" in body) == (who is ALICE and route != "/metrics")
    whole, own = (
        from_json(Status, json.loads(server.routes.answer("/status", w).body)) for w in (OPERATOR, ALICE)
    )
    assert (own.idle_jobs, own.pilots, own.history) == (18, whole.pilots, whole.history)
    assert own.reasons == tuple(replace(row, detail=None, example=None) for row in whole.reasons)
    assert [row.name for row in own.submitters] == [ALICE.user]
    assert [row.submitter for row in own.pauses] == [None, ALICE.user]
    assert {row.name: row.problem for row in own.live if row.name in ("p1", "p2")} == {
        "p1": None,
        "p2": "alice's volume",
    }
    hidden = {each.name for each in families(server)} - {
        each.name for each in public.metrics_for(ALICE, families(server))
    }
    assert hidden == {f"provisioner_submitter_{name}" for name in ("demand", "held", "share")}


def test_what_is_added_later_is_hidden(monkeypatch):
    @dataclass(frozen=True)
    class Later:
        jobs: int
        owner: str
        names: tuple[str, ...]
        note: str | None

    value = Later(3, "bob", ("bob",), "bob")
    assert public.for_viewer((value,), ALICE) == ()
    monkeypatch.setitem(public.FIELDS, Later, "jobs")
    assert public.for_viewer(value, ALICE) == Later(3, "", (), None)
    assert public.own_detail("a_new_reason", "bob", ALICE) == ""
    for kind, listed in public.FIELDS.items():
        assert set(listed.split()) <= {each.name for each in fields(kind)}


@pytest.fixture
def asked(script, server):
    """Runs the service's loop, with a stand-in for the schedds. Yields what they were asked."""
    daemon, selections = server.daemon, []
    own = replace(jobs(5, "a"), ad="[a = 1]")
    found = {
        1: Job(1, 5, "", own, user=ALICE.user, global_id="ap1#1.0#99"),
        5: Job(1, 5, "bob", replace(own, interactive=True), user="bob@x.org", global_id="ap1#5.0#99"),
        2: Job(5, 5, "bob's file", None, user="bob@x.org"),
        3: NotMaterialized(1, 9, "bob paused it", user="alice@bob.org"),
    }

    async def look_up(name, find, *what):
        selections.append(what[0])
        if isinstance(what[0], Selection):
            return {
                "ap1": QueuePart(((ALICE.user, own),), (Alike("bob@x.org", 5, 5, 1, "2.0", "bob"),), True)
            }
        return {"ap1": found.get(what[0])}

    daemon.provisioner.pool.look_up, daemon.loop = look_up, asyncio.new_event_loop()
    thread = threading.Thread(target=daemon.loop.run_forever)
    thread.start()
    server.show(with_others(script))
    yield selections
    daemon.loop.call_soon_threadsafe(daemon.loop.stop)
    thread.join()
    daemon.loop.close()


def test_only_a_users_own_jobs_and_pilots_are_explained(server, asked):
    def ask(route, who=ALICE):
        reply = server.routes.answer(route, who)
        assert who.sees_all or b"bob" not in reply.body
        return reply.status, json.loads(reply.body)

    status, job = ask("/explain?job=1.0")
    assert (status, job["waiting"][0]["reason"], job["submitter"]["name"]) == (
        200,
        "pilots_failing",
        ALICE.user,
    )
    assert job["size"]["cpus"] == 4 and job["flavors"][0]["flavor"] == FLAVOR.name
    missing = ask("/explain?job=4.5")
    for cluster in (2, 3):
        assert ask(f"/explain?job={cluster}.5", OPERATOR)[0] == 200
        assert json.dumps(ask(f"/explain?job={cluster}.5")) == json.dumps(missing).replace(
            "4.5", f"{cluster}.5"
        )
    assert [ask(f"/explain?pilot={name}")[0] for name in ("p1", "p3", "unknown")] == [403] * 3

    # A session may learn its reason, and no more.
    session = ask("/explain?job=ap1%235.0%2399", Viewer())[1]
    assert (session["waiting"][0]["reason"], session["size"], session["submitter"]) == (
        "pilots_failing",
        None,
        None,
    )
    assert [ask(f"/explain?job=ap1%23{job}", Viewer())[0] for job in ("5.0%2398", "1.0%2399")] == [404, 404]

    asked.clear()
    for who in (Viewer(), Viewer(name="alice")):
        assert ask("/explain?job=1.0", who)[0] == ask("/jobs?q=1", who)[0] == 403
    assert [ask(f"/jobs?q={text}")[0] for text in ("carol", "alice@y.org", "", "1.2.3")] == [
        403,
        403,
        400,
        400,
    ]
    for text in ("alice", "alice@X.org", "7"):
        assert ask(f"/jobs?q={text}")[1]["totals"] == {"idle": 5}
    assert asked == [Selection(ALICE.user), Selection(ALICE.user, 7)]  # the second was answered from memory
    assert ask("/jobs?q=7", OPERATOR)[1]["totals"] == {"held": 1, "idle": 5}


def test_a_list_of_jobs_is_read_again_later(server, asked, monkeypatch):
    monkeypatch.setattr(explaining, "KEEP_LISTS", (0, 0))
    wait_for(lambda: server.routes.answer("/jobs?q=7").status == 200 and len(asked) > 1, "a second query")


@pytest.mark.parametrize("with_secret", [True, False])
def test_status_asks_as_an_operator_only_with_the_settings(tmp_path, secret_file, with_secret):
    service = SERVICE | ({"proxy_secret_file": secret_file} if with_secret else {})
    script = Script(service=service)
    with served(script) as server:
        server.show(with_others(script))
        document = {
            "service": service | {"listen": f"127.0.0.1:{server.port}"},
            "pool": {"collectors": ["127.0.0.1:1"]},
        }
        document |= {"pilot": {"image": "p"}, "backends": {"k": {"type": "kubernetes", "kubeconfig": "none"}}}
        (tmp_path / "p.toml").write_text(tomlkit.dumps(document))
        line = ["status", "-c", str(tmp_path / "p.toml")]
        assert "bob@x.org" in CliRunner().invoke(app, line).stdout
        text = CliRunner().invoke(app, [*line, "--pilots", "--url", server.url]).stdout
        assert "18 idle jobs" in text and "bob" not in text and "None" not in text


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        (" 12 ", (None, Selection(None, 12))),
        ("12.0", (None, Selection(None, 12, 0))),
        ("ap.1#12", ("ap.1", Selection(None, 12))),
        ("ap1#12.3#1700000000", ("ap1", Selection(None, 12, 3))),
        ("jürgen", (None, Selection("jürgen"))),
        ("1234@x.org", (None, Selection("1234@x.org"))),
    ],
)
def test_what_a_person_may_type(text, parsed):
    assert parse_selection(text) == parsed


def test_a_list_of_jobs_is_short_and_adds_up(script):
    fitting = replace(jobs(100_000), ad="[a = 0]")
    classes = [fitting, *(replace(jobs(n, f"k{n}", no=f"X == {n}"), ad=f"[a = {n}]") for n in range(1, 201))]
    cycle = script.next(classes, schedds=[schedd("ap1"), schedd("ap2", "down")])

    def listed(*some, others=()):
        part = QueuePart(tuple((ALICE.user, each) for each in some), others, True)
        return job_list(cycle, {"ap1": part}, None, ALICE)

    found = listed(
        *classes, others=(Alike(ALICE.user, 2, 5, 7, "1.0"), Alike(ALICE.user, 5, 5, 2, "2.0", "no file"))
    )
    assert found.totals == {"held": 2, "idle": 120_100, "running": 7} and len(found.rows) == MOST_ROWS
    assert [(row.jobs, row.reason, row.detail) for row in found.rows[:3]] == [
        (2, None, "no file"),
        (99_997, "quota.pilots", None),
        (200, "no_match", "X == 200 on every flavor"),
    ]
    assert "condor_release" in found.rows[0].advice and "clause" in found.rows[2].advice
    left_out = sum(found.totals.values()) - sum(row.jobs for row in found.rows)
    assert "ap2 could not be read" in found.notes[0] and found.notes[1].startswith(f"{left_out} more jobs")
    [row] = listed(replace(fitting, count=10)).rows
    assert (row.jobs, row.reason) == (10, "quota.pilots") and "most common" in row.summary
    assert "newer than" in listed(replace(fitting, ad="[new = 1]")).rows[0].summary
