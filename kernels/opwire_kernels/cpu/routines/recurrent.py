"""The elementwise part of a recurrent layer's step, on the CPU."""

from opwire_kernels.cpu.codegen.compiler import loop
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.cpu.native.arguments import encode
from opwire_kernels.cpu.native.jobs import Job
from opwire_kernels.cpu.native.recurrent import Stepping, advance_rows
from opwire_kernels.cpu.routines.contraction import ceil_div
from opwire_kernels.device import Array, dtype_of
from opwire_kernels.ops.recurrent import advance_states, pull_back_states

# An element's exponentials take about as long as touching this many elements does.
_WORK_PER_ELEMENT = 4
_ELEMENTS_PER_TASK = 1 << 12


@advance_states.tuned("cpu")
def _(
    device: CpuDevice, states: Array, t: int, inputs: Array, products: Array, bias: Array
) -> None:
    (batch, columns), width = products.shape, states.shape[3]
    size = Stepping(len(inputs), batch, width, ceil_div(_ELEMENTS_PER_TASK, columns))
    code = advance_rows.address(device.target, dtype_of(states), columns // width)
    threads = device.threads_for(products.size * _WORK_PER_ELEMENT)
    job = Job(code, ceil_div(batch, size.block), threads, encode(size))
    device.run(job, id(states), id(inputs), id(products), id(bias), t)


@loop
def _pull_back(
    start: int,
    stop: int,
    totals: Array,
    t: int,
    products: Array,
    by_gates: Array,
    slopes: Array,
    keeps: Array,
    links: Array,
) -> None:
    width = totals.shape[3]
    for row in range(start, stop):
        hidden, scratch = totals[0, t + 1, row], products[row]
        for j in range(width):
            hidden[j] += scratch[j]
        if t < 0:
            continue
        carried = hidden
        if len(totals) == 2:
            carried, cell, link = scratch, totals[1, t + 1, row], links[t, row]
            for j in range(width):
                carried[j] = cell[j] + link[j] * hidden[j]
        for gate in range(len(totals) + 2):
            out, slope = by_gates[t, row, gate * width :], slopes[t, row, gate * width :]
            factor = carried if gate < 3 else hidden
            for j in range(width):
                out[j] = slope[j] * factor[j]
        earlier, keep = totals[-1, t, row], keeps[t, row]
        for j in range(width):
            earlier[j] += keep[j] * carried[j]


@pull_back_states.tuned("cpu")
def _(
    device: CpuDevice,
    totals: Array,
    t: int,
    products: Array,
    by_gates: Array,
    slopes: Array,
    keeps: Array,
    links: Array,
) -> None:
    work = products.size * _WORK_PER_ELEMENT
    device.spread(
        _pull_back, len(products), work, totals, t, products, by_gates, slopes, keeps, links
    )
