"""Ops that read and write regions and positions, and those that search and sort."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwire_ops import dtypes
from opwire_shapes.lowering.operands import refuse_if
from opwire_shapes.readers.paddle.emitter import (
    Emitter,
    Operand,
    Var,
    constants,
    listed,
    translation,
)

_OPEN_END = 2**31 - 1


def _bounds(g: Emitter, given: Var | Sequence[Var]) -> Operand:
    if (known := listed(given)) is None:
        return g.ints(given)
    return [dtypes.INT64_MAX * (1 if n > 0 else -1) if abs(n) >= _OPEN_END else n for n in known]


def _region(
    g: Emitter,
    x: Var | str,
    starts: Var,
    ends: Var,
    steps: Var | None,
    axes: Sequence[int],
    dropped: Sequence[int],
) -> str:
    first, last, strides = _bounds(g, starts), _bounds(g, ends), listed(steps or [])
    if isinstance(first, list) and isinstance(last, list) and min(strides or [1]) < 0:
        # Going backward from before the first element, ONNX takes that one, and Paddle none.
        [out] = g.catalog("slice", 1, x, axes=axes, starts=first, ends=last, steps=strides)
    else:
        out = g("Slice", x, first, last, axes, steps and g.ints(steps))
    return g("Squeeze", out, dropped) if dropped else out


@translation("slice", "strided_slice")
def slice_(
    g: Emitter,
    x: Var,
    starts: Var,
    ends: Var,
    steps: Var | None = None,
    *,
    axes: Sequence[int],
    decrease_axis: Sequence[int] = (),
) -> str:
    if decrease_axis and [*axes] == [*decrease_axis] == axes[:1] and listed(starts) is None:
        return g("Gather", x, g("Reshape", g.ints(starts), []), axis=axes[0])  # x[i], for any sign.
    return _region(g, x, starts, ends, steps, axes, decrease_axis)


@translation("set_value", "set_value_with_tensor")
def set_value(
    g: Emitter,
    x: Var,
    *operands: Var,
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
    shape: Sequence[int] = (),
    values: Sequence[float] = (),
) -> Any:
    *given, starts, ends, steps = operands
    new = (
        g.cast(given[0], x.dtype)
        if given
        else g.constant(np.reshape(values, shape if len(values) > 1 else ()), x.dtype)
    )
    bounds = dict(zip(("starts", "ends", "steps"), map(listed, (starts, ends, steps))))
    if None not in bounds.values():
        where = {"axes": axes, "decrease_axes": decrease_axes, "none_axes": none_axes}
        return g.catalog("set_value_with_tensor", 1, x, new, **bounds, **where)
    refuse_if(none_axes, "with new axes in a computed region")
    whole = g("Shape", x)
    places = g("Reshape", g("Range", 0, g("Size", x), 1), whole, allowzero=1)
    chosen = _region(g, places, starts, ends, steps, axes, decrease_axes)
    flat = [g("Reshape", each, [-1]) for each in (x, chosen, g("Expand", new, g("Shape", chosen)))]
    return g("Reshape", g("ScatterElements", *flat), whole, allowzero=1)


@translation("embedding")
def embedding(g: Emitter, ids: Var, table: Var, *, padding_idx: int) -> str:
    rows = g("Gather", table, ids)
    if padding_idx == -1:
        return rows
    is_padding = g("Unsqueeze", g("Equal", g.cast(ids, "int64"), padding_idx), [-1])
    return g("Where", is_padding, g.like(0, table), rows)


@translation("gather", "index_select")
def gather(g: Emitter, x: Var, index: Var, given: Var | None = None, *, axis: int = 0) -> str:
    places = g("Reshape", index, [-1]) if index.rank > 1 else index
    return g("Gather", x, places, axis=int(constants(given)[0]) if given else axis)


@translation("gather_nd")
def gather_nd(g: Emitter, x: Var, index: Var) -> str:
    return g("GatherND", x, g.cast(index, "int64"))


@translation("take_along_axis", "index_sample")
def take_along_axis(g: Emitter, x: Var, index: Var, *, axis: int = 1) -> str:
    return g("GatherElements", x, index, axis=axis)


@translation("scatter_nd_add")
def scatter_nd_add(g: Emitter, x: Var, index: Var, updates: Var) -> str:
    return g("ScatterND", x, g.cast(index, "int64"), updates, reduction="add")


@translation("index_put")
def index_put(g: Emitter, x: Var, indices: Sequence[Var], value: Var, *, accumulate: bool) -> str:
    columns = []
    for each in indices:
        if each.dtype == "bool":
            places = g("NonZero", each)
            columns += [g("Gather", places, axis) for axis in range(each.rank)]
        else:
            columns.append(g.cast(each, "int64"))
    shape = g("Shape", g("Sum", *columns))
    tuples = g("Concat", *(g("Unsqueeze", g("Expand", c, shape), [-1]) for c in columns), axis=-1)
    updates = g("Expand", value, g("Concat", shape, g("Shape", x, start=len(columns)), axis=0))
    return g("ScatterND", x, tuples, updates, reduction="add" if accumulate else "none")


@translation("masked_fill")
def masked_fill(g: Emitter, x: Var, mask: Var, value: Var) -> str:
    return g("Where", mask, g.cast(value, x.dtype), x)


@translation("nonzero")
def nonzero(g: Emitter, x: Var) -> str:
    return g("Transpose", g("NonZero", x))


@translation("topk")
def topk(g: Emitter, x: Var, k: Var, *, axis: int, largest: bool) -> list[str]:
    return g.outputs("TopK", 2, x, g.ints(k), axis=axis, largest=int(largest))


@translation("argsort")
def argsort(g: Emitter, x: Var, *, axis: int, descending: bool) -> list[str]:
    [order] = g.catalog("argsort", 1, x, axis=axis, descending=descending)
    return [g("GatherElements", x, order, axis=axis), order]


@translation("searchsorted")
def searchsorted(g: Emitter, x: Var, values: Var, *, out_int32: bool, right: bool) -> list[str]:
    return g.catalog("searchsorted", 1, x, values, out_int32=out_int32, right=right)


@translation("unique", "unique_consecutive")
def unique(g: Emitter, x: Var, *, op: str, axis: Sequence[int], dtype: str) -> list[Var]:
    dtype = dtype if dtype in dtypes.INDEX else "int64"
    items, *others = g.catalog(
        op, 4 if op == "unique" else 3, x, axis=next(iter(axis), None), dtype=dtype
    )
    return [Var(items, (), x.dtype), *(Var(each, (), dtype) for each in others)]
