"""CuPy's memory pool, with each block charged to a meter for as long as it lives."""

from contextvars import ContextVar
from typing import Any

import cupy

from opwire_kernels.memory.meter import Meter
from opwire_ops.errors import ResourceExhausted

_GRAIN = 512  # The pool's.

charged: ContextVar[Meter | None] = ContextVar("charged", default=None)


class _Charge:
    block: Any = None

    def __init__(self, meter: Meter, size: int) -> None:
        self._meter, self._size = meter, 0
        try:
            meter.take(size)
        except ResourceExhausted as refusal:
            raise MemoryError(refusal) from None  # CuPy's sorts pass on no other kind.
        self._size = size

    def __del__(self) -> None:
        self.block = None
        self._meter.give(self._size)


def allocate(size: int) -> Any:
    pool = cupy.get_default_memory_pool()
    if not (size and (meter := charged.get())):
        return pool.malloc(size)
    charge = _Charge(meter, -(-size // _GRAIN) * _GRAIN)
    block = charge.block = pool.malloc(size)
    memory = cupy.cuda.UnownedMemory(block.ptr, size, charge, block.device_id)
    return cupy.cuda.MemoryPointer(memory, 0)
