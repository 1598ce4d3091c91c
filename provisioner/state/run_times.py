"""How long the jobs of each group run, and how long its pilots take to start.

A restart loses all but what the exit records of the listed pilots say.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from provisioner.model import Group
from provisioner.state.pilots import ActivePilot, PilotInventory

NEWLY_CLAIMED = 60  # seconds
MIN_JOBS = 5  # that must have ended before their run time can make a first burst smaller
MAX_JOBS = 50  # that are remembered, so that the estimate soon follows a change of workload
HALF_LIFE = 180  # of what is remembered. Otherwise short jobs that ended long ago would limit long ones


class Work(NamedTuple):
    """Recent work in a group."""

    busy_seconds: float = 0
    jobs: float = 0  # that ended in that time
    start_up: float = 60  # seconds from getting a node to joining the pool

    @property
    def run_time(self) -> float | None:
        return self.busy_seconds / self.jobs if round(self.jobs) else None


@dataclass(frozen=True)
class RunTimes:
    at: float = 0
    by_group: Mapping[Group, Work] = field(default_factory=dict)

    def of(self, group: Group) -> Work:
        return self.by_group.get(group, Work())

    def update(
        self,
        now: float,
        before: PilotInventory,
        pilots: PilotInventory,
        keep: Container[Group],
        black_holes: Iterable[str],
    ) -> "RunTimes":
        """Running jobs add time and no count, so that short jobs do not hide long ones."""
        weight = _weight(now - self.at)
        work: dict[Group, Work] = defaultdict(Work)
        for group, (busy_seconds, jobs, start_up) in self.by_group.items():
            if group in keep or pilots.current.get(group):
                work[group] = Work(busy_seconds * weight, jobs * weight, start_up)
        seconds: dict[Group, float] = defaultdict(float)
        ended: dict[Group, float] = defaultdict(float)
        for group, members in pilots.by_group.items():
            seconds[group], ended[group], start_ups = self._since_last_cycle(now, before, members)
            for start_up in start_ups:
                work[group] = work[group]._replace(start_up=0.8 * work[group].start_up + 0.2 * start_up)
        for pilot in pilots.just_ended:
            if pilot.name not in before.active and pilot.ending and pilot.ending.jobs_run:
                weight = _weight(now - pilot.ending.at)
                seconds[pilot.group] += pilot.ending.busy_seconds * weight
                ended[pilot.group] += pilot.ending.jobs_run * weight
        for group, count in ended.items():
            busy_seconds, jobs = work[group].busy_seconds + seconds[group], max(0, work[group].jobs + count)
            kept = MAX_JOBS / max(jobs, MAX_JOBS)
            work[group] = Work(busy_seconds * kept, jobs * kept, work[group].start_up)
        # The jobs that a black hole ends are not short jobs. Its group's run time is unknown while it runs.
        for group in {pilots.active[name].pilot.group for name in black_holes if name in pilots.active}:
            work[group] = Work(start_up=work[group].start_up)
        return RunTimes(now, dict(work))

    def _since_last_cycle(
        self, now: float, before: PilotInventory, members: Iterable[ActivePilot]
    ) -> tuple[float, int, list[float]]:
        """The time that jobs ran, the jobs that ended, and the start-up of each pilot that joined."""
        seconds, ended, start_ups, running = 0.0, 0, [], 0
        long_claimed = self.at - NEWLY_CLAIMED
        for each in members:
            last = before.active.get(each.pilot.name)
            if not (last and each.slot):
                continue
            if last is each and each.claimed_at <= long_claimed:  # most pilots, in most cycles
                running += each.slot.running
            elif last.slot:
                ended += each.jobs_ended - last.jobs_ended
                if not _is_newly_claimed(each, now):
                    since = each.claimed_at if _is_newly_claimed(last, self.at) else self.at
                    seconds += last.slot.running * _weighted(now - since)
            elif each.pilot.placed and not last.claimed:
                start_ups.append(now - each.pilot.placed)
        return seconds + running * _weighted(now - self.at), ended, start_ups


def _is_newly_claimed(each: ActivePilot, now: float) -> bool:
    """Its time is counted later. Hundreds of jobs that have just begun would look like a few long ones."""
    return now - each.claimed_at < NEWLY_CLAIMED and not each.jobs_ended


def _weight(age: float) -> float:
    return float(0.5 ** (max(0, age) / HALF_LIFE))


def _weighted(seconds: float) -> float:
    """The last so many seconds, each with its weight. The sum does not depend on how often cycles run."""
    return (1 - _weight(seconds)) * HALF_LIFE / math.log(2)
