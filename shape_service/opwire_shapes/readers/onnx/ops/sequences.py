"""Sequences and optionals. They exist only inside a model, for the tensors taken from them.

When a model runs, a sequence is a list of tensors. If a loop, a branch or the inputs decide its
length, it is one stacked tensor instead, so its items must then have one shape.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opwire_ops import dtypes
from opwire_ops.catalog.core.indexing import with_dim
from opwire_ops.catalog.core.layout import concat_shape, stack_shape
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import MAX_VALUES, Spec
from opwire_ops.symbolic import Dim, all_of, any_of, at_least, equal, minimum
from opwire_ops.symbolic.conditions import indicator
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import is_dim
from opwire_shapes.contents.tensors import UNKNOWN, VARIES, SequenceSpec, common
from opwire_shapes.limits import MAX_NODES, check_count
from opwire_shapes.lowering.builder import ModelBuilder, Tensor
from opwire_shapes.lowering.operands import (
    NeedsValue,
    along,
    is_known,
    moved,
    number,
    ops,
    refuse_if,
    sizes,
)
from opwire_shapes.readers.onnx.decoding import dtype_of
from opwire_shapes.readers.onnx.registry import (
    NONE,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


@dataclass(frozen=True)
class Items:
    """A lowered sequence of fixed length."""

    tensors: Sequence[Value]
    dtype: str
    builder: ModelBuilder


@dataclass(frozen=True)
class Stack:
    """A lowered sequence whose items lie along the first axis of one tensor."""

    tensor: Value


def as_stack(series: Items | Stack, item_rank: int = 0) -> Stack:
    """`item_rank` is for a sequence that has never had an item."""
    if isinstance(series, Stack):
        is_blank = series.tensor.rank == 1 and item_rank
        return Stack(series.tensor.reshape([0] * (item_rank + 1))) if is_blank else series
    if not series.tensors:
        return Stack(series.builder.full([0] * (item_rank + 1), 0, series.dtype))
    return Stack(ops.stack(*series.tensors))


def _place(series: Items | Stack, position: Tensor | None, default: int) -> int | None:
    """A position, if it is a constant one in a list."""
    if isinstance(series, Stack) or (position and not is_known(position)):
        return None
    return number(position) if position else default


def _an_item(ctx: Context, series: SequenceSpec) -> Spec:
    if (item := series.any_item or UNKNOWN).dims is None:
        return item
    sizes = (ctx.fresh("a size of the item") if dim == VARIES else dim for dim in item.dims)
    return Spec.of(sizes, item.dtype)


def _listing(items: Sequence[Spec]) -> SequenceSpec:
    return SequenceSpec.holding(
        len(items), common(*items), tuple(items) if len(items) <= MAX_VALUES else None
    )


def _series(spec: Spec) -> SequenceSpec:
    if not isinstance(spec, SequenceSpec):
        raise CannotInfer("the sequence is unknown.")
    return spec


def _position(
    ctx: Context, series: SequenceSpec, given: Spec | None, default: int, spare: int = 0
) -> int | None:
    """A position, checked. None unless it is a constant and the sequence's items are known."""
    elem = ctx.element(given, "position") if given else default
    if is_dim(elem) and (given or not spare):
        requirement = f"position {elem} must lie in a sequence of {series.length}"
        ctx.require(at_least(series.length - 1 + spare, elem), requirement)
        ctx.require(at_least(elem, -series.length), requirement)
    return elem if isinstance(elem, int) and series.items is not None else None


@rule("SequenceEmpty")
def empty(ctx: Context, *, dtype: int = 1) -> Result:
    return SequenceSpec.holding(0, None, ()) if dtype_of(dtype) != dtypes.UNKNOWN else UNKNOWN


@lowering("SequenceEmpty")
def lower_empty(node: Node, *, dtype: int = 1) -> Items:
    return Items((), dtype_of(dtype), node.builder)


@rule("SequenceConstruct", ranked=NONE)
def construct(ctx: Context, *items: Spec) -> Result:
    return _listing(items)


@lowering("SequenceConstruct")
def lower_construct(node: Node, *items: Tensor) -> Items:
    return Items(items, items[0].dtype, node.builder)


@rule("SequenceInsert", ranked=NONE)
def insert(ctx: Context, sequence: Spec, item: Spec, position: Spec | None = None) -> Result:
    series = _series(sequence)
    if (at := _position(ctx, series, position, MAX_VALUES, spare=1)) is None:
        return SequenceSpec.holding(series.length + 1, common(series.any_item, item))
    items = list(series.items or ())
    items.insert(at, item)
    return _listing(items)


@lowering("SequenceInsert")
def lower_insert(
    node: Node, series: Items | Stack, new: Tensor, position: Tensor | None = None
) -> Items | Stack:
    if isinstance(series, Items) and (at := _place(series, position, dtypes.INT64_MAX)) is not None:
        return Items([*series.tensors[:at], new, *series.tensors[at:]], new.dtype, node.builder)
    old = as_stack(series, new.rank).tensor
    is_alike = all_of(*(equal(a, b) for a, b in zip(old.shape[1:], new.shape)))
    holds = node.builder.full((), indicator(any_of(equal(old.shape[0], 0), is_alike)), "int64")
    message = "the items of a sequence whose length is not fixed must have one shape."
    old = ops.require(old, holds > 0, message=message).reshape((old.shape[0], *new.shape))
    [cut] = sizes(position, may_be_negative=True) if position else [old.shape[0]]
    after = [along(old, 0, cut)] if position else []
    return Stack(ops.concat(along(old, 0, 0, cut), new.reshape((1, *new.shape)), *after))


@rule("SequenceErase", ranked=NONE)
def erase(ctx: Context, sequence: Spec, position: Spec | None = None) -> Result:
    series = _series(sequence)
    ctx.require(at_least(series.length, 1), "the sequence must not be empty")
    if (at := _position(ctx, series, position, -1)) is None:
        return SequenceSpec.holding(series.length - 1, series.any_item)
    items = list(series.items or ())
    del items[at]
    return _listing(items)


@lowering("SequenceErase")
def lower_erase(node: Node, series: Items | Stack, position: Tensor | None = None) -> Items | Stack:
    if isinstance(series, Items) and (at := _place(series, position, -1)) is not None:
        kept = list(series.tensors)
        del kept[at]
        return Items(kept, series.dtype, node.builder)
    old = as_stack(series).tensor
    places = node.builder.arange(old.shape[0])
    erased = ops.take(
        places, position.reshape(()) if position else node.builder.full((), -1, "int64")
    )
    rest = along(places, 0, 1)
    return Stack(ops.take(old, ops.where(rest > erased, rest, rest - 1)))


@rule("SequenceAt", ranked=NONE)
def at(ctx: Context, sequence: Spec, position: Spec) -> Result:
    series = _series(sequence)
    if (place := _position(ctx, series, position, 0)) is not None and series.items:
        return series.items[place]
    return _an_item(ctx, series)


@lowering("SequenceAt")
def lower_at(node: Node, series: Items | Stack, position: Tensor) -> Lowered:
    if isinstance(series, Items) and (at := _place(series, position, 0)) is not None:
        return series.tensors[at]
    return ops.take(as_stack(series).tensor, position.reshape(()))


@rule("SequenceLength", ranked=NONE)
def length(ctx: Context, sequence: Spec) -> Result:
    return Spec.of((), "int64", (sequence.length,) if isinstance(sequence, SequenceSpec) else None)


@lowering("SequenceLength")
def lower_length(node: Node, series: Items | Stack) -> Lowered:
    count = len(series.tensors) if isinstance(series, Items) else series.tensor.shape[0]
    return node.builder.full((), count, "int64")


@rule("SplitToSequence")
def split(ctx: Context, x: Spec, given: Spec | None = None, *, axis: int, keepdims: int) -> Result:
    size = x.shape[ctx.axis(axis, x.rank)]

    def piece(*dims: Dim) -> Spec:
        return Spec.of(with_dim(x.shape, axis, *dims), x.dtype)

    # ONNX Runtime also drops the axis for a scalar 1, and PyTorch exports unbind that way.
    if given is None or (not keepdims and given.dims == () and given.values == (1,)):
        return SequenceSpec.holding(size, piece(*[1] * bool(keepdims)))
    if given.rank:
        if not given.is_concrete:
            return SequenceSpec.holding(given.count, piece(VARIES))
        return _listing([piece(each) for each in ctx.shape_from(given, "split")])
    step = ctx.size(ctx.element(given, "split"), "the length of a piece")
    ctx.require(at_least(step, 1), "split must be positive")
    count = ctx.simplify((size + step - 1) // step)
    if isinstance(count, int) and count <= MAX_VALUES:
        return _listing([piece(ctx.simplify(minimum(step, size - n * step))) for n in range(count)])
    is_even = ctx.proves(equal(size % step, 0))
    return SequenceSpec.holding(count, piece(step if is_even else VARIES))


@lowering("SplitToSequence")
def lower_split(
    node: Node, x: Tensor, given: Tensor | None = None, *, axis: int, keepdims: int
) -> Items | Stack:
    size = x.shape[axis := axis % x.rank]
    if given is None or (not keepdims and not given.rank and given.elements == [1]):
        shape = with_dim(x.shape, axis, size, *[1] * bool(keepdims))
        return Stack(moved(x.reshape(shape), axis, 0))
    if given.rank:
        ends = [*itertools.accumulate(sizes(given), initial=0)]
    elif isinstance(count := (size + (step := sizes(given)[0]) - 1) // step, int):
        check_count(count, "the pieces of a sequence", MAX_NODES // 100)
        ends = [n * step for n in range(count + 1)]
    elif size % step == 0:
        return Stack(moved(x.reshape(with_dim(x.shape, axis, count, step)), axis, 0))
    else:
        raise NeedsValue(given)
    return Items([along(x, axis, *cut) for cut in itertools.pairwise(ends)], x.dtype, node.builder)


@rule("ConcatFromSequence", ranked=NONE)
def join(ctx: Context, sequence: Spec, *, axis: int, new_axis: int) -> Result:
    series = _series(sequence)
    ctx.require(at_least(series.length, 1), "the sequence must not be empty")
    if series.items and all(item.dims is not None for item in series.items):
        return (stack_shape if new_axis else concat_shape)(ctx, *series.items, axis=axis)
    if (item := _an_item(ctx, series)).dims is None or not series.any_item:
        return item if type(item) is Spec else UNKNOWN
    dims = list(item.dims)
    if new_axis:
        dims.insert(ctx.axis(axis, item.rank + 1), series.length)
    elif series.any_item.shape[axis := ctx.axis(axis, item.rank)] != VARIES:
        dims[axis] *= series.length
    return Spec.of(dims, item.dtype)


@lowering("ConcatFromSequence")
def lower_join(node: Node, series: Items | Stack, *, axis: int, new_axis: int) -> Lowered:
    if isinstance(series, Items):
        return (ops.stack if new_axis else ops.concat)(*series.tensors, axis=axis)
    count, *shape = series.tensor.shape
    if new_axis:
        return moved(series.tensor, 0, axis)
    axis %= len(shape)
    return moved(series.tensor, 0, axis).reshape(with_dim(shape, axis, count * shape[axis]))


@rule("Optional", ranked=NONE)
def optional(ctx: Context, x: Spec | None = None) -> Result:
    return SequenceSpec.holding(1, x or UNKNOWN, is_optional=True)


@rule("OptionalGetElement", ranked=NONE)
def optional_element(ctx: Context, x: Spec) -> Result:
    return (x.any_item or UNKNOWN) if isinstance(x, SequenceSpec) and x.is_optional else x


@rule("OptionalHasElement", ranked=NONE)
def optional_has_element(ctx: Context, x: Spec | None = None) -> Result:
    return ()


@lowering("Optional", "OptionalGetElement")
def lower_optional(node: Node, x: Any = None) -> Lowered:
    refuse_if(x is None, "with no element")
    return [x]


@lowering("OptionalHasElement")
def lower_has_element(node: Node, x: Any = None) -> Lowered:
    return node.builder.full((), x is not None, "bool")
