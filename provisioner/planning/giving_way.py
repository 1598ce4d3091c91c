"""Spares give their place to pilots that are made for a user, or for another image."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from provisioner.model import FlavorId, Pilot, State, Subgroup
from provisioner.planning.allocator import Allocator, Outcome
from provisioner.planning.limits import Scope
from provisioner.planning.results import GaveWay
from provisioner.planning.situation import Situation

PATIENCE = 60  # for a spare to leave, and for a pilot to take its place


class GivingWay:
    """Counts down the spares, during one plan."""

    def __init__(
        self,
        situation: Situation,
        spares: Mapping[Subgroup, Sequence[str]],
        allocator: Allocator,
        before: Sequence[GaveWay],
    ) -> None:
        self._situation, self._kinds, self._allocator = situation, list(spares), allocator
        self._spares = [situation.evidence.pilots.active[name] for names in spares.values() for name in names]
        self._earlier: dict[Subgroup, list[GaveWay]] = defaultdict(list)
        for each in before:
            if situation.now - each.at < PATIENCE:
                self._earlier[each.to].append(each)
        self.flavors: set[FlavorId] = set()  # on which a pilot needs room. They get no new spares now
        self.to_drain: list[Pilot] = []
        self.gave_way: list[GaveWay] = []
        for pilot, state, *_ in situation.on_their_way.values() if spares else ():
            if state is State.QUEUED and pilot.job_class and situation.now - pilot.created < PATIENCE:
                self._make_room(Subgroup(pilot.group, pilot.made_for), 1)

    @property
    def to_withdraw(self) -> list[Pilot]:
        """Queued spares would take the free place first."""
        backends = self._situation.settings.backends
        queued = (each.pilot for each in self._spares if each.state is State.QUEUED and each.listed)
        return [p for p in queued if p.group.flavor_id in self.flavors and backends[p.group.backend].withdraw]

    def make_room(self, outcome: Outcome) -> int:
        """For the granted pilots, and those that a quota stops. Returns how many of these will have room."""
        if not self._kinds:
            return 0
        needed, limit = Subgroup(outcome.group, outcome.request.made_for), outcome.stopped_by
        self._make_room(needed, outcome.granted)
        pilots = self._make_room(needed, self._allocator.only_lacks_quota(outcome), limit and limit.scope)
        self._allocator.promise(outcome, pilots)
        return pilots

    def _make_room(self, needed: Subgroup, pilots: int, quota: Scope | None = None) -> int:
        kinds = {each for each in self._kinds if _can_give_way(each, needed, quota)} if pilots > 0 else ()
        if not kinds:
            return 0
        situation = self._situation
        self.flavors.add(needed.group.flavor_id)
        # If a spare has left and the quota is still full, another pilot has taken its place.
        earlier = self._earlier[needed]
        found = [each for each in earlier if not quota or each.spare in situation.evidence.pilots.active][
            :pilots
        ]
        self._earlier[needed] = [each for each in earlier if each not in found]
        fitting = [
            each
            for each in (self._spares if len(found) < pilots else ())
            if (each.pilot.group, each.pilot.made_for) in kinds
            and each.state is not State.QUEUED
            and situation.can_be_drained(each)
        ]
        # A spare inside the same image goes first, since its node has that image.
        fitting.sort(key=lambda each: (each.pilot.made_for.image != needed.made_for.image, each.pilot.group))
        for each in fitting[: pilots - len(found)]:
            self._spares.remove(each)
            self.to_drain.append(each.pilot)
            found.append(GaveWay(each.pilot.name, needed, situation.now))
        self.gave_way += found
        return len(found)


def _can_give_way(spare: Subgroup, needed: Subgroup, quota: Scope | None) -> bool:
    is_unusable = spare.made_for != needed.made_for and spare.group.flavor_id == needed.group.flavor_id
    return (
        is_unusable
        and spare.group.shape.holds(needed.group.shape)
        and (not quota or quota.covers(spare.group))
    )
