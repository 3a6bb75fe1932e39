"""Ops that join tensors, cut them up, or add borders."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from opwire_ops.catalog.core.indexing import with_dim
from opwire_ops.catalog.core.layout import concat_shape
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, any_of, at_least, equal, maximum, minimum
from opwire_ops.symbolic.dims import total
from opwire_shapes.contents import compute
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import Element, is_dim
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import along, is_known, joined, number, numbers, ops, sizes
from opwire_shapes.readers.onnx.ops.shaping import fresh_dims
from opwire_shapes.readers.onnx.registry import FIRST, NONE, Lowered, Node, Result, lowering, rule


def _loose_axes(ctx: Context, inputs: Sequence[Spec], axis: int) -> set[int]:
    """The axes of a Concat that are unknown, as ONNX Runtime takes empty inputs of any shape."""
    axis = ctx.axis(axis, inputs[0].rank)
    differing = {
        n
        for n, (first, *rest) in enumerate(zip(*(x.shape for x in inputs)))
        if n != axis and not all(ctx.proves(equal(first, size)) for size in rest)
    }
    if not differing or all(ctx.proves(at_least(size, 1)) for x in inputs for size in x.shape):
        return set()
    return {axis, *differing}


@rule("Concat", ranked=NONE)
def concat(ctx: Context, *inputs: Spec, axis: int) -> Result:
    ranked = [x for x in inputs if x.dims is not None]
    if not ranked:
        raise CannotInfer("the rank of every input is unknown.")
    if ctx.solver.is_unconditional and (loose := _loose_axes(ctx, ranked, axis)):
        sizes = enumerate(ranked[0].shape)
        return tuple(ctx.fresh(f"size {n} of the result") if n in loose else d for n, d in sizes)
    out = concat_shape(ctx, *ranked, axis=axis)
    if len(ranked) < len(inputs):
        return with_dim(out.shape, axis, ctx.fresh("the joined length", lower=out.shape[axis]))
    if len(inputs) == 1:
        ctx.copies = 0
        return inputs[0]
    return compute.rearranged(out, lambda *arrays: np.concatenate(arrays, axis), *inputs)


@lowering("Concat")
def lower_concat(node: Node, *inputs: Tensor, axis: int) -> Lowered:
    return joined(inputs, axis)


@rule("Split", ranked=FIRST)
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
    elems = ctx.exactly(given, outputs, "split") if given and given.dims != (0,) else split
    sizes = [ctx.size(elem, f"the size of piece {n}") for n, elem in enumerate(elems)]
    if sizes:
        ctx.require(len(sizes) == outputs, f"split must have {outputs} entries")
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
        compute.rearranged(out, lambda array, cut=cut: array.take(range(*cut), axis), x)
        for out, cut in zip(pieces, pairwise(accumulate(sizes, initial=0)))
    ]


@lowering("Split")
def lower_split(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int,
    outputs: int,
    split: Sequence[Dim] = (),
) -> Lowered:
    size = x.shape[axis]
    if not (lengths := sizes(given) if given else split):
        lengths = [(size + outputs - 1) // outputs] * (outputs - 1)
        lengths.append(size - total(lengths))
    elif given and None in (given.elements or [None]):
        fits = ops.equal(ops.sum(given), size)
        x = ops.require(x, fits, message="the pieces must add up to the axis.")
    return [along(x, axis, *cut) for cut in pairwise(accumulate(lengths, initial=0))]


@rule("Pad", ranked=FIRST)
def pad(
    ctx: Context,
    x: Spec,
    given: Spec | None = None,
    value: Spec | None = None,
    which: Spec | None = None,
    *,
    mode: str,
    pads: Sequence[Element] = (),
) -> Result:
    try:
        axes = ctx.axes(ctx.ints(which, "axes"), x.rank) if which else range(x.rank)
    except CannotInfer:
        return fresh_dims(ctx, x.rank)
    if given:
        pads = ctx.exactly(given, 2 * len(axes), "pads")
    ctx.require(len(pads) == 2 * len(axes), f"pads must have {2 * len(axes)} entries")
    dims = list(x.shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        if not (is_dim(before) and is_dim(after)):
            dims[axis] = ctx.fresh(f"size {axis} of the result")
            continue
        size, dims[axis] = dims[axis], dims[axis] + before + after
        ctx.require(at_least(dims[axis], 0), f"axis {axis} must hold what is cut", sizes=(size,))
        if mode != "constant":
            has_source = any_of(at_least(size, 1), equal(dims[axis], 0))
            ctx.require(has_source, f"axis {axis} must have an element to repeat", sizes=(size,))
    out, widths = Spec.of(dims, x.dtype), [w for w in pads if isinstance(w, int) and w >= 0]
    if given and mode == "constant" and x.rank == 1 and len(widths) == 2:  # A shape is extended.
        fill = [ctx.element(value, "constant_value") if value else 0]
        return compute.rearranged(out, lambda a: [*fill * widths[0], *a, *fill * widths[1]], x)
    return out


_EDGE_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def padded(x: Value, widths: Sequence[Dim], fill: Value | float) -> Value:
    """`x` with a constant border. `widths` are the catalog's, and may be symbolic."""
    if not isinstance(fill, Value) and all(isinstance(width, int) for width in widths):
        return ops.pad(x, paddings=widths, pad_value=fill) if any(widths) else x
    starts = widths[::2]
    ends = [start + size for start, size in zip(starts, x.shape)]
    shape = [end + after for end, after in zip(ends, widths[1::2])]
    whole = (
        fill.broadcast_to(shape)
        if isinstance(fill, Value)
        else x.builder.full(shape, fill, x.dtype)
    )
    return ops.slice_scatter(whole, x, axes=range(x.rank), starts=starts, ends=ends)


@lowering("Pad")
def lower_pad(
    node: Node,
    x: Value,
    given: Tensor | None = None,
    constant: Tensor | None = None,
    which: Tensor | None = None,
    *,
    mode: str,
    pads: Sequence[Dim] = (),
    value: float = 0.0,
) -> Lowered:
    axes = numbers(which) if which else range(x.rank)
    pads = sizes(given, may_be_negative=True) if given else pads
    widths: list[Dim] = [0] * (2 * x.rank)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        length, cuts = x.shape[axis] + before + after, (maximum(0, -before), maximum(0, -after))
        if cuts != (0, 0):  # A cut may take all of the input, and go on into the other border.
            x = along(x, axis, cuts[0], maximum(0, x.shape[axis] - cuts[1]))
            before = minimum(maximum(0, before), length)
            after = length - before - x.shape[axis]
        widths[2 * axis], widths[2 * axis + 1] = before, after
    if mode != "constant":
        return ops.pad_edges(x, paddings=widths, mode=_EDGE_MODES[mode])
    if constant and constant.spec.count != 0:
        return padded(x, widths, number(constant) if is_known(constant) else constant.reshape(()))
    return padded(x, widths, value)


@rule("CenterCropPad")
def center_crop_pad(ctx: Context, x: Spec, shape: Spec, *, axes: Sequence[int] = ()) -> Result:
    chosen, dims = ctx.axes(axes or range(x.rank), x.rank), list(x.shape)
    for axis, elem in zip(chosen, ctx.exactly(shape, len(chosen), "shape")):
        dims[axis] = ctx.size(elem, f"size {axis} of the result")
    return tuple(dims)
