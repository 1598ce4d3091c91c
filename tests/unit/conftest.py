"""Repeatable examples, and fixtures for the tests of the routes (see tests/cycles.py)."""

import pytest
from hypothesis.internal.conjecture import providers

from cycles import Script, served


def pytest_configure():
    # Hypothesis also draws on the constants of whichever of our modules are loaded. So even with a seed,
    # its examples would depend on which tests ran before, and on every edit. It has no setting for this.
    pytest.MonkeyPatch().setattr(providers, "is_local_module_file", lambda _: False)


@pytest.fixture
def script():
    return Script(quota={"pilots": 3})


@pytest.fixture
def server(script):
    with served(script) as server:
        yield server
