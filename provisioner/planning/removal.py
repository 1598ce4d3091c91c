"""Which pilots to remove. Never one whose container has run, unless it has ended."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

from provisioner.model import FAILURES, FlavorId, Group, Pilot, State
from provisioner.planning.results import Plan, Removal
from provisioner.planning.situation import Situation
from provisioner.state.faults import NORMAL_ENDS
from provisioner.state.pilots import MAX_AGE, ActivePilot

EARLY = 0.75  # of the poll interval. Cycles that submissions start sooner do not hasten a withdrawal


def surplus(
    situation: Situation, used: Set[str], for_others: Set[str], before: Plan
) -> tuple[Mapping[str, int], float]:
    """Unstarted pilots that nothing needs, each with its number of such cycles; and when one last counted."""
    if not situation.snapshot.complete:  # nothing is withdrawn in such a cycle, and no count starts again
        return before.surplus, before.counted_at
    counts = situation.now - before.counted_at >= EARLY * situation.settings.service.poll_interval
    pilots, names = situation.evidence.pilots, []
    shares = (share for by_submitter in situation.queue_shares.values() for share in by_submitter.values())
    to_withdraw = {*for_others, *(pilot.name for share in shares for pilot in share.excess)}
    if any(queue.classes and not queue.ok for queue in situation.snapshot.queues):
        to_withdraw.clear()  # the jobs of an unread schedd could not get new pilots in their place
    alike: dict[object, list[Pilot]] = defaultdict(list)
    for each in filter(_is_unstarted, [each for each in pilots.active.values() if not each.slot]):
        outdated = situation.is_obsolete(each) or situation.has_outdated_problem(each)
        if outdated or each.pilot.name in to_withdraw:
            names.append(each.pilot.name)
        elif each.state is State.QUEUED and not each.problem:
            alike[each.pilot.group, each.pilot.gpu_models, each.pilot.made_for].append(each.pilot)
    for queued in alike.values():
        needed = sum(pilot.name in used for pilot in queued)
        queued.sort(key=lambda pilot: (pilot.created, pilot.name))
        names += [pilot.name for pilot in reversed(queued[needed:])]
    cycles = {name: before.surplus[name] + counts if name in before.surplus else 1 for name in names}
    return cycles, situation.now if counts or not before.surplus else before.counted_at


def _is_unstarted(each: ActivePilot) -> bool:
    pilot = each.pilot
    has_run = pilot.started is not None or each.state not in (State.QUEUED, State.STARTING)
    return not (has_run or pilot.terminating or pilot.inherited)


def removals(
    situation: Situation,
    surplus_for: Mapping[str, int],
    probes: Mapping[FlavorId | Group, bool],
    at_once: Sequence[Pilot],
) -> Iterator[Removal]:
    """`probes` says where a probe is wanted, and whether a quota stops it there."""
    found = {
        pilot.name: Removal(pilot, "surplus") for pilot in (*at_once, *_withdrawn(situation, surplus_for))
    }
    for pilot in _stuck(situation, probes):
        found.setdefault(pilot.name, Removal(pilot, "stuck"))
    by_backend = defaultdict(list)
    for removal in (*found.values(), *(Removal(pilot, "ended") for pilot in _ended(situation))):
        by_backend[removal.pilot.group.backend].append(removal)
    for backend, some in by_backend.items():
        if backend not in situation.snapshot.unread:
            yield from some[: situation.settings.scaling.removals_per_cycle]


def _withdrawn(situation: Situation, surplus_for: Mapping[str, int]) -> Iterator[Pilot]:
    settings = situation.settings
    for name, cycles in surplus_for.items() if situation.snapshot.complete else ():
        each = situation.evidence.pilots.active[name]
        withdraw = settings.backends[each.pilot.group.backend].withdraw
        if withdraw and each.listed and cycles >= settings.scaling.withdraw_after:
            yield each.pilot


def _stuck(situation: Situation, probes: Mapping[FlavorId | Group, bool]) -> list[Pilot]:
    overdue = [e.pilot for some in situation.stuck.values() for e in some if e.overdue and _is_unstarted(e)]
    signs = [p for p in overdue if not (any(p.made_for) or situation.is_over_budget(p.group))]
    kept = {_sign_of_pause(situation, where, signs, probes) for where in situation.pauses.of_broken_pilots}
    return [pilot for pilot in overdue if pilot.name not in kept]


def _sign_of_pause(
    situation: Situation,
    where: FlavorId | Group,
    overdue: Sequence[Pilot],
    probes: Mapping[FlavorId | Group, bool],
) -> str | None:
    """The stuck pilot that stays while jobs wait, so that a restart finds the pause again."""
    flavor = FlavorId(*where[:2])
    if where != flavor and flavor in situation.pauses.of_broken_pilots:
        return None  # the flavor's will do
    is_probed = any(not each.problem for each in situation.probes.get(where, ()))
    if situation.snapshot.complete and where not in probes and not is_probed:
        return None
    stuck = sum(len(some) for group, some in situation.stuck.items() if where in (group, group.flavor_id))
    if probes.get(where) and stuck == 1:
        return None  # it may hold the quota that the probe needs
    pilots = (pilot for pilot in overdue if where in (pilot.group, pilot.group.flavor_id))
    return max(((pilot.created, pilot.name) for pilot in pilots), default=(0, None))[1]


def _ended(situation: Situation) -> Iterator[Pilot]:
    """All but those that the operator may want to read, or that a restart rebuilds the evidence from."""
    evidence = situation.evidence
    kept: Counter[tuple[Group, str]] = Counter()
    for pilot in sorted(evidence.pilots.ended.values(), key=lambda pilot: (-pilot.created, pilot.name)):
        ending = pilot.ending
        assert ending
        if pilot.inherited or pilot.terminating:
            continue
        if ending.cause in FAILURES or pilot.name in evidence.failures.by_pilot:
            # Failures of a job's image must not push out those that show the flavor's own pause.
            kind = "job image" if pilot.made_for.image else "failure"
            most = situation.settings.scaling.keep_failures
        else:
            kind, most = "worked" if ending.jobs_run else "idle", int(ending.cause in NORMAL_ENDS)
        if (
            kept[pilot.group, kind] < most
            and situation.now - ending.at < MAX_AGE
            and not pilot.holds_resources
        ):
            kept[pilot.group, kind] += 1
        else:
            yield pilot
