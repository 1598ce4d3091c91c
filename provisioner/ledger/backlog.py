"""The batches that wait to be written."""

from collections import deque
from dataclasses import replace

from provisioner.ledger.records import Batch

MOST_RECORDS = 100_000
LARGEST_TRANSACTION = 5000  # records, unless one batch has more


class Backlog:
    """A batch joins the one before it where it can, so a long outage is written in a few transactions."""

    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()
        self.records = 0

    def __bool__(self) -> bool:
        return bool(self._batches)

    def add(self, batch: Batch) -> bool:
        """False if there is no room for it."""
        if self._batches and self.records + size(batch) > MOST_RECORDS:
            return False
        self.records += size(batch)
        if self._batches and _can_join(self._batches[-1], batch):
            batch = _joined(self._batches.pop(), batch)
        self._batches.append(batch)
        return True

    def take(self) -> Batch:
        self.records -= size(self._batches[0])
        return self._batches.popleft()

    def put_back(self, batch: Batch) -> None:
        self.records += size(batch)
        self._batches.appendleft(batch)

    def drop_cursors(self) -> None:
        self._batches = deque(replace(batch, cursors={}) for batch in self._batches)


def size(batch: Batch) -> int:
    return len(batch.pilots) + len(batch.runs) + len(batch.gaps) + len(batch.samples)


def _can_join(first: Batch, second: Batch) -> bool:
    same_prices = all(first.prices.get(flavor, price) == price for flavor, price in second.prices.items())
    return same_prices and size(first) + size(second) <= LARGEST_TRANSACTION


def _joined(first: Batch, second: Batch) -> Batch:
    return Batch(
        max(first.at, second.at),
        (*first.pilots, *second.pilots),
        (*first.runs, *second.runs),
        {**first.cursors, **second.cursors},
        {**first.prices, **second.prices},
        (*first.gaps, *second.gaps),
        (*first.samples, *second.samples),
    )
