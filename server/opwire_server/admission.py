"""What each user may have in the front at once. Users share none of it, so none starves another."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from opwire_ops.units import format_bytes
from opwire_server.limits import Limits, too_many


class Turns:
    """One user's requests on one worker: so many run, so many wait, and the rest are refused."""

    def __init__(self, limits: Limits) -> None:
        self.waiting: dict[asyncio.Future[None], None] = {}
        self._limits, self._free = limits, limits.max_running

    def try_take(self) -> bool:
        """Take a turn if one is free. asyncio's semaphore has no such quick way."""
        is_free = self._free > 0
        self._free -= is_free
        return is_free

    async def wait_for_one(self) -> None:
        if len(self.waiting) >= (queued := self._limits.max_queued):
            limit = f"{self._limits.max_running} running and {queued} waiting"
            raise too_many("requests on a worker", limit, "--max-running, --max-queued")
        turn = asyncio.get_running_loop().create_future()
        self.waiting[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            self.waiting.pop(turn, None)
            if not turn.cancelled():  # It came at the same moment.
                self.give_back()
            raise

    def give_back(self) -> None:
        while self.waiting:
            del self.waiting[turn := next(iter(self.waiting))]
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._free += 1


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.calls: Counter[tuple[str, bool]] = Counter()
        self.buffered: Counter[str] = Counter()

    @contextmanager
    def call(self, user: str, is_work: bool) -> Iterator[None]:
        """Leases must be renewed, and sessions ended, however many streams are open."""
        if self.calls[user, is_work] >= self._limits.max_calls:
            raise too_many("open calls", self._limits.max_calls, "--max-calls")
        self.calls[user, is_work] += 1
        try:
            yield
        finally:
            self.calls[user, is_work] -= 1

    def hold(self, user: str, size: int) -> None:
        """Count a message. Small ones always pass, so that leases and cancellations do."""
        if size > 4096 and self.buffered[user] + size > self._limits.max_buffered:
            limit = format_bytes(self._limits.max_buffered)
            raise too_many("unfinished requests' messages", limit, "--max-buffered")
        self.buffered[user] += size

    def release(self, user: str, size: int) -> None:
        self.buffered[user] -= size
