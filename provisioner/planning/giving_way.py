"""Spares give their place to pilots that are made for a user, or for another image."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from provisioner.model import DrainReason, FlavorId, Pilot, Purpose, State, Subgroup
from provisioner.planning.allocator import Outcome
from provisioner.planning.results import Drain
from provisioner.planning.situation import Situation

PATIENCE = 60  # a pilot that is still queued after so long waits for something other than a spare's place


class GivingWay:
    """Counts down the spares, during one plan."""

    def __init__(self, situation: Situation, spares: Mapping[Subgroup, Sequence[str]]) -> None:
        self._situation, self._kinds = situation, list(spares)
        self._placed: dict[FlavorId, list[Pilot]] = defaultdict(list)
        self._queued: dict[FlavorId, list[Pilot]] = defaultdict(list)
        self._leaving: Counter[FlavorId] = Counter()
        self.flavors: set[FlavorId] = set()  # on which a pilot needs room. They get no new spares now
        self.to_drain: list[Drain] = []
        active = situation.evidence.pilots.active
        for each in (active[name] for names in spares.values() for name in names):
            flavor = each.pilot.group.flavor_id
            if each.state is not State.QUEUED and situation.can_be_drained(each):
                self._placed[flavor].append(each.pilot)
            elif (
                each.state is State.QUEUED and each.listed and situation.settings.backends[flavor[0]].withdraw
            ):
                self._queued[flavor].append(each.pilot)
        for each in active.values() if spares else ():
            is_spare = each.pilot.purpose is Purpose.SPARE and not each.claimed
            self._leaving[each.pilot.group.flavor_id] += is_spare and each.is_leaving
        for pilot, state, *_ in situation.on_their_way.values() if spares else ():
            if state is State.QUEUED and pilot.job_class and situation.now - pilot.created < PATIENCE:
                self._make_room(Subgroup(pilot.group, pilot.made_for), 1)

    @property
    def to_withdraw(self) -> list[Pilot]:
        """Queued spares would take the free place first."""
        return [pilot for flavor in sorted(self.flavors) for pilot in self._queued[flavor]]

    def make_room(self, outcome: Outcome) -> int:
        """For the granted pilots, and those that a quota stops. Returns how many of these will have room."""
        group, request, granted, limit = outcome
        needed = Subgroup(group, request.made_for)
        self._make_room(needed, granted)
        is_short = limit and limit.quota is not None and group.shape.cost[limit.resource] <= limit.quota
        return self._make_room(needed, request.pilots - granted) if is_short else 0

    def _make_room(self, needed: Subgroup, pilots: int) -> int:
        if not (pilots and any(_can_give_way(each, needed) for each in self._kinds)):
            return 0
        flavor = needed.group.flavor_id
        self.flavors.add(flavor)
        leaving = min(pilots, self._leaving[flavor])
        self._leaving[flavor] -= leaving
        fitting = [p for p in self._placed[flavor] if _can_give_way(Subgroup(p.group, p.made_for), needed)]
        # A spare inside the same image goes first, since its node has that image.
        fitting.sort(key=lambda each: (each.made_for.image != needed.made_for.image, each.group))
        for pilot in (chosen := fitting[: pilots - leaving]):
            self._placed[flavor].remove(pilot)
            self.to_drain.append(Drain(pilot, DrainReason.SPARE))
        return leaving + len(chosen)


def _can_give_way(spare: Subgroup, needed: Subgroup) -> bool:
    is_unusable = spare.made_for != needed.made_for and spare.group.flavor_id == needed.group.flavor_id
    return is_unusable and spare.group.shape.holds(needed.group.shape)
