"""Ops that only move elements. They are views, copies and fills."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import contiguous, copy, fill
from opwire_kernels.kernel import Call, kernel
from opwire_ops import catalog, dtypes
from opwire_ops.catalog.assignment import aligned_shape
from opwire_ops.dtypes import Scalar
from opwire_ops.spec import Spec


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


@kernel(catalog.slicing.slice_)
def slice_(call: Call, x: Array, **slices: Sequence[int]) -> list[Array]:
    return [_region(x, **slices)]


@kernel(catalog.shaping.broadcast_to)
def broadcast_to(call: Call, x: Array, *, shape: Sequence[int]) -> list[Array]:
    return [stretched(call.device, x, shape)]


@kernel(catalog.shaping.permute_dims)
def permute_dims(call: Call, x: Array, *, axes: Sequence[int]) -> list[Array]:
    return [x.transpose([axis % x.ndim for axis in axes])]


@kernel(catalog.shaping.reshape)
def reshape(call: Call, x: Array, _: Array, **__: object) -> list[Array]:
    shape = call.outputs[0].sizes
    if not x.size:
        return [call.empty()]
    # Dims of 1 come and go without a copy, whatever the strides are.
    is_view = [size for size in x.shape if size != 1] == [size for size in shape if size != 1]
    return [(x if is_view else contiguous(call.device, x)).reshape(shape)]


@kernel(catalog.layout.concat, own_memory=True)
def concat(call: Call, *pieces: Array, axis: int) -> list[Array]:
    out = call.empty()
    cuts = pairwise(accumulate((piece.shape[axis] for piece in pieces), initial=0))
    for piece, (start, stop) in zip(pieces, cuts):
        copy(call.device, _along(out, axis, slice(start, stop)), piece)
    return [out]


@kernel(catalog.layout.split)
def split(call: Call, x: Array, *, axis: int, sections: object) -> list[Array]:
    cuts = accumulate((spec.sizes[axis] for spec in call.outputs), initial=0)
    return [_along(x, axis, slice(start, stop)) for start, stop in pairwise(cuts)]


@kernel(catalog.layout.unbind)
def unbind(call: Call, x: Array, *, axis: int) -> list[Array]:
    rows = call.device.xp.moveaxis(x, axis, 0)
    if all(call.wanted):  # One large copy beats a small one for each output.
        rows = contiguous(call.device, rows)
    return [rows[index, ...] for index in range(len(rows))]


@kernel(catalog.layout.pad, own_memory=True)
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


@kernel(catalog.slicing.slice_scatter, own_memory=True)
def slice_scatter(call: Call, x: Array, values: Array, **slices: Sequence[int]) -> list[Array]:
    out = call.writable(x)
    copy(call.device, _region(out, **slices), values)
    return [out]


@kernel(catalog.assignment.set_value)
def set_value(
    call: Call,
    x: Array,
    *,
    shape: Sequence[int],
    values: Sequence[Scalar],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
    **slices: Sequence[int],
) -> list[Array]:
    if not values:  # Only an empty region accepts no values.
        return [x]
    aligned = Spec(aligned_shape(shape, x.ndim, decrease_axes, none_axes), x.dtype)
    data = dtypes.store(values, aligned.dtype).reshape(aligned.sizes)
    return slice_scatter(call, x, call.device.upload(data), **slices)
