"""Gathers, scatters, and the ops that choose elements by their values."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from opwire_ops import dtypes
from opwire_ops.catalog.core.indexing import take_shape, with_dim
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import MAX_RANK, Spec
from opwire_ops.symbolic import Dim, Expr, all_of, any_of, at_least, equal, maximum, minimum
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents import compute
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.tensors import Bounded, bare, elements_of, small_count, with_elements
from opwire_shapes.lowering.builder import ModelBuilder, Pass, Tensor
from opwire_shapes.lowering.operands import along, is_known, item, number, ops, refuse_if, sizes
from opwire_shapes.readers.onnx.registry import FIRST, NONE, Lowered, Node, Result, lowering, rule


def _require_in_range(ctx: Context, indices: Spec, size: Dim, out: Spec) -> None:
    """Require known indices to fit an axis. This is how a position table limits a length."""
    known = elements_of(indices) or ()
    numbers = [elem for elem in known if isinstance(elem, int)]
    ends: list[Dim] = [min(numbers), max(numbers)] if numbers else []
    ends += dict.fromkeys(elem for elem in known if isinstance(elem, Expr))
    if isinstance(indices, Bounded):
        ends += (indices.high, indices.low)
    for end in ends:
        inside = all_of(at_least(size - 1, end), at_least(end, -size))
        if inside is not True:
            is_empty = any_of(*(equal(dim, 0) for dim in out.shape))
            requirement = f"the index {end} must lie in an axis of size {size}"
            ctx.require(any_of(is_empty, inside), requirement, sizes=(end, size))


@rule("Gather")
def gather(ctx: Context, x: Spec, indices: Spec, *, axis: int) -> Result:
    out = take_shape(ctx, x, indices, axis=axis)
    _require_in_range(ctx, indices, x.shape[axis], out)
    if x.values is None or (places := compute.constant_indices(indices)) is None:
        return out
    return compute.rearranged(out, lambda array: array.take(places, axis), x)


@lowering("Gather")
def lower_gather(node: Node, x: Tensor, indices: Tensor, *, axis: int) -> Lowered:
    size = x.shape[axis]
    is_fixed = is_known(indices) and indices.spec.count == 1 and isinstance(size, int)
    if is_fixed and -size <= (index := number(indices)) < size:  # A view, which costs no copy.
        return item(x, axis, index).reshape(with_dim(x.shape, axis, *indices.shape))
    return ops.take(x, indices, axis=axis)


@rule("GatherElements")
def gather_elements(ctx: Context, x: Spec, indices: Spec, *, axis: int) -> Result:
    ctx.require(x.rank == indices.rank, "data and indices must have the same rank")
    out = Spec.of(indices.shape, x.dtype)
    _require_in_range(ctx, indices, x.shape[ctx.axis(axis, x.rank)], out)
    if x.rank != 1 or (places := compute.constant_indices(indices)) is None:
        return out
    return compute.rearranged(out, lambda array: array[places], x)


def _cropped(x: Value, shape: Sequence[Dim], axis: int) -> Value:
    """`x` cut down to `shape` on every other axis."""
    for other, size in enumerate(shape):
        x = x if other == axis % x.rank else along(x, other, 0, size)
    return x


@lowering("GatherElements")
def lower_gather_elements(node: Node, x: Tensor, indices: Tensor, *, axis: int) -> Lowered:
    return ops.take_along_axis(_cropped(x, indices.shape, axis), indices, axis=axis)


@rule("GatherND")
def gather_nd(ctx: Context, x: Spec, indices: Spec, *, batch_dims: int = 0) -> Result:
    ctx.require(0 <= batch_dims < indices.rank, "indices must have more dims than batch_dims")
    depth = batch_dims + ctx.constant(indices.shape[-1], "the length of an index")
    ctx.require(depth <= x.rank, "an index must not have more entries than data has dims")
    return (*indices.shape[:-1], *x.shape[depth:])


def _positions(indices: Value, size: Dim) -> Value:
    """Indices along an axis, counted from its start. One that is out of range is an error."""
    return ops.take(indices.builder.arange(size), indices)


def _counted(builder: ModelBuilder, shape: Sequence[Dim], axis: int) -> Value:
    """Each element's position along one axis of `shape`."""
    return builder.arange(shape[axis]).reshape(with_dim([1] * len(shape), axis, shape[axis]))


def _raveled(coordinates: Sequence[Value], shape: Sequence[Dim]) -> Value:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:]):
        flat = flat * size + coordinate
    return flat


def _rows(node: Node, x: Value, indices: Tensor, batch_dims: int) -> tuple[Value, Value]:
    """`x` with its indexed axes as one, and the position on that axis of each index tuple."""
    if not isinstance(depth := indices.shape[-1], int):
        raise CannotInfer("the length of an index must be known before the node runs.")
    outer, stop = indices.shape[:-1], batch_dims + depth
    coordinates = [_counted(node.builder, outer, axis) for axis in range(batch_dims)]
    coordinates += [_positions(item(indices, -1, n), x.shape[batch_dims + n]) for n in range(depth)]
    places = _raveled(coordinates or [node.builder.full((), 0, "int64")], x.shape[:stop])
    return x.reshape((product(x.shape[:stop]), *x.shape[stop:])), places.broadcast_to(outer)


@lowering("GatherND")
def lower_gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Lowered:
    return ops.take(*_rows(node, x, indices, batch_dims))


@rule("ScatterND", ranked=NONE)
def scatter_nd(
    ctx: Context, x: Spec, indices: Spec, updates: Spec, *, reduction: str = "none"
) -> Result:
    if x.dims is None or not indices.dims or updates.dims is None:
        return bare(x)
    if isinstance(depth := indices.dims[-1], int):
        ctx.require(depth <= x.rank, "an index must not have more entries than data has dims")
        wanted = (*indices.dims[:-1], *x.dims[depth:])
        ctx.same_shape(updates.dims, wanted, "updates must have one slice of data for each index")
    return _stored(x, indices, updates) if reduction == "none" and depth == 1 else x.dims


def _scattered(node: Node, x: Value, places: Value, updates: Value, reduction: str) -> Value:
    """A matrix with the rows of `updates` stored at `places`, or combined with those there."""
    if reduction in ("none", "add"):
        column = places.reshape((places.shape[0], 1))
        how = "add" if reduction == "add" else "assign"
        return ops.put_along_axis(x, column, updates, axis=0, reduce=how)
    if reduction in ("max", "min"):  # Of the updates to one place, the last is stored.
        order = ops.argsort(updates, axis=0, descending=reduction == "min")
        ranked = ops.take_along_axis(updates, order, axis=0)
        best = ops.put_along_axis(x, ops.take(places, order), ranked, axis=0)
        return (ops.maximum if reduction == "max" else ops.minimum)(x, best)
    refuse_if(reduction != "mul", f"with the reduction {reduction}")

    def multiply(index: Tensor, state: list[Tensor]) -> Pass:
        place = ops.take(places, index)
        row = (ops.take(state[0], place) * ops.take(updates, index)).reshape((1, x.shape[1]))
        return Pass(None, [ops.put_along_axis(state[0], place.reshape((1, 1)), row, axis=0)])

    return node.builder.loop(node.builder.full((), places.shape[0], "int64"), None, [x], multiply)[
        0
    ]


@lowering("ScatterND")
def lower_scatter_nd(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Lowered:
    rows, places = _rows(node, x, indices, 0)
    count, width = places.spec.count, product(rows.shape[1:])
    matrix, new = rows.reshape((rows.shape[0], width)), updates.reshape((count, width))
    return _scattered(node, matrix, places.reshape([count]), new, reduction).reshape(x.shape)


@rule("Scatter", "ScatterElements", ranked=NONE)
def scatter(
    ctx: Context, x: Spec, indices: Spec, updates: Spec, *, reduction: str = "none"
) -> Result:
    if x.dims is None or indices.dims is None or updates.dims is None:
        return bare(x)
    ctx.same_shape(indices.dims, updates.dims, "indices and updates must have the same shape")
    return _stored(x, indices, updates) if reduction == "none" else x.dims


@lowering("Scatter", "ScatterElements")
def lower_scatter(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Lowered:
    if reduction == "none" and with_dim(x.shape, axis) == with_dim(indices.shape, axis):
        return ops.put_along_axis(x, indices, updates, axis=axis)
    coordinates = [_counted(node.builder, indices.shape, n) for n in range(x.rank)]
    coordinates[axis], count = _positions(indices, x.shape[axis]), indices.spec.count
    places, new = _raveled(coordinates, x.shape).reshape([count]), updates.reshape((count, 1))
    return _scattered(node, x.reshape((x.spec.count, 1)), places, new, reduction).reshape(x.shape)


def _stored(x: Spec, indices: Spec, updates: Spec) -> Spec:
    """A vector with some elements replaced, which is how a graph edits a shape."""
    has_values = x.rank == 1 and x.values and updates.values
    if has_values and (places := compute.constant_indices(indices)) is not None:
        with suppress(IndexError):
            elems = list(x.values or ())
            for place, elem in zip(places.flat, updates.values or ()):
                elems[place] = elem
            return with_elements(x.shape, x.dtype, elems)
    return bare(x)


def _is_numeric(x: Spec) -> bool:
    return x.values is not None and all(isinstance(each, int | float) for each in x.values)


def _count_true(ctx: Context, position: int, mask: Spec, origin: str) -> Dim:
    if _is_numeric(mask):
        return sum(each != 0 for each in mask.values or ())
    if isinstance(mask, Bounded) and ctx.proves(at_least(mask.low, 1)):
        return mask.count
    return ctx.count_true(position, mask.count, origin)


@rule("NonZero", ranked=NONE)
def non_zero(ctx: Context, x: Spec) -> Result:
    origin = "the number of non-zero elements"
    if x.dims is None:
        return ctx.fresh("the rank of the input", upper=MAX_RANK), ctx.fresh(origin)
    if not x.rank:  # The reference gives no rows for a scalar, and ONNX Runtime one.
        return ctx.fresh("the rows of the result", upper=1), _count_true(ctx, 0, x, origin)
    out = Spec.of((x.rank, _count_true(ctx, 0, x, origin)), "int64")
    if not small_count(out.dims) or not _is_numeric(x):
        return out
    places = np.array(np.nonzero(np.array(x.values).reshape(x.sizes)))
    return with_elements(out.shape, "int64", places.ravel().tolist())


def _chosen(mask: Value) -> Value:
    """The flat positions of the elements that are not 0."""
    flat = mask.astype("bool").reshape([mask.spec.count])
    return ops.masked_select(mask.builder.arange(mask.spec.count), flat)


@lowering("NonZero")
def lower_non_zero(node: Node, x: Tensor) -> Lowered:
    places, shape = _chosen(x), x.shape or (1,)
    steps = [maximum(1, product(shape[axis + 1 :])) for axis in range(len(shape))]
    rows = [ops.remainder(ops.floor_divide(places, s), maximum(1, n)) for s, n in zip(steps, shape)]
    return ops.stack(*rows)


@rule("Compress")
def compress(ctx: Context, x: Spec, condition: Spec, *, axis: int | None = None) -> Result:
    ctx.require(condition.rank == 1, "condition must be 1-D")
    size = x.count if axis is None else x.shape[ctx.axis(axis, x.rank)]
    origin = "the number of chosen slices"
    if ctx.proves(at_least(size, condition.count)):
        count = _count_true(ctx, 1, condition, origin)
    else:
        count = ctx.fresh(origin, upper=minimum(size, condition.count))
    return (count,) if axis is None else with_dim(x.shape, axis, count)


@lowering("Compress")
def lower_compress(node: Node, x: Value, condition: Tensor, *, axis: int | None = None) -> Lowered:
    x = x.reshape([x.spec.count]) if axis is None else x
    return ops.take(x, _chosen(along(condition, 0, 0, x.shape[axis or 0])), axis=axis or 0)


@rule("Unique")
def unique(ctx: Context, x: Spec, *, axis: int | None = None) -> Result:
    size = x.count if axis is None else x.shape[ctx.axis(axis, x.rank)]
    count = ctx.fresh("the number of distinct items", minimum(size, 1), size)
    out = (count,) if axis is None else with_dim(x.shape, axis, count)
    return [out, (count,), (size,), (count,)]


@lowering("Unique")
def lower_unique(node: Node, x: Value, *, sorted: int, axis: int | None = None) -> Lowered:
    items, firsts, inverse, counts = ops.unique.outputs(x, axis=axis)
    inverse = inverse.reshape([inverse.spec.count])
    if sorted:
        return [items, firsts, inverse, counts]
    order = ops.argsort(firsts)
    inverse, items = ops.take(ops.argsort(order), inverse), ops.take(items, order, axis=axis or 0)
    return [items, ops.take(firsts, order), inverse, ops.take(counts, order)]


@rule("TopK", ranked=FIRST)
def top_k(ctx: Context, x: Spec, given: Spec | None = None, *, axis: int, k: int = 0) -> Result:
    size = x.shape[ctx.axis(axis, x.rank)]
    count = ctx.size(ctx.element(given, "K") if given else k, "the number of elements taken")
    ctx.require(
        at_least(size, count),
        f"axis {axis} must have at least {count} elements",
        sizes=(size, count),
    )
    return with_dim(x.shape, axis, count)


@lowering("TopK")
def lower_top_k(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> Lowered:
    [count] = sizes(given) if given else [k]
    if x.dtype in dtypes.REAL:
        return ops.topk.outputs(x, k=count, axis=axis, largest=bool(largest))
    order = along(ops.argsort(x, axis=axis, descending=bool(largest)), axis, 0, count)
    return [ops.take_along_axis(x, order, axis=axis), order]
