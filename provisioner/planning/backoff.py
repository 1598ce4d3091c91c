"""Rule 6: back off and recover. Pauses are derived from strikes, so a restart rebuilds them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from provisioner.config.settings import ScalingSettings
from provisioner.model import FAILURES, Cause, Fit, FlavorId, Group, Hold, Pilot, Purpose, Snapshot, Verdict
from provisioner.planning import overruns
from provisioner.planning.evidence import Evidence, Overruns, Scope, Strike, Wait
from provisioner.planning.states import collector_was_there

FAILURES_TO_PAUSE = 3
SETTLED = 60  # a registered pilot that has run this long did not die at once
MOST_STRIKES = 16  # of one job class on one node: enough to reach any cap


def learn(snapshot: Snapshot, evidence: Evidence) -> Evidence:
    strikes, successes = dict(evidence.strikes), dict(evidence.successes)
    for group in evidence.groups:
        good = []
        for live in evidence.current(group):
            pilot = live.pilot
            if live.problem:
                strikes.setdefault(pilot.name, Strike(pilot, snapshot.now, live.problem, failed=True))
            elif pilot.started is not None:
                strikes.pop(pilot.name, None)  # it came unstuck
                if live.claimed or (live.slot and snapshot.now - pilot.started > SETTLED):
                    good.append((pilot, live.claimed))
        _succeed(successes, group, good, evidence)
    for pilot in filter(evidence.is_current, evidence.just_ended):
        assert pilot.ending
        if strike := _strike(pilot, snapshot, evidence):
            strikes.setdefault(pilot.name, strike)
        if pilot.ending.cause in (Cause.IDLE, Cause.LIFETIME):
            _succeed(successes, pilot.group, [(pilot, bool(pilot.ending.jobs_run))], evidence)
    evidence = replace(evidence, strikes=_latest(strikes.values()))
    for scope, pilot in overruns.good_pilots(snapshot.now, evidence):
        successes[scope] = max(pilot.created, successes.get(scope, -1))
    return replace(evidence, successes=successes)


def _succeed(
    successes: dict[Scope, float], group: Group, good: Sequence[tuple[Pilot, bool]], evidence: Evidence
) -> None:
    """`good` has pilots of the group, the oldest first, each with whether it has had a job."""
    flavor = group.flavor_id
    latest: dict[Scope, float] = {(flavor, pilot.node): pilot.created for pilot, _ in good}
    if good:
        latest[flavor] = latest[group] = good[-1][0].created
    for pilot, claimed in good:
        # A job of another class may have taken the pilot, which says nothing for this one.
        if claimed and _has_moved(evidence.waits.get(pilot.job_class), pilot):
            latest[group, pilot.job_class] = pilot.created
    # A group's paused classes share one probe, which clears whichever of them has moved since.
    if probes := [pilot.created for pilot, claimed in good if claimed and pilot.purpose is Purpose.PROBE]:
        for key in {strike.pilot.job_class for strike in evidence.strikes.values()} & evidence.waits.keys():
            if evidence.waits[key].moved >= probes[-1]:
                latest[group, key] = max(probes[-1], latest.get((group, key), 0))
    for scope, created in latest.items():
        if created > successes.get(scope, -1):
            successes[scope] = created


def _has_moved(wait: Wait | None, pilot: Pilot) -> bool:
    """Whether jobs of the class that a pilot was started for have left the queue since."""
    if wait is None:
        return True
    return wait.moved >= pilot.created and (wait.has_moved or pilot.first_job not in wait.first_jobs)


def _strike(pilot: Pilot, snapshot: Snapshot, evidence: Evidence) -> Strike | None:
    ending = pilot.ending
    assert ending
    if overruns.is_due_to_its_class(pilot, evidence):
        return Strike(pilot, ending.at, ending.detail or f"out of {ending.overrun}", False, overrun=True)
    if ending.cause in FAILURES:
        if ending.cause is Cause.NO_COLLECTOR and not collector_was_there(pilot, snapshot):
            return None
        return Strike(pilot, ending.at, ending.detail or ending.cause, failed=True)
    wait = evidence.waits.get(pilot.job_class)
    started = pilot.started or pilot.created
    unclaimed = ending.cause in (Cause.IDLE, Cause.LIFETIME) and ending.jobs_run == 0
    # After a restart, only a job of the same submission shows that the class has waited all along.
    cluster = pilot.first_job.partition(".")[0] + "."
    waited = wait and (wait.since <= started or any(job.startswith(cluster) for job in wait.first_jobs))
    had_time = wait and ending.at - max(started, wait.opened) >= 2 * snapshot.pool.period
    if unclaimed and waited and had_time and collector_was_there(pilot, snapshot):
        return Strike(pilot, ending.at, f"it had no job in {ending.at - started:.0f} s", failed=False)
    return None


def _latest(strikes: Iterable[Strike]) -> dict[str, Strike]:
    alike = defaultdict(list)
    for strike in sorted(strikes, key=lambda strike: strike.at):
        pilot = strike.pilot
        alike[pilot.group, pilot.node if strike.failed else pilot.job_class, strike.overrun].append(strike)
    return {strike.pilot.name: strike for some in alike.values() for strike in some[-MOST_STRIKES:]}


class Pauses:
    """What the strikes that no later success has answered come to."""

    def __init__(self, now: float, scaling: ScalingSettings, evidence: Evidence) -> None:
        self._scaling = scaling
        self._successes, self._waits = evidence.successes, evidence.waits
        self._unclaimed: dict[Group, list[Strike]] = defaultdict(list)  # each group's latest
        self.avoided: dict[FlavorId, list[str]] = defaultdict(list)  # while other nodes are known to work
        self.suspect: dict[FlavorId, list[str]] = defaultdict(list)  # the fault may be the flavor's
        self._overruns = overruns.holds(scaling, evidence)
        strikes = sorted((s for s in evidence.strikes.values() if not s.overrun), key=lambda s: s.at)
        failures = [strike for strike in strikes if strike.failed]
        excused = self._find_bad_nodes(now, failures)
        streaks: dict[Scope, list[Strike]] = defaultdict(list)
        for strike in strikes:
            group = strike.pilot.group
            if not strike.failed:
                self._unclaimed[group] = [*self._unclaimed[group][-MOST_STRIKES:], strike]
                streaks[group, strike.pilot.job_class].append(strike)
            elif strike.pilot.name not in excused:
                for scope in (group, group.flavor_id):
                    if self._stands(strike, scope):
                        streaks[scope].append(strike)
        self._streaks = streaks
        self._holds = {scope: self._hold(each) for scope, each in streaks.items() if _pauses(scope, each)}

    def _stands(self, strike: Strike, scope: Scope) -> bool:
        return strike.pilot.created > self._successes.get(scope, -1)

    def _find_bad_nodes(self, now: float, failures: Sequence[Strike]) -> set[str]:
        """Returns the pilots whose failure is their node's fault."""
        by_node: dict[tuple[FlavorId, str], list[Strike]] = defaultdict(list)
        for strike in failures:
            scope = (strike.pilot.group.flavor_id, strike.pilot.node)
            if strike.pilot.node and self._stands(strike, scope):
                by_node[scope].append(strike)
        excused = set()
        for (flavor, node), streak in by_node.items():
            if len(streak) < FAILURES_TO_PAUSE:
                continue
            # No success on this node answers these strikes, so a success since was on another.
            works_elsewhere = not self._stands(min(streak, key=lambda s: s.pilot.created), flavor)
            if works_elsewhere:
                excused |= {strike.pilot.name for strike in streak}
            if now - streak[-1].at < self._scaling.max_pause:
                (self.avoided if works_elsewhere else self.suspect)[flavor].append(node)
        return excused

    def _hold(self, streak: Sequence[Strike]) -> Hold:
        last = streak[-1]
        probes = sum(strike.pilot.purpose is Purpose.PROBE for strike in streak)
        first, longest = self._scaling.first_pause, self._scaling.max_pause
        if last.failed:
            longest = min(longest, max(first, self._scaling.max_failure_pause))
        pause = min(longest, first * 2 ** min(probes, 30))
        reason = "pilots_failing" if last.failed else "pilots_unclaimed"
        return Hold(reason, f"pilot {last.pilot.name}: {last.detail}", last.at + pause)

    def has_left_unclaimed(self, group: Group) -> bool:
        return group in self._unclaimed

    def on(self, group: Group, job_class: str, fit: Fit | None) -> tuple[Scope, Hold] | None:
        """The widest pause that applies."""
        for scope in (group.flavor_id, group):
            if scope in self._holds:
                return scope, self._holds[scope]
        if self._overruns and (hold := self._overruns.get(overrun := Overruns(group, job_class))):
            return overrun, hold
        if not fit or group not in self._unclaimed:
            return None
        strikes = {strike.pilot.name: strike for strike in self._streaks.get((group, job_class), ())}
        # A pilot that was started for another class counts too, if this one sat beside it and did not move.
        if (wait := self._waits.get(job_class)) and fit.verdict is Verdict.YES and not fit.refused_by:
            strikes |= {
                each.pilot.name: each
                for each in self._unclaimed[group]
                if wait.moved <= (each.pilot.started or 0) and each.pilot.gpu_models == fit.gpu_models
            }
        # Its siblings may have had jobs, so only a pilot created after it had left answers a strike.
        answered = self._successes.get((group, job_class), -1)
        streak = sorted((each for each in strikes.values() if each.at > answered), key=lambda each: each.at)
        return ((group, job_class), self._hold(streak)) if streak else None


def _pauses(scope: Scope, streak: Sequence[Strike]) -> bool:
    # One group's failures may be down to its shape.
    widespread = not isinstance(scope, FlavorId) or len({strike.pilot.group for strike in streak}) > 1
    return streak[0].failed and len(streak) >= FAILURES_TO_PAUSE and widespread
