"""The memory that a request takes as Python objects, which no allocator of ours sees.

Whatever makes such objects in proportion to a request calls `spend` with an estimate first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opwire_kernels.interrupts import checkpoint
from opwire_kernels.memory.meter import Meter

_FREE_BYTES = 8 << 20  # Enough for ordinary requests, which thus work at a full meter.
_STEP = 1 << 20


class _Tab:
    def __init__(self, meter: Meter) -> None:
        self.meter, self.spent, self.taken = meter, 0, 0


_tab: ContextVar[_Tab | None] = ContextVar("tab", default=None)


@contextmanager
def paid_from(meter: Meter) -> Iterator[None]:
    """What is spent inside is given back at the end."""
    token = _tab.set(tab := _Tab(meter))
    try:
        yield
    finally:
        _tab.reset(token)
        if tab.taken:
            meter.give(tab.taken)


def spend(size: int) -> None:
    if tab := _tab.get():
        if (due := tab.spent + size - _FREE_BYTES - tab.taken) > 0:
            tab.meter.take(due := max(due, _STEP), "planning the request")
            tab.taken += due
        tab.spent += size
    checkpoint()


def spend_on_values(count: int, rank: int) -> None:
    """Each has a node, a Spec and a name, or a view and a message."""
    spend(count * (1024 + 24 * rank))
