"""How often a schedd is read, and how much of it.

Grouping a long queue keeps a schedd busy, so it then gets a rest. Meanwhile only the jobs that have been
submitted since are grouped, and added. Their clusters are later ones, so that no job is counted twice.
"""

import time
from dataclasses import replace

from provisioner.model import JobClass, Queue
from provisioner.pool.schedd import MOST_CLASSES, QueueReading

SCHEDD_SHARE = 0.05  # of a schedd's time, which our queries may take
NEW_JOBS_SHARE = 0.02  # the part of that which may go to looking for new jobs
QUICK_QUERY = 0.25  # below this, the time is the network's more than the schedd's
LONGEST_INTERVAL = 300


class ReadSchedule:
    def __init__(self) -> None:
        self._whole = QueueReading(Queue("", 0), 0)
        self._whole_at = 0.0
        self._took: list[float] = []  # the latest whole readings
        self._spent = 0.0  # on arrivals, since the last of those
        self._arrivals_due = 0.0

    @property
    def in_sections(self) -> bool:
        return self._whole.in_sections

    def is_resting(self) -> bool:
        """One stall does not make a schedd slow."""
        if len(self._took) < 2 or min(self._took) <= QUICK_QUERY:
            return False
        took = min(self._took[-1], 2 * min(self._took))  # nor does it lengthen a rest by much
        rest = (took + self._spent) / SCHEDD_SHARE
        return time.monotonic() - self._whole_at < min(rest, LONGEST_INTERVAL)

    def arrivals(self) -> tuple[int, int] | None:
        """If a look for new jobs is due: the cluster that they come after, and how many classes may."""
        room = MOST_CLASSES - len(self._whole.queue.classes)
        due = room > 0 and time.monotonic() >= self._arrivals_due
        return (self._whole.last_cluster, room) if due else None

    def take_whole(self, reading: QueueReading) -> Queue:
        self._whole, self._whole_at = reading, time.monotonic()
        self._took, self._spent, self._arrivals_due = [*self._took[-2:], reading.queue.took], 0, 0
        return reading.queue

    def take_arrivals(self, reading: QueueReading) -> Queue:
        """The sum is as old as its older part, whose jobs may have started since."""
        whole, new = self._whole.queue, reading.queue
        self._spent += new.took
        self._arrivals_due = time.monotonic() + new.took / NEW_JOBS_SHARE
        classes = list(whole.classes)
        places = {(each.key, each.ad, each.blocked): place for place, each in enumerate(classes)}
        for each in new.classes:
            if (place := places.get((each.key, each.ad, each.blocked))) is None:
                classes.append(replace(each, read_at=new.read_at))
            else:
                classes[place] = _sum(classes[place], each)
        return replace(new, read_at=whole.read_at, classes=tuple(classes))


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
