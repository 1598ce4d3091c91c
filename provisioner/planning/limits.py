"""What stands between wanted and granted, quotas aside: the limits of rules 2 and 4 to 6."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from provisioner.config.settings import Settings
from provisioner.model import Fit, FlavorId, Group, Hold, Purpose, Snapshot, State, Verdict
from provisioner.planning import pace
from provisioner.planning.backoff import Pauses
from provisioner.planning.evidence import Evidence, Live, Overruns, Scope, Work
from provisioner.planning.ramp import Ramp
from provisioner.planning.results import Why
from provisioner.planning.sharing import Limit
from provisioner.planning.supply import Supply


class Limits:
    def __init__(self, snapshot: Snapshot, settings: Settings, evidence: Evidence, supply: Supply) -> None:
        self._snapshot, self._settings, self._evidence, self._supply = snapshot, settings, evidence, supply
        self.pauses = Pauses(snapshot.now, settings.scaling, evidence)
        self._limits: dict[object, Limit] = {}
        self._unclaimed: dict[Scope, list[Live]] = defaultdict(list)
        for live in [live for live in evidence.live.values() if not live.claimed]:
            pilot = live.pilot
            leaving = pilot.terminating or live.state is State.RETIRING
            # What is wrong with an outdated pilot should not hold back its replacement.
            outdated = live.problem and not evidence.is_current(pilot)
            if not (leaving or outdated or pilot.inherited or pilot.purpose is Purpose.SPARE):
                for scope in (pilot.group.flavor_id, pilot.group):
                    self._unclaimed[scope].append(live)
        self._launching = {pilot.group for pilot in snapshot.launching}
        self.ramp = Ramp(snapshot, settings.scaling, evidence, supply, self.pauses, self._unclaimed)

    def _once(self, key: object, make: Callable[[], Limit]) -> Limit:
        if key not in self._limits:
            self._limits[key] = make()
        return self._limits[key]

    def of_launch(self, group: Group, job_class: str, fit: Fit | None) -> tuple[Purpose, list[Limit]]:
        """Why a pilot would be started for a job class, or as a spare, and the limits on that."""
        limits = self._of_backend(group)
        if fit and fit.learned:
            return Purpose.TRIAL, [
                *limits,
                self._once((group.flavor_id, "retry"), lambda: self._retry(group)),
            ]
        if pause := self.pauses.on(group, job_class, fit):
            return Purpose.PROBE, [*limits, self._probe(group, *pause)]
        if not fit:
            return Purpose.SPARE, limits
        if fit.verdict is Verdict.UNKNOWN:
            return Purpose.TRIAL, [
                *limits,
                self._once((group, fit.gpu_models), lambda: self._trial(group, fit)),
            ]
        return Purpose.DEMAND, limits

    def _of_backend(self, group: Group) -> list[Limit]:
        if self._settings.policy(group.flavor_id).paused:
            return [Limit(Why("paused", str(group.flavor_id)), 0)]
        if group.backend in self._snapshot.unread:
            return [Limit(Why("backend_unread", group.backend), 0)]
        if hold := self._snapshot.refusals.get(group):
            left = int(self._snapshot.now >= hold.until and group not in self._launching)
            return [self._once((group, "refusal"), lambda: Limit(Why(hold.reason, hold.detail), left))]
        return []

    def _probe(self, group: Group, scope: Scope, hold: Hold) -> Limit:
        """One at a time, once the pause is over."""
        why = Why(hold.reason, hold.detail)
        if self._snapshot.now < hold.until:
            return self._once((scope, "paused"), lambda: Limit(why, 0))
        if isinstance(scope, FlavorId | Group):
            return self._once(scope, lambda: Limit(why, int(not self._is_probed(scope))))
        if isinstance(scope, Overruns):  # a probe is a test until its job has ended, not just begun
            pilots = (live.pilot for live in self._evidence.groups.get(group, ()))
            probed = any(p.purpose is Purpose.PROBE and p.job_class == scope.job_class for p in pilots)
            return self._once(scope, lambda: Limit(why, int(not probed)))
        # Any unclaimed pilot of the group is a test for all of its paused classes.
        return self._once((group, "unclaimed"), lambda: Limit(why, int(not self._unclaimed[group])))

    def _is_probed(self, scope: FlavorId | Group) -> bool:
        # In a flavor, a shape that finds no room must not block the others' turn.
        ignored = self._supply.slow_groups if isinstance(scope, FlavorId) else set()
        pilots = (live.pilot for live in self._unclaimed[scope])
        return any(pilot.purpose is Purpose.PROBE and pilot.group not in ignored for pilot in pilots)

    def has_run(self, job_class: str) -> bool:
        """Whether the group's run times may be this class's: some of its jobs have left the queue."""
        wait = self._evidence.waits.get(job_class)
        return bool(wait and wait.has_moved)

    def retry_is_due(self, flavor: FlavorId) -> bool:
        """Every new pilot of a flavor tests its learned noes, so one is started only if none has been."""
        return self._snapshot.now - self._evidence.launched.get(flavor, 0) >= self._settings.scaling.max_pause

    def _retry(self, group: Group) -> Limit:
        pending = any(not live.slot for live in self._unclaimed[group])
        return Limit(Why("no_match"), int(self.retry_is_due(group.flavor_id) and not pending))

    def _trial(self, group: Group, fit: Fit) -> Limit:
        # A trial that has registered still counts: its ad may not have been fitted yet.
        on_their_way = sum(
            (not live.slot or live.pilot.purpose is Purpose.TRIAL) and live.pilot.gpu_models == fit.gpu_models
            for live in self._unclaimed[group]
        )
        left = self._settings.scaling.trial_pilots - on_their_way
        return Limit(Why("trial", fit.detail), left, spills=group in self._supply.slow_groups)

    def pace(self, group: Group, fits: Sequence[Fit], jobs: int, pilots: int, beyond: int) -> Limit:
        """Rule 5, for `jobs` that would fill so many `pilots`. Those then have `beyond` more to run."""
        refused = frozenset().union(*(fit.refused_by for fit in fits))
        needed_until = self._snapshot.now + max(fit.duration for fit in fits)
        under_way = self._supply.jobs_served[group] + sum(
            slot.running
            for live in self._evidence.groups.get(group, ())
            if live.state is State.BUSY
            and (slot := live.slot)
            and slot.ad.id not in refused
            and slot.dies > needed_until
        )
        work = self._evidence.work.get(group, Work())
        idle_timeout = self._settings.policy(group.flavor_id).idle_timeout(
            self._snapshot.pool.negotiation_period
        )
        in_all, work_per_pilot = jobs + under_way + beyond, self._settings.scaling.work_per_pilot
        more = pace.jobs_at_once(in_all, work, idle_timeout, work_per_pilot) - under_way
        why = Why("short_jobs", f"jobs take about {pace.run_time(work) or 0:.0f} s")
        left = math.ceil(pilots * more / jobs)
        if work.jobs < pace.FEWEST_JOBS:  # so few could be flukes
            left = max(left, self._settings.scaling.first_burst - len(self._unclaimed[group]))
        return Limit(why, left, spills=group in self._supply.slow_groups)
