"""The real service and a real SQLite ledger, with a fake backend and a stand-in for the schedd."""

import sqlite3
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines import Gate, GivenPool, until
from provisioner.backend import BackendError, PilotReport
from provisioner.config.loading import validate
from provisioner.ledger import keeper
from provisioner.ledger.database import Database
from provisioner.ledger.store import Ledger
from provisioner.model import Fit, FlavorId, JobClass, PoolView, Queue, Shape, Slot, SlotAd, Snapshot, Verdict
from provisioner.pool import run_reader
from provisioner.pool.access import PoolError
from provisioner.reporting.making import make_report
from provisioner.service import pilot_logs, pilot_records, provisioner, run_records, unknown_jobs
from provisioner.service.backends import BackendSet
from provisioner.service.daemon import Daemon
from provisioner.sources import SourceState
from provisioner.testing import FakeBackend, FakeSite
from provisioner.usage import Period
from stand_in_schedd import SCHEDD, StandInSchedd

HOUR = 3600
SHAPE = Shape(1, 1024, 1024)
ENDED = '{"cause": "preempted", "jobs_run": 1, "busy_seconds": 1}'
TOKEN = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJwaWxvdCJ9." + "s" * 43


class Pool(GivenPool):
    def __init__(self, schedd):
        super().__init__()
        self.schedds = {"ap1": SCHEDD}
        self.usage_queries = SimpleNamespace(call=lambda _name, _expected, *call, **_: schedd.call(*call))
        self.sources = [
            SourceState(*each, True, None, 0, True) for each in (("collector", "cm"), ("schedd", "ap1"))
        ]

    async def close(self):
        pass


class Backend(FakeBackend):
    def report(self, pilot):
        self.site.intercept("report", pilot)
        return PilotReport(log=f"{pilot.name} got {TOKEN}\n")


class World:
    """What outlives a process: the clock, the site, the schedd and the ledger's file."""

    def __init__(self, monkeypatch, folder):
        self.now = self.began = Period.around(time.time(), "day").start + HOUR
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr(run_records, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(run_reader, "SCHEDD_SHARE", 1)
        monkeypatch.setattr(keeper, "RETRY", 0.01)
        self.site, self.schedd = FakeSite(lambda: self.now), StandInSchedd(monkeypatch)
        monkeypatch.setattr(provisioner, "HTCondorPool", lambda _: Pool(self.schedd))
        monkeypatch.setattr(provisioner, "BackendSet", partial(BackendSet, factory=self._backend))
        self.path, self.term, self.slots, self.processes = folder / "ledger.db", 1, {}, []
        self.ledger = Ledger(Database(str(self.path)))

    def _backend(self, settings, name):
        return Backend(name, settings.backends[name], settings.service.name, self.site)

    def settings(self, **backend):
        document = {
            "service": {"database": str(self.path)},
            "pool": {"collectors": ["cm"]},
            "pilot": {"image": "pilot:1"},
            "backends": {"a": {"type": "kubernetes", "price": {"cpu_hour": 2}, **backend}},
        }
        return validate(document, Path("provisioner.toml"))

    def start(self, *, records=True, **backend):
        """The earlier process is left as it is, as after `kill -9`."""
        term = (lambda: self.term) if records else (lambda: None)
        self.process = provisioner.Provisioner(self.settings(**backend), term, records=records)
        self.processes.append(self.process)

    async def cycle(self, after=15, *, jobs=0):
        """As `run --once` does it."""
        self.now += after
        fits = {FlavorId("a", "default"): Fit(Verdict.YES, need=SHAPE, shape=SHAPE)}
        classes = (JobClass("c", jobs, "ap1", first_job="1.0", fits=fits),) if jobs else ()
        self.process.pool.snapshot = Snapshot(0, (Queue("ap1", self.now, classes),), PoolView(self.slots))
        return await self.process.complete_cycle()

    async def pilots(self, count, **backend):
        self.start(**backend)
        await self.cycle(0, jobs=count)
        for name in self.site.pilots():
            self.site.start(name)
        await self.cycle(0)
        return self.site.pilots()

    def usage(self):
        return self.ledger.usage(Period(self.began, self.now))

    def seconds(self):
        usage = self.usage()
        return [round(hours.cpu_hours * HOUR) for hours in (usage.used, usage.idle, usage.unknown)]

    def gaps(self):
        gaps = (gap for gap in self.usage().gaps if gap.end > self.began)
        return [(round(gap.start - self.began), round(gap.end - self.began), gap.why) for gap in gaps]


@pytest.fixture
def world(monkeypatch, tmp_path):
    world = World(monkeypatch, tmp_path)
    yield world
    for process in world.processes:
        process.ledger.close()


async def test_what_ended_during_an_outage_is_counted_once_with_its_true_times_and_its_log(world):
    short, long = await world.pilots(2)
    world.schedd.start(1, long)
    await world.cycle(60)
    assert world.seconds() == [60, 60, 0], "a job is counted while it runs"
    world.schedd.start(2, short, "bob@x")
    world.now += 100
    world.schedd.complete(2)
    world.site.finish(short, ENDED, 0)
    world.now = world.began + 5 * HOUR
    for _ in range(2):
        world.start()
        await world.cycle(0)
        assert (world.seconds(), world.gaps()) == ([5 * HOUR + 100, 60, 0], [])
    story = world.ledger.pilot(short)
    assert (story.pilot.ended - world.began, story.pilot.cause) == (160, "preempted")
    assert story.pilot.log == f"{short} got [token]"
    assert [run.user for run in story.runs] == ["bob@x"]
    assert world.usage().total.cost == pytest.approx(2 * (5 + 160 / HOUR))
    assert world.ledger.series(Period(world.began, world.now)).samples[-1].starting == 1


async def test_a_pilot_that_vanished_during_an_outage_is_a_gap_and_keeps_its_jobs(world):
    watched, unwatched = await world.pilots(2)
    await world.cycle(45)
    world.site.delete(watched)
    await world.cycle()
    assert (world.seconds(), world.gaps()) == ([0, 120, 0], [])
    world.schedd.start(1, unwatched)
    world.now += 1000
    world.schedd.complete(1)
    world.site.delete(unwatched)
    world.start()
    await world.cycle(2000)
    assert (world.seconds(), world.gaps()) == ([1000, 120, 0], [(60, 3060, pilot_records.VANISHED)])
    assert [each.cause for each in world.ledger.pilots()] == ["vanished"] * 2


async def test_an_unread_backend_loses_no_pilot_and_a_later_start_time_shortens_none(world):
    [name] = await world.pilots(1)
    world.start()
    with world.site.failing(BackendError("down"), "observe"):
        await world.cycle(100)
    world.site.start(name)  # Lancium gives the time at which a process first saw it run
    await world.cycle(100)
    assert (world.seconds(), world.gaps(), world.ledger.pilots()[0].ended) == ([0, 200, 0], [], None)


async def test_a_pilot_that_vanishes_while_its_backend_is_unread_keeps_its_recorded_jobs(world):
    [name] = await world.pilots(1)
    with world.site.failing(BackendError("down"), "observe"):
        world.schedd.start(1, name)
        world.now += 1000
        world.schedd.complete(1)
        await world.cycle(500)
    world.site.delete(name)
    await world.cycle(500)
    assert (world.seconds(), world.gaps()) == ([1000, 0, 0], [(0, 2000, pilot_records.VANISHED)])


async def test_a_schedd_that_is_not_listed_after_an_outage_leaves_one_gap(world):
    await world.pilots(1)
    for _ in range(2):
        world.start()
        world.process.pool.schedds.clear()
        await world.cycle(5 * HOUR)
        await world.cycle(HOUR)
        assert (world.seconds()[2], world.gaps()) == (5 * HOUR, [(0, 5 * HOUR, run_records.UNREAD)])


async def test_the_pilots_of_a_removed_flavor_keep_its_price(world):
    await world.pilots(1, flavors={"default": {"price": {"cpu_hour": 10}}})
    world.start(flavors={"other": {"pilot": {"image": "pilot:2"}}})
    for _ in range(2):
        await world.cycle(HOUR)
    assert world.usage().total.cost == pytest.approx(20)


async def test_the_time_of_an_unread_schedd_is_unknown_until_it_is_read(world):
    [name] = await world.pilots(1)
    world.schedd.error = PoolError("refused")
    world.schedd.start(1, name)
    cycle = await world.cycle(HOUR)
    assert (world.seconds(), world.gaps()) == ([0, 0, HOUR], [(0, HOUR, run_records.UNREAD)])
    assert "schedd ap1: the usage of its jobs is not recorded in full: refused" in make_report(cycle).warnings
    world.schedd.complete(1)
    world.schedd.error = None
    world.start()
    await world.cycle(100)
    assert (world.seconds(), world.gaps()) == ([HOUR, 100, 0], [])


async def test_a_pilot_whose_job_no_schedd_shows_is_not_idle(world):
    known, unknown = await world.pilots(2)
    world.schedd.start(1, known)
    world.slots = dict.fromkeys([known, unknown], Slot(SlotAd("", {}, frozenset()), Shape(), 1, 1))
    for _ in range(3):
        cycle = await world.cycle(60)
    assert (world.seconds(), world.gaps()) == ([180, 0, 180], [(0, 180, unknown_jobs.WHY)])
    assert any(unknown_jobs.WHY in text for text in cycle.warnings)
    world.slots = {known: world.slots[known]}
    for _ in range(2):
        cycle = await world.cycle(60)
    assert (world.seconds(), cycle.warnings) == ([300, 60, 240], ())


async def test_only_the_leader_writes_and_it_goes_on_from_what_another_wrote(world):
    world.start(records=False, budget={"cpu_hours": 1000})
    assert (await world.cycle(0)).snapshot.spent["a"].amounts.cpu_hours == 0
    assert not world.path.exists()
    [name] = await world.pilots(1)
    first, world.term = world.process, None
    await world.cycle(100)
    assert world.ledger.written() == world.began
    world.term = 2
    world.start()
    world.site.finish(name, ENDED, 0)
    await world.cycle(100)
    assert world.site.pilots() == []
    world.process, world.term = first, 3
    await world.cycle(100)
    assert (world.seconds(), world.gaps(), world.ledger.pilots()[0].cause) == ([0, 100, 0], [], "preempted")


@pytest.mark.parametrize("role", ["leader", "standby", "command", "reloaded"])
async def test_a_budget_holds_in_the_first_cycle(world, role):
    await world.pilots(1)
    await world.cycle(2 * HOUR)
    budget = {"budget": {"cost": 3}}
    if role == "reloaded":
        await world.process.reconfigure(world.settings(**budget))
    else:
        world.term = None if role == "standby" else 1
        world.start(records=role != "command", **budget)
    cycle = await world.cycle(0, jobs=5)
    assert cycle.snapshot.spent["a"].amounts.cost == pytest.approx(4)
    assert not cycle.plan.grants
    assert "budget" in {each.why.reason for each in cycle.plan.waiting}


async def test_a_broken_ledger_is_reported_and_keeps_ended_pilots_for_an_hour(world):
    name, with_sidecar = await world.pilots(2)
    with sqlite3.connect(world.path) as other:
        other.execute("ALTER TABLE pilots RENAME TO moved")
    world.now += 15
    world.site.finish(name, ENDED, 0)
    world.site.finish(with_sidecar, ENDED, 0)
    world.site.stored[with_sidecar].update(holds_resources=True)
    report = make_report(await world.cycle())
    [source] = [each for each in report.sources if each.kind == "ledger"]
    assert (source.ok, world.site.pilots()) == (False, [name])
    assert any(text.startswith("ledger: reports are not up to date") for text in report.warnings)
    await world.cycle(HOUR)
    assert world.site.pilots() == []
    with other:
        other.execute("ALTER TABLE moved RENAME TO pilots")
    other.close()
    await until(lambda: not world.process.ledger.state.error)
    assert not (await world.cycle()).warnings
    assert (world.ledger.pilots()[0].cause, world.seconds()) == ("preempted", [0, 30, 0])


async def test_an_ended_pilot_is_removed_after_its_log_is_read_and_no_cycle_waits_for_that(world):
    [name] = await world.pilots(1)
    gate = Gate(world.site, "report")
    world.site.finish(name, ENDED, 0)
    for _ in range(3):
        await world.process.cycle(None)
        await until(lambda: gate.held and not world.process.ledger.state.backlog)
        await world.process.backends.finish()
    assert world.site.pilots() == [name]
    await gate.open()
    await world.cycle()
    assert (world.site.pilots(), world.ledger.pilot(name).pilot.log) == ([], f"{name} got [token]")


async def test_inherited_pilots_are_left_out(world):
    world.start(records=False)
    [name] = await world.pilots(1)
    world.site.stored["old"] = replace(world.site.stored[name])
    world.site.stored["old"].update(name="old", inherited=True)
    await world.cycle()
    assert [each.name for each in world.ledger.pilots()] == [name]


@pytest.mark.parametrize("cut", range(0, 30, 3))
def test_no_token_is_left_in_a_log_that_begins_or_is_cut_inside_one(cut):
    for text, most in ((f"{TOKEN[cut:]} and\n{TOKEN}", 600), (f"first\n{TOKEN}", 20 + cut)):
        assert "sss" not in pilot_logs.last_lines(text, most)


@pytest.mark.parametrize("database", ["memory", "a file"])
async def test_a_single_cycle_reads_no_history_for_a_ledger_that_it_cannot_keep(world, database):
    world.schedd.start(1, "node")
    world.schedd.complete(1)
    settings = world.settings(budget={"cost": 3})
    if database == "memory":
        settings = settings.model_copy(
            update={"service": settings.service.model_copy(update={"database": database})}
        )
    daemon = Daemon(Path("provisioner.toml"), settings, dry_run=False, is_single=True)
    cycle = await daemon.once()
    await daemon.close()
    is_lost = any("only in memory" in text for text in cycle.warnings)
    assert (is_lost, bool(world.schedd.scanned)) == (database == "memory", database != "memory")
