"""Fused loops and reductions on the CPU: choosing a nest, and sharing it among threads."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from opwire_kernels.cpu.codegen.compiler import CONVERTS_FLOAT16, address_of_loop, load_generated
from opwire_kernels.cpu.codegen.nest_writer import HEADER, SCALAR_BYTES, can_stream
from opwire_kernels.cpu.codegen.nests import SAVED_BYTES
from opwire_kernels.cpu.codegen.streaming import should_stream
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.cpu.native.arguments import encode
from opwire_kernels.cpu.native.jobs import Job
from opwire_kernels.cpu.native.nest_calls import Sharing, call_nest
from opwire_kernels.device import Array, address_of
from opwire_kernels.fusion.evaluate import run_pass
from opwire_kernels.fusion.loop import Access, Domain, Layouts, Loop, layouts_of, plan_loop
from opwire_kernels.fusion.passes import Passes, plan_passes
from opwire_kernels.fusion.program import REDUCTIONS, Fusion, source_of
from opwire_kernels.fusion.reduce import run_in_passes, run_rows
from opwire_ops.dtypes import HostArray

_SLICE = 1 << 25  # Work between two checks for cancellation.
_MOST_TERMS = 1 << 20  # More would have left the cache by the next pass.
_PREFETCHED_FROM = 1 << 19  # Fewer elements are likely to be in a near cache.
_SHORTEST_LINE = 32  # Several cells of shorter lines share their cache lines.
# Starting a line costs more than a few elements do. So the loop over such lines goes innermost, if
# there are enough of them, and they fit the cache.
_SHORT_LINE, _LINE_COUNTS = 4, range(16, 4096)
_SHORT_COSTLY_LINE = 15  # It fills no vector, so `exp` would take one element at a time.
_CELLS_FOR_A_THREAD = 4  # With fewer, one more than the others is a long wait.
_TASKS_PER_THREAD = 4  # Threads start unevenly.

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
        kernel: Its address, or 0 if the NumPy form must be used.
        layout: The end of the kernel's table.
        work: For one element.
    """

    kernel: int
    loop: Loop
    passes: Passes
    layout: bytes
    work: int


class _Cuts(NamedTuple):
    """How a nest's range may be cut, as in `Sharing`. With `tasks` 0, any number will do."""

    units: int
    unit: int
    step: int
    tasks: int = 0


@functools.lru_cache(4096)
def _compiled(fusion: Fusion, accesses: tuple[Access, ...], passes: Passes, by_cells: bool) -> int:
    if "float16" in fusion.dtypes and not CONVERTS_FLOAT16:
        return 0
    formulas = [source_of(fusion, r) for r in range(fusion.first_computed, len(fusion.dtypes))]
    arguments = (fusion, accesses, passes, by_cells)
    module = load_generated(_SOURCE.format(formulas=formulas, arguments=arguments))
    return address_of_loop(module.fused, 3) if module else 0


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
    is_short = loop.sizes[-1] <= (_SHORT_COSTLY_LINE if fusion.is_compute_bound else _SHORT_LINE)
    if not totals and is_short and [0, *loop.sizes][-2] in _LINE_COUNTS:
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


def _streams(
    prepared: _Prepared, fusion: Fusion, outs: Sequence[Array], inputs: Sequence[Array]
) -> bool:
    """Whether a nest should write its output past the cache."""
    last, loop = prepared.passes.passes[-1], prepared.loop
    if not last.stores:
        return False
    out = outs[last.stores[0]]
    return (
        should_stream(out.nbytes, loop.sizes[-1] * out.itemsize)
        and can_stream(fusion, loop.accesses, last)
        and address_of(out) not in map(address_of, inputs)  # Their lines are in the cache anyway.
    )


def _run_nest(
    device: CpuDevice,
    prepared: _Prepared,
    fusion: Fusion,
    outs: Sequence[Sequence[Array]],
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
    cuts: _Cuts,
    scratch: int = 0,
) -> None:
    """Run a nest as a job. `outs` has one list of outputs for all tasks, or one for each."""
    count, arrays = math.prod(prepared.loop.sizes), len(outs[0]) + len(inputs)
    threads = min(device.threads_for(count * prepared.work), cuts.units)
    tasks = cuts.tasks or (min(threads * _TASKS_PER_THREAD, cuts.units) if threads > 1 else 1)
    streams = _streams(prepared, fusion, outs[0], inputs)
    parts = [
        struct.pack("3q", streams, count >= _PREFETCHED_FROM, 0),
        prepared.layout[:16],
        bytes(8 * arrays),
        *[each.tobytes().ljust(SCALAR_BYTES, b"\0") for each in scalars],
        prepared.layout[16:],
    ]
    table = b"".join(parts)
    sharing = Sharing(
        nest=prepared.kernel,
        tasks=tasks,
        units=cuts.units,
        unit=cuts.unit,
        step=cuts.step,
        words=len(table) // 8,
        scratch_at=HEADER.index("scratch"),
        arrays_at=len(HEADER),
        arrays=arrays,
        own_arrays=len(outs) > 1,
    )
    code, sizes = call_nest.address(device.target, "float32"), encode(sharing) + table
    words = [id(array) for each in outs for array in (*each, *inputs)]
    device.run(Job(code, tasks, threads, sizes, len(table) + scratch), *words)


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
    cuts = _Cuts(count, 1, _SLICE // prepared.work)
    if totals and not loop.is_reduced[0]:  # Tasks that split the outermost loop share no cell.
        cuts = cuts._replace(units=loop.sizes[0], unit=count // loop.sizes[0])
    elif totals:
        parts = device.split(count, min(work, count // math.prod(domain.kept) << 14))
        copies = [[o.copy() if n in totals else o for n, o in enumerate(outs)] for _ in parts[1:]]
        cuts = cuts._replace(tasks=len(parts))
    _run_nest(device, prepared, fusion, [outs, *copies], inputs, scalars, cuts)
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
    terms, saves = count // cells, sum([len(each.saves) for each in prepared.passes.passes])
    cuts = _Cuts(cells, 1, max(_SLICE // (terms * prepared.work), 1))
    _run_nest(device, prepared, fusion, [outs], inputs, scalars, cuts, saves * terms * SAVED_BYTES)
