"""Computes fits under a limit of CPU time, which a busy machine does not use up. Runs in a worker."""

import signal
import time
from collections.abc import Iterator, Sequence

from provisioner.model import Fit, FlavorId
from provisioner.pool.fitting import FlavorDescription, fit_all


def fit_batch(
    jobs: Sequence[tuple[str, Sequence[FlavorId]]],
    flavors: Sequence[FlavorDescription],
    limit: float,
    batch_seconds: float,
) -> Iterator[tuple[list[Fit], float]]:
    """Each job's fits and the CPU time that they took, until `batch_seconds` are used.

    HTCondor's evaluator cannot be interrupted, so a job that takes over `limit` ends the process.
    """
    results = fit_all(jobs, flavors)
    for _ in jobs:
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, limit)
        try:
            fits = next(results)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        seconds = time.process_time() - began
        distinct: dict[Fit, Fit] = {}  # equal fits are sent, and kept, once
        yield [distinct.setdefault(fit, fit) for fit in fits.values()], seconds
        if (batch_seconds := batch_seconds - seconds) <= 0:
            return
