"""Rule 5: start no more pilots than the queue can keep busy."""

import math
from collections import defaultdict

from provisioner.model import Group
from provisioner.planning.evidence import Evidence, Live, Work

FEWEST_JOBS = 5  # before the run time can hold a group below `first_burst` new pilots
YOUNG = 60  # seconds from a first claim
MOST_JOBS = 50  # remembered, so that the estimate soon follows a change of workload
HALF_LIFE = 180  # of what is remembered, or short jobs that are long gone would hold back long ones


def learn(now: float, before: Evidence, evidence: Evidence) -> dict[Group, Work]:
    """Jobs that are still running add time and no count, so long jobs cannot hide behind short ones."""
    added: dict[Group, list[float]] = defaultdict(lambda: [0, 0])
    left = _fade(now - before.at)
    work = {
        group: Work(each.busy_seconds * left, each.jobs * left, each.start_up)
        for group, each in before.work.items()
        if group in before.launched
    }
    for name, live in evidence.live.items():
        last, slot, group = before.live.get(name), live.slot, live.pilot.group
        if not (last and slot):
            continue
        if last.slot:
            if not _is_young(live, now):
                since = live.claimed_at if _is_young(last, before.at) else before.at
                added[group][0] += last.slot.running * max(0, now - since)
            added[group][1] += live.jobs_ended - last.jobs_ended
        elif live.pilot.placed and not last.claimed:
            known = work.get(group, Work())
            work[group] = known._replace(start_up=0.8 * known.start_up + 0.2 * (now - live.pilot.placed))
    for pilot in evidence.just_ended:
        if pilot.name not in before.live and pilot.ending and pilot.ending.jobs_run:
            left = _fade(now - pilot.ending.at)
            added[pilot.group][0] += pilot.ending.busy_seconds * left
            added[pilot.group][1] += pilot.ending.jobs_run * left
    for group, (busy_seconds, jobs) in added.items():
        known = work.get(group, Work())
        busy_seconds, jobs = known.busy_seconds + busy_seconds, max(0, known.jobs + jobs)
        kept = MOST_JOBS / max(jobs, MOST_JOBS)
        work[group] = Work(busy_seconds * kept, jobs * kept, known.start_up)
    return work


def _is_young(live: Live, now: float) -> bool:
    """Its time is counted later: hundreds of jobs that have just begun would look like a few long ones."""
    return not live.jobs_ended and now - live.claimed_at < YOUNG


def _fade(seconds: float) -> float:
    return math.pow(0.5, max(0, seconds) / HALF_LIFE)


def run_time(work: Work) -> float | None:
    return work.busy_seconds / work.jobs if round(work.jobs) else None


def jobs_at_once(jobs: int, work: Work, idle_timeout: float, work_per_pilot: float) -> int:
    """How many of these jobs are worth running side by side."""
    seconds = run_time(work)
    worthwhile = work_per_pilot * (work.start_up + idle_timeout)
    if seconds is None or seconds >= worthwhile:
        return jobs
    return max(1, math.ceil(jobs * seconds / worthwhile))
