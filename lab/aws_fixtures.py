"""Fixtures for tests of the EKS backend, in the lab or not. Import them by name."""

import os
import threading
from collections.abc import Iterator

import pytest

from lab.aws import Aws
from provisioner_eks.cached import THREAD


@pytest.fixture(scope="module")
def aws_server() -> Iterator[Aws]:
    server = Aws()
    yield server
    server.close()


@pytest.fixture
def aws(aws_server: Aws, monkeypatch: pytest.MonkeyPatch) -> Iterator[Aws]:
    """All that the test runs, and starts, then speaks to it and to no other AWS."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_server.environment().items():
        monkeypatch.setenv(name, value)
    aws_server.reset()
    yield aws_server
    # A read that was given up on goes on, and must not outlive these variables.
    for thread in threading.enumerate():
        if thread.name == THREAD:
            thread.join()
