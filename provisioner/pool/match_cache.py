"""Computes in a worker the fits that are due. Submitters get equal shares of the worker's time."""

import asyncio
import contextlib
import heapq
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from provisioner.model import Fit, Queue
from provisioner.pool.access import PoolError
from provisioner.pool.fitting import FlavorDescription
from provisioner.pool.known_fits import Evaluation, KnownFits
from provisioner.pool.timed_fitting import fit_batch
from provisioner.pool.turns import grouped
from provisioner.pool.workers import Overdue, Workers, WorkerTooSlow

CPU_LIMIT = 5  # seconds for one class on all flavors; the worker measures them itself
# These are for a worker that is frozen. The second is for the next try, in case the machine is only busy.
WORKER_TIMEOUT, RETRY_TIMEOUT = 10, 60
BATCH_SECONDS = 1  # of CPU; the order is then decided again, so that new classes wait no longer
LARGEST_BATCH = 1000
TYPICAL_SECONDS = 0.01  # for one class


class MatchCache:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._known = KnownFits()
        self._interrupted: set[str] = set()  # the ads of classes whose worker died or froze at the last try
        self._next_batch: asyncio.Future[None] | None = None  # is done when the next batch has ended
        self.task: asyncio.Task[None] | None = None

    async def attach(
        self, queues: Sequence[Queue], flavors: Iterable[FlavorDescription], wait_timeout: float | None
    ) -> tuple[Queue, ...]:
        """The queues with their fits. After `wait_timeout`, the evaluations go on in the background."""
        self._known.update(queues, flavors, time.monotonic())
        if not self.task or self.task.done():
            if any(self._known.due()):
                self.task = asyncio.create_task(self._work())
                await asyncio.wait([self.task], timeout=wait_timeout)
        elif any(each.is_first for each in self._known.due()):
            self._next_batch = asyncio.get_running_loop().create_future()
            either = [self.task, self._next_batch]
            await asyncio.wait(either, timeout=wait_timeout, return_when=asyncio.FIRST_COMPLETED)
        return self._known.attach(queues)

    async def _work(self) -> None:
        spent = defaultdict(float, dict.fromkeys(self._known.submitters_set_aside(), float(CPU_LIMIT)))
        with contextlib.suppress(OSError):  # no worker can start; the collectors' states say why
            while batch := _fair_batch(self._known.due(), spent):
                awaited, self._next_batch = self._next_batch, None
                await self._evaluate(batch, spent)
                if awaited:
                    awaited.set_result(None)
        self._interrupted.clear()

    async def _evaluate(self, batch: list[Evaluation], spent: dict[str, float]) -> None:
        waiting = deque(batch)

        def store(result: tuple[list[Fit], float]) -> None:
            evaluation, (fits, seconds) = waiting.popleft(), result
            self._known.store(evaluation, fits, time.monotonic())
            self._interrupted.discard(evaluation.job_class.ad)
            spent[evaluation.job_class.submitter] += seconds

        jobs = [(each.job_class.ad, each.flavors) for each in batch]
        timeout = RETRY_TIMEOUT if any(ad in self._interrupted for ad, _ in jobs) else WORKER_TIMEOUT
        arguments = (jobs, self._known.flavors, CPU_LIMIT, BATCH_SECONDS)
        try:
            await self._workers.stream(timeout, store, fit_batch, *arguments)
        except PoolError as error:
            if waiting:
                self._failed(waiting[0], error)
                spent[waiting[0].job_class.submitter] += CPU_LIMIT

    def _failed(self, evaluation: Evaluation, error: PoolError) -> None:
        job_class = evaluation.job_class
        if isinstance(error, Overdue) and job_class.ad not in self._interrupted:
            # That proves nothing against the class, unless it happens again in a new process.
            self._interrupted.add(job_class.ad)
            self._workers.replace_all()
            return
        what = f"took over {CPU_LIMIT:g} s of CPU" if isinstance(error, WorkerTooSlow) else f"failed: {error}"
        self._known.set_aside(job_class, f"evaluating it {what}", time.monotonic())


def _fair_batch(due: Iterable[Evaluation], spent: dict[str, float]) -> list[Evaluation]:
    """First the submitters who have used the least time. Of each, first the new classes, and the large."""
    ranked = []
    for own in grouped(due, lambda each: each.job_class.submitter):
        own.sort(key=lambda each: (not each.is_first, -each.job_class.count))
        used = spent[own[0].job_class.submitter]
        ranked += [(used + turn * TYPICAL_SECONDS, each) for turn, each in enumerate(own[:LARGEST_BATCH])]
    return [each for _, each in heapq.nsmallest(LARGEST_BATCH, ranked, key=lambda pair: pair[0])]
