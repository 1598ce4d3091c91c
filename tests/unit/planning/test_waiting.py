"""The reason and the detail of jobs that no pilot serves."""

import pytest

from provisioner.model import (
    Fit,
    Timing,
    Verdict,
)
from provisioner.reasons import Why
from scenes import SMALL, Scene


def unserved(*verdicts):
    """Each verdict is one flavor's reason and detail."""
    scene = Scene(flavors={name: {} for name in "fghij"})
    scene.jobs(2)
    scene.change(fits={f.id: Fit(Verdict.NO, *why) for f, why in zip(scene.flavors, verdicts, strict=False)})
    [(jobs, flavor, *why)] = scene.cycle().rows
    assert (jobs, flavor) == (2, None)
    return tuple(why)


@pytest.mark.parametrize(
    ("verdicts", "why"),
    [
        ([], ("no_flavor", "")),
        ([("too_large", "9 CPUs")] * 2, ("too_large", "9 CPUs on every flavor")),
        ([("other_kind", "GPU"), ("too_long", "2 d"), ("too_large", "9")], ("too_long", "2 d on b/g")),
        ([("no_match", "X")] * 4 + [("no_match", "Y")], ("no_match", "X on b/f, b/g, b/h; Y on b/j")),
        ([("no_match", clause) for clause in "WXYZ"], ("no_match", "W on b/f; X on b/g; Y on b/h")),
        ([("no_match", "X"), ("unsizable", "RequestCpus is -1")], ("unsizable", "RequestCpus is -1")),
        (
            [("no_match", "X"), ("no_match", "MY.START_VANILLA_UNIVERSE")],
            ("schedd_policy", "it is not true for this job and a pilot that fits it"),
        ),
    ],
)
def test_the_flavor_that_came_closest_gives_the_reason(verdicts, why):
    assert unserved(*verdicts) == why


def test_a_blocked_class_keeps_its_reason_also_on_an_unread_schedd():
    scene = Scene()
    scene.jobs(3)
    scene.change(blocked=Why("set_aside", "too slow"), timings=(Timing(1, cool_down=scene.now + 9),))
    for ok in (True, False):
        assert (scene.cycle(queue={"ok": ok}).rows, scene.granted) == (
            [(3, None, "set_aside", "too slow")],
            {},
        )


def test_the_jobs_of_an_unread_schedd_get_no_pilot_and_name_it():
    scene = Scene()
    scene.jobs(3)
    scene.add(1)
    assert (scene.cycle(queue={"ok": False}).rows, scene.granted) == ([(3, None, "schedd_unread", "ap")], {})


def test_unmaterialized_jobs_get_pilots_but_are_not_counted_as_waiting():
    scene = Scene(quota={"pilots": 4})
    scene.jobs(3)
    scene.change(unmaterialized=5)
    assert (scene.cycle().rows, scene.granted, scene.wanted) == (
        [(3, "default", "pilot_on_its_way", "")],
        {SMALL: 4},
        8,
    )
