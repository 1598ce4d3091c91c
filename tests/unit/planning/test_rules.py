"""What all rules have in common."""

import pkgutil

from provisioner.planning import rules


def test_every_rule_is_in_the_list():
    assert sorted(rules.NAMES) == sorted(module.name for module in pkgutil.iter_modules(rules.__path__))
