"""Each submitter's part of the queued pilots on a full flavor."""

import pytest
from test_fair_share import GPU, claim, policy, with_gpus

from provisioner.accounting import Accounting
from provisioner.planning import queue_shares
from provisioner.planning.situation import Situation
from scenes import BIG, SMALL


@pytest.mark.parametrize(
    ("shape", "rules", "running", "most"),
    [
        (SMALL, policy(), None, (10, 10)),
        (SMALL, policy({"b": 1500}), None, (15, 5)),
        (SMALL, policy({"b": 1000}), None, (13, 6)),
        (SMALL, policy({"b": 1e9}), None, (19, 1)),
        (SMALL, policy(), SMALL, (7, 13)),
        (BIG, policy(), BIG, (7, 13)),
        (GPU, policy(), GPU, (7, 13)),
        (GPU, policy(), BIG, (10, 10)),
        (SMALL, policy(), GPU, (10, 10)),
        (SMALL, policy({"a": (500, 16)}), None, (16, 4)),
        (GPU, policy({"a": (500, 16)}), None, (10, 10)),
    ],
)
def test_twenty_queued_pilots_are_divided_by_priority_and_by_what_is_held(shape, rules, running, most):
    scene, add = with_gpus()
    scene.accounting = Accounting(rules)
    if running:
        claim(scene, "a", 6, running, flavor=scene.flavors[running.gpus].id)
    names = []
    for submitter, pilots in (("a", 30), ("b", 2)):
        add(submitter, shape)
        key, flavor = f"{submitter} {shape.gpus}", scene.flavors[shape.gpus].id
        names += scene.add(pilots, shape, job_class=key, flavor=flavor)
    scene.cycle()
    queued, situation = (
        [scene.pilots[n] for n in names],
        Situation(scene.snapshot, scene.settings, scene.evidence),
    )
    [shares] = queue_shares.find(queued, queued, situation.holdings, 20).values()
    assert (shares["a"].most, shares["b"].most) == most
    assert (list(shares["a"].excess), list(shares["b"].excess)) == (queued[max(most[0], 10) : 30], [])
