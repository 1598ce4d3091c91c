"""Pilots on which every job ends at once."""

from dataclasses import replace

import pytest

from scenes import SMALL, Scene


def run(scene, fast, cycles=5, jobs_each=15):
    """In each cycle of 15 s, so many jobs end on each of the `fast` pilots."""
    for _ in range(cycles):
        for name in fast:
            scene.slots[name] = replace(
                scene.slots[name], jobs_started=scene.slots[name].jobs_started + jobs_each
            )
        waiting = scene.classes[str(SMALL)]
        scene.classes[str(SMALL)] = replace(waiting, count=waiting.count - 1)
        scene.cycle(after=15)
    return scene


def pool_of(*nodes):
    scene = Scene()
    scene.jobs(500)
    names = [scene.running(1, node=node)[0] for node in nodes]
    return scene.cycle(), names


def nodes_of(scene):
    return {(grant.avoid_nodes, grant.suspect_nodes) for grant in scene.plan.grants}


@pytest.mark.parametrize("bad_pilots", [1, 8])
def test_a_black_hole_is_named_its_node_is_avoided_and_its_jobs_do_not_count_as_short(bad_pilots):
    scene, names = pool_of(*["bad"] * bad_pilots, "good")
    assert run(scene, names[:-1], cycles=3).plan.warnings == ()
    [warning] = run(scene, names[:-1], cycles=1).plan.warnings
    assert warning == (
        "backend b: jobs end within seconds on pilot p000 on node bad, but not on other pilots."
        " New pilots avoid the node."
        " Check its jobs with condor_history. If they fail, delete the pilot and repair the node"
    )
    assert run(scene, names[:-1]).plan.warnings == (warning,)
    assert nodes_of(scene) == {(("bad",), ())} and "short_jobs" not in scene.reasons


def test_the_node_is_avoided_for_a_while_after_the_pilot_has_gone():
    scene, [bad, _] = pool_of("bad", "good")
    del run(scene, [bad]).pilots[bad]
    assert scene.cycle(after=3599).plan.avoided_nodes == {scene.flavor: ("bad",)}
    assert (scene.cycle(after=1).plan.avoided_nodes, scene.plan.warnings) == ({}, ())


@pytest.mark.parametrize("nodes", [("n", "n"), ("n", "n", "other")])
def test_a_node_on_which_other_pilots_work_is_only_suspected(nodes):
    scene, names = pool_of(*nodes)
    [warning] = run(scene, names[:1]).plan.warnings
    assert "other pilots. Check" in warning and nodes_of(scene) == {((), ("n",))}


def test_short_jobs_everywhere_are_no_black_hole():
    scene, names = pool_of("a", "b", "c", "d")
    assert run(scene, names[:3]).plan.warnings == ()
    assert scene.reasons.keys() == {"short_jobs"}


def test_peers_are_of_the_same_class():
    scene, [fast] = pool_of("a")
    scene.running(3, node="b", job_class="long jobs")
    assert run(scene, [fast]).plan.warnings == ()


@pytest.mark.parametrize(("jobs_each", "cycles", "found"), [(1, 40, False), (2, 14, False), (2, 15, True)])
def test_it_takes_thirty_jobs_of_under_ten_seconds(jobs_each, cycles, found):
    scene, [fast, _] = pool_of("a", "b")
    assert bool(run(scene, [fast], cycles, jobs_each).plan.warnings) is found


@pytest.mark.parametrize("change", ["a job lasts on it", "its peer's jobs are short too"])
def test_the_verdict_is_withdrawn_if(change):
    scene, names = pool_of("a", "b")
    assert run(scene, names[:1]).plan.warnings
    run(scene, [] if change == "a job lasts on it" else names, cycles=4)
    assert (scene.plan.warnings, scene.plan.avoided_nodes) == ((), {})


def test_a_lone_pilot_with_very_short_jobs_gets_one_peer_on_another_node_if_possible():
    scene, names = pool_of("a")
    assert (run(scene, names).granted, nodes_of(scene)) == ({SMALL: 1}, {((), ("a",))})
    scene.launch()
    assert run(scene, names, cycles=1).granted == {}
