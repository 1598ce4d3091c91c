"""Following job runs in a schedd's queue and histories, on a made-up clock."""

import asyncio
import time

import classad2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.pool import history, job_runs, run_reader
from provisioner.pool.access import PoolError
from provisioner.pool.run_reader import RunReader
from provisioner.pool.workers import Overdue
from provisioner.service.launches import name_pattern
from stand_in_schedd import SCHEDD, StandInSchedd

START = 1_800_000_000
PILOTS = name_pattern("My lab")
A, B = "my-lab-aaaaaaaaaaaa", "my-lab-bbbbbbbbbbbb"


class Scene(StandInSchedd):
    """`runs` and `missing` are what a ledger would hold, with times from the start."""

    def __init__(self, monkeypatch, **options):
        super().__init__(monkeypatch, **options)
        self.now, self.runs, self.missing = START, {}, []
        monkeypatch.setattr(time, "time", lambda: self.now)
        self.reader = RunReader(START)

    def at(self, seconds):
        self.now = START + seconds
        return self

    def read(self):
        self.problem = self.reader.problem
        runs, missing = asyncio.run(self.reader.read(self.call, SCHEDD, PILOTS))
        self.runs |= {(run.job, run.start - START): (run.pilot, run.end and run.end - START) for run in runs}
        self.missing += [(start - START, end - START, why) for start, end, why in missing]
        return runs

    async def call(self, *arguments, **options):
        assert self.reader.problem == self.problem, "a reading that is under way is no problem"
        return await super().call(*arguments, **options)

    def restart(self):
        self.reader = RunReader(self.reader.until, self.reader.position, self.reader.running.values())

    def run_others(self, clusters):
        for cluster in clusters:
            self.start(cluster, "node.example.org")
            self.complete(cluster)


@pytest.fixture(params=[True, False], ids=["epochs", "no epochs"])
def scene(request, monkeypatch):
    return Scene(monkeypatch, epochs=request.param)


def test_long_jobs_are_given_while_they_run_and_short_ones_after_an_outage(scene):
    scene.at(1).start(1, A, ProjectName="p", AccountingGroup="physics.lab.alice", GPUsProvisioned=2)
    scene.start(2, "node.example.org")
    [run] = scene.at(60).read()
    assert run == ("ap1", "1.0", START + 1, None, A, "alice@x", "p", "physics.lab", 1, 512, 2)
    scene.sent = 0
    assert scene.at(120).read() == []
    assert scene.sent == 0, "a job that goes on running is not sent again"
    scene.at(200).start(3, B)
    scene.at(205).complete(3)
    scene.at(5000).complete(1)
    scene.restart()
    scene.at(9000).read()
    assert scene.runs == {("1.0", 1): (A, 5000), ("3.0", 200): (B, 205)}
    assert (scene.missing, scene.reader.running, scene.at(9060).read()) == ([], {}, [])


@pytest.mark.parametrize("second", [B, "node.example.org"])
@pytest.mark.parametrize("read_at", [[], [110], [130], [110, 130]], ids=str)
def test_an_evicted_run_is_counted_wherever_the_job_runs_next(scene, second, read_at):
    scene.at(10).start(1, A)
    scene.at(50).read()
    steps = {100: lambda: scene.evict(1), 120: lambda: scene.start(1, second), 150: lambda: scene.complete(1)}
    for seconds, step in sorted((steps | dict.fromkeys([*read_at, 200], scene.read)).items()):
        scene.at(seconds)
        step()
    assert scene.runs == {("1.0", 10): (A, 100)} | ({("1.0", 120): (B, 150)} if second == B else {})
    assert scene.missing == []


def test_runs_that_no_reading_saw_need_the_epoch_history_or_are_missing(scene):
    scene.read()
    for start in (100, 200, 300):
        scene.at(start).start(1, A)
        (scene.at(start + 50).evict if start < 300 else scene.at(350).complete)(1)
    scene.at(1000).read()
    if scene.records["epochs"]:
        assert (list(scene.runs.values()), scene.missing) == ([(A, 350), (A, 250), (A, 150)], [])
    else:
        assert (scene.runs, scene.missing) == ({("1.0", 300): (A, 350)}, [(100, 300, run_reader.RESTARTED)])


def test_a_long_history_is_not_scanned_at_the_first_start_or_later(scene):
    scene.at(-1000).run_others(range(100, 400))
    scene.at(5).start(1, A)
    scene.at(9).complete(1)
    scene.at(10).read()
    assert (scene.runs, scene.missing) == ({("1.0", 5): (A, 9)}, [])
    assert scene.scanned < 120
    scene.scanned = 0
    scene.at(20).run_others([2])
    scene.at(70).read()
    assert scene.scanned <= 16


def test_a_record_with_an_old_or_odd_time_hides_no_other_record(scene):
    scene.run_others([7, 8])
    scene.at(1).read()
    for cluster, stamp in enumerate([START + 20, 5, classad2.ExprTree("time() / 0"), "x"], 1):
        scene.at(10).start(cluster, A)
        scene.at(20).complete(cluster, EnteredCurrentStatus=stamp)
    scene.at(60).read()
    scene.at(70).start(5, A)
    scene.at(80).complete(5)
    assert [run.job for run in scene.at(120).read()] == ["5.0"]
    assert (len(scene.runs), scene.missing) == (5, [])


def test_a_history_that_was_rotated_away_is_missing_up_to_its_oldest_record(scene):
    scene.run_others([7, 8])
    scene.start(1, A)
    scene.at(10).read()
    scene.at(100).complete(1)
    scene.at(500).start(2, B)
    scene.at(600).complete(2)
    for records in filter(None, scene.records.values()):
        del records[:-1]
    scene.restart()
    scene.at(900).read()
    assert scene.runs == {("1.0", 0): (A, 10), ("2.0", 500): (B, 600)}
    assert scene.missing == [(10, 600, run_reader.ROTATED), (10, 900, run_reader.NO_END)]


def test_the_time_for_which_the_history_was_off_stays_missing(monkeypatch):
    scene = Scene(monkeypatch, epochs=False)
    scene.records["history"] = None
    scene.at(5).start(1, A)
    assert len(scene.at(60).read()) == 1
    assert (scene.reader.problem, scene.reader.complete_until) == (run_reader.NO_HISTORY, START)
    scene.records["history"] = []
    scene.restart()
    scene.at(120).read()
    assert (scene.reader.problem, scene.missing) == ("", [(0, 120, run_reader.NO_HISTORY)])


@pytest.mark.parametrize("error", [PoolError("refused"), Overdue("no answer")], ids=str)
def test_a_history_that_fails_is_read_later_unless_it_is_too_long(scene, monkeypatch, error):
    def fail(*_):
        raise error

    scene.run_others([7, 8])
    scene.read()
    scene.at(5).start(1, A)
    scene.at(9).complete(1)
    with monkeypatch.context() as patch:
        patch.setattr(history, "read", fail)
        assert scene.at(60).read() == scene.at(120).read() == []
    assert str(error) in scene.reader.problem
    scene.at(180).read()
    lost = isinstance(error, Overdue)
    assert (len(scene.runs), scene.missing) == ((0, [(0, 180, run_reader.ROTATED)]) if lost else (1, []))


def test_an_owner_who_moves_the_start_of_a_running_job_gets_no_overlapping_runs(scene):
    scene.at(10).start(1, A)
    scene.at(20).read()
    for now, start in ((30, 1), (40, 15)):
        scene.at(now).queue[1].update(JobCurrentStartDate=START + start, EnteredCurrentStatus=scene.now)
        scene.read()
    assert scene.runs == {("1.0", 10): (A, 15), ("1.0", 15): (A, None)}


@pytest.mark.parametrize(
    ("slot", "is_ours"),
    [
        (f"slot1_1@{A}", True),  # a pod
        (f"slot1_1@{A}-x7k2p", True),  # the pod of a Job
        (f"slot1_1@{A}@node7.example.org", True),  # Slurm, Lancium, or a pod on its node's network
        (f"slot1_1@glidein_12_34@my-site.{A}", True),  # a stock image
        (f"slot1_1@not-{A}", False),  # another service
        (f"slot1_1@{A}a", False),
    ],
)
def test_a_slot_names_its_pilot_for_the_schedd_and_for_us(scene, slot, is_ours):
    scene.start(1, "", RemoteHost=slot)
    assert [run.pilot for run in scene.read()] == [A] * is_ours
    assert scene.sent == is_ours


ODD = ["-5", "1e300", 'real("NaN")', "error", "{1, 2}", '"\\377"', '"a; b = \\"c"', "MY.User", "true", "7"]


@given(st.dictionaries(st.sampled_from(job_runs.ATTRIBUTES[3:]), st.sampled_from(ODD), max_size=6))
def test_no_value_moves_a_run_to_another_user_or_makes_it_negative(values):
    job = {"ClusterId": 1, "ProcId": 0, "User": '"alice@x"', "LastRemoteHost": f'"slot1@{A}"'}
    job |= {"JobCurrentStartDate": START, "LastRemoteWallClockTime": 5, "Owner": '"bob"'} | values
    ad = classad2.ClassAd("[" + "; ".join(f"{name} = {text}" for name, text in job.items()) + "]")
    runs = job_runs.describe("ap1", PILOTS, [ad]).runs
    assert len(runs) == 1 or values.keys() & {"JobCurrentStartDate", "RemoteHost", "LastRemoteHost"}
    for run in runs:
        assert (run.job, run.user, run.pilot) == ("1.0", "alice@x", A)
        assert 0 < run.start <= run.end < 1e11
        assert all(0 <= amount < 1e11 for amount in run[-3:])
