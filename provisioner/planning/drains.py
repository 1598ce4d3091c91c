"""Which pilots to ask to drain. A draining pilot takes no new job, and ends when its jobs have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from provisioner import image_names
from provisioner.model import DrainReason, FlavorId, Group, Pilot, State, Subgroup
from provisioner.planning import arrivals
from provisioner.planning.results import Arrivals, Drain, Plan
from provisioner.planning.situation import Situation
from provisioner.state.pilots import ActivePilot

LEAST_IDLE_TIME = 10  # after a job, in which a workflow can submit its next one
CLAIM_DELAY = 10  # from a job leaving the queue until the collector shows its claim, at most
OUTDATED_AT_ONCE = 2
OUTDATED_SHARE_AT_ONCE = 0.1  # of a flavor's pilots, if that is more


def find(
    situation: Situation,
    used: Set[str],
    recent: Mapping[Subgroup, Arrivals],
    over_quota: Set[Group],
    spares: Iterable[Pilot],
    for_others: Iterable[Pilot],
) -> list[Drain]:
    """`used` has the pilots that waiting jobs or spares need. `spares` and `for_others` make room."""
    snapshot, chosen = situation.snapshot, dict[str, Drain]()
    found = [*_told_to(situation), *_over_budget(situation), *_no_longer_allowed(situation)]
    found += (Drain(pilot, DrainReason.SPARE) for pilot in spares)
    if snapshot.is_pool_read:
        found += _unneeded(situation, used, recent)
        found += _outdated(situation, over_quota)
        found += (Drain(pilot, DrainReason.FAIR_SHARE) for pilot in for_others)
    for drain in found:
        chosen.setdefault(drain.pilot.name, drain)
    return [each for each in chosen.values() if each.pilot.group.backend not in snapshot.unread]


def released(situation: Situation, used: Set[str], before: Plan) -> dict[str, float]:
    """The pilots that a job needed until a moment ago. It may have started on them, so they stay."""
    recent = {name: at for name, at in before.released.items() if situation.now - at < CLAIM_DELAY}
    return recent | dict.fromkeys(before.needed - used, situation.now)


def _told_to(situation: Situation) -> Iterator[Drain]:
    """By the operator's settings, or by the cluster's administrator."""
    for group, members in situation.evidence.pilots.by_group.items():
        by_setting = situation.settings.policy(group.flavor_id).drain
        for each in members:
            if (by_setting or each.pilot.cordoned) and situation.can_be_drained(each):
                yield Drain(each.pilot, DrainReason.SETTING if by_setting else DrainReason.CORDONED)


def _over_budget(situation: Situation) -> Iterator[Drain]:
    for group, members in situation.evidence.pilots.by_group.items():
        for each in members if situation.is_over_budget(group) else ():
            if situation.can_be_drained(each):
                yield Drain(each.pilot, DrainReason.BUDGET)


def _no_longer_allowed(situation: Situation) -> Iterator[Drain]:
    for (group, (image, user)), members in situation.evidence.pilots.by_subgroup.items():
        name = image_names.parse(image) if image and group.flavor_id in situation.flavors else None
        if user and situation.namesakes.are_certain:
            reason = DrainReason.UNTRUSTED_SCHEDD
        elif name and not name.is_allowed(situation.settings.policy(group.flavor_id).pilot.job_images):
            reason = DrainReason.OUTDATED
        else:
            continue
        yield from (Drain(each.pilot, reason) for each in members if situation.can_be_drained(each))


def _unneeded(situation: Situation, used: Set[str], recent: Mapping[Subgroup, Arrivals]) -> Iterator[Drain]:
    for subgroup, members in situation.evidence.pilots.by_subgroup.items():
        idle = [each for each in members if each.state is State.IDLE and each.pilot.name not in used]
        if not (idle and situation.idle_pilots_leave(subgroup.group.flavor_id)):
            continue
        # New pilots stay first, and then those with the most time left until their idle limit.
        idle.sort(key=lambda each: (each.claimed, -each.idle_since))
        likely = arrivals.likely(recent[subgroup])
        for place, each in enumerate(idle):
            is_expected = place < likely and not _may_take_a_small_job(situation, each)
            just_had_a_job = each.claimed and situation.now - each.idle_since < LEAST_IDLE_TIME
            if not (is_expected or just_had_a_job) and situation.can_be_drained(each):
                yield Drain(each.pilot, DrainReason.UNNEEDED)


def _may_take_a_small_job(situation: Situation, each: ActivePilot) -> bool:
    """Whether it may do so before the next cycle could ask it to leave. It would then run mostly empty."""
    group = each.pilot.group
    flavor = situation.flavors.get(group.flavor_id)
    if group.shape.cpus == 1 or (flavor and flavor.shapes):
        return False
    return situation.reserved_until(each) < situation.now + 1.5 * situation.settings.service.poll_interval


def _outdated(situation: Situation, over_quota: Set[Group]) -> Iterator[Drain]:
    pilots = situation.evidence.pilots
    by_flavor: dict[FlavorId, list[ActivePilot]] = defaultdict(list)
    for group, members in pilots.by_group.items():
        if len(pilots.current[group]) < len(members):
            by_flavor[group.flavor_id] += (each for each in members if pilots.is_outdated(each.pilot))
    for flavor, outdated in by_flavor.items():
        wanted = [group.shape for group in over_quota if group.flavor_id == flavor]
        at_once = _replaced_at_once(situation, flavor, outdated, bool(wanted))
        free = at_once - sum(each.is_draining for each in outdated)
        staying = [each for each in outdated if each.state in (State.IDLE, State.BUSY)]
        if flavor not in situation.evidence.flavors.proven:  # one pilot must make enough room
            staying = [each for each in staying if all(map(each.pilot.group.shape.holds, wanted))]
        # An idle pilot makes room at once.
        staying.sort(key=lambda each: (each.state is State.BUSY, each.pilot.created))
        for each in [each for each in staying if situation.can_be_drained(each)][: max(0, free)]:
            yield Drain(each.pilot, DrainReason.OUTDATED)


def _replaced_at_once(
    situation: Situation, flavor: FlavorId, outdated: Sequence[ActivePilot], quota_is_full: bool
) -> int:
    """Old pilots that work are given up only while new ones are known to work too."""
    evidence = situation.evidence
    new = sum(len(some) for group, some in evidence.pilots.current.items() if group.flavor_id == flavor)
    is_failing = any(where[:2] == flavor for where in situation.pauses.of_broken_pilots)
    if is_failing or situation.settings.policy(flavor).paused:
        return 0
    if flavor in evidence.flavors.proven:
        return max(OUTDATED_AT_ONCE, int(OUTDATED_SHARE_AT_ONCE * (new + len(outdated))))
    # Under a full quota, no new pilot could ever show that it works. So one old pilot makes room.
    ended = (pilot for pilot in evidence.pilots.ended.values() if pilot.group.flavor_id == flavor)
    return int(quota_is_full and not new and not any(map(evidence.pilots.is_current, ended)))
