"""The fuser's numba emitter."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from opwire_kernels.cpu.compiler import inlined, load_generated
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.cpu.intrinsics import CONVERTS_FLOAT16
from opwire_kernels.device import Array
from opwire_kernels.fusion.evaluate import run_fusion
from opwire_kernels.fusion.loop import Access, plan_loop, scalar_arguments
from opwire_kernels.fusion.program import Fusion, assignments, storage_type
from opwire_ops.dtypes import HostArray

# Arrays arrive as addresses and strides, so one kernel serves every rank. It divides only to
# find the start of a plane, and then steps from row to row. Array 0 is the output.
_TEMPLATE = """\
from opwire_kernels.cpu.compiler import loop
from opwire_kernels.cpu.fusion import row_offset
from opwire_kernels.cpu.intrinsics import pointer
from opwire_kernels.cpu.scalar_math import *


@loop
def fused(start, stop, sizes, strides, addresses{scalars}):
    rows, width = sizes[-2], sizes[-1]
    while start < stop:
        row = start // width
        column = start - row * width
{find_plane}
        for _ in range(min(rows - row % rows, (column + stop - start + width - 1) // width)):
            count = min(width - column, stop - start)
{find_row}
            for i in range(count):
{body}
            start += count
            column = 0
"""


@inlined
def row_offset(row: Any, sizes: Any, strides: Any, array: Any) -> Any:
    offset = 0
    for axis in range(len(sizes) - 2, -1, -1):
        offset += row % sizes[axis] * strides[array, axis]
        row //= sizes[axis]
    return offset


def emit(fusion: Fusion, accesses: Sequence[Access]) -> str:
    find_plane, find_row, body = [], [], []
    cells = []
    for n, (dtype, access) in enumerate(zip((fusion.dtypes[-1], *fusion.inputs), accesses)):
        kind = storage_type(dtype)
        size = np.dtype(kind).itemsize
        find_plane += [
            f"at{n} = row_offset(row, sizes, strides, {n})",
            f"base{n}, down{n}, step{n} = addresses[{n}], strides[{n}, -2], strides[{n}, -1]",
        ]
        find_row += [
            f"p{n} = pointer(base{n} + (at{n} + column * step{n}) * {size}, {kind})",
            f"at{n} += down{n}",
        ]
        cells.append(f"p{n}[i]" if access == "contiguous" else f"p{n}[i * step{n}]")
        if n and access == "constant":
            find_row.append(f"r{n - 1} = p{n}[0]")
        elif n:
            body.append(f"r{n - 1} = {cells[n]}")
    body += [*assignments(fusion), f"{cells[0]} = r{len(fusion.dtypes) - 1}"]

    def indented(lines: Sequence[str], depth: int) -> str:
        return "\n".join("    " * depth + line for line in lines)

    return _TEMPLATE.format(
        scalars="".join(f", r{len(fusion.inputs) + n}" for n in range(len(fusion.scalars))),
        find_plane=indented(find_plane, 2),
        find_row=indented(find_row, 3),
        body=indented(body, 4),
    )


@functools.cache
def _compiled(fusion: Fusion, accesses: tuple[Access, ...]) -> Callable[..., None]:
    return cast(Callable[..., None], load_generated(emit(fusion, accesses)).fused)


@run_fusion.tuned("cpu")
def _(
    device: CpuDevice,
    out: Array,
    fusion: Fusion,
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> None:
    if not out.size or ("float16" in fusion.dtypes and not CONVERTS_FLOAT16):
        run_fusion.plain(device, out, fusion, inputs, scalars)
        return
    loop = plan_loop(out, inputs)
    device.spread(
        _compiled(fusion, loop.accesses),
        out.size,
        out.size * (1 + len(fusion.instructions) // 8),
        np.array([1, *loop.sizes]),
        np.array([[0, *strides] for strides in loop.strides]),
        np.array([array.ctypes.data for array in (out, *inputs)]),
        *scalar_arguments(fusion, scalars),
    )
