"""One cycle: observe, learn, fit, plan, act."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from provisioner import pilot as pilots
from provisioner.backend import make_backend
from provisioner.config.settings import Settings
from provisioner.engine import Cycle
from provisioner.model import Flavor, FlavorId, SlotAd, SlotTemplate, Snapshot
from provisioner.planning import Plan, plan
from provisioner.pool import ads
from provisioner.pool.access import expiry, tokens_in
from provisioner.pool.fitting import FlavorDescription
from provisioner.pool.match_cache import MatchCache
from provisioner.pool.reader import PoolReader
from provisioner.pool.schedd import JobQuery
from provisioner.service.actor import Actor, Term
from provisioner.service.launches import make_launch
from provisioner.sources import cancel, wait_for
from provisioner.state import Evidence, learn
from provisioner.state.slot_ads import MAX_ADS

log = logging.getLogger(__name__)

CLOCK_STEP = 30


class Provisioner:
    def __init__(self, settings: Settings, term: Term) -> None:
        self.settings, self._term = settings, term
        self.pool = PoolReader(settings.pool, settings.service.name)
        self.fits = MatchCache(self.pool.workers)
        self.actors = {name: Actor(make_backend(settings, name), term) for name in settings.backends}
        self._evidence, self._plan = Evidence(), Plan()
        self._templates: dict[FlavorId, tuple[Flavor, SlotTemplate]] = {}

    async def cycle(self, patience: float | None) -> Cycle:
        """`patience` is how long each step waits for its readings; None waits for their deadlines."""
        began, settings, actors = time.monotonic(), self.settings, list(self.actors.values())
        term = self._term()
        for actor in actors:
            actor.refresh()
        await wait_for([actor.source for actor in actors], patience)
        flavors = [flavor for actor in actors for flavor in actor.observation().flavors]
        legacy = any(pilot.inherited for actor in actors for pilot in actor.observation().pilots)
        await self.pool.read(*self._questions(flavors), legacy, patience)

        if time.time() < self._evidence.at - CLOCK_STEP:
            self._forget()
        snapshot = self._snapshot()
        self._evidence = evidence = learn(snapshot, settings, self._evidence)
        known = {flavor.id: flavor for each in snapshot.backends.values() for flavor in each.flavors}
        queues = await self.fits.attach(snapshot.queues, self._offers(known.values()), patience)
        pending = any(c.blocked == ("not_evaluated", "") for queue in queues for c in queue.classes)
        snapshot = replace(snapshot, queues=queues, complete=snapshot.complete and not pending)
        self._plan = plan(snapshot, settings, evidence, self._plan)

        # A cycle begun as a standby stays one. The election sets off the next at once.
        if acted := term is not None and term == self._term():
            self._act(snapshot, known)
        return Cycle(
            settings,
            snapshot,
            evidence,
            self._plan,
            (*self.pool.states(), *(actor.source.state() for actor in actors)),
            acted,
            time.monotonic() - began,
            self.errors(),
            {name: actor.launches for name, actor in self.actors.items()},
            self.token_expiry(),
        )

    def _forget(self) -> None:
        """As after a restart. Otherwise every pause would last until the clock had caught up."""
        log.warning("the clock went back by %.0f s", self._evidence.at - time.time())
        self._evidence, self._plan = Evidence(), Plan()

    def _snapshot(self) -> Snapshot:
        actors = self.actors
        return Snapshot(
            time.time(),
            self.pool.queues(),
            self.pool.view(),
            {name: actor.observation() for name, actor in actors.items()},
            frozenset(name for name, actor in actors.items() if not actor.is_read),
            tuple(pilot for actor in actors.values() for pilot in actor.launching()),
            tuple(result for actor in actors.values() for result in actor.take_results()),
            self.pool.is_complete(),
        )

    def _template(self, flavor: Flavor) -> SlotTemplate:
        if flavor.id not in self._templates or self._templates[flavor.id][0] != flavor:
            self._templates[flavor.id] = (flavor, pilots.slot_template(self.settings, flavor))
        return self._templates[flavor.id][1]

    def _questions(self, flavors: Iterable[Flavor]) -> tuple[JobQuery, frozenset[str]]:
        """What to ask of jobs, and of slots, so that our own side of a match can be evaluated."""
        of_jobs: set[str] = set()
        of_slots: set[str] = set()
        waits = set()
        for flavor in flavors:
            policy = self.settings.policy(flavor.id)
            waits.add(policy.min_job_wait)
            of_jobs |= {name for _, name in ads.references(policy.job_filter)}
            template = self._template(flavor).attributes
            real = (ad.attributes for ad in self._evidence.slot_ads.of(flavor.id))
            for attributes in (template, *real):
                own = {name.lower() for name in attributes}
                for scope, name in (found for text in attributes.values() for found in ads.references(text)):
                    if scope == "target" or (not scope and name.lower() not in own):
                        of_jobs.add(name)
                    if scope != "target" and name.lower() not in own and attributes is template:
                        of_slots.add(name.lower())
        question = JobQuery(self.settings.pool.job_filter, frozenset(of_jobs), tuple(sorted(waits - {0})))
        return question, frozenset(of_slots)

    def _offers(self, flavors: Iterable[Flavor]) -> list[FlavorDescription]:
        evidence = self._evidence
        outdated: dict[FlavorId, dict[str, SlotAd]] = defaultdict(dict)
        for live in evidence.pilots.active.values():
            if live.slot and not evidence.pilots.is_current(live.pilot):
                outdated[live.pilot.group.flavor_id][live.slot.ad.id] = live.slot.ad
        offers = []
        for flavor in flavors:
            policy = self.settings.policy(flavor.id)
            current = evidence.slot_ads.of(flavor.id)
            life = (policy.pilot.lifetime, policy.pilot.retirement)
            others = tuple(outdated[flavor.id].values())[:MAX_ADS]
            offers.append(
                FlavorDescription(flavor, self._template(flavor), policy.job_filter, *life, current, others)
            )
        return offers

    def _act(self, snapshot: Snapshot, flavors: Mapping[FlavorId, Flavor]) -> None:
        period = snapshot.pool.negotiation_period
        for name, actor in self.actors.items():
            actor.drop_unsent(lambda pilot: pilot.name in self._plan.surplus)
            launches = (
                make_launch(grant, flavors[grant.pilot.group.flavor_id], self.settings, period, snapshot.now)
                for grant in self._plan.grants
                if grant.pilot.group.backend == name
            )
            actor.act(launches, (each for each in self._plan.removals if each.pilot.group.backend == name))

    def errors(self) -> dict[str, str]:
        return {
            name: f"{kind} failed: {text}"
            for name, a in self.actors.items()
            for kind, text in a.errors.items()
        }

    def token_expiry(self) -> dict[str | None, float]:
        tokens: dict[str | None, tuple[str, ...]] = {None: self.pool.workers.tokens}
        tokens |= {name: tokens_in(actor.token or "") for name, actor in self.actors.items()}
        latest = {
            owner: max((expiry(t) or float("inf") for t in some), default=0) for owner, some in tokens.items()
        }
        return {owner: at for owner, at in latest.items() if 0 < at < float("inf")}

    async def reconfigure(self, settings: Settings) -> None:
        """Between cycles. Evidence, and launches that are under way, are kept."""
        backends = {name: make_backend(settings, name) for name in settings.backends}
        old, self.settings, self._templates = self.settings, settings, {}
        if settings.pool != old.pool:
            await cancel([self.fits.task])
            await self.pool.close()
            self.pool = PoolReader(settings.pool, settings.service.name)
            self.fits = MatchCache(self.pool.workers)
        for name, actor in self.actors.items():
            actor.drop_unsent()
            if name not in backends:
                await actor.close()
            elif settings.backends[name] != old.backends[name]:
                actor.reconfigure(backends[name])
        self.actors = {
            name: self.actors.get(name) or Actor(each, self._term) for name, each in backends.items()
        }

    async def finish(self) -> None:
        """Waits for the launches and removals that are under way."""
        await asyncio.gather(*(actor.finish() for actor in self.actors.values()))

    async def close(self) -> None:
        await cancel([self.fits.task])
        await asyncio.gather(self.pool.close(), *(actor.close() for actor in self.actors.values()))
