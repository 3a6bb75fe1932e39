"""Binary search on the CPU."""

from typing import Any

import numpy as np

from opwire_kernels.cpu.compiler import inlined, loop
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.device import Array
from opwire_kernels.ops.search import search_rows

# This many searches advance together, so that their cache misses overlap.
_LANES = 64


@inlined
def _precedes(element: Any, value: Any, right: Any) -> Any:
    is_nan = value != value
    if right:
        return (element <= value) | is_nan
    return (element < value) | (is_nan & (element == element))


@loop
def _search(
    start: int,
    stop: int,
    out: Array,
    sequences: Array,
    values: Array,
    length: int,
    per_row: int,
    right: bool,
    scratch: Array,
) -> None:
    origins, places = scratch[0], scratch[1]
    for first in range(start, stop, _LANES):
        sought = values[first : min(first + _LANES, stop)]
        row, column = divmod(first, per_row)
        for lane in range(len(sought)):
            origins[lane] = places[lane] = row * length
            column += 1
            if column == per_row:
                row, column = row + 1, 0
        remaining = length
        while remaining:
            step = max(remaining // 2, 1)
            for lane in range(len(sought)):
                probe = sequences[np.uint64(places[lane] + step - 1)]
                places[lane] += step * _precedes(probe, sought[lane], right)
            remaining -= step
        for lane in range(len(sought)):
            out[first + lane] = places[lane] - origins[lane]


@search_rows.tuned("cpu")
def _(device: CpuDevice, out: Array, sequences: Array, values: Array, right: bool) -> None:
    length, per_row = sequences.shape[1], values.shape[1]
    flat = (out.reshape(-1), sequences.reshape(-1), values.reshape(-1))

    def search(start: int, stop: int) -> None:
        _search(start, stop, *flat, length, per_row, right, np.empty((2, _LANES), np.int64))

    device.spread(search, out.size, out.size * length.bit_length())
