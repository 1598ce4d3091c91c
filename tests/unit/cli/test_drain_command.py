"""`provisioner drain` and `check`, on fake backends and a made-up pool."""

import io
import json
import sys
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
import tomlkit

from cycles import HOSTILE, SHAPE, slot
from engines import GivenPool
from provisioner.backend import Backend, BackendError, Changed, Finding
from provisioner.cli import main
from provisioner.config.loading import load
from provisioner.model import Cause, Ending, Group, Pilot, PoolView, Snapshot, State
from provisioner.service import draining, provisioner
from provisioner.service.backends import BackendSet
from provisioner.sources import SourceState
from provisioner.testing import FakeBackend, FakeSite
from provisioner.testing.fake import StoredPilot


class OlderBackend(FakeBackend):
    drain, evict = Backend.drain, Backend.evict


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Result(NamedTuple):
    code: int
    out: str
    err: str


class Pool(GivenPool):
    def __init__(self):
        super().__init__()
        self.policies, self.slots = {}, {}
        self.snapshot = Snapshot(0, pool=PoolView(self.slots))
        self.sources = (SourceState("collector", "cm", True, None, 1, True),)

    async def close(self):
        pass


class Operator:
    """Has the backends `a`, with the flavors `cpu` and `big`, and `b`. Each has a site of its own."""

    def __init__(self, folder, monkeypatch, capsys):
        self._monkeypatch, self._capsys, self._file = monkeypatch, capsys, folder / "provisioner.toml"
        backends = {
            "a": {"type": "kubernetes", "flavors": {"cpu": {}, "big": {}}},
            "b": {"type": "kubernetes"},
        }
        document = {
            "pool": {"collectors": ["127.0.0.1:1"]},
            "pilot": {"image": "pilot:2"},
            "backends": backends,
        }
        self._file.write_text(tomlkit.dumps(document))
        self._settings, self.pool = load(self._file), Pool()
        self.sites, self.classes, self.changes = {"a": FakeSite(), "b": FakeSite()}, {}, []
        for site in self.sites.values():
            site.intercept = self._note
        monkeypatch.setattr(provisioner, "HTCondorPool", lambda _: self.pool)
        monkeypatch.setattr(provisioner, "BackendSet", partial(BackendSet, factory=self._backend))

    def _note(self, method, argument):
        if method not in ("observe", "close"):
            self.changes.append((method, argument.name))

    def _backend(self, settings, name):
        return self.classes.get(name, FakeBackend)(name, settings.backends[name], "default", self.sites[name])

    def add(self, name, where="a/cpu", can_drain=True, **changes):
        """A pilot that runs one job."""
        group, at = Group(*where.split("/"), SHAPE), time.time() - 600
        revision = self._settings.policy(group.flavor_id).revision
        pilot = Pilot(name, group, revision=revision, state=State.STARTING, created=at, started=at)
        pilot = replace(pilot, **{"image": "pilot:2", "drainable": True, **changes})
        self.sites[group.backend].stored[name] = StoredPilot(pilot, "default")
        self.pool.slots[name] = replace(slot(1), can_drain=can_drain, image_version=1)

    def run(self, *arguments, stdin=None):
        self._monkeypatch.setattr(sys, "argv", ["provisioner", *arguments, "-c", str(self._file)])
        self._monkeypatch.setattr(sys, "stdin", stdin or io.StringIO())
        with pytest.raises(SystemExit) as ended:
            main()
        return Result(ended.value.code, *self._capsys.readouterr())

    def changed(self, method="drain"):
        assert {each for each, _ in self.changes} <= {method}
        return sorted(name for _, name in self.changes)

    def warnings(self):
        result = self.run("check", "--json")
        assert result.code == 0
        rows = (row for row in json.loads(result.out)["checks"] if "drain" in row["subject"])
        return [(row["subject"], row["problem"], row["remedy"]) for row in rows if row["result"] == "warning"]


@pytest.fixture
def operator(tmp_path, monkeypatch, capsys):
    operator = Operator(tmp_path, monkeypatch, capsys)
    operator.add("p1", node="n1")
    operator.add("p2", revision="old", image="pilot:1", node="n2")
    operator.add("p3", "a/big", node="n1")
    operator.add("p4", "b/default", revision="old")
    operator.add("gone", state=State.ENDED, ending=Ending(Cause.PREEMPTED, time.time()))
    return operator


@pytest.mark.parametrize(
    ("arguments", "asked"),
    [
        ("p1 p4 p1", "p1 p4"),
        ("p1 gone", "p1"),
        ("--all", "p1 p2 p3 p4"),
        ("--backend a", "p1 p2 p3"),
        ("--all --backend b", "p4"),
        ("--flavor cpu", "p1 p2"),
        ("--flavor a/big", "p3"),
        ("--node n1", "p1 p3"),
        ("--outdated", "p2 p4"),
        ("--outdated --backend a", "p2"),
        ("--outdated --flavor big", ""),
    ],
)
def test_it_asks_the_pilots_that_match_all_options_once(operator, arguments, asked):
    result = operator.run("drain", *arguments.split(), "--dry-run")
    assert (result.code, operator.changes) == (0, [])
    assert [
        line.split()[0] for line in result.out.splitlines() if " 10m " in line and "would" in line
    ] == asked.split()
    assert operator.run("drain", *arguments.split()).code == 0
    assert operator.changed() == asked.split()
    stored = (each.pilot for site in operator.sites.values() for each in site.stored.values())
    assert {pilot.name: pilot.drain for pilot in stored if pilot.drain} == dict.fromkeys(
        asked.split(), "operator"
    )
    again = operator.run("drain", *arguments.split())
    assert (again.code, operator.changed()) == (0, asked.split())
    assert (
        f"{len(asked.split())} pilot(s): already leaving" if asked else "No live pilot matches"
    ) in again.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name some pilots, or give --backend"),
        (["--now"], "name some pilots"),
        (["p1", "p9"], "there is no pilot 'p9'; `drain --all --dry-run` lists them"),
        (["p1", "p9", "--now"], "there is no pilot 'p9'"),
        ([""], "there is no pilot ''"),
        ([HOSTILE], "there is no pilot '<img"),
        (["p1", "--all"], "not both"),
        (["p1", "p4", "--backend", "a"], "the options exclude p4"),
        (["--backend", "c"], "there is no backend 'c'; choose from a, b"),
        (["--all", "--backend", ""], "there is no backend ''"),
        (["--all", "--flavor", ""], "there is no flavor ''"),
        (["--all", "--node", " "], "--node is empty"),
        (["--flavor", "gpu"], "there is no flavor 'gpu'; choose from a/big, a/cpu, b/default"),
        (["--backend", "b", "--flavor", "cpu"], "choose from b/default"),
    ],
)
def test_a_usage_error_changes_nothing(operator, arguments, words):
    result = operator.run("drain", *arguments)
    assert (result.code, result.out, operator.changes) == (2, "", [])
    assert words in result.err and result.err.rstrip("\n").isprintable()


def test_a_node_without_pilots_gets_a_warning_with_similar_names(operator):
    result = operator.run("drain", "--node", "n11")
    assert (result.code, operator.changes) == (0, [])
    assert "no pilot is on node 'n11'; nodes with pilots include n1, n2" in result.out


def test_a_flavor_that_has_left_the_settings_can_be_drained(operator):
    operator.add("p5", "a/removed", revision="old")
    assert (operator.run("drain", "--flavor", "removed").code, operator.changed()) == (0, ["p5"])


@pytest.mark.parametrize(
    ("changes", "cause", "remedy"),
    [
        ({"drainable": False}, "started by an older version", "`drain --now`"),
        ({"can_drain": False}, "build the pilot image again", "`drain --now`"),
        ({"can_drain": False, "drain": "operator"}, "build the pilot image again", "`drain --now`"),
        ({"inherited": True}, "started by another provisioner", "its backend's own tools"),
    ],
)
def test_it_says_why_a_pilot_cannot_be_asked_and_asks_the_others(operator, changes, cause, remedy):
    operator.add("p5", **changes)
    assert operator.run("drain", "p1", "p5", "--dry-run").code == 1
    result = operator.run("drain", "p1", "p5")
    assert (result.code, operator.changed()) == (1, ["p1"])
    assert cause in result.out and remedy in result.out
    assert "1 of 2 pilot(s) cannot be asked to drain" in result.err


def test_without_the_right_only_now_works(operator):
    operator.sites["a"].cannot_drain = "this account may not patch pods"
    result = operator.run("drain", "p1", "--json")
    document = json.loads(result.out)
    [row] = document["pilots"]
    assert (result.code, document["ok"], operator.changes) == (1, False, [])
    assert (row["name"], row["result"], row["error"]) == ("p1", "cannot", "this account may not patch pods")
    assert (operator.run("drain", "p1", "--now").code, operator.changed("evict")) == (0, ["p1"])


def test_a_backend_of_the_last_release_can_do_neither(operator):
    operator.classes["b"], operator.sites["b"].cannot_drain = OlderBackend, "it cannot"
    for more in ([], ["--now"], ["--now", "--dry-run"]):
        result = operator.run("drain", "p4", *more)
        assert (result.code, operator.changes) == (1, [])
        assert "its backend's own tools" in result.out and "--now" not in result.out


@pytest.mark.parametrize(("answer", "evicted"), [("y\n", 2), (" Yes\r\n", 2), ("n\n", 0), ("\n", 0), ("", 0)])
def test_now_asks_on_a_terminal(operator, answer, evicted):
    operator.add("p5", drain="operator")
    operator.add("p6", terminating=True)
    result = operator.run("drain", "p1", "p5", "p6", "--now", stdin=Terminal(answer))
    assert result.err.startswith("End 2 pilot(s) now, and evict the 2 job(s) on them? [y/N]")
    assert (result.code, operator.changed("evict")) == (0 if evicted else 1, ["p1", "p5"][:evicted])


def test_only_an_eviction_asks(operator):
    for more in (["--now", "--dry-run"], []):
        result = operator.run("drain", "p1", *more, stdin=Terminal())
        assert (result.code, result.err) == (0, "")
    assert operator.changed() == ["p1"]


def test_an_unread_backend_does_not_count_as_empty(operator):
    with operator.sites["b"].hanging():
        for arguments in (["p1", "p4"], ["--backend", "b"], ["--flavor", "discovered"]):
            result = operator.run("drain", *arguments)
            assert (result.code, result.out, operator.changes) == (1, "", [])
            assert "backend b cannot be read: the site does not answer" in result.err
        assert operator.run("drain", "p1").code == operator.run("drain", "--backend", "a").code == 0
        operator.add("p5")
        assert (operator.run("drain", "--all").code, operator.changed()) == (1, ["p1", "p2", "p3", "p5"])


def test_it_needs_no_collector(operator):
    operator.pool.snapshot, operator.pool.sources = Snapshot(0, pool=PoolView(ok=False)), ()
    result = operator.run("drain", "p1")
    assert (result.code, operator.changed()) == (0, ["p1"])
    assert "warning: no collector answered" in result.out
    assert "evict any jobs on them?" in operator.run("drain", "p1", "--now", stdin=Terminal()).err


@pytest.mark.parametrize(("error", "gives_up"), [(BackendError(HOSTILE), True), (Changed(HOSTILE), False)])
def test_a_backend_that_keeps_failing_is_given_up(operator, error, gives_up):
    for number in range(100):
        operator.add(f"more{number}")
    with operator.sites["a"].failing(error, "drain"):
        result = operator.run("drain", "--all")
    assert result.code == 1 and "103 of 104 pilot(s) cannot be asked" in result.err
    assert "p4" in operator.changed() and "1 pilot(s): asked to drain" in result.out
    assert (len(operator.changes) <= draining.MOST_FAILURES + FakeBackend.concurrency) is gives_up
    assert ("it was not tried" in result.out) is gives_up
    assert all(line.isprintable() for line in result.out.split("\n"))


def test_check_warns_of_pilots_that_cannot_be_asked(operator):
    assert operator.warnings() == []
    operator.add("p5", can_drain=False)
    operator.add("p6", "a/big", drainable=False)
    operator.sites["b"].cannot_drain = "no right"
    backend, image, older = operator.warnings()
    assert backend[:2] == ("backend b: draining", "no pilot can be asked to drain: no right")
    assert image[0] == "flavor a/cpu: draining" and "set [pilot] image" in image[2]
    assert older[0] == "flavor a/big: draining" and "wait until they end" in older[2]


def test_check_does_not_repeat_a_backends_own_warning(operator):
    class Telling(FakeBackend):
        def check(self, launches):
            return [Finding("right to drain pilots", "no right", "grant it", warning=True)]

    operator.classes["b"], operator.sites["b"].cannot_drain = Telling, "no right"
    assert operator.warnings() == [("backend b: right to drain pilots", "no right", "grant it")]
