"""When a cycle may start before its poll interval is over. Pure."""

from provisioner.engine import Cycle
from provisioner.reasons import Reason, Why
from provisioner.sources import LEAST_CYCLE_INTERVAL, NO_ANSWER_YET, Pace

CYCLES_SHARE = 0.2  # of the time, which early cycles may take
# A poll interval this long is meant to spare a backend, so early cycles then average one in each interval.
LONG_INTERVAL = 60
SAVED_INTERVALS = 10  # the unused share of this many poll intervals is kept for later


class EarlyCycles:
    def __init__(self) -> None:
        self._pace = Pace()

    def allowed_at(self, began: float, ended: float, interval: float, *, was_early: bool) -> float:
        """Call it after each cycle. Gives the earliest time of the next."""
        if was_early:
            pause = max((ended - began) / CYCLES_SHARE, interval if interval >= LONG_INTERVAL else 0)
            self._pace.add(began, pause, saved=SAVED_INTERVALS * interval)
        return max(began + LEAST_CYCLE_INTERVAL, self._pace.due)


def is_unfinished(cycle: Cycle) -> bool:
    """Whether it went on without a first reading or a first fit. Both have deadlines, so this ends."""
    pending = Why(Reason.NOT_EVALUATED)
    return any(source.error == NO_ANSWER_YET for source in cycle.sources) or any(
        each.blocked == pending for queue in cycle.snapshot.queues for each in queue.classes
    )
