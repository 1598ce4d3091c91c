"""How long the service waits before it tries again something that has failed."""

from typing import NamedTuple


class Backoff(NamedTuple):
    """A pause in seconds that grows with each failed retry."""

    first: float
    longest: float
    factor: float = 2

    def pause(self, failed_retries: int) -> float:
        return min(self.longest, self.first * self.factor ** min(failed_retries, 30))


LAUNCHES = Backoff(2, 60)
# The first slow evaluation may be due to the worker or the machine, so the job class is soon tried again.
EVALUATIONS = Backoff(1, 3600, factor=60)
SCHEDD_POLICY = Backoff(120, 120)  # queries for a schedd's configuration and records
SCHEDD_COUNTS = Backoff(2, 300)  # queries for whether it has new jobs
NEGOTIATOR = Backoff(6, 60)  # queries for its interval and its policy; it may be just starting
