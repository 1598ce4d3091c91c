"""Promise 1: which pilots to remove. None whose container has run, unless it has ended."""

from collections import defaultdict
from collections.abc import Iterator

from provisioner.config.settings import Settings
from provisioner.model import FAILURES, Cause, Group, Pilot, Snapshot, State
from provisioner.planning.evidence import Evidence, Live
from provisioner.planning.learning import MEMORY
from provisioner.planning.results import Removal
from provisioner.planning.supply import Supply


def surplus(snapshot: Snapshot, evidence: Evidence, supply: Supply, in_the_way: set[str]) -> dict[str, int]:
    """Unstarted pilots that nothing needs, each with the cycles for which that has been so."""
    if not snapshot.complete:
        return {}
    alike: dict[object, list[Live]] = defaultdict(list)
    names = []
    for live in filter(_is_unstarted, [live for live in evidence.live.values() if not live.slot]):
        outdated = supply.is_obsolete(live) or (live.problem and not evidence.is_current(live.pilot))
        if outdated or live.pilot.name in in_the_way:
            names.append(live.pilot.name)
        elif live.state is State.QUEUED and not live.problem:
            alike[live.pilot.group, live.pilot.gpu_models].append(live)
    for queued in alike.values():
        needed = sum(live.pilot.name in supply.used for live in queued)
        queued.sort(key=lambda live: (live.pilot.created, live.pilot.name))
        names += [live.pilot.name for live in reversed(queued[needed:])]
    return {name: evidence.surplus.get(name, 0) + 1 for name in names}


def _is_unstarted(live: Live) -> bool:
    pilot = live.pilot
    has_run = pilot.started is not None or live.state not in (State.QUEUED, State.STARTING)
    return not (has_run or pilot.terminating or pilot.inherited)


def removals(
    snapshot: Snapshot, settings: Settings, evidence: Evidence, cycles: dict[str, int]
) -> list[Removal]:
    found = []
    for name, count in cycles.items():
        live = evidence.live[name]
        withdraw = settings.backends[live.pilot.group.backend].withdraw
        if withdraw and live.listed and count >= settings.scaling.withdraw_after:
            found.append(Removal(live.pilot, "surplus"))
    withdrawn = {removal.pilot.name for removal in found}
    for name, live in evidence.live.items():
        if live.problem and _is_unstarted(live) and name not in withdrawn:
            age = snapshot.now - (live.pilot.placed or live.pilot.created)
            if age > settings.backends[live.pilot.group.backend].start_timeout:
                found.append(Removal(live.pilot, "stuck"))
    found += [Removal(pilot, "ended") for pilot in _cleared(snapshot.now, settings, evidence)]
    by_backend = defaultdict(list)
    for removal in found:
        by_backend[removal.pilot.group.backend].append(removal)
    most = settings.scaling.removals_per_cycle
    return [
        each for backend, some in by_backend.items() if backend not in snapshot.unread for each in some[:most]
    ]


def _cleared(now: float, settings: Settings, evidence: Evidence) -> Iterator[Pilot]:
    """All but those that the operator may want to read, or that a restart rebuilds the evidence from."""
    kept: dict[tuple[Group, str], int] = defaultdict(int)
    for pilot in sorted(evidence.ended.values(), key=lambda pilot: (-pilot.created, pilot.name)):
        ending = pilot.ending
        assert ending
        if pilot.inherited or pilot.terminating:
            continue
        if ending.cause in FAILURES or pilot.name in evidence.strikes:
            kind, most = "failure", settings.scaling.keep_failures
        else:
            kind, most = (
                ("worked" if ending.jobs_run else "idle"),
                int(ending.cause in (Cause.IDLE, Cause.LIFETIME)),
            )
        if kept[pilot.group, kind] < most and now - ending.at < MEMORY:
            kept[pilot.group, kind] += 1
        else:
            yield pilot
