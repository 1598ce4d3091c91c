"""All backends of the settings, as the engine sees them. A slow backend delays only itself."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from provisioner.backend import Backend, make_backend
from provisioner.config.settings import Settings
from provisioner.engine import BackendsView
from provisioner.model import LaunchResult, Pilot, Snapshot
from provisioner.planning import Plan
from provisioner.planning.results import Removal
from provisioner.runtime import Runtime, Term
from provisioner.service import second_instance
from provisioner.service.adoption import adopt, successor, with_present_revisions
from provisioner.service.backend_reader import BackendReader
from provisioner.service.call_log import CallLog
from provisioner.service.launcher import Launcher
from provisioner.service.launches import make_launch, new_name
from provisioner.service.open_backend import CLOSE_TIMEOUT, OpenBackend
from provisioner.service.pending import PendingLaunches
from provisioner.service.pilot_calls import PilotCalls
from provisioner.sources import cancel, wait_for

BackendFactory = Callable[[Settings, str], Backend[Any]]


class Connection:
    """An open backend and all that uses it. A reload or a new term replaces it as a whole."""

    def __init__(self, opened: OpenBackend, pending: PendingLaunches, previous: "Connection | None") -> None:
        self.opened = opened
        self.calls: CallLog = previous.calls if previous else CallLog(opened.name)
        self.reader: BackendReader = BackendReader(opened, pending, previous.reader if previous else None)
        self.launcher = Launcher(opened, pending, self.calls, lambda: self.reader.is_read)
        self.remover = PilotCalls("remove", opened, self.calls, lambda: self.reader.is_read)
        self.drainer = PilotCalls("drain", opened, self.calls, lambda: self.reader.is_read)

    @property
    def parts(self) -> tuple[Launcher, PilotCalls, PilotCalls, BackendReader]:
        return self.launcher, self.remover, self.drainer, self.reader


class BackendSet:
    def __init__(
        self, settings: Settings, runtime: Runtime, term: Term, factory: BackendFactory = make_backend
    ) -> None:
        self._settings, self._runtime, self._term, self._factory = settings, runtime, term, factory
        self.pending = PendingLaunches()
        self.may_remove: Callable[[Pilot], bool] = lambda _: True  # an ended pilot may be needed a while
        self._detector = second_instance.SecondInstanceDetector(runtime)
        self._closing: set[asyncio.Task[None]] = set()
        self.connections: Mapping[str, Connection] = {
            name: self._connect(factory(settings, name), term(), None) for name in settings.backends
        }

    def _connect(self, backend: Backend[Any], term: int | None, previous: Connection | None) -> Connection:
        return Connection(OpenBackend(backend, self._runtime, self._term, term), self.pending, previous)

    async def _disconnect(self, connection: Connection) -> None:
        self._detector.reset(connection.opened.name)
        await asyncio.gather(*(part.stop() for part in connection.parts))
        closing = connection.opened.close()
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)

    async def _reconnect(self, backend: Backend[Any], term: int | None) -> Connection:
        if previous := self.connections.get(backend.name):
            await self._disconnect(previous)
        return self._connect(backend, term, previous)

    async def read(self, term: int | None, wait_timeout: float | None) -> None:
        for name, connection in self.connections.items():
            # Another replica may have acted since the last term, so a new leader trusts no cache or old plan.
            if term not in (None, connection.opened.term):
                fresh = await self._reconnect(self._factory(self._settings, name), term)
                self.connections = {**self.connections, name: fresh}
            self.connections[name].reader.refresh()
        await wait_for([each.reader.source for each in self.connections.values()], wait_timeout)

    def view(self) -> BackendsView:
        readers = {name: each.reader for name, each in self.connections.items()}
        launching, now = self.pending.pilots(), self._runtime.now()
        pending_names = {pilot.name for pilot in launching}

        def has_owner(pilot: Pilot) -> bool:
            named = readers.get(pilot.group.backend)
            return named is not None and (pilot.name in pending_names or named.may_hold(pilot))

        readings = {
            name: with_present_revisions(reader.observation(), self._settings)
            for name, reader in readers.items()
        }
        observations = adopt(readings, self._settings, has_owner)
        for name in filter(self._detector.warns_about, readers):
            warnings = (*observations[name].warnings, second_instance.WARNING)
            observations[name] = replace(observations[name], warnings=warnings)
        return BackendsView(
            observations,
            frozenset(name for name, reader in readers.items() if not reader.is_read),
            launching,
            tuple(reader.source.state() for reader in readers.values()),
            {name: text for name, each in self.connections.items() if (text := each.calls.error_text(now))},
            {name: each.calls.launches for name, each in self.connections.items()},
            {name: reader.token_expiry for name, reader in readers.items() if reader.token_expiry},
        )

    def take_launch_results(self) -> tuple[LaunchResult, ...]:
        logs = (connection.calls for connection in self.connections.values())
        return tuple(result for calls in logs for result in calls.take_launch_results())

    def act(self, plan: Plan, snapshot: Snapshot) -> None:
        settings, period = self._settings, snapshot.pool.negotiation_period
        for name, connection in self.connections.items():
            observation = snapshot.backends[name]
            flavors = {flavor.name: flavor for flavor in observation.flavors}
            launches = []
            for grant in plan.grants:
                if grant.pilot.group.backend == name:
                    pilot_name = new_name(settings.service.name, self._runtime)
                    flavor = flavors[grant.pilot.group.flavor]
                    launches.append(make_launch(grant, pilot_name, flavor, settings, period, snapshot.now))
            self._detector.note_launches(launch.pilot for launch in launches)
            if name not in snapshot.unread:
                self._detector.inspect(name, observation, connection.opened.timeout)
            connection.launcher.drop_unsent(lambda pilot: pilot.name in plan.surplus)
            connection.launcher.send(launches)
            connection.drainer.send(each for each in plan.drains if each.pilot.group.backend == name)
        self.remove(plan.removals)

    def remove(self, removals: Sequence[Removal]) -> None:
        allowed = [each for each in removals if not each.pilot.ending or self.may_remove(each.pilot)]
        for name, connection in self.connections.items():
            connection.remover.send(each for each in allowed if each.pilot.group.backend == name)

    async def reconfigure(self, settings: Settings) -> None:
        """Call it between cycles. Launches in flight still count."""
        old = self._settings.backends
        names_changed = old.keys() != settings.backends.keys()  # each backend is told the names of the others
        changed = {
            name: self._factory(settings, name)
            for name, table in settings.backends.items()
            if names_changed or table != old[name]
        }
        for name, connection in self.connections.items():
            connection.launcher.drop_unsent()
            if name not in settings.backends:
                await self._disconnect(connection)
                self.pending.hand_over(name, successor(name, self._settings, settings))
        fresh = {name: await self._reconnect(backend, self._term()) for name, backend in changed.items()}
        for name in fresh.keys() & old.keys():
            source = fresh[name].reader.source
            source.error = source.error or "its settings have just changed"
        self.connections = {name: fresh.get(name) or self.connections[name] for name in settings.backends}
        self._settings = settings

    async def finish(self) -> None:
        """Waits for the launches, removals, requests to drain and token readings that are under way."""
        for each in self.connections.values():
            for part in each.parts:
                await part.finish()

    async def close(self) -> None:
        await asyncio.gather(*map(self._disconnect, self.connections.values()))
        if self._closing:
            await asyncio.wait(self._closing, timeout=CLOSE_TIMEOUT)
            await cancel(self._closing)
