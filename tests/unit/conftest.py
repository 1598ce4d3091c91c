"""Repeatable examples, and fixtures for the tests of the routes (see tests/cycles.py)."""

import pytest
from hypothesis import settings

from cycles import Script, served

# Hypothesis also takes values from the constants in our loaded modules, so its examples can change with an
# edit or with the choice of tests. A failure prints a `reproduce_failure` line that repeats it in any run.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, print_blob=True)
settings.load_profile("seeded")


@pytest.fixture
def script():
    return Script(quota={"pilots": 3})


@pytest.fixture
def server(script):
    with served(script) as server:
        yield server
