"""Ops that only move elements. They are views, copies and fills."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import contiguous, copy, fill
from opwire_kernels.kernel import Call, kernel
from opwire_ops import catalog, dtypes
from opwire_ops.catalog.assignment import target_shape
from opwire_ops.dtypes import Scalar


def _along(x: Array, axis: int, index: int | slice) -> Array:
    return x[(*[slice(None)] * (axis % x.ndim), index, ...)]


def _region(
    x: Array, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int], steps: Sequence[int]
) -> Array:
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes)):
        # Clamped first, so that no library has to cope with bounds near 2**63.
        kept = range(x.shape[axis])[start:end:step]
        if len(kept) <= 1:
            kept = range(kept.start, kept.start + 1) if kept else range(0)
        x = _along(x, axis, slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step))
    return x


def stretched(device: Device, x: Array, shape: Sequence[int]) -> Array:
    device.check_room(shape, dtype_of(x))
    return x if x.shape == tuple(shape) else device.xp.broadcast_to(x, tuple(shape))


@kernel(catalog.primitives.full)
def full(call: Call, *, fill_value: Scalar, **_: object) -> list[Array]:
    out = call.empty()
    fill(call.device, out, fill_value)
    return [out]


@kernel(catalog.primitives.slice_)
def slice_(call: Call, x: Array, **slices: Sequence[int]) -> list[Array]:
    return [_region(x, **slices)]


@kernel(catalog.layout.expand_as)
def expand_as(call: Call, x: Array, y: Array) -> list[Array]:
    return [stretched(call.device, x, y.shape)]


@kernel(catalog.layout.split)
def split(call: Call, x: Array, *, axis: int, sections: object) -> list[Array]:
    cuts = accumulate((spec.sizes[axis] for spec in call.outputs), initial=0)
    return [_along(x, axis, slice(start, stop)) for start, stop in pairwise(cuts)]


@kernel(catalog.layout.unbind)
def unbind(call: Call, x: Array, *, axis: int) -> list[Array]:
    if all(call.wanted):  # One large copy beats a small one for each output.
        x, axis = contiguous(call.device, call.device.xp.moveaxis(x, axis, 0)), 0
    return [_along(x, axis, index) for index in range(x.shape[axis])]


@kernel(catalog.layout.pad)
def pad(call: Call, x: Array, *, paddings: Sequence[int], pad_value: Scalar) -> list[Array]:
    out = interior = call.empty()
    borders = []
    for axis, (before, size) in enumerate(zip(paddings[::2], x.shape)):
        borders.append(_along(interior, axis, slice(before)))
        borders.append(_along(interior, axis, slice(before + size, None)))
        interior = _along(interior, axis, slice(before, before + size))
    # The interior goes first, so that the threaded pass is the one that faults the pages in.
    copy(call.device, interior, x)
    for border in borders:
        fill(call.device, border, pad_value)
    return [out]


@kernel(catalog.assignment.set_value_with_tensor)
def set_value_with_tensor(
    call: Call,
    x: Array,
    values: Array,
    *,
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
    **slices: Sequence[int],
) -> list[Array]:
    out = call.empty()
    copy(call.device, out, x)
    region = _region(out, **slices)
    if region.size:
        # The target and the region differ only in dims of 1, so their other dims pair up.
        target = target_shape(region.shape, decrease_axes, none_axes)
        aligned = [*[1] * len(target), *values.shape][values.ndim :]
        given = (size for size, wanted in zip(aligned, target) if wanted != 1)
        shape = [1 if size == 1 else next(given) for size in region.shape]
        assert math.prod(shape) == values.size
        copy(call.device, region, contiguous(call.device, values).reshape(shape))
    return [out]


@kernel(catalog.assignment.set_value)
def set_value(
    call: Call, x: Array, *, shape: Sequence[int], values: Sequence[Scalar], **region: Any
) -> list[Array]:
    if not values:  # Only an empty region accepts no values.
        return [x]
    data = call.device.upload(dtypes.store(values, dtype_of(x)).reshape(shape))
    return set_value_with_tensor(call, x, data, **region)
