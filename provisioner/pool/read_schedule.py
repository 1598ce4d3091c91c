"""When one schedd is queried, so that our queries take at most 5% of its time.

Between full readings of a long queue, only the jobs submitted since the last one are grouped, and added.
They are in later clusters, so none is counted twice.
"""

import time
from collections import deque
from dataclasses import replace

from provisioner.model import Queue
from provisioner.pool.classes import joined
from provisioner.pool.queue_reading import MOST_CLASSES, QueueReading
from provisioner.sources import Pace

SCHEDD_SHARE = 0.045  # of a schedd's time. The rest of the 5% is for reading its configuration and records
NEW_JOBS_SHARE = 0.02  # the part of that which readings of new jobs may take
COUNTS_SHARE = 0.01  # likewise, for asking whether there are new jobs
SAVED = 60  # the unused share of this many seconds is kept for later
QUICK_QUERY = 0.25  # a full reading that takes longer cannot use what is saved
NEW_JOBS_FIRST = 15  # such a reading is put off for this long at most, so that new jobs need not wait for it
LEAST_NEW_CLASSES = 1000  # there is room for these, even if the full reading reached its limit


class _Costs:
    """Of one kind of query. A stall of either machine must not make a schedd seem slow."""

    def __init__(self) -> None:
        self._latest = deque[float](maxlen=3)

    def of(self, took: float) -> float:
        """The first query is free, and a later one counts at most twice as much as a recent one."""
        self._latest.append(took)
        return min(took, 2 * min(self._latest)) if len(self._latest) > 1 else 0


class ReadSchedule:
    def __init__(self) -> None:
        self.full = QueueReading(Queue("", 0), 0)  # the last full reading
        self._full_costs, self._new_jobs_costs, self._counts_costs = _Costs(), _Costs(), _Costs()
        self._all, self._new_jobs, self._counts = Pace(), Pace(), Pace()

    def is_full_reading_due(self, *, has_new_jobs: bool = False) -> bool:
        is_put_off = has_new_jobs and self.full.queue.took > QUICK_QUERY and self.are_new_jobs_due()
        return time.monotonic() >= self._all.due + (NEW_JOBS_FIRST if is_put_off else 0)

    def are_new_jobs_due(self) -> bool:
        return time.monotonic() >= self._new_jobs.due

    def are_counts_due(self) -> bool:
        return time.monotonic() >= self._counts.due

    def room_for_new_classes(self) -> int:
        return max(MOST_CLASSES - len(self.full.queue.classes), LEAST_NEW_CLASSES)

    def take_full(self, reading: QueueReading) -> Queue:
        self.full, now = reading, time.monotonic()
        cost = self._full_costs.of(reading.queue.took)
        self._all.due = min(self._all.due, now)  # after an error, it is read before it is due
        self._all.add(now, cost / SCHEDD_SHARE, saved=SAVED if cost <= QUICK_QUERY else 0)
        return reading.queue

    def take_new_jobs(self, reading: QueueReading) -> Queue:
        """The sum has the time of the full reading, whose jobs may have started since."""
        full, new = self.full.queue, reading.queue
        self._charge(self._new_jobs_costs.of(new.took), self._new_jobs, NEW_JOBS_SHARE)
        classes = list(full.classes)
        places = {(each.key, each.ad, each.blocked): place for place, each in enumerate(classes)}
        for each in new.classes:
            if (place := places.get((each.key, each.ad, each.blocked))) is None:
                classes.append(replace(each, read_at=new.read_at))
            else:
                classes[place] = joined([each, classes[place]])
        return replace(new, read_at=full.read_at, classes=tuple(classes))

    def note_counts(self, took: float) -> None:
        self._charge(self._counts_costs.of(took), self._counts, COUNTS_SHARE)

    def _charge(self, cost: float, kind: Pace, share: float) -> None:
        kind.add(now := time.monotonic(), cost / share, saved=SAVED)
        self._all.add(now, cost / SCHEDD_SHARE, saved=SAVED)
