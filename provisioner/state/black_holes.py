"""Finds black holes: pilots on which every job ends at once, while such jobs run for long elsewhere.

The slot ad does not say how a job ended, so the only sign is the pilot's job rate beside that of its peers.
A restart loses all of it. A black hole that still runs is found again within a few minutes.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median_high
from typing import NamedTuple

from provisioner.model import Group, Pilot
from provisioner.state.pilots import MIN_RUN_TIME, ActivePilot, PilotInventory

SUSPICIOUS_JOBS = 30  # in a row, each shorter than MIN_RUN_TIME
PEER_RUN_TIME = 60  # seconds that the jobs of its peers must take
PEER_FACTOR = 10  # and how many times longer than its own


class JobRate(NamedTuple):
    at: float  # when a job last ended on the pilot
    run_time: float  # of the jobs that ended then
    short_jobs: int  # in a row


class BlackHole(NamedTuple):
    pilot: Pilot
    rate: JobRate
    node_is_bad: bool  # no pilot on its node runs these jobs for long, and pilots on other nodes do


@dataclass(frozen=True)
class BlackHoles:
    since: float | None = None  # the first cycle
    rates: Mapping[str, JobRate] = field(default_factory=dict)  # of the pilots on which a job has ended
    found: Mapping[str, BlackHole] = field(default_factory=dict)

    @cached_property
    def suspicious(self) -> frozenset[str]:
        return frozenset([name for name, rate in self.rates.items() if rate.short_jobs >= SUSPICIOUS_JOBS])

    def is_suspicious(self, pilot: str) -> bool:
        return pilot in self.suspicious

    def update(
        self, now: float, before: PilotInventory, pilots: PilotInventory, keep_for: float
    ) -> "BlackHoles":
        rates = {name: rate for name, rate in self.rates.items() if name in pilots.active}
        for name, each in pilots.active.items():
            last = before.active.get(name)
            if (
                each is not last
                and each.slot
                and last
                and last.slot
                and (ended := each.jobs_ended - last.jobs_ended) > 0
            ):
                slots = max(1, each.slot.running, last.slot.running)
                run_time = self._since_last_job(now, each) * slots / ended
                short_jobs = (rates[name].short_jobs if name in rates else 0) + ended
                rates[name] = JobRate(now, run_time, short_jobs if run_time < MIN_RUN_TIME else 0)
        updated = BlackHoles(self.since or now, rates)
        found = {
            name: hole
            for name, hole in self.found.items()
            if now - hole.rate.at < keep_for
            and hole.pilot.group.flavor_id in pilots.unchanged
            and (name not in pilots.active or updated.is_suspicious(name))
        }
        for name, hole in updated._compare_with_peers(now, pilots):
            found.pop(name, None)
            if hole:
                found[name] = hole
        return BlackHoles(updated.since, rates, found)

    def _since_last_job(self, now: float, each: ActivePilot) -> float:
        rate = self.rates.get(each.pilot.name)
        return now - (rate.at if rate else max(each.claimed_at, self.since or now))

    def _run_time(self, now: float, each: ActivePilot) -> float:
        """Of its last job, or of its present one if that is longer."""
        rate = self.rates.get(each.pilot.name)
        running = self._since_last_job(now, each) if each.slot and each.slot.running else 0
        return max(running, rate.run_time if rate else 0)

    def _compare_with_peers(
        self, now: float, pilots: PilotInventory
    ) -> Iterator[tuple[str, BlackHole | None]]:
        """A verdict on each suspicious pilot that has peers, which are of its group and class."""
        groups = {pilots.active[name].pilot.group for name in self.suspicious}
        alike: dict[tuple[Group, str], list[ActivePilot]] = defaultdict(list)
        for each in (each for group in groups for each in pilots.current[group] if each.claimed):
            alike[each.pilot.group, each.pilot.job_class].append(each)
        for members in alike.values():
            if len(members) > 1:
                yield from self._verdicts(now, members)

    def _verdicts(self, now: float, members: Sequence[ActivePilot]) -> Iterator[tuple[str, BlackHole | None]]:
        by_node = defaultdict(list)
        for each in members:
            by_node[each.pilot.node].append(self._run_time(now, each))
        # Each node has one vote, so that a bad node with many pilots does not hide itself.
        longest = {node: max(times) for node, times in by_node.items()}
        votes = list(longest.values()) if len(longest) > 1 else next(iter(by_node.values()))
        usual = median_high(sorted(votes)[1:])
        for each in members:
            pilot = each.pilot
            if self.is_suspicious(pilot.name):
                rate = self.rates[pilot.name]
                normal = max(PEER_RUN_TIME, PEER_FACTOR * rate.run_time)
                hole = BlackHole(pilot, rate, bool(pilot.node) and longest[pilot.node] < normal)
                yield pilot.name, hole if self._run_time(now, each) < normal <= usual else None
