"""What all rules have in common."""

import pkgutil

from provisioner.planning import planner, rules
from provisioner.planning.limits import Limit, Scope
from provisioner.reasons import Why
from scenes import BIG, Scene


def test_every_rule_is_in_the_list():
    assert sorted(rules.NAMES) == sorted(module.name for module in pkgutil.iter_modules(rules.__path__))


def test_a_limit_stops_only_the_groups_for_which_its_rule_returns_it(monkeypatch):
    def no_large_pilots(situation, wanted):
        if wanted.group.shape == BIG:
            yield Limit(Scope("b"), 0, Why("paused"))

    monkeypatch.setattr(planner, "RULES", (no_large_pilots, *planner.RULES))
    scene = Scene(flavors={"f": {"quota": {"pilots": 1}}, "g": {}})
    scene.jobs(1, BIG)
    scene.jobs(6)
    assert scene.cycle().granted_on == {"f": 1, "g": 5}
