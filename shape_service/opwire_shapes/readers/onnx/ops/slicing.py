"""The rule of Slice: the catalog's slice, except that ONNX reads a few bounds differently."""

from collections.abc import Sequence
from typing import Any

from opwire_ops.catalog.core.slicing import slice_length
from opwire_ops.declaration.value import Value
from opwire_ops.dtypes import INT64_MAX, INT64_MIN
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, at_least, maximum
from opwire_shapes.contents import compute
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import Element, is_dim
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import clipped, item, length_of, numbers, ops, sizes
from opwire_shapes.readers.onnx.registry import FIRST, Lowered, Node, Result, lowering, rule

_ENDLESS = range(10**9, 2**62)  # Exporters write such a bound for "to the end".


@rule("Slice", ranked=FIRST)
def slice_(
    ctx: Context,
    x: Spec,
    first: Spec | None = None,
    last: Spec | None = None,
    which: Spec | None = None,
    stride: Spec | None = None,
    *,
    starts: Sequence[Element] = (),
    ends: Sequence[Element] = (),
    axes: Sequence[int] = (),
) -> Result:
    try:
        if first and last:
            starts, ends = ctx.elements(first, "starts"), ctx.elements(last, "ends")
        steps = ctx.elements(stride, "steps") if stride else [1] * len(starts)
        axes = ctx.axes(ctx.ints(which, "axes") if which else axes or range(len(starts)), x.rank)
    except CannotInfer:
        return tuple(ctx.fresh(f"size {n} of the slice", upper=d) for n, d in enumerate(x.shape))
    is_matched = len(starts) == len(ends) == len(steps) == len(axes)
    ctx.require(is_matched, "starts, ends, axes and steps must be equally long")
    dims, index, is_fixed = list(x.shape), [slice(None)] * x.rank, True
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if is_dim(start) and is_dim(end) and is_dim(step):
            start, end = _as_in_python(ctx, dims[axis], start, end, step)
            dims[axis] = _length(ctx, dims[axis], start, end, step)
            index[axis] = slice(start, end, step)
        else:
            dims[axis] = ctx.fresh("the length of the slice", upper=dims[axis])
        is_fixed &= all(isinstance(each, int) for each in (start, end, step))
    out = Spec.of(dims, x.dtype)
    if out.dims == x.dims and all(step == 1 for step in steps):
        ctx.copies = 0
        return x
    return compute.rearranged(out, lambda array: array[(*index, ...)], x) if is_fixed else out


def _as_in_python(ctx: Context, size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    ctx.require(step != 0, "a step must not be 0")

    def endless(bound: Dim) -> Dim:
        if isinstance(size, int) or not isinstance(bound, int) or abs(bound) not in _ENDLESS:
            return bound
        if not ctx.assume(at_least(abs(bound) - 1, size), f"{bound} stands for an end of the axis"):
            return bound
        return INT64_MAX if bound > 0 else INT64_MIN

    if isinstance(step, int) and step < 0:
        if end in (2**31 - 1, INT64_MAX):  # ONNX Runtime reads these as "through the first".
            end = INT64_MIN
        if start != -1 and ctx.proves(at_least(-1, start)):  # It is clamped to the first element.
            start = ctx.simplify(maximum(0, size + maximum(start, -_ENDLESS.stop)))
    return endless(start), endless(end)


def _length(ctx: Context, size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if isinstance(step, int) and (step > 0 or ctx.proves(at_least(start, -1))):
        return ctx.simplify(slice_length(size, start, end, step))
    if ctx.proves(at_least(step, 0)):
        ctx.require(at_least(step, 1), "a step must not be 0")
        return ctx.simplify((slice_length(size, start, end, 1) + step - 1) // step)
    return ctx.fresh("the length of the slice", upper=size)


def _bounds(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """As `_as_in_python`, with nothing assumed."""
    if step > 0:
        return start, end
    if isinstance(start, int) and start < -1:
        start = maximum(0, size + max(start, -_ENDLESS.stop))
    elif not isinstance(start, int):
        start = maximum(start, -size)
    return start, INT64_MIN if end in (2**31 - 1, INT64_MAX) else end


def _bound_at(node: Node, given: Tensor, position: int) -> Value:
    known = (given.elements or [None] * length_of(given))[position]
    if known is None:
        return item(given, 0, position).astype("int64")
    return node.builder.full((), known, "int64")


def _by_data(x: Value, axis: int, start: Value, end: Value, step: int, length: Dim | None) -> Value:
    """A slice whose bounds come from data.

    Only its length is read as a size. That mostly stays the same while its place moves, and so
    does the plan.
    """
    size = x.shape[axis]
    if step < 0:
        end = ops.where(ops.equal(end, 2**31 - 1) | ops.equal(end, INT64_MAX), INT64_MIN, end)
    first, last = (ops.where(bound < 0, bound + size, bound) for bound in (start, end))
    top = size if step > 0 else size - 1
    first, last = clipped(first, 0, top), clipped(last, -(step < 0), top)
    if length is None:
        [length] = sizes(ops.maximum(-ops.floor_divide(first - last, step), 0))
    return ops.take(x, x.builder.arange(length) * step + first, axis=axis)


@lowering("Slice")
def lower_slice(
    node: Node,
    x: Value,
    first: Tensor | None = None,
    last: Tensor | None = None,
    which: Tensor | None = None,
    stride: Tensor | None = None,
    *,
    starts: Sequence[Any] = (),
    ends: Sequence[Any] = (),
    axes: Sequence[int] = (),
) -> Lowered:
    if first and last:
        starts, ends = (each.elements or [None] * length_of(each) for each in (first, last))
    axes = numbers(which) if which else axes or range(len(starts))
    steps = numbers(stride) if stride else [1] * len(starts)
    if node.known_shape == x.shape and min(steps, default=1) > 0:
        return x
    for n, (axis, start, end, step) in enumerate(zip(axes, starts, ends, steps, strict=True)):
        if first and last and None in (start, end):
            bounds = _bound_at(node, first, n), _bound_at(node, last, n)
            x = _by_data(
                x, axis, *bounds, step, node.known_shape[axis] if node.known_shape else None
            )
        else:
            start, end = _bounds(x.shape[axis], start, end, step)
            x = ops.slice(x, axes=[axis], starts=[start], ends=[end], steps=[step])
    return x
