"""One deadline for all the requests, retries and waits of a backend call."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_END = ContextVar("end", default=float("inf"))


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """An inner deadline never outlasts an outer one."""
    token = _END.set(min(_END.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _END.reset(token)


def time_left() -> float:
    """Never zero, which to a socket would mean "do not block"."""
    return max(0.001, _END.get() - time.monotonic())


def expired() -> bool:
    return time.monotonic() >= _END.get()
