"""How often a schedd is read, and how much of it.

Grouping a long queue keeps a schedd busy, so its full readings are spaced out. Between them, only the jobs
submitted since the last one are grouped, and added. They are in later clusters, so no job is counted twice.
"""

import time
from dataclasses import replace

from provisioner.model import JobClass, Queue
from provisioner.pool.queue_reading import MOST_CLASSES, QueueReading

SCHEDD_SHARE = 0.05  # of a schedd's time, which our queries may take
NEW_JOBS_SHARE = 0.02  # the part of that which queries for new jobs may take
QUICK_QUERY = 0.25  # below this, most of the time is the network's, not the schedd's
LONGEST_INTERVAL = 300  # between full readings
LEAST_NEW_CLASSES = 1000  # there is room for these, even if the full reading reached its limit


class ReadSchedule:
    def __init__(self) -> None:
        self.full = QueueReading(Queue("", 0), 0)  # the last full reading
        self._full_at = 0.0
        self._took: list[float] = []  # the latest full readings
        self._spent = 0.0  # on new jobs, since the last full reading
        self._new_jobs_due = 0.0

    def is_full_reading_due(self) -> bool:
        """A single slow reading does not start the spacing, and at most doubles the interval."""
        if len(self._took) < 2 or min(self._took) <= QUICK_QUERY:
            return True
        took = min(self._took[-1], 2 * min(self._took))
        interval = (took + self._spent) / SCHEDD_SHARE
        return time.monotonic() - self._full_at >= min(interval, LONGEST_INTERVAL)

    def are_new_jobs_due(self) -> bool:
        return time.monotonic() >= self._new_jobs_due

    def room_for_new_classes(self) -> int:
        return max(MOST_CLASSES - len(self.full.queue.classes), LEAST_NEW_CLASSES)

    def take_full(self, reading: QueueReading) -> Queue:
        self.full, self._full_at = reading, time.monotonic()
        self._took, self._spent, self._new_jobs_due = [*self._took[-2:], reading.queue.took], 0, 0
        return reading.queue

    def take_new_jobs(self, reading: QueueReading) -> Queue:
        """The sum has the time of the full reading, whose jobs may have started since."""
        full, new = self.full.queue, reading.queue
        self._spent += new.took
        self._new_jobs_due = time.monotonic() + new.took / NEW_JOBS_SHARE
        classes = list(full.classes)
        places = {(each.key, each.ad, each.blocked): place for place, each in enumerate(classes)}
        for each in new.classes:
            if (place := places.get((each.key, each.ad, each.blocked))) is None:
                classes.append(replace(each, read_at=new.read_at))
            else:
                classes[place] = _sum(classes[place], each)
        return replace(new, read_at=full.read_at, classes=tuple(classes))


def _sum(old: JobClass, new: JobClass) -> JobClass:
    places = (*old.places, *new.places) if old.places and new.places else ()
    return replace(
        new,
        count=old.count + new.count,
        first_job=old.first_job,
        waited={wait: jobs + old.waited.get(wait, 0) for wait, jobs in new.waited.items()},
        unmaterialized=old.unmaterialized + new.unmaterialized,
        timings=old.timings + new.timings,
        places=(min(places), max(places)) if places else None,
    )
