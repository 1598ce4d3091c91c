"""The operator's `drain`: chooses pilots, and has their backends ask or evict them."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from provisioner.backend import Backend, Changed
from provisioner.engine import Cycle
from provisioner.errors import CallError, error_text
from provisioner.model import DrainReason, FlavorId, Pilot
from provisioner.service.open_backend import OpenBackend
from provisioner.state.pilots import cannot_drain

MOST_FAILURES = 3  # in a row. Then the backend is given up, or each pilot would wait for its timeout
_NO_EVICTION = "this type of backend cannot end a running pilot"
_WAIT = "wait until it ends on its idle limit or its lifetime, or end it with its backend's own tools"
_WAIT_OR_EVICT = "wait until it ends on its idle limit or its lifetime, or evict its jobs with `drain --now`"
_REPEAT = "run this command again, which is safe; if it keeps failing, run `provisioner check`"


class BadSelection(Exception):
    """It names something that does not exist. The text says what does."""


class Outcome(NamedTuple):
    result: Literal["would_drain", "would_evict", "asked", "evicted", "leaving", "ended", "cannot", "failed"]
    cause: str = ""  # of "cannot" and "failed"
    remedy: str = ""


@dataclass(frozen=True)
class Selection:
    """A pilot must pass every test that is given."""

    names: Sequence[str] = ()
    backend: str | None = None
    flavor: str | None = None  # NAME, or BACKEND/NAME
    node: str | None = None
    outdated: bool = False

    def unread(self, cycle: Cycle) -> dict[str, str]:
        """The error of each backend that may have more such pilots."""
        pilots = cycle.evidence.pilots
        if self.names and all(name in pilots.active or name in pilots.ended for name in self.names):
            return {}
        failed = (each for each in cycle.sources if each.kind == "backend" and not each.ok)
        return {each.name: each.error or "" for each in failed if self.backend in (None, each.name)}

    def pilots(self, cycle: Cycle) -> list[Pilot]:
        """Raises BadSelection, or CallError if what is missing may be on a backend that was not read."""
        inventory = cycle.evidence.pilots
        live = {name: each.pilot for name, each in inventory.active.items()}
        if missing := self._missing(cycle, live):
            if unread := self.unread(cycle):
                errors = "; ".join(f"backend {name} cannot be read: {text}" for name, text in unread.items())
                raise CallError(f"{errors}; nothing was changed. `provisioner check` gives the remedy")
            raise BadSelection(missing)
        if not self.names:
            return sorted((p for p in live.values() if self._passes(p, cycle)), key=lambda p: p.created)
        named = [live.get(name) or inventory.ended[name] for name in dict.fromkeys(self.names)]
        if others := [pilot.name for pilot in named if not self._passes(pilot, cycle)]:
            raise BadSelection(f"the options exclude {', '.join(others)}; give only names, or only options")
        return named

    def _missing(self, cycle: Cycle, live: Mapping[str, Pilot]) -> str:
        ended = cycle.evidence.pilots.ended
        if unknown := [name for name in self.names if name not in live and name not in ended]:
            return f"there is no pilot {', '.join(map(repr, unknown))}; `drain --all --dry-run` lists them"
        # A flavor that has left the settings is known for as long as it has pilots.
        known = {flavor.id for flavor in cycle.snapshot.flavors} | {p.group.flavor_id for p in live.values()}
        flavors = sorted(flavor for flavor in known if self.backend in (None, flavor.backend))
        if self.flavor is not None and not any(map(self._is_flavor, flavors)):
            return f"there is no flavor {self.flavor!r}; choose from {', '.join(map(str, flavors))}"
        return ""

    def _is_flavor(self, flavor: FlavorId) -> bool:
        return self.flavor in (None, flavor.flavor, str(flavor))

    def _passes(self, pilot: Pilot, cycle: Cycle) -> bool:
        inventory = cycle.evidence.pilots
        return (
            self.backend in (None, pilot.group.backend)
            and self.node in (None, pilot.node or None)
            and any(map(self._is_flavor, (pilot.group.flavor_id, inventory.flavor_of(pilot))))
            and (not self.outdated or inventory.is_outdated(pilot))
        )


def expected_outcome(pilot: Pilot, cycle: Cycle, backend: Backend[Any], *, evict: bool) -> Outcome:
    """What can be told without a call to the backend."""
    active = cycle.evidence.pilots.active.get(pilot.name)
    if not active:
        return Outcome("ended")
    if pilot.terminating or (active.is_draining and not evict):
        return Outcome("leaving")
    if pilot.inherited:
        return Outcome("cannot", "it was started by another provisioner", _WAIT)
    can_evict = type(backend).evict is not Backend.evict
    if evict:
        return Outcome("would_evict") if can_evict else Outcome("cannot", _NO_EVICTION, _WAIT)
    if cause := cannot_drain(active, cycle.snapshot):
        return Outcome("cannot", cause, _WAIT_OR_EVICT if can_evict else _WAIT)
    return Outcome("would_drain")


async def send(
    pilots: Sequence[Pilot], backends: Mapping[str, OpenBackend], *, evict: bool
) -> dict[str, Outcome]:
    """The outcome for each pilot, by its name. A backend that fails does not stop the others."""
    parts = (
        _send_to(opened, deque(pilot for pilot in pilots if pilot.group.backend == name), evict)
        for name, opened in backends.items()
    )
    return {name: outcome for part in await asyncio.gather(*parts) for name, outcome in part.items()}


async def _send_to(opened: OpenBackend, unsent: deque[Pilot], evict: bool) -> dict[str, Outcome]:
    call = opened.backend.evict if evict else partial(opened.backend.drain, reason=DrainReason.OPERATOR)
    outcomes: dict[str, Outcome] = {}
    failures = 0

    async def send_until_empty() -> None:
        nonlocal failures
        while unsent and failures < MOST_FAILURES:
            pilot = unsent.popleft()
            try:
                await opened.call(partial(call, pilot))
            except Exception as error:
                outcomes[pilot.name] = Outcome("failed", error_text(error), _REPEAT)
                failures += not isinstance(error, Changed)
            else:
                outcomes[pilot.name], failures = Outcome("evicted" if evict else "asked"), 0

    await asyncio.gather(*(send_until_empty() for _ in range(opened.backend.concurrency)))
    given_up = Outcome(
        "failed", f"it was not tried, since calls to backend {opened.name} keep failing", _REPEAT
    )
    return outcomes | {pilot.name: given_up for pilot in unsent}
