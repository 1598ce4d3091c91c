"""Runs the service's engine, readers and launchers on the simulated pool and fake backends."""

import asyncio
from typing import Any

from provisioner.backend import Backend, make_backend
from provisioner.config.settings import Settings
from provisioner.engine import Cycle, Engine
from provisioner.model import Flavor
from provisioner.service.backends import BackendSet
from provisioner.simulation.costs import Costs
from provisioner.simulation.pool_reader import SimulatedPoolReader
from provisioner.simulation.scenario import FaultKind
from provisioner.simulation.skipping import quiet_until
from provisioner.simulation.world import World
from provisioner.testing import FakeBackend
from provisioner.testing.runtime import VirtualRuntime
from provisioner.usage import Spent

_FAULTS_OF_PILOTS = {FaultKind.CRASHING_IMAGE, FaultKind.MISSING_IMAGE, FaultKind.BLACK_HOLE}


def flavors_of(settings: Settings) -> list[Flavor]:
    """A backend that discovers its flavors gets those of its settings instead."""
    backends = [make_backend(settings, name) for name in settings.backends]
    return [flavor for backend in backends for flavor in backend.flavors() or Backend.flavors(backend)]


class SimulatedService:
    def __init__(self, world: World, settings: Settings, *, skip_quiet_cycles: bool = True) -> None:
        self.world, self.settings = world, settings
        self.interval = settings.service.poll_interval
        world.service = settings.service.name
        self.costs = world.costs = world.costs or Costs(settings)
        self.term: int | None = 1
        world.timer.starts_early = True
        self._skip_quiet_cycles = skip_quiet_cycles and world.faults.keys() <= _FAULTS_OF_PILOTS
        self._runtime = VirtualRuntime(lambda: world.clock.now)
        self._loop = asyncio.new_event_loop()
        self._start()

    def _start(self) -> None:
        self.latest: Cycle | None = None
        self.pool = SimulatedPoolReader(self.world)
        self.backends = BackendSet(self.settings, self._runtime, lambda: self.term, self._fake_backend)
        self._engine = Engine(
            self.settings, self._runtime, self.pool, self.backends, lambda: self.term, self._spent
        )

    def _spent(self) -> dict[str, Spent]:
        return self.costs.spent((each.pilot for each in self.world.live.values()), self.world.clock.now)

    def _fake_backend(self, settings: Settings, name: str) -> Backend[Any]:
        flavors = [flavor for flavor in self.world.flavors.values() if flavor.backend == name]
        site = self.world.clusters[name]
        return FakeBackend(name, settings.backends[name], settings.service.name, site, flavors)

    def restart(self) -> None:
        """As after `kill -9`: the new process remembers nothing."""
        self._loop.run_until_complete(self.backends.close())
        self._start()

    def reload(self, settings: Settings) -> None:
        self._loop.run_until_complete(self.backends.reconfigure(settings))
        self._engine.reconfigure(settings, self.pool)
        self.settings = self.costs.settings = settings

    def cycle(self) -> float | None:
        if self.world.has_fault(FaultKind.RESTART):
            self.restart()
            return None
        self.latest = self._loop.run_until_complete(self._step())
        return quiet_until(self.latest, self.world.pool.last_claim) if self._skip_quiet_cycles else None

    async def _step(self) -> Cycle:
        cycle = await self._engine.step()
        await self.backends.finish()
        return cycle

    def close(self) -> None:
        for task in asyncio.all_tasks(self._loop):  # those that Ctrl-C interrupted
            task.cancel()
        self._loop.run_until_complete(self.backends.close())
        self._loop.close()
