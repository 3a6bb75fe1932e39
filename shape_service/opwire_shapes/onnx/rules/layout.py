"""Ops that join tensors, cut them up, or add borders."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from opwire_ops.catalog.indexing import with_dim
from opwire_ops.catalog.layout import concat_shape
from opwire_ops.catalog.slicing import slice_length
from opwire_ops.dtypes import INT64_MAX, INT64_MIN
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, any_of, at_least, equal, maximum
from opwire_ops.symbolic.dims import total
from opwire_shapes import contents
from opwire_shapes.cells import Cell, is_dim
from opwire_shapes.context import Context
from opwire_shapes.onnx.registry import Result, rule
from opwire_shapes.tensors import small_count

_ENDLESS = 10**9  # Exporters write this, or more, for "to the end".


@rule("Concat", takes_unranked=True)
def concat(ctx: Context, *inputs: Spec, axis: int) -> Result:
    ranked = [x for x in inputs if x.dims is not None]
    if not ranked:
        raise CannotInfer("the rank of every input is unknown.")
    out = concat_shape(ctx, *ranked, axis=axis)
    if len(ranked) < len(inputs):
        return with_dim(out.shape, axis, ctx.fresh("the joined length", lower=out.shape[axis]))
    if len(inputs) == 1:
        ctx.copies = 0
        return inputs[0]
    return contents.rearranged(out, lambda *arrays: np.concatenate(arrays, axis), *inputs)


@rule("Split")
def split_(
    ctx: Context,
    x: Spec,
    given: Spec | None = None,
    *,
    axis: int,
    outputs: int,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
) -> Result:
    size = x.shape[axis := ctx.axis(axis, x.rank)]
    sizes: Sequence[Dim] = ctx.shape_from(given, "split") if given else ctx.sizes(split, "split")
    if sizes:
        ctx.require(
            len(sizes) == outputs, f"split must have {outputs} entries, one for each output"
        )
        ctx.equal(size, total(sizes), f"the pieces must add up to axis {axis}")
    elif num_outputs is None:
        ctx.require(equal(size % outputs, 0), f"{outputs} must divide axis {axis}", sizes=(size,))
        sizes = [size // outputs] * outputs
    else:
        ctx.require_attr(num_outputs == outputs, f"num_outputs must be {outputs}", num_outputs)
        piece = ctx.simplify((size + outputs - 1) // outputs)
        last = size - piece * (outputs - 1)
        ctx.require(at_least(last, 0), "the last piece must not be negative", sizes=(size,))
        sizes = [*[piece] * (outputs - 1), last]
    pieces = [Spec.of(with_dim(x.shape, axis, each), x.dtype) for each in sizes]
    if x.values is None or not all(isinstance(each, int) for each in sizes):
        return pieces
    return [
        contents.rearranged(out, lambda array, cut=cut: array.take(range(*cut), axis), x)
        for out, cut in zip(pieces, pairwise(accumulate(sizes, initial=0)))
    ]


def _axes_of(
    ctx: Context, x: Spec, given: Spec | None, default: Sequence[int]
) -> Sequence[int] | None:
    try:
        return ctx.axes(ctx.ints(given, "axes") if given else default, x.rank)
    except CannotInfer:
        return None


@rule("Slice", takes_unranked=True)
def slice_(
    ctx: Context,
    x: Spec,
    *given: Spec | None,
    starts: Sequence[Cell] = (),
    ends: Sequence[Cell] = (),
    axes: Sequence[int] = (),
) -> Result:
    if x.dims is None:
        raise CannotInfer("the rank of the input is unknown.")
    first, last, which, stride = (*given, None, None, None, None)[:4]
    try:
        starts, ends = (
            (ctx.cells(first, "starts"), ctx.cells(last, "ends"))
            if first and last
            else (starts, ends)
        )
        steps = ctx.cells(stride, "steps") if stride else [1] * len(starts)
        chosen = _axes_of(ctx, x, which, axes or range(len(starts)))
    except CannotInfer:
        chosen = None
    if chosen is None:
        return tuple(ctx.fresh(f"size {n} of the slice", upper=dim) for n, dim in enumerate(x.dims))
    ctx.require(
        len(starts) == len(ends) == len(steps) == len(chosen),
        "starts, ends, axes and steps must be equally long",
    )
    dims, index = list(x.dims), [slice(None)] * x.rank
    is_fixed = True
    for axis, start, end, step in zip(chosen, starts, ends, steps):
        size = x.dims[axis]
        if is_dim(start) and is_dim(end) and is_dim(step):
            start, end = _bounds(ctx, size, start, end, step)
            dims[axis] = _length(ctx, size, start, end, step)
            index[axis] = slice(start, end, step)
        else:
            dims[axis] = ctx.fresh("the length of the slice", upper=size)
        is_fixed &= all(isinstance(each, int) for each in (start, end, step))
    out = Spec.of(dims, x.dtype)
    if x.values is not None and is_fixed:
        return contents.rearranged(out, lambda array: array[(*index, ...)], x)
    if out.dims == x.dims and all(step == 1 for step in steps):
        ctx.copies = 0
        return x
    return out


def _bounds(ctx: Context, size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The bounds with which Python would slice the same."""
    ctx.require(step != 0, "a step must not be 0")

    def endless(bound: Dim) -> Dim:
        if isinstance(bound, int) and _ENDLESS <= abs(bound) < 2**62 and not isinstance(size, int):
            if ctx.assume(at_least(abs(bound) - 1, size), f"{bound} stands for an end of the axis"):
                return INT64_MAX if bound > 0 else INT64_MIN
        return bound

    if isinstance(step, int) and step < 0:
        if end in (2**31 - 1, INT64_MAX):  # ONNX Runtime reads these as "through the first".
            end = INT64_MIN
        if start != -1 and ctx.proves(at_least(-1, start)):  # It is clamped to the first element.
            start = ctx.simplify(
                maximum(0, size + max(start, -(2**62)) if isinstance(start, int) else size + start)
            )
    return endless(start), endless(end)


def _length(ctx: Context, size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if isinstance(step, int) and (step > 0 or ctx.facts.decide(at_least(start, 0)) is not None):
        return ctx.simplify(slice_length(size, start, end, step))
    if ctx.proves(at_least(step, 0)):
        ctx.require(at_least(step, 1), "a step must not be 0")
        return ctx.simplify((slice_length(size, start, end, 1) + step - 1) // step)
    return ctx.fresh("the length of the slice", upper=size)


@rule("Pad", takes_unranked=True)
def pad(
    ctx: Context,
    x: Spec,
    given: Spec | None = None,
    value: Spec | None = None,
    axes: Spec | None = None,
    *,
    mode: str,
    pads: Sequence[Cell] = (),
) -> Result:
    if x.dims is None:
        raise CannotInfer("the rank of the input is unknown.")
    if (chosen := _axes_of(ctx, x, axes, range(x.rank))) is None:
        return tuple(ctx.fresh(f"size {axis} of the result") for axis in range(x.rank))
    requirement = "pads must have a before and an after for each axis"
    if given:
        if given.dims is not None:
            ctx.equal(given.count, 2 * len(chosen), requirement)
        pads = given.values or [None] * (2 * len(chosen))
    ctx.require(len(pads) == 2 * len(chosen), requirement)
    dims, widths = list(x.dims), [(0, 0)] * x.rank
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :]):
        if not (is_dim(before) and is_dim(after)):
            dims[axis] = ctx.fresh(f"size {axis} of the result")
            continue
        dims[axis] += before + after
        ctx.require(
            at_least(dims[axis], 0), f"axis {axis} must hold what is cut off", sizes=(x.dims[axis],)
        )
        if mode != "constant":
            ctx.require(
                any_of(at_least(x.dims[axis], 1), equal(dims[axis], 0)),
                f"axis {axis} must have an element to repeat",
            )
        widths[axis] = (
            (before, after) if isinstance(before, int) and isinstance(after, int) else (-1, -1)
        )
    out = Spec.of(dims, x.dtype)
    if given and mode == "constant" and x.rank == 1 and min(widths[0]) >= 0 and small_count(dims):
        fill = ctx.cell(value, "constant_value") if value else 0
        before, after = ([fill] * count for count in widths[0])
        return contents.rearranged(out, lambda array: [*before, *array, *after], x)
    return out


@rule("CenterCropPad")
def center_crop_pad(ctx: Context, x: Spec, shape: Spec, *, axes: Sequence[int] = ()) -> Result:
    chosen, dims = ctx.axes(axes or range(x.rank), x.rank), list(x.shape)
    ctx.equal(shape.count, len(chosen), "shape must have one entry for each axis")
    for axis, size in zip(chosen, ctx.shape_from(shape, "the shape")):
        dims[axis] = size
    return tuple(dims)
