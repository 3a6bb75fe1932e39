"""Ops that combine the elements along some axes."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from opwire_ops import dtypes
from opwire_ops.catalog.core.indexing import with_dim
from opwire_ops.catalog.core.reductions import reduced_shape
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import maximum
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents import compute
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.tensors import bare, with_elements
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    along,
    number,
    numbers,
    ops,
)
from opwire_shapes.readers.onnx.ops.elementwise import divided
from opwire_shapes.readers.onnx.ops.shaping import fresh_dims
from opwire_shapes.readers.onnx.registry import (
    NONE,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)

_FOLDED = {
    "ReduceSum": "add",
    "ReduceProd": "multiply",
    "ReduceMax": "maximum",
    "ReduceMin": "minimum",
}


@rule(
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceSumSquare"),
    *_FOLDED,
    ranked=NONE,
)
def reduce(
    ctx: Context,
    x: Spec,
    given: Spec | None = None,
    *,
    op: str,
    keepdims: int,
    axes: Sequence[int] = (),
    noop_with_empty_axes: int = 0,
) -> Result:
    if x.dims is None:
        if given or axes or keepdims or noop_with_empty_axes:
            raise CannotInfer("the rank of the input is unknown.")
        return ()
    try:
        axes = ctx.ints(given, "axes") if given else axes
    except CannotInfer:
        assert given
        if not keepdims:
            if len(ctx.elements(given, "axes")) > 1:
                raise  # They may repeat.
            return fresh_dims(ctx, x.rank - 1)
        return tuple(
            1 if dim == 1 else ctx.fresh(f"size {n} of the result", upper=maximum(dim, 1))
            for n, dim in enumerate(x.dims)
        )
    if not axes and noop_with_empty_axes:
        return x.dims
    chosen = sorted({ctx.axis(axis, max(x.rank, 1), "each of axes") for axis in axes})
    out = Spec.of(reduced_shape(x.dims, chosen, bool(keepdims)), x.dtype)
    if op not in _FOLDED:
        return out
    return compute.reduced(ctx, _FOLDED[op], out, x, (x.rank and chosen) or range(x.rank))


def _extreme(x: Value, is_max: bool, **where: Any) -> Value:
    """The greatest or least element, or for none, the other end of the dtype's range."""
    if x.dtype == "bool":
        return (ops.any if is_max else ops.all)(x, **where)
    initial = None
    if 0 in x.shape or not x.spec.is_concrete:
        is_float = x.dtype in dtypes.FLOAT
        ends = (-math.inf, math.inf) if is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        initial = min(ends[not is_max], math.inf if is_float else dtypes.INT64_MAX)
    return (ops.max if is_max else ops.min)(x, initial=initial, **where)


def _floated(x: Value) -> Value:
    return x if x.dtype in dtypes.FLOAT else x.astype("float64")


def _mean(x: Value, **where: Any) -> Value:
    if x.dtype in dtypes.FLOAT:
        return ops.mean(x, **where)
    count = product(x.shape[axis] for axis in where["axis"])
    return divided(ops.sum(x, dtype="int64", **where), x.builder.full((), count, "int64"))


def _log_sum_exp(x: Value, *, axis: Sequence[int], keepdim: bool) -> Value:
    peak = _extreme(x := _floated(x), True, axis=axis, keepdim=True)
    peak = ops.where(ops.isfinite(peak), peak, 0)
    logs = ops.log(ops.sum(ops.exp(x - peak), axis=axis, keepdim=keepdim))
    return logs + peak.reshape(logs.shape)


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, **where: ops.sum(ops.abs(x), **where),
    "ReduceL2": lambda x, **where: ops.sqrt(_floated(ops.sum(x * x, **where))),
    "ReduceLogSum": lambda x, **where: ops.log(_floated(ops.sum(x, **where))),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, **where: _extreme(x, True, **where),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, **where: _extreme(x, False, **where),
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, **where: ops.sum(x * x, **where),
}


@lowering(*_REDUCTIONS, widens=True)
def lower_reduce(
    node: Node,
    x: Value,
    given: Tensor | None = None,
    *,
    op: str,
    keepdims: int,
    axes: Sequence[int] = (),
    noop_with_empty_axes: int = 0,
) -> Lowered:
    axes = numbers(given) if given else axes
    if not x.rank or (noop_with_empty_axes and not axes):  # Each element is reduced alone.
        return _REDUCTIONS[op](x.reshape((*x.shape, 1)), axis=[-1], keepdim=False)
    chosen = sorted({axis % x.rank for axis in axes or range(x.rank)})
    return _REDUCTIONS[op](x, axis=chosen, keepdim=bool(keepdims))


@rule("ArgMax", "ArgMin")
def arg_extreme(ctx: Context, x: Spec, *, axis: int, keepdims: int) -> Result:
    return with_dim(x.shape, ctx.axis(axis, x.rank), *[1] * bool(keepdims))


@lowering("ArgMax", "ArgMin")
def lower_arg_extreme(
    node: Node, x: Tensor, *, op: str, axis: int, keepdims: int, select_last_index: int = 0
) -> Lowered:
    find = functools.partial(getattr(ops, op.lower()), axis=axis, keepdim=bool(keepdims))
    return -find(ops.flip(x, axis=[axis])) + (x.shape[axis] - 1) if select_last_index else find(x)  # type: ignore[no-any-return]


@rule("CumSum", ranked=NONE)
def cumulative_sum(ctx: Context, x: Spec, axis: Spec, *, exclusive: int, reverse: int) -> Result:
    if x.values is None or x.rank != 1 or x.dtype not in dtypes.INDEX or exclusive or reverse:
        return bare(x)
    sums = accumulate(x.values, lambda a, b: compute.apply(ctx, "add", x.dtype, a, b))
    return with_elements(x.shape, x.dtype, sums)


@lowering("CumSum", "CumProd", widens=True)
def lower_cumulative(
    node: Node, x: Value, given: Tensor, *, op: str, exclusive: int, reverse: int
) -> Lowered:
    size = x.shape[axis := number(given)]
    x = ops.flip(x, axis=[axis]) if reverse else x
    if exclusive:
        first = node.builder.full(with_dim(x.shape, axis, 1), int(op == "CumProd"), x.dtype)
        x = along(ops.concat(first, x, axis=axis), axis, 0, size)
    x = (ops.cumulative_sum if op == "CumSum" else ops.cumulative_prod)(x, axis=axis)
    return ops.flip(x, axis=[axis]) if reverse else x


@rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(ctx: Context, x: Spec) -> Result:
    ctx.require(x.rank >= 2, "the input must be [N, C, ...]")
    return (*x.shape[:2], *[1] * (x.rank - 2))


@lowering("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", widens=True)
def lower_global_pool(node: Node, x: Tensor, *, op: str, p: float = 2) -> Lowered:
    rows = x.reshape((*x.shape[:2], product(x.shape[2:])))
    if op == "GlobalLpPool":
        out = ops.pow(ops.sum(ops.pow(ops.abs(rows), p), axis=[2]), 1 / p)
    else:
        out = (ops.max if op == "GlobalMaxPool" else ops.mean)(rows, axis=[2])
    return out.reshape((*x.shape[:2], *[1] * (x.rank - 2)))


@rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(
    ctx: Context, x: Spec, target: Spec, weight: Spec | None = None, *, reduction: str
) -> Result:
    ctx.require(x.rank >= 2, "the scores must be [N, C, ...]")
    each = ctx.same_shape(
        with_dim(x.shape, 1), target.shape, "there must be one label for each row"
    )
    return [each if reduction == "none" else (), x.shape]
