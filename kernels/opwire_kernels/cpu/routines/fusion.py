"""Fused loops and reductions on the CPU: choosing a nest, and sharing it among threads."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opwire_kernels.cpu.codegen.compiler import CONVERTS_FLOAT16, load_generated
from opwire_kernels.cpu.codegen.nest_writer import HEADER, SCALAR_BYTES, can_stream
from opwire_kernels.cpu.codegen.nests import SAVED_BYTES
from opwire_kernels.cpu.codegen.streaming import should_stream
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.device import Array
from opwire_kernels.fusion.evaluate import run_pass
from opwire_kernels.fusion.loop import Access, Domain, Layouts, Loop, layouts_of, plan_loop
from opwire_kernels.fusion.passes import Passes, plan_passes
from opwire_kernels.fusion.program import REDUCTIONS, Fusion, source_of
from opwire_kernels.fusion.reduce import run_in_passes, run_rows
from opwire_kernels.interrupts import checkpoint
from opwire_ops.dtypes import HostArray

_SLICE = 1 << 25  # Work between two checks for cancellation.
_MOST_TERMS = 1 << 20  # More would have left the cache by the next pass.
_PREFETCHED_FROM = 1 << 19  # Fewer elements are likely to be in a near cache.
_SHORTEST_LINE = 32  # Several cells of shorter lines share their cache lines.
# Starting a line costs more than a few elements do. So the loop over such lines goes innermost, if
# there are enough of them, and they fit the cache.
_SHORT_LINE, _LINE_COUNTS = 4, range(16, 4096)
_CELLS_FOR_A_THREAD = 4  # With fewer, one more than the others is a long wait.

# The source names all that the code depends on outside cpu/, since it keys the kernel cache.
_SOURCE = """\
from opwire_kernels.cpu.codegen.compiler import loop
from opwire_kernels.cpu.codegen.nests import nest_of
from opwire_kernels.fusion.passes import Pass, Passes
from opwire_kernels.fusion.program import Fusion, Instruction

formulas = {formulas!r}
nest = nest_of{arguments!r}


@loop
def fused(start, stop, table):
    nest(start, stop, table)
"""


class _Prepared(NamedTuple):
    """All of a launch that depends only on shapes and strides.

    Attributes:
        kernel: None if the NumPy form must be used.
        layout: The end of the kernel's table.
        work: For one element.
    """

    kernel: Callable[[int, int, int], None] | None
    loop: Loop
    passes: Passes
    layout: bytes
    work: int


@functools.lru_cache(4096)
def _compiled(
    fusion: Fusion, accesses: tuple[Access, ...], passes: Passes, by_cells: bool
) -> Callable[[int, int, int], None] | None:
    if "float16" in fusion.dtypes and not CONVERTS_FLOAT16:
        return None
    formulas = [source_of(fusion, r) for r in range(fusion.first_computed, len(fusion.dtypes))]
    arguments = (fusion, accesses, passes, by_cells)
    module = load_generated(_SOURCE.format(formulas=formulas, arguments=arguments))
    return module.fused if module else None


def _prepared(fusion: Fusion, loop: Loop, passes: Passes, by_cells: bool) -> _Prepared:
    # A nest needs two axes from `at` on, so one of size 1 may be put there.
    at = loop.is_reduced.index(True) if by_cells else 0
    pads = len(loop.sizes) - at < 2
    words = [*loop.sizes[:at], *[1] * pads, *loop.sizes[at:]]
    for strides in loop.strides:
        words += [*strides[:at], *[0] * pads, *strides[at:]]
    layout = struct.pack(f"{len(words) + 2}q", len(loop.sizes) + pads, at, *words)
    work = sum(1 + len(each.body) // 8 for each in passes.passes)
    return _Prepared(_compiled(fusion, loop.accesses, passes, by_cells), loop, passes, layout, work)


@functools.lru_cache(4096)
def _prepare_pass(fusion: Fusion, domain: Domain, layouts: Layouts) -> _Prepared:
    count, totals = len(fusion.results), fusion.totals()
    loop = plan_loop(domain, layouts, count)
    if not totals and loop.sizes[-1] <= _SHORT_LINE and [0, *loop.sizes][-2] in _LINE_COUNTS:
        loop = loop.interchanged()
    varies = tuple(n not in totals and each != "scalar" for n, each in enumerate(loop.accesses))
    return _prepared(fusion, loop, plan_passes(fusion, varies, False), False)


@functools.lru_cache(4096)
def _prepare_rows(fusion: Fusion, domain: Domain, layouts: Layouts) -> _Prepared | None:
    """None unless a cell's terms lie close together, and fit the cache."""
    loop, cells = plan_loop(domain, layouts, len(fusion.results)), math.prod(domain.kept)
    terms = math.prod(domain.shape) // cells
    if not loop.is_reduced[-1] or cells == 1 or terms > _MOST_TERMS:
        return None
    if loop.sizes[-1] < min(terms, _SHORTEST_LINE):
        return None
    varies = tuple(domain.varies(shape) for shape, *_ in layouts)
    return _prepared(fusion, loop.by_cells(), plan_passes(fusion, varies, True), True)


def _table(
    prepared: _Prepared,
    fusion: Fusion,
    outs: Sequence[Array],
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> HostArray:
    """The arguments of a nest, but for its scratch memory."""
    addresses = [each.ctypes.data for each in (*outs, *inputs)]
    last, streams = prepared.passes.passes[-1], False
    for at in last.stores[:1]:
        streams = (
            should_stream(outs[at].nbytes, prepared.loop.sizes[-1] * outs[at].itemsize)
            and can_stream(fusion, prepared.loop.accesses, last)
            and addresses.count(addresses[at]) == 1  # An input's lines are in the cache anyway.
        )
    parts = [
        struct.pack("3q", streams, math.prod(prepared.loop.sizes) >= _PREFETCHED_FROM, 0),
        prepared.layout[:16],
        struct.pack(f"{len(addresses)}q", *addresses),
        *(each.tobytes().ljust(SCALAR_BYTES, b"\0") for each in scalars),
        prepared.layout[16:],
    ]
    return np.frombuffer(bytearray().join(parts), np.int64)


def _in_slices(
    start: int, stop: int, table: HostArray, kernel: Callable[[int, int, int], None], step: int
) -> None:
    for first in range(start, stop, step):
        checkpoint()
        kernel(first, min(first + step, stop), table.ctypes.data)


@run_pass.tuned("cpu")
def _(
    device: CpuDevice,
    domain: Domain,
    outs: Sequence[Array],
    fusion: Fusion,
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> None:
    if not (count := math.prod(domain.shape)):
        return
    prepared = _prepare_pass(fusion, domain, layouts_of(*outs, *inputs))
    if not prepared.kernel:
        run_pass.plain(device, domain, outs, fusion, inputs, scalars)
        return
    loop, work, totals = prepared.loop, count * prepared.work, fusion.totals()
    for n, total in totals.items():
        outs[n][...] = scalars[total.operands[0] - len(inputs)]
    copies: list[Sequence[Array]] = []
    if not totals:
        ranges = device.split(count, work)
    elif not loop.is_reduced[0]:  # Threads that split the outermost loop share no cell.
        inner = count // loop.sizes[0]
        ranges = [(a * inner, b * inner) for a, b in device.split(loop.sizes[0], work)]
    else:
        ranges = device.split(count, min(work, count // math.prod(domain.kept) << 14))
        copies = [[o.copy() if n in totals else o for n, o in enumerate(outs)] for _ in ranges[1:]]
    tables = [_table(prepared, fusion, each, inputs, scalars) for each in (outs, *copies)]
    parts = [(*span, tables[at if copies else 0]) for at, span in enumerate(ranges)]
    device.each(_in_slices, parts, prepared.kernel, _SLICE // prepared.work)
    for each in copies:
        for n, total in totals.items():
            REDUCTIONS[total.op](outs[n], each[n], out=outs[n])


@run_rows.tuned("cpu")
def _(
    device: CpuDevice,
    domain: Domain,
    outs: Sequence[Array],
    fusion: Fusion,
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> None:
    count, cells = math.prod(domain.shape), math.prod(domain.kept)
    threads = len(device.split(count, count))
    is_uneven = cells % threads and cells < _CELLS_FOR_A_THREAD * threads
    prepared = None if is_uneven else _prepare_rows(fusion, domain, layouts_of(*outs, *inputs))
    if not (prepared and prepared.kernel):
        run_in_passes(device, domain, outs, fusion, inputs, scalars)
        return
    ranges, terms = device.split(cells, count * prepared.work), count // cells
    tables = [_table(prepared, fusion, outs, inputs, scalars)] * len(ranges)
    if saves := sum(len(each.saves) for each in prepared.passes.passes):
        scratch = device.empty((len(ranges), saves * terms * SAVED_BYTES), "uint8")
        tables = [each.copy() for each in tables]
        for table, own in zip(tables, scratch):
            table[HEADER.index("scratch")] = own.ctypes.data
    parts = [(*span, table) for span, table in zip(ranges, tables)]
    device.each(_in_slices, parts, prepared.kernel, max(_SLICE // (terms * prepared.work), 1))
