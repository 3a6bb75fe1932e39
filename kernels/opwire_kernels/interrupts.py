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


class Watch:
    """While it is entered, `check` is called now and then. That raises to stop the work."""

    def __init__(self, check: Callable[[], None]) -> None:
        self.check, self.due = check, time.monotonic() + _PERIOD

    def __enter__(self) -> None:
        self._token = _watch.set(self)

    def __exit__(self, *_: object) -> None:
        _watch.reset(self._token)


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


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
