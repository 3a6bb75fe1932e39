"""Resampling."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwire_ops import dtypes
from opwire_ops.catalog.core.indexing import with_dim
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, maximum, minimum
from opwire_ops.symbolic.dims import exact_quotient, product
from opwire_shapes.contents import compute, reals
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import Element
from opwire_shapes.contents.reals import Real
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    clipped,
    item,
    length_of,
    numbers,
    on_axis,
    ops,
    refuse_if,
    sizes,
)
from opwire_shapes.readers.onnx.ops.shaping import fresh_dims
from opwire_shapes.readers.onnx.registry import (
    FIRST,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


def _scaled(ctx: Context, size: Dim, scale: Element) -> Dim:
    """``floor(size * scale)``, multiplied in float32 as ONNX Runtime does."""
    upper = None
    if isinstance(scale, float):
        ctx.require(0 < scale < math.inf, "each scale must be positive")
        if scale == 1:
            return size
        if isinstance(size, int):
            with np.errstate(over="ignore"):
                return int(min(float(np.float32(size) * np.float32(scale)), 2.0**64))
        upper = size * min(math.ceil(scale + 1e-3), 2**40)
    if real := compute.as_real(scale, "float32"):
        exact = reals.floor(ctx, reals.multiply(ctx, Real(size), real), "float32")
        if exact is not None:
            return exact
    return ctx.fresh("a scaled size", upper=upper)


def _is_given(tensor: Spec | None) -> bool:
    return tensor is not None and (tensor.dims is None or tensor.count != 0)


@rule("Resize", "Upsample", ranked=FIRST)
def resize(
    ctx: Context,
    x: Spec,
    *given: Spec | None,
    op: str,
    opset: int,
    axes: Sequence[int] = (),
    scales: Sequence[Element] = (),
    keep_aspect_ratio_policy: str = "stretch",
    coordinate_transformation_mode: str = "",
) -> Result:
    factors, wanted = (*given[op == "Resize" and opset >= 11 :], None, None)[:2]
    chosen, dims = ctx.axes(axes or range(x.rank), x.rank), list(x.shape)
    if factors and wanted and _is_given(factors) and not wanted.is_concrete:
        return fresh_dims(ctx, x.rank)  # Either may turn out to be the empty one.
    source = wanted if _is_given(wanted) else factors
    elems = ctx.exactly(source, len(chosen), "scales or sizes") if source else scales
    ctx.require(len(elems) == len(chosen), "there must be one scale or size for each axis")
    old, new = [dims[axis] for axis in chosen], []
    if source and source is wanted:
        new = [ctx.size(elem, "a new size") for elem in elems]
        if keep_aspect_ratio_policy != "stretch":
            new = _with_aspect_kept(ctx, old, new, keep_aspect_ratio_policy == "not_larger")
    elif coordinate_transformation_mode == "tf_crop_and_resize":
        # The specification scales the cropped region, and runtimes the whole input.
        new = [ctx.fresh("a scaled size") for _ in old]
    else:
        new = [_scaled(ctx, size, elem) for size, elem in zip(old, elems)]
    for axis, size in zip(chosen, new):
        dims[axis] = size
    return tuple(dims)


def _with_aspect_kept(ctx: Context, old: list[Dim], new: list[Dim], fits_inside: bool) -> list[Dim]:
    pairs = [(a, b) for a, b in zip(old, new) if isinstance(a, int) and isinstance(b, int) and a]
    if len(pairs) == len(old) > 0:
        scale = (min if fits_inside else max)(np.float32(b) / np.float32(a) for a, b in pairs)
        return [math.floor(scale * np.float32(a) + np.float32(0.5)) for a, _ in pairs]
    return [
        ctx.fresh("a size with the aspect kept", upper=size if fits_inside else None)
        for size in new
    ]


_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": ops.floor,
    "ceil": ops.ceil,
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
}


def _nearest(x: Value, axis: int, new: Dim, scale: float | None, how: str, rounding: str) -> Value:
    """`x` resized along one axis. Ties fall as in ONNX Runtime, which divides in float32."""
    old, builder = x.shape[axis], x.builder
    # A scale's fraction moves the positions, even if the new size is a multiple of the old.
    times = exact_quotient(new, old) if scale is None else int(scale) if scale % 1 == 0 else None
    is_repeat = (how, rounding) == ("asymmetric", "floor") or (
        "half_pixel" in how and "round" in rounding and how[:2] != "tf"
    )
    if is_repeat and isinstance(times, int) and new == old * times:
        spread = x.reshape(with_dim(x.shape, axis, old, 1)).broadcast_to(
            with_dim(x.shape, axis, old, times)
        )
        return spread.reshape(with_dim(x.shape, axis, new))
    places = builder.arange(new).astype("float32")
    factor = builder.full((), scale, "float32") if scale else builder.full((), new, "float32") / old
    if how == "align_corners":
        places = places * (old - 1) / maximum(new - 1, 1)
    elif how == "asymmetric":
        places /= factor
    else:
        places = (places + 0.5) / factor - (0 if how == "tf_half_pixel_for_nn" else 0.5)
    if how == "pytorch_half_pixel":
        places *= minimum(new - 1, 1)
    elif how == "half_pixel_symmetric":
        places += (1 - builder.full((), new, "float32") / (factor * old)) * old / 2
    return ops.take(x, clipped(_ROUNDINGS[rounding](places), 0, old - 1).astype("int64"), axis=axis)


def _fixed(size: Dim) -> int:
    if not isinstance(size, int):
        raise CannotInfer("the size of the input must be known before the node runs.")
    return size


@lowering("Resize", "Upsample")
def lower_resize(
    node: Node,
    x: Value,
    *given: Tensor | None,
    op: str,
    opset: int,
    mode: str,
    axes: Sequence[int] = (),
    scales: Sequence[Any] = (),
    keep_aspect_ratio_policy: str = "stretch",
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Lowered:
    how, axes = coordinate_transformation_mode, [axis % x.rank for axis in axes or range(x.rank)]
    refuse_if(how == "tf_crop_and_resize", f"with {how}")
    refuse_if(mode != "nearest" and x.dtype not in dtypes.FLOAT, f"of integers in the mode {mode}")
    factors, wanted = (*given[op == "Resize" and opset >= 11 :], None, None)[:2]
    old = [x.shape[axis] for axis in axes]
    if wanted and length_of(wanted):
        new, scales = sizes(wanted), [None] * len(axes)
        if keep_aspect_ratio_policy != "stretch":
            ratios = [size / _fixed(each) for size, each in zip(numbers(wanted), old)]
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(ratios)] * len(
                axes
            )
            new = [node.shape[axis] for axis in axes]
    else:
        scales = numbers(factors) if factors else scales
        if node.known_shape is None:
            products = (node.builder.full((), n, "float32") * s for n, s in zip(old, scales))
            new = [n if s == 1 else sizes(p)[0] for n, s, p in zip(old, scales, products)]
        else:
            new = [node.shape[axis] for axis in axes]
    source = x
    for axis, before, after, scale in reversed([*zip(axes, old, new, scales, strict=True)]):
        if scale == 1 or (scale is None and before == after):
            continue
        if how == "align_corners" and scale and not scale.is_integer():
            is_whole = math.isclose(_fixed(before) * scale, _fixed(after), rel_tol=1e-6)
            refuse_if(not is_whole, "with align_corners and a size that is no whole number")
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if scale and scale < 1 else "floor")
            x = _nearest(x, axis, after, scale, how, rounding)
            continue
        x = ops.interpolate(
            x,
            sizes=[after],
            scales=[scale] if scale else [],
            axes=[axis],
            mode="cubic" if mode == "cubic" else "linear",
            coordinates=how,
            cubic_coefficient=cubic_coeff_a,
            antialias=bool(antialias),
            exclude_outside=bool(exclude_outside),
        )
    # From 1.5 on, a scale keeps only a size of 1, for which resizing is copying.
    may_keep_shape = all(s and 1 <= s < 2 for s in scales) and any(1 < s < 1.5 for s in scales)
    return _unless_shape_is_kept(x, source) if may_keep_shape else x


def _unless_shape_is_kept(resized: Value, source: Value) -> Value:
    """`source` if it has the shape of `resized`, as in ONNX Runtime, PyTorch and Paddle."""
    growth, builder = sum(resized.shape) - sum(source.shape), source.builder
    if isinstance(growth, int):
        return resized if growth else source
    for axis, (old, new) in enumerate(zip(source.shape, resized.shape)):
        if old != new:
            source = ops.take(source, ops.minimum(builder.arange(new), old - 1), axis=axis)
    return ops.where(builder.full((), growth, "int64") > 0, resized, source)


@rule("GridSample")
def grid_sample(ctx: Context, x: Spec, grid: Spec) -> Result:
    ctx.require(x.rank == grid.rank >= 3, "X must be [N, C, ...], and grid [N, ..., r]")
    batch = ctx.equal(x.shape[0], grid.shape[0], "X and grid must have the same batch")
    return batch, x.shape[1], *grid.shape[1:-1]


def _taps(position: Value, mode: str) -> list[tuple[Value, Value | float]]:
    """The whole positions that a sample reads on one axis, and their weights."""
    if mode == "nearest":
        return [(ops.round(position), 1.0)]
    part = position - (first := ops.floor(position))
    if mode in ("linear", "bilinear"):
        return [(first, 1 - part), (first + 1, part)]

    def near(d: Value) -> Value:
        return (d * 1.25 - 2.25) * d * d + 1

    def far(d: Value) -> Value:
        return ((d * -0.75 + 3.75) * d - 6) * d + 3

    weights = far(part + 1), near(part), near(1 - part), far(2 - part)
    return [(first + offset, weight) for offset, weight in enumerate(weights, -1)]


@lowering("GridSample", widens=True)
def lower_grid_sample(
    node: Node, x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Lowered:
    refuse_if(x.dtype not in dtypes.FLOAT and mode != "nearest", "of integers")
    (batch, channels, *lengths), count = x.shape, product(grid.shape[1:-1])
    points, by_axis = grid.reshape((batch, 1, count, len(lengths))), []
    for axis, size in enumerate(lengths):
        unit = (item(points, -1, len(lengths) - 1 - axis) + 1) / 2
        taps = []
        for place, weight in _taps(unit * (size - 1) if align_corners else unit * size - 0.5, mode):
            if padding_mode == "reflection":
                period = maximum(1, 2 * size - 2) if align_corners else 2 * size
                place = ops.remainder(place, period)
                place = ops.minimum(place, -place + (period if align_corners else period - 1))
            inside = clipped(ops.where(ops.isnan(place), 0, place), 0, size - 1)
            is_read = ops.equal(inside, place) if padding_mode == "zeros" else None
            taps.append((inside.astype("int64") * product(lengths[axis + 1 :]), weight, is_read))
        by_axis.append(taps)
    planes, terms = x.reshape((batch, channels, product(lengths))), []
    for offsets, weights, masks in (zip(*corner) for corner in itertools.product(*by_axis)):
        term = ops.take_along_axis(planes, functools.reduce(ops.add, offsets), axis=2)
        if mode != "nearest":
            term *= functools.reduce(ops.multiply, weights).astype(x.dtype)
        terms.append(
            ops.where(functools.reduce(ops.logical_and, masks), term, 0) if masks[0] else term
        )
    return functools.reduce(ops.add, terms).reshape((batch, channels, *grid.shape[1:-1]))


@rule("AffineGrid")
def affine_grid(ctx: Context, theta: Spec, size: Spec) -> Result:
    ctx.require(theta.rank == 3, "theta must be [N, 2, 3] or [N, 3, 4]")
    ctx.equal(size.count, theta.shape[1] + 2, "size must be [N, C, H, W] or [N, C, D, H, W]")
    sides = [ctx.size(elem, "a side of the grid") for elem in ctx.elements(size, "size")[2:]]
    return theta.shape[0], *sides, len(sides)


@lowering("AffineGrid", widens=True)
def lower_affine_grid(node: Node, theta: Tensor, size: Tensor, *, align_corners: int) -> Lowered:
    sides = sizes(size)[2:]
    by_input = theta.reshape((theta.shape[0], *[1] * len(sides), *theta.shape[1:]))
    grid = item(by_input, -1, len(sides))
    for axis, side in enumerate(sides):
        steps = node.builder.arange(side).astype(theta.dtype) * 2
        places = steps / maximum(side - 1, 1) - 1 if align_corners else (steps + 1) / side - 1
        grid += item(by_input, -1, len(sides) - 1 - axis) * on_axis(places, axis + 1, grid.rank)
    return grid
