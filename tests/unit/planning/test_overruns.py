"""Pilots that a job runs out of memory or disk."""

from dataclasses import replace

from test_schedd_limits import details

from provisioner.model import Cause, Ending, Purpose, Shape, Slot, State
from scenes import AD, SMALL, Scene


def overrun(scene, number, **fields):
    for name in scene.ended(number, Cause.FAILED, lived=100, **fields):
        ending = replace(scene.pilots[name].ending, overrun="memory", detail="out of memory: OOMKilled")
        scene.pilots[name] = replace(scene.pilots[name], ending=ending)


def test_pilots_that_keep_running_out_of_memory_pause_only_their_class():
    scene = Scene()
    for _ in range(3):  # each is seen with the job, which then reads as running until its lease ends
        scene.jobs(1)
        assert scene.cycle(2400).granted == {SMALL: 1}
        scene.classes.clear()
        [name] = scene.running(age=0)
        scene.cycle(100).now += 100
        del scene.slots[name]
        ending = Ending(Cause.FAILED, scene.now, "out of memory: OOMKilled", overrun="memory")
        scene.pilots[name] = replace(scene.pilots[name], state=State.ENDED, ending=ending)
        scene.cycle()
    scene.jobs(1)
    scene.jobs(2, key="another")
    for after in (2400, 0):
        assert scene.cycle(after).reasons == {
            "pilots_overrun": 1,
            "pilot_on_its_way": 2,
        }
        assert details(scene)["pilots_overrun"] == f"pilot {name}: out of memory: OOMKilled"
        scene.restart()


def test_two_overruns_pause_nothing_but_show_in_the_reason():
    scene = Scene()
    overrun(scene, 2)
    scene.jobs(1)
    assert details(scene.cycle()) == {
        "pilot_on_its_way": "the last 2 pilots for these jobs failed; pilot p000: out of memory: OOMKilled"
    }


def test_after_overruns_one_probe_runs_at_a_time_until_one_has_finished_a_job():
    scene = Scene()
    overrun(scene, 3, age=3000)
    scene.jobs(10)
    [grant] = scene.cycle().plan.grants
    assert grant.pilot.purpose is Purpose.PROBE
    [probe] = scene.running(age=0, purpose=Purpose.PROBE)
    assert scene.cycle(150).reasons == {"pilots_overrun": 10}
    scene.slots[probe] = Slot(AD, Shape(), running=1, jobs_started=2)
    assert scene.cycle(15).granted == {SMALL: 10}


def test_a_pilot_that_outlasts_the_overruns_by_far_ends_the_pause():
    scene = Scene()
    overrun(scene, 3, age=30)
    scene.running(age=120)
    scene.jobs(10)
    assert scene.cycle().reasons == {"pilots_overrun": 10}
    assert scene.cycle(81).granted == {SMALL: 10}


def test_pilots_that_run_out_of_memory_without_a_job_are_the_groups_failure():
    scene = Scene()
    overrun(scene, 3, jobs_run=0)
    scene.jobs(1, key="another")
    assert scene.cycle().reasons == {"pilots_failing": 1}
