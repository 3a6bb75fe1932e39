"""Flows: client logic that is written once, for threads and for asyncio alike.

A flow is a generator that never blocks. It yields a `Wait`, and is resumed with what arrived.
"""

import functools
import time
from collections.abc import Callable, Generator
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Mailbox:
    """Where background threads leave results, none of which is None."""

    def __init__(self) -> None:
        self.on_arrival: Callable[[], object] | None = None
        self._queue: SimpleQueue[Any] = SimpleQueue()

    def put(self, item: object) -> None:
        self._queue.put(item)
        if notify := self.on_arrival:
            notify()

    def is_empty(self) -> bool:
        return self._queue.empty()

    def take(self, seconds: float) -> Any:
        """The next item, or None if none comes in time."""
        try:
            return self._queue.get(timeout=max(seconds, 0))
        except Empty:
            return None


class Wait(NamedTuple):
    """Asks for the mailbox's next item, or for None at a `time.monotonic` deadline."""

    mailbox: Mailbox
    deadline: float


Flow: TypeAlias = Generator[Wait, Any, T]


def pause(seconds: float) -> Flow[None]:
    yield Wait(Mailbox(), time.monotonic() + seconds)


def finish(flow: Flow[T]) -> T:
    """Run a flow on this thread. If Ctrl-C interrupts it, it is closed, and cancels its work."""
    try:
        mailbox, deadline = next(flow)
        while True:
            mailbox, deadline = flow.send(mailbox.take(deadline - time.monotonic()))
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        flow.close()


def blocking(start: Callable[P, Flow[T]]) -> Callable[P, T]:
    """A flow's function as an ordinary one."""

    @functools.wraps(start)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return finish(start(*args, **kwargs))

    return run
