"""Ops on boxes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opwire_ops.declaration.value import Value
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, maximum, minimum
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import is_dim
from opwire_shapes.lowering.builder import Pass, Tensor
from opwire_shapes.lowering.operands import (
    along,
    clipped,
    item,
    moved,
    on_axis,
    ops,
    sizes,
)
from opwire_shapes.readers.onnx.registry import (
    NONE,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


@rule("RoiAlign")
def roi_align(
    ctx: Context, x: Spec, rois: Spec, _: Spec, *, output_height: int, output_width: int
) -> Result:
    return max_roi_pool(ctx, x, rois, pooled_shape=(output_height, output_width))


class _Samples(NamedTuple):
    """Where each box is sampled along one axis.

    Attributes:
        taps: The two neighbours' positions and weights, each ``[boxes, bins, samples]``.
        counts: How many of the samples of each bin are real, for each box.
    """

    taps: Sequence[tuple[Value, Value]]
    is_real: Value
    counts: Value


def _samples(start: Value, extent: Value, size: Dim, bins: int, ratio: int) -> _Samples:
    builder, width = start.builder, extent / bins
    counts = builder.full(width.shape, ratio, width.dtype) if ratio > 0 else ops.ceil(width)
    [most] = [ratio] if ratio > 0 else sizes(ops.max(counts, initial=1))
    within, which = (builder.arange(n).astype(width.dtype) for n in (most, bins))
    place = (
        start + which.reshape((bins, 1)) * width + (within + 0.5) * width / ops.maximum(counts, 1)
    )
    is_real = within < counts
    is_read = is_real & ops.greater_equal(place, -1) & ops.less_equal(place, size)
    part = (place := clipped(place, 0, size - 1)) - (low := ops.floor(place))
    taps = ((low, 1 - part), (ops.minimum(low + 1, size - 1), part))
    weighted = [(at.astype("int64"), ops.where(is_read, weight, 0)) for at, weight in taps]
    return _Samples(weighted, is_real.broadcast_to(place.shape), counts)


@lowering("RoiAlign", widens=True)
def lower_roi_align(
    node: Node,
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Lowered:
    (batch, channels, height, width), boxes = x.shape, rois.shape[0]
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = (rois * spatial_scale - 0.5 * is_centred).reshape((boxes, 1, 1, 4))

    def sampled(axis: int, size: Dim, bins: int) -> _Samples:
        extent = item(corners, 3, axis + 2) - (start := item(corners, 3, axis))
        return _samples(
            start, extent if is_centred else ops.maximum(extent, 1), size, bins, sampling_ratio
        )

    def crossed(combine: Callable[..., Value], row: Value, column: Value) -> Value:
        """``[boxes, bins, samples, bins, samples]``."""
        return combine(ops.expand_dims(row, axis=[3, 4]), ops.expand_dims(column, axis=[1, 2]))

    down, across = sampled(1, height, output_height), sampled(0, width, output_width)
    pixels = x.permute((0, 2, 3, 1)).reshape((batch * height * width, channels))
    first_row, terms = images.reshape((boxes, 1, 1)) * height, []
    for (row, a), (column, b) in itertools.product(down.taps, across.taps):
        read = ops.take(pixels, crossed(ops.add, (first_row + row) * width, column))
        terms.append(read * ops.expand_dims(crossed(ops.multiply, a, b), axis=[5]))
    if mode == "avg":
        counts = ops.maximum(down.counts * across.counts, 1).reshape((boxes, 1, 1, 1))
        return moved(ops.sum(functools.reduce(ops.add, terms), axis=[2, 4]) / counts, 3, 1)
    is_real = ops.expand_dims(crossed(ops.logical_and, down.is_real, across.is_real), axis=[5])
    best = ops.max(ops.where(is_real, functools.reduce(ops.maximum, terms), -math.inf), axis=[2, 4])
    return moved(ops.where(ops.any(is_real, axis=[2, 4]), best, 0), 3, 1)


@rule("MaxRoiPool")
def max_roi_pool(ctx: Context, x: Spec, rois: Spec, *, pooled_shape: Sequence[int]) -> Result:
    ctx.require((x.rank, rois.rank) == (4, 2), "X must be [N, C, H, W], and rois a matrix")
    return rois.shape[0], x.shape[1], *pooled_shape


@rule("NonMaxSuppression", ranked=NONE)
def non_max_suppression(
    ctx: Context, boxes: Spec, scores: Spec, most: Spec | None = None, *_: Spec | None
) -> Result:
    upper = None
    if scores.dims is not None:
        ctx.require(scores.rank == 3, "scores must be [batch, classes, boxes]")
        batch, classes, count = scores.dims
        elem = ctx.element(most, "max_output_boxes_per_class") if most else 0
        if is_dim(elem) and not (isinstance(elem, int) and elem >= 2**31):
            count = minimum(count, maximum(elem, 0))
        upper = batch * classes * count
    return ctx.fresh("the number of boxes kept", upper=upper), 3


@lowering("NonMaxSuppression")
def lower_non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int,
) -> Lowered:
    """Each pass of a loop keeps the best box that is left, in every image and class at once."""
    builder, (batch, classes, count) = node.builder, scores.shape
    first, second = (along(boxes.reshape((batch, 1, count, 4)), 3, n, n + 2) for n in (0, 2))
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = ops.minimum(first, second), ops.maximum(first, second)

    def area(low: Value, high: Value) -> Value:
        sides = ops.maximum(high - low, 0)
        return item(sides, 3, 0) * item(sides, 3, 1)

    areas, threshold = area(low, high), most_overlap.reshape(()) if most_overlap else 0

    def keep_best(index: Tensor, state: list[Tensor]) -> Pass:
        [is_left] = state
        ranked = ops.where(is_left, ops.maximum(scores, np.finfo("float32").min.item()), -math.inf)
        best = ops.argmax(ranked, axis=2, keepdim=True)
        ends = [
            ops.take_along_axis(end, ops.expand_dims(best, axis=[3]), axis=2) for end in (low, high)
        ]
        shared = area(ops.maximum(low, ends[0]), ops.minimum(high, ends[1]))
        is_near = (shared > 0) & (shared / (areas + area(*ends) - shared) > threshold)
        still = is_left & ops.logical_not(is_near | ops.equal(builder.arange(count), best))
        return Pass(ops.any(still), [still], [item(best, 2, 0), ops.any(is_left, axis=[2])])

    is_left = scores > least_score.reshape(()) if least_score else ops.equal(scores, scores)
    passes = most or builder.full((), 0, "int64")
    _, best, is_kept = builder.loop(passes, ops.any(is_left), [is_left], keep_best)
    shape = (batch, classes, best.shape[0])
    columns = [on_axis(builder.arange(shape[axis]), axis, 3).broadcast_to(shape) for axis in (0, 1)]
    rows = ops.stack(*columns, moved(best, 0, 2), axis=3).reshape((product(shape), 3))
    kept = ops.masked_select(
        builder.arange(product(shape)), moved(is_kept, 0, 2).reshape([product(shape)])
    )
    return ops.take(rows, kept)
