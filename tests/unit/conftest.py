"""Fixtures for the tests of the routes; see tests/cycles.py."""

import pytest

from cycles import Script, served


@pytest.fixture
def script():
    return Script(quota={"pilots": 3})


@pytest.fixture
def server(script):
    with served(script) as server:
        yield server
