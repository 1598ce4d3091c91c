"""How often a schedd is read."""

import asyncio

import pytest

from provisioner.config.settings import PoolSettings
from provisioner.model import Queue
from provisioner.pool import collector, schedd, slots
from provisioner.service.pool_reader import PoolReader


@pytest.mark.parametrize(
    ("seconds", "readings"),
    [([15, 0, 0, 0, 0], 5), ([0, 0, 15, 0, 0], 5), ([15] * 5, 2)],
    ids=["a stall at first", "a stall later", "always slow"],
)
def test_a_slow_schedd_is_left_to_rest_but_one_stall_makes_none_slow(seconds, readings):
    read = []

    async def call(_timeout, function, *_):
        if function is collector.read_pool:
            listed = (collector.Schedd("ap1", "", "", None),)
            return collector.Listing("cm", 1, listed, slots.Request("default"), slots.Changes())
        if function is schedd.read_queue:
            read.append(Queue("ap1", 0, took=seconds[len(read)]))
            return read[-1]
        return None

    async def cycles():
        reader = PoolReader(PoolSettings(collectors=["cm"]), "default")
        reader.workers.call = call
        for _ in seconds:
            await reader.read(schedd.Question(), frozenset(), legacy=False, patience=None)
        await reader.close()

    asyncio.run(cycles())
    assert len(read) == readings
