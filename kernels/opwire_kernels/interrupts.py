"""Stopping work that nobody wants any more. Long loops call `checkpoint`."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PERIOD = 0.01  # A check may be a system call.
_WAIT = 0.05


class Interrupted(Exception):
    """This is no opwire Error, so it never stands in place of a tensor."""


class _Watch:
    def __init__(self, check: Callable[[], None]) -> None:
        self.check, self.due = check, time.monotonic() + _PERIOD


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(check: Callable[[], None]) -> Iterator[None]:
    """Have `check` called now and then. It raises to stop the work."""
    token = _watch.set(_Watch(check))
    try:
        yield
    finally:
        _watch.reset(token)


def checkpoint() -> None:
    if (watch := _watch.get()) and (now := time.monotonic()) >= watch.due:
        watch.check()
        watch.due = now + _PERIOD


@contextmanager
def acquired(lock: threading.Lock) -> Iterator[None]:
    """``with lock``, but the wait can be interrupted."""
    while not lock.acquire(timeout=_WAIT):
        checkpoint()
    try:
        checkpoint()
        yield
    finally:
        lock.release()
