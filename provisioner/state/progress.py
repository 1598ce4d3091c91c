"""Whether the jobs of each class leave the queue.

A restart loses all of it: every class then seems to have just begun to wait.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from provisioner.model import JobClass, Snapshot


class QueueProgress(NamedTuple):
    """Of a job class. Only jobs that their schedd could start now are counted."""

    since: float  # it has had such jobs ever since
    jobs: int
    first_jobs: frozenset[str]  # one for each schedd
    moved: float  # when some of its jobs last left the queue
    opened: float = 0  # if all are deferred or had a cool-down: since when one of them can be matched

    @property
    def has_moved(self) -> bool:
        return self.moved > self.since

    def has_moved_since(self, time: float) -> bool:
        return self.has_moved and self.moved >= time


def update(before: Mapping[str, QueueProgress], snapshot: Snapshot) -> dict[str, QueueProgress]:
    now = snapshot.now
    classes: dict[str, list[tuple[int, float, str]]] = defaultdict(list)
    for queue in snapshot.queues:
        if queue.ok and queue.headroom != 0:
            full = {name for name, limit in queue.running_limits.items() if not limit.room}
            for job_class in queue.classes:
                jobs, opened = _matchable(job_class, now)
                if jobs and not job_class.blocked and full.isdisjoint(job_class.running_limits):
                    classes[job_class.key].append((jobs, opened, job_class.first_job))
    found = {}
    for key, on_schedds in classes.items():
        counts, times, ids = zip(*on_schedds, strict=True)
        jobs, first_jobs = sum(counts), frozenset(ids)
        last = before.get(key) or QueueProgress(now, jobs, first_jobs, now)
        moved = jobs < last.jobs or not last.first_jobs <= first_jobs
        found[key] = QueueProgress(last.since, jobs, first_jobs, now if moved else last.moved, min(times))
    return found


def _matchable(job_class: JobClass, now: float) -> tuple[int, float]:
    """How many of its jobs can be matched now, and since when one of them could."""
    jobs = job_class.count - sum(each.jobs for each in job_class.timings)
    since = 0 if jobs > 0 else math.inf
    for each in job_class.timings:
        if (opens := max(each.opens, each.cool_down)) <= now < each.closes:
            jobs, since = jobs + each.jobs, min(since, opens)
    return jobs, since
