"""Fusions with reductions, whose totals later instructions may read."""

import functools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import COMPILED_FROM, fill, run_pass, work_of
from opwire_kernels.fusion.loop import Domain
from opwire_kernels.fusion.passes import needed_for, plan_passes
from opwire_kernels.fusion.program import REDUCTIONS, Fusion
from opwire_kernels.routine import numpy_routine, routine
from opwire_ops import dtypes
from opwire_ops.dtypes import FLOAT, INDEX, HostArray, Scalar


def initial_total(op: str, dtype: str, initial: Scalar | None = None) -> HostArray:
    """The initial value of a reduction to `dtype`, in the dtype that holds its total.

    Totals are kept in 64 bits, so the order of the terms hardly shows in a narrower result.
    """
    if op in ("sum", "prod"):
        return dtypes.store([op == "prod"], dtypes.total_type(dtype)).reshape(())
    is_float = dtype in FLOAT
    ends = (np.inf, -np.inf) if is_float else (np.iinfo(dtype).max, np.iinfo(dtype).min)
    held = dtypes.compute_type(dtype) if is_float or dtype in (*INDEX, "uint64") else "int64"
    start = dtypes.store([ends[op == "max"] if initial is None else initial], dtype)
    return start.astype(held).reshape(())


@routine(COMPILED_FROM, work_of)
def run_rows(
    device: Device,
    domain: Domain,
    outs: Sequence[Array],
    fusion: Fusion,
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> None:
    """Fill `outs` by making all the passes over one cell's terms while those are in the cache.

    The domain is not empty. Each out is C-contiguous, and has its shape or its kept shape.
    """
    run_pass.plain(device, domain, outs, fusion, inputs, scalars)


class _Launch(NamedTuple):
    """A part of a Fusion, over the terms or over the cells.

    Attributes:
        inputs: Registers of the whole Fusion, as `scalars` are.
        outputs: Each one's register, and its position among the whole's results if it has one.
    """

    is_over_terms: bool
    fusion: Fusion
    inputs: Sequence[int]
    scalars: Sequence[int]
    outputs: Sequence[tuple[int, int | None]]


def run_in_passes(
    device: Device,
    domain: Domain,
    outs: Sequence[Array],
    fusion: Fusion,
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> None:
    """As `run_rows`, but each pass covers all the cells. It suits any domain."""
    values = dict(enumerate([*inputs, *scalars]))
    varies = tuple([domain.varies(each.shape) for each in (*outs, *inputs)])
    for is_over_terms, part, reads, scalar_reads, writes in _launches(fusion, varies):
        over, totals = domain if is_over_terms else Domain(domain.kept), part.totals()
        written = [
            device.empty(domain.kept if n in totals else over.shape, dtype)
            if at is None
            else outs[at]
            for n, ((_, at), dtype) in enumerate(zip(writes, part.result_dtypes))
        ]
        arrays, numbers = [values[r] for r in reads], [values[r] for r in scalar_reads]
        if all(over.shape):
            run_pass(device, over, written, part, arrays, numbers)
        else:
            for n, total in totals.items():
                fill(device, written[n], numbers[total.operands[0] - len(arrays)].item())
        for (register, _), array in zip(writes, written):
            values.setdefault(register, array)


@functools.lru_cache(1024)
def _launches(fusion: Fusion, varies: tuple[bool, ...]) -> list[_Launch]:
    passes, results = plan_passes(fusion, varies, True).passes, fusion.result_registers
    known = set(range(fusion.first_computed))
    unwritten = {at: register for at, register in enumerate(results) if not varies[at]}
    from_totals = {register for each in passes[1:] for register in each.before}
    launches = []

    def add(is_over_terms: bool, outputs: Sequence[tuple[int, int | None]]) -> None:
        if outputs:
            part = _part(fusion, [register for register, _ in outputs], known)
            launches.append(_Launch(is_over_terms, *part, outputs))

    for each in passes:
        stores = [(results[at], at) for at in each.stores]
        read = {operand for r in each.body for operand in fusion.instruction(r).operands}
        read.update(register for register, _ in stores)
        add(False, [(register, None) for register in sorted(read & from_totals - known)])
        known |= read & from_totals
        positions = {register: at for at, register in unwritten.items() if register in each.totals}
        add(True, [*((r, positions.get(r)) for r in (*each.totals, *each.saves)), *stores])
        known.update(each.totals, each.saves)
        for at in positions.values():
            del unwritten[at]
    add(False, [(register, at) for at, register in unwritten.items()])
    return launches


def _part(
    fusion: Fusion, results: Sequence[int], known: Container[int]
) -> tuple[Fusion, list[int], list[int]]:
    """The Fusion that computes some registers from those `known`, and its inputs and scalars."""
    needed, kinds = needed_for(fusion, results, known), fusion.dtypes
    scalars = [r for r in needed if len(fusion.inputs) <= r < fusion.first_computed]
    inputs = [r for r in needed if r in known and r not in scalars]
    computed = [r for r in needed if r not in known]
    new = {old: at for at, old in enumerate([*inputs, *scalars, *computed])}
    part = Fusion(
        tuple(kinds[r] for r in inputs),
        tuple(kinds[r] for r in scalars),
        tuple(
            each._replace(operands=tuple(new[r] for r in each.operands))
            for each in map(fusion.instruction, computed)
        ),
        tuple(new[r] for r in results),
    )
    return part, inputs, scalars


@numpy_routine
def reduce_axes(device: Device, x: Array, op: str, axes: Sequence[int], dtype: str) -> Array:
    """A reduction outside a plan, in `dtype`, with 1 on the reduced axes. `x` is not empty."""
    return np.asarray(REDUCTIONS[op].reduce(x, tuple(axes), dtype, keepdims=True))


def reduce_to_number(device: Device, x: Array, op: str, dtype: str | None = None) -> Any:
    """A reduction of all of `x`, as a Python number. On a GPU this waits for the stream."""
    total = reduce_axes(device, x, op, range(x.ndim), dtype or dtypes.compute_type(dtype_of(x)))
    return device.download(total).item()


def is_finite(device: Device, x: Array) -> bool:
    """Whether no element is NaN or infinite."""
    if dtype_of(x) in dtypes.COMPLEX:
        return is_finite(device, x.real) and is_finite(device, x.imag)
    ends = (reduce_to_number(device, x, op) for op in ("min", "max"))
    return not x.size or dtype_of(x) not in dtypes.FLOAT or all(map(math.isfinite, ends))
