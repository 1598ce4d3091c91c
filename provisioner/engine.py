"""One cycle: observe, learn, fit, plan, act. The service, the commands and the simulator all run this."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from provisioner.config.settings import Settings
from provisioner.flavor_ads import FlavorAds
from provisioner.model import Flavor, LaunchResult, Observation, Pilot, PoolView, Queue, Snapshot
from provisioner.planning import Plan, plan
from provisioner.pool.fitting import FlavorDescription
from provisioner.pool.schedd import JobQuery
from provisioner.reasons import Reason, Why
from provisioner.runtime import Runtime, Term
from provisioner.sources import SourceState
from provisioner.state import Evidence, learn
from provisioner.usage import Spent

log = logging.getLogger(__name__)

CLOCK_STEP = 30  # if the clock goes back further than this, the evidence is dropped


@dataclass(frozen=True)
class Cycle:
    """What one cycle saw and decided. Nothing changes it later, so any thread may read it."""

    settings: Settings
    snapshot: Snapshot
    evidence: Evidence
    plan: Plan
    sources: tuple[SourceState, ...] = ()
    acted: bool = False  # False in a dry run, and on a replica that is not the leader
    seconds: float = 0
    errors: Mapping[str, str] = field(
        default_factory=dict
    )  # backend -> the latest error of each kind of call
    launches: Mapping[str, int] = field(default_factory=dict)  # backend -> all that it has accepted
    token_expiry: Mapping[str | None, float] = field(default_factory=dict)  # by backend; None is the pool's
    warnings: tuple[str, ...] = ()  # about the ledger, and what feeds it

    def answered(self, kind: str) -> bool:
        return any(source.ok for source in self.sources if source.kind == kind)


class Pool(Protocol):
    """The HTCondor pool: its latest readings, and its matchmaking."""

    async def read(
        self, query: JobQuery, slot_attributes: frozenset[str], legacy: bool, wait_timeout: float | None, /
    ) -> None: ...

    def queues(self) -> tuple[Queue, ...]: ...

    def view(self) -> PoolView: ...

    def is_complete(self) -> bool: ...

    async def fit(
        self, queues: Sequence[Queue], flavors: Sequence[FlavorDescription], wait_timeout: float | None, /
    ) -> tuple[Queue, ...]:
        """The same queues, with the fits of their job classes."""

    def states(self) -> Sequence[SourceState]: ...

    def token_expiry(self) -> float | None: ...


@dataclass(frozen=True)
class BackendsView:
    """The backends at one moment."""

    observations: Mapping[str, Observation]
    unread: frozenset[str] = frozenset()
    launching: tuple[Pilot, ...] = ()
    states: tuple[SourceState, ...] = ()
    errors: Mapping[str, str] = field(default_factory=dict)
    launches: Mapping[str, int] = field(default_factory=dict)
    token_expiry: Mapping[str, float] = field(default_factory=dict)


class Backends(Protocol):
    """All the places that start pilots."""

    async def read(self, term: int | None, wait_timeout: float | None, /) -> None: ...

    def view(self) -> BackendsView: ...

    def take_launch_results(self) -> tuple[LaunchResult, ...]:
        """Those since the last call, in order."""

    def act(self, plan: Plan, snapshot: Snapshot, /) -> None:
        """Starts the launches and removals, and does not wait for them."""


class Engine:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        pool: Pool,
        backends: Backends,
        term: Term,
        spent: Callable[[], Mapping[str, Spent]] = dict,
    ) -> None:
        """`spent` gives the ledger's latest totals for the backends that have a budget. It must not wait."""
        self._runtime, self._backends, self._term, self._spent = runtime, backends, term, spent
        self._forget()
        self.reconfigure(settings, pool)

    def reconfigure(self, settings: Settings, pool: Pool) -> None:
        """Call it between steps. The evidence is kept."""
        self.settings, self._pool, self._flavor_ads = settings, pool, FlavorAds(settings)

    def _forget(self) -> None:
        self._evidence, self._plan, self._observed_at = Evidence(), Plan(), 0.0

    async def step(self, wait_timeout: float | None = None) -> Cycle:
        """Each kind of reading is awaited for `wait_timeout`, or with None until its own deadline."""
        began, term, settings = self._runtime.monotonic(), self._term(), self.settings
        snapshot, backends = await self._observe(term, wait_timeout)
        self._evidence = await self._runtime.run(partial(learn, snapshot, settings, self._evidence))
        snapshot = await self._fit(snapshot, wait_timeout)
        self._plan = await self._runtime.run(partial(plan, snapshot, settings, self._evidence, self._plan))
        # A replica that was elected during the cycle read the backends too early to act on them.
        if acted := term is not None and term == self._term():
            self._backends.act(self._plan, snapshot)
        token_expiry: dict[str | None, float] = dict(backends.token_expiry.items())
        if expires := self._pool.token_expiry():
            token_expiry[None] = expires
        return Cycle(
            settings,
            snapshot,
            self._evidence,
            self._plan,
            (*self._pool.states(), *backends.states),
            acted,
            self._runtime.monotonic() - began,
            backends.errors,
            backends.launches,
            token_expiry,
        )

    async def _observe(self, term: int | None, wait_timeout: float | None) -> tuple[Snapshot, BackendsView]:
        await self._backends.read(term, wait_timeout)
        observations = self._backends.view().observations.values()
        legacy = any(pilot.inherited for each in observations for pilot in each.pilots)
        query, slot_attributes = self._flavor_ads.queries(_flavors(observations), self._evidence)
        await self._pool.read(query, slot_attributes, legacy, wait_timeout)

        now, launch_results = self._runtime.now(), self._backends.take_launch_results()
        if now < self._observed_at - CLOCK_STEP:  # every pause would last until the clock had caught up
            log.warning("the clock went back by %.0f s", self._observed_at - now)
            self._forget()
            launch_results = ()
        self._observed_at = now
        backends = self._backends.view()  # again, since a late reading may have arrived
        snapshot = Snapshot(
            now,
            self._pool.queues(),
            self._pool.view(),
            backends.observations,
            backends.unread,
            backends.launching,
            launch_results=launch_results,
            complete=self._pool.is_complete(),
            has_unread_schedd=any(each.kind == "schedd" and not each.ok for each in self._pool.states()),
            spent=self._spent(),
        )
        return snapshot, backends

    async def _fit(self, snapshot: Snapshot, wait_timeout: float | None) -> Snapshot:
        flavors = self._flavor_ads.descriptions(snapshot.flavors, self._evidence)
        queues = await self._pool.fit(snapshot.queues, flavors, wait_timeout)
        # Jobs beyond the limit on classes have this reason with a detail. They must not stop withdrawals.
        pending = Why(Reason.NOT_EVALUATED)
        complete = snapshot.complete and all(each.blocked != pending for q in queues for each in q.classes)
        return replace(snapshot, queues=queues, complete=complete)


def _flavors(observations: Iterable[Observation]) -> list[Flavor]:
    return [flavor for observation in observations for flavor in observation.flavors]
