"""The short form of `make chaos`."""

import pytest

from benchmarks.chaos.play import SHORT, play


@pytest.mark.timeout(1200)  # each fault has waits of its own
def test_the_promises_hold_under_faults(sandbox):
    play(sandbox, SHORT, seed=1)
