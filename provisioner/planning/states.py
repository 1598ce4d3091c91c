"""Joins what backends and the collector say of each pilot."""

from collections import defaultdict
from dataclasses import replace

from provisioner.config.settings import Settings
from provisioner.model import COLLECTOR_REFILL, Cause, Ending, Pilot, Snapshot, State
from provisioner.planning.evidence import Evidence, Live

REGISTRATION_SLACK = 60
RECORD_DELAY = 30  # from leaving the pool to being listed as ended


def follow(snapshot: Snapshot, settings: Settings, before: Evidence) -> Evidence:
    """The evidence with today's live and ended pilots."""
    live, ended = {}, {}
    for observation in snapshot.backends.values():
        for pilot in observation.pilots:
            if pilot.ending:
                ended[pilot.name] = pilot
            else:
                live[pilot.name] = _live(pilot, before.live.get(pilot.name), snapshot, settings)
    for pilot in snapshot.launching:
        if pilot.name not in live and pilot.name not in ended:
            live[pilot.name] = Live(pilot, State.QUEUED, listed=False)
    just_ended = [pilot for name, pilot in ended.items() if name not in before.ended]
    just_ended += [
        _vanished(last, snapshot.now)
        for name, last in before.live.items()
        if last.listed
        and name not in live
        and name not in ended
        and last.pilot.group.backend in snapshot.backends
    ]
    groups = defaultdict(list)
    for each in sorted(live.values(), key=lambda each: each.pilot.created):
        groups[each.pilot.group].append(each)
    return replace(before, live=live, groups=dict(groups), ended=ended, just_ended=tuple(just_ended))


def collector_was_there(pilot: Pilot, snapshot: Snapshot) -> bool:
    """Whether the collector has been up for all of the pilot's run. If not, it proves nothing."""
    return snapshot.pool.ok and snapshot.pool.steady_since <= (pilot.started or pilot.created)


def _live(pilot: Pilot, last: Live | None, snapshot: Snapshot, settings: Settings) -> Live:
    now, pool = snapshot.now, snapshot.pool
    slot = pool.slots.get(pilot.name)
    claimed = bool(last and last.claimed)
    if slot is None:
        refilled = pool.ok and now - pool.steady_since > COLLECTOR_REFILL
        trusted = refilled or collector_was_there(pilot, snapshot)
        if last and last.state not in (State.QUEUED, State.STARTING):
            if trusted or not last.slot:  # it has left the pool
                since = last.missing_since or now
                # If it left unclaimed, its exit record may call for a pause: it is not replaced before then.
                if not (claimed or pilot.terminating) and now - since < RECORD_DELAY:
                    return last._replace(pilot=pilot, missing_since=since)
                return Live(pilot, State.RETIRING, None, claimed, missing_since=since)
            slot = last.slot
        else:
            return Live(pilot, pilot.state, problem=_problem(pilot, now, settings, trusted))
    if pilot.started is None:  # the backend lags behind the collector
        pilot = replace(pilot, started=now)
    retiring = pilot.terminating or now >= slot.retires
    state = State.RETIRING if retiring else State.BUSY if slot.running else State.IDLE
    claimed_at = last.claimed_at if last else 0
    if last and not claimed:
        claimed_at = min([now, *(at for at, _ in slot.claims)])
    return Live(
        pilot, state, slot, claimed or slot.running > 0 or slot.jobs_started > 0, claimed_at=claimed_at
    )


def _problem(pilot: Pilot, now: float, settings: Settings, collector_trusted: bool) -> str:
    if pilot.stuck:
        return pilot.detail or "it cannot start"
    if pilot.state is State.QUEUED:
        return ""
    policy = settings.policy(pilot.group.flavor_id)
    if pilot.started is None:
        late = now - (pilot.placed or pilot.created) > policy.backend.start_timeout
        return (
            f"it has not started within `start_timeout` ({pilot.detail or 'no cause given'})" if late else ""
        )
    late = now - pilot.started > policy.pilot.connect_timeout + REGISTRATION_SLACK
    return "it runs, but has not appeared in the collector" if late and collector_trusted else ""


def _vanished(last: Live, now: float) -> Pilot:
    if last.pilot.started is not None:
        ending = Ending(Cause.VANISHED, now)
    else:
        ending = Ending(Cause.STUCK if last.problem else Cause.WITHDRAWN, now, last.problem)
    return replace(last.pilot, state=State.ENDED, ending=ending)
