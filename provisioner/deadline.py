"""One time limit for all the requests, retries and waits of a call to a backend."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

INTERRUPT_EVERY = 0.1  # seconds; an operation may have had no socket to close at the first try


class CancelToken:
    """Lets another thread end, at once, every deadline that was given this token."""

    def __init__(self) -> None:
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        _TIMER.wake()


class Deadline:
    """`with Deadline(seconds):` limits all that this thread does in the block.

    An inner deadline never ends later than an outer one.
    """

    def __init__(self, seconds: float, cancel: CancelToken | None = None) -> None:
        outer = _CURRENT.get()
        self._end: float = min(time.monotonic() + seconds, outer._end if outer else math.inf)  # noqa: SLF001
        self._tokens: tuple[CancelToken, ...] = outer._tokens if outer else ()  # noqa: SLF001
        if cancel:
            self._tokens += (cancel,)

    def __enter__(self) -> Self:
        self._previous = _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._previous)

    @staticmethod
    def current() -> "Deadline":
        """The innermost one. Outside every block, it is one that never ends."""
        return _CURRENT.get() or Deadline(math.inf)

    @property
    def end(self) -> float:
        """A value of `time.monotonic`."""
        return -math.inf if any(token.cancelled for token in self._tokens) else self._end

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self.end

    @contextmanager
    def on_expiry(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """If the deadline passes during the block, another thread calls `interrupt` until the block ends.

        `interrupt` must not block or raise.
        """
        _TIMER.add(interrupt, self)
        try:
            yield
        finally:
            _TIMER.remove(interrupt)


def time_left() -> float:
    """Seconds until the current deadline. Never zero, which to a socket means "do not block"."""
    return min(max(0.001, Deadline.current().end - time.monotonic()), threading.TIMEOUT_MAX)


class _Timer:
    """One thread serves all deadlines. It is woken only for one that ends before its next check."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._deadlines: dict[Callable[[], None], Deadline] = {}
        self._next_check = math.inf
        self._thread: threading.Thread | None = None

    def add(self, interrupt: Callable[[], None], deadline: Deadline) -> None:
        with self._changed:
            self._deadlines[interrupt] = deadline
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="deadlines", daemon=True)
                self._thread.start()
            if deadline.end < self._next_check:
                self._changed.notify()

    def remove(self, interrupt: Callable[[], None]) -> None:
        with self._changed:
            del self._deadlines[interrupt]

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _run(self) -> None:
        with self._changed:
            while True:
                self._next_check = min(map(self._check, self._deadlines), default=math.inf)
                self._changed.wait(min(self._next_check - time.monotonic(), threading.TIMEOUT_MAX))

    def _check(self, interrupt: Callable[[], None]) -> float:
        """Returns the time at which to check it again."""
        now, end = time.monotonic(), self._deadlines[interrupt].end
        if now < end:
            return end
        interrupt()
        return now + INTERRUPT_EVERY


_CURRENT: ContextVar[Deadline | None] = ContextVar("deadline", default=None)
_TIMER = _Timer()
