"""Live pilots that have room for a job, and still are no supply for it."""

from test_planner import AD, BIG, SMALL, Scene

from provisioner.model import Slot


def test_a_pilot_that_the_job_avoids_by_name_is_supply_only_for_other_jobs():
    scene = Scene()
    scene.running(1, slot=Slot(AD, SMALL, jobs_started=1, names=("p1", "p1.org")))
    scene.jobs(1, avoids=frozenset({"p1.org"}))
    assert scene.cycle().granted == {SMALL: 1}
    scene.jobs(1, avoids=frozenset({"p2.org"}))
    assert scene.cycle().reasons == {"pilot_ready": 1}


def test_a_larger_pilot_is_no_supply_for_a_job_with_an_upper_bound():
    scene = Scene()
    scene.running(1, BIG, slot=Slot(AD, BIG.minus(SMALL), 1, 1))
    scene.jobs(1)
    assert scene.cycle().reasons == {"pilot_ready": 1}
    scene.jobs(1, exact=True)
    assert scene.cycle().granted == {SMALL: 1}
    scene.running(1, slot=Slot(AD, SMALL))
    assert scene.cycle().reasons == {"pilot_ready": 1}
