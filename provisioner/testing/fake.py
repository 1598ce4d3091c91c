"""A backend that keeps its pilots in memory, for the simulator and for tests."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from provisioner.backend import (
    Backend,
    BackendError,
    BackendSettings,
    Cause,
    Ceiling,
    Changed,
    Ending,
    Finding,
    Flavor,
    FlavorSettings,
    Launch,
    NoCapacity,
    Observation,
    Pilot,
    Program,
    Refusal,
    Rejected,
    State,
    read_exit_record,
)
from provisioner.testing.site import Site

Intercept = Callable[[str, Any], object]
"""Is given the name of a backend's method, and its argument or None. It may raise or block."""


@dataclass(eq=False, slots=True)
class StoredPilot:
    pilot: Pilot  # as a backend reports it
    service: str

    def update(self, **changes: Any) -> None:
        self.pilot = Pilot(**vars(self.pilot) | changes)  # much faster than `replace`


class FakeSite(Site):
    """One place, like a namespace, that any number of services and backends may share.

    Its pilots change only when it is told so. Set `intercept` to make calls fail or wait.
    """

    def __init__(self, now: Callable[[], float] = time.time) -> None:
        self.stored: dict[str, StoredPilot] = {}  # ended pilots too, until they are removed
        self.intercept: Intercept = lambda method, argument: None
        self.cannot_drain = ""  # set it to a cause, as if a right were missing
        self.ceilings: tuple[Ceiling, ...] = ()  # that its backends report
        self.lock = threading.RLock()
        self._now = now

    def create(self, launch: Launch, service: str) -> None:
        stored = self.stored[launch.pilot.name] = StoredPilot(launch.pilot, service)
        stored.update(created=self._now(), image=launch.program.image, drainable=True)

    def delete(self, name: str) -> None:
        del self.stored[name]

    def drain(self, name: str, reason: str) -> None:
        self.stored[name].update(drain=reason)

    def drain_file(self, name: str) -> str:
        return self.stored[name].pilot.drain

    def settings(self) -> Mapping[str, Any]:
        return {"type": "fake"}

    def program(self) -> Program:
        return Program("pilot", {}, "/token", "/scratch", deadline=3600, grace=30, user=None)

    def pilots(self) -> list[str]:
        with self.lock:
            return list(self.stored)

    def start(self, name: str) -> None:
        with self.lock:
            self.stored[name].update(state=State.STARTING, placed=self._now(), started=self._now())

    def finish(self, name: str, last_line: str, exit_code: int) -> None:
        now = self._now()
        ending = read_exit_record(last_line, now) or Ending(Cause.FAILED, now, f"exit code {exit_code}")
        with self.lock:
            self.stored[name].update(state=State.ENDED, ending=ending)

    @contextmanager
    def failing(self, error: Exception, *methods: str) -> Iterator[None]:
        """While in this context, these methods of its backends raise the error."""
        before = self.intercept

        def intercept(method: str, argument: object) -> None:
            before(method, argument)
            if method in methods:
                raise error

        self.intercept = intercept
        try:
            yield
        finally:
            self.intercept = before

    @contextmanager
    def refusing(self) -> Iterator[type[Refusal]]:
        with self.failing(NoCapacity("the site is full"), "launch"):
            yield NoCapacity

    @contextmanager
    def hanging(self) -> Iterator[Mapping[str, Any]]:
        """Calls fail at once, as they would after their timeout."""
        methods = ("observe", "launch", "remove", "drain", "evict")
        with self.failing(BackendError("the site does not answer"), *methods):
            yield {}


class FakeBackend(Backend[BackendSettings[Any]]):
    """It accepts the settings of any type of backend, so it can stand in for one."""

    settings_model: ClassVar[type[BackendSettings[Any]]] = BackendSettings[FlavorSettings]

    def __init__(
        self,
        name: str,
        settings: BackendSettings[Any],
        service: str,
        site: FakeSite | None = None,
        flavors: Sequence[Flavor] = (),
    ) -> None:
        """By default it has an empty site of its own, and the flavors of its settings."""
        super().__init__(name, settings, service)
        self.site = site or FakeSite()
        self._flavors = tuple(flavors) or super().flavors()

    def flavors(self) -> tuple[Flavor, ...]:
        return self._flavors

    def observe(self) -> Observation:
        self.site.intercept("observe", None)
        with self.site.lock:
            pilots = [each.pilot for each in self.site.stored.values() if each.service == self.service]
        own = tuple([pilot for pilot in pilots if pilot.group.backend == self.name])
        others = tuple([pilot for pilot in pilots if pilot.group.backend != self.name])
        return Observation(
            self._flavors, own, self.site.ceilings, others=others, cannot_drain=self.site.cannot_drain
        )

    def launch(self, launch: Launch) -> None:
        self.site.intercept("launch", launch)
        with self.site.lock:
            if launch.pilot.name not in self.site.stored:
                self.site.create(launch, self.service)

    def remove(self, pilot: Pilot) -> None:
        self.site.intercept("remove", pilot)
        with self.site.lock:
            if stored := self.site.stored.get(pilot.name):
                if stored.pilot.started is not None and not (stored.pilot.ending and pilot.ending):
                    raise Changed(f"pilot {pilot.name} has started since it was seen")
                self.site.delete(pilot.name)

    def drain(self, pilot: Pilot, reason: str) -> None:
        self.site.intercept("drain", pilot)
        if self.site.cannot_drain:
            raise Rejected(self.site.cannot_drain)
        with self.site.lock:
            if (stored := self.site.stored.get(pilot.name)) and not stored.pilot.ending:
                self.site.drain(pilot.name, reason)

    def evict(self, pilot: Pilot) -> None:
        self.site.intercept("evict", pilot)
        with self.site.lock:
            if pilot.name in self.site.stored:
                self.site.delete(pilot.name)

    def render(self, launch: Launch) -> str:
        return f"pilot {launch.pilot.name} of {launch.pilot.group}, with the image {launch.program.image}\n"

    def check(self, launches: Sequence[Launch]) -> Iterable[Finding]:
        try:
            self.observe()
        except BackendError as error:
            return [Finding("listing pilots", str(error), "let the fake site answer")]
        return [Finding("listing pilots")]

    def close(self) -> None:
        self.site.intercept("close", None)
