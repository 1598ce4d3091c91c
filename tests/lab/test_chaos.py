"""The short form of `make chaos`."""

from benchmarks.chaos.play import SHORT, play


def test_the_promises_hold_under_faults(sandbox):
    play(sandbox, SHORT, seed=1)
