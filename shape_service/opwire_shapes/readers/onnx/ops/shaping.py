"""Ops that give the same elements another shape or order, or repeat them."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from opwire_ops.catalog.core import shaping
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, all_of, at_least, equal, maximum, minimum
from opwire_ops.symbolic.conditions import unequal
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents import compute
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import Element, is_dim
from opwire_shapes.contents.tensors import Bounded, reshaped
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import length_of, numbers, ops, sizes, vector
from opwire_shapes.readers.onnx.registry import (
    FIRST,
    NONE,
    Lowered,
    Node,
    Result,
    Shape,
    lowering,
    rule,
)


def _reshape_to(ctx: Context, x: Spec, dims: Sequence[Dim]) -> Spec:
    if tuple(dims) == x.dims:
        ctx.copies = 0
    return reshaped(x, dims)


@rule("Reshape", ranked=NONE)
def reshape(ctx: Context, x: Spec, shape: Spec, *, allowzero: int = 0) -> Result:
    elems = ctx.elements(shape, "the shape")
    has_rest = -1 in elems
    sizes = [_target(ctx, x, axis, elem, allowzero, has_rest) for axis, elem in enumerate(elems)]
    is_lone = x.dims is not None and not has_rest and sizes.count(None) == 1
    if is_lone and ctx.proves(all_of(*(at_least(size, 1) for size in sizes if size is not None))):
        sizes[sizes.index(None)] = -1  # Whatever the data says, it is what the others leave.
    dims = [
        ctx.fresh(f"size {axis} of the result")
        if size is None or (size == -1 and x.dims is None)
        else size
        for axis, size in enumerate(sizes)
    ]
    if x.dims is None:
        return ctx.sizes(dims)
    return _reshape_to(ctx, x, shaping.filled_shape(ctx, x, dims))


def _target(
    ctx: Context, x: Spec, axis: int, elem: Element, allowzero: int, has_rest: bool
) -> Dim | None:
    """The size that one entry asks for, where 0 copies the input's dim. None if unknown."""
    if not is_dim(elem):
        return None
    if not isinstance(elem, int):
        if has_rest:
            ctx.require(at_least(elem, 0), "shape must have at most one negative entry")
        elif not ctx.assume(at_least(elem, 0), f"the size {elem} is not -1"):
            return None
    if allowzero or ctx.proves(unequal(elem, 0)):
        return elem
    if x.dims is None:
        return elem if ctx.assume(at_least(elem, 1), f"the size {elem} is not 0") else None
    if axis >= x.rank:
        ctx.require(
            at_least(elem, 1), f"entry {axis} of the shape has no dim to copy, so must not be 0"
        )
        return elem
    copied = x.dims[axis]
    if elem in (0, copied):
        return copied
    is_zero = equal(elem, 0)
    if ctx.facts.implies(is_zero, equal(copied, 0)):
        return elem
    # A case split would spoil every later dim, so it is kept for where 0 is an ordinary input.
    is_ordinary = ctx.depends_on_data(elem) or (
        has_rest and not ctx.facts.implies(is_zero, equal(x.count, 0))
    )
    if not is_ordinary and ctx.assume(at_least(elem, 1), "a size of 0 would copy the input's dim"):
        return elem
    return ctx.simplify(elem + copied * maximum(0, 1 - elem))


@lowering("Reshape")
def lower_reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Lowered:
    if node.known_shape is not None and None not in (shape.elements or [None]):
        return ops.reshape(x, shape=node.shape) if x.spec.dims is None else x.reshape(node.shape)
    if allowzero:
        return ops.reshape(x, shape.reshape([length_of(shape)]))
    copied = vector(node.builder, [*x.shape, *[0] * length_of(shape)][: length_of(shape)])
    return ops.reshape(x, ops.where(ops.equal(shape, 0), copied, shape))


@rule("Flatten", ranked=NONE)
def flatten(ctx: Context, x: Spec, *, axis: int) -> Result:
    if x.dims is None:
        return ctx.fresh("the rows of the result"), ctx.fresh("the columns of the result")
    cut = axis if axis == x.rank else ctx.axis(axis, x.rank)
    return _reshape_to(ctx, x, (product(x.dims[:cut]), product(x.dims[cut:])))


@lowering("Flatten")
def lower_flatten(node: Node, x: Tensor, *, axis: int) -> Lowered:
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


def _axes(ctx: Context, given: Spec | None, default: Sequence[int]) -> Sequence[int | None]:
    elems = ctx.elements(given, "axes") if given else default
    return [elem if isinstance(elem, int) else None for elem in elems]


@rule("Unsqueeze")
def unsqueeze(
    ctx: Context, x: Spec, given: Spec | None = None, *, axes: Sequence[int] = ()
) -> Result:
    if None in (listed := _axes(ctx, given, axes)):
        return fresh_dims(ctx, x.rank + len(listed))
    return reshaped(x, shaping.expand_dims_shape(ctx, x, axis=cast(Sequence[int], listed)).shape)


@lowering("Unsqueeze")
def lower_unsqueeze(
    node: Node, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()
) -> Lowered:
    listed, shape = numbers(given) if given else axes, list(x.shape)
    for axis in sorted(axis % (x.rank + len(listed)) for axis in listed):
        shape.insert(axis, 1)
    return x.reshape(shape)


def fresh_dims(ctx: Context, rank: int) -> Shape:
    ctx.require(rank >= 0, "there are more axes than dims")
    return tuple(ctx.fresh(f"size {axis} of the result") for axis in range(rank))


@rule("Squeeze")
def squeeze(
    ctx: Context, x: Spec, given: Spec | None = None, *, axes: Sequence[int] = ()
) -> Result:
    if None in (listed := _axes(ctx, given, axes)):
        return fresh_dims(ctx, x.rank - len(listed))
    dropped = {ctx.axis(axis, x.rank, "each of axes") for axis in listed if axis is not None}
    for axis in dropped:
        ctx.equal(x.shape[axis], 1, f"axis {axis} must have size 1")
    for axis, dim in enumerate(() if listed else x.shape):
        reason = "a dim of 1 would be squeezed, which changes the rank"
        if not ctx.depends_on_data(dim) and ctx.assume(unequal(dim, 1), reason):
            continue
        if ctx.decide(equal(dim, 1), f"{dim} is 1"):
            dropped.add(axis)
    return _reshape_to(ctx, x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@lowering("Squeeze")
def lower_squeeze(
    node: Node, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()
) -> Lowered:
    if not (dropped := {axis % x.rank for axis in (numbers(given) if given else axes)}):
        if node.known_shape is not None or not node.builder.depends_on_data(*x.shape):
            return x.reshape(node.shape)
        least = minimum(*(maximum(size - 1, 1 - size) for size in x.shape if size != 1))
        message = "a size that depends on data is 1, which would change the rank. Name the axes."
        kept = ops.require(x, node.builder.full((), least, "int64") > 0, message=message)
        return kept.reshape([size for size in x.shape if size != 1])
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@rule("Transpose")
def transpose(ctx: Context, x: Spec, *, perm: Sequence[int] | None = None) -> Result:
    axes = perm or range(x.rank - 1, -1, -1)
    out = shaping.permute_dims_shape(ctx, x, axes=axes)
    if isinstance(x, Bounded):
        return reshaped(x, out.shape)
    return compute.rearranged(out, lambda array: array.transpose(axes), x)


@lowering("Transpose")
def lower_transpose(node: Node, x: Tensor, *, perm: Sequence[int] | None = None) -> Lowered:
    return x.permute(perm or range(x.rank - 1, -1, -1))


@rule("Expand")
def expand(ctx: Context, x: Spec, shape: Spec) -> Result:
    dims = tuple(
        map(ctx.simplify, ctx.broadcast(x, Spec.of(ctx.shape_from(shape, "the shape"), x.dtype)))
    )
    return _reshape_to(ctx, x, dims) if dims == x.dims else compute.broadcast_to(x, dims)


@lowering("Expand")
def lower_expand(node: Node, x: Tensor, shape: Tensor) -> Lowered:
    if node.known_shape is not None and None not in (shape.elements or [None]):
        return x.broadcast_to(node.shape)
    return ops.where(node.builder.full(sizes(shape), True, "bool"), x, x)


@rule("Tile", ranked=FIRST)
def tile(ctx: Context, x: Spec, repeats: Spec) -> Result:
    counts = [ctx.size(elem, "a repeat count") for elem in ctx.exactly(repeats, x.rank, "repeats")]
    out = shaping.tile_shape(ctx, x, repeat_times=counts)
    if isinstance(x, Bounded):
        return reshaped(x, out.shape)
    return compute.rearranged(out, lambda array: np.tile(array, np.array(counts, int)), x)


@lowering("Tile")
def lower_tile(node: Node, x: Tensor, repeats: Tensor) -> Lowered:
    return ops.tile(x, repeat_times=sizes(repeats))


@rule("DepthToSpace", "SpaceToDepth")
def blocks(ctx: Context, x: Spec, *, op: str, blocksize: int) -> Result:
    ctx.require(x.rank == 4, "the input must be [N, C, H, W]")
    ctx.require_attr(blocksize > 0, "blocksize must be positive", blocksize)
    (n, c, h, w), area = x.shape, blocksize * blocksize
    if op == "DepthToSpace":
        ctx.require(equal(c % area, 0), f"{area} must divide the channels", sizes=(c,))
        return n, c // area, h * blocksize, w * blocksize
    for side in (h, w):
        ctx.require(equal(side % blocksize, 0), f"{blocksize} must divide each side", sizes=(side,))
    return n, c * area, h // blocksize, w // blocksize


@lowering("DepthToSpace", "SpaceToDepth")
def lower_blocks(node: Node, x: Tensor, *, op: str, blocksize: int, mode: str = "DCR") -> Lowered:
    (n, c, h, w), k = x.shape, blocksize
    if op == "SpaceToDepth":
        order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
        cut = x.reshape((n, c, h // k, k, w // k, k))
        return cut.permute(order).reshape((n, c * k * k, h // k, w // k))
    c //= k * k
    if mode == "DCR":
        spread = x.reshape((n, k, k, c, h, w)).permute((0, 3, 4, 1, 5, 2))
    else:
        spread = x.reshape((n, c, k, k, h, w)).permute((0, 1, 4, 2, 5, 3))
    return spread.reshape((n, c, h * k, w * k))
