"""Gathers and scatters. All see their tensors as ``[outer, axis, inner]``."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opwire_kernels.device import Array, Device, bits_of, dtype_of
from opwire_kernels.fusion.evaluate import cast, clone, contiguous, copy
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.indices import checked_indices
from opwire_kernels.ops.movement import broadcast_view
from opwire_kernels.routine import routine
from opwire_ops.catalog import core, nn
from opwire_ops.dtypes import COMPLEX, compute_type


def strides_of(array: Array) -> tuple[int, int, int]:
    """The steps, in elements, through a C-contiguous array whose dims of 1 broadcast."""
    outer, middle, inner = array.shape
    return middle * inner * (outer > 1), inner * (middle > 1), int(inner > 1)


@routine(1 << 16)
def gather(device: Device, out: Array, source: Array, indices: Array) -> None:
    """``out[o, j, i] = source[o, indices[o, j, i], i]``. The indices are int64, and in range."""
    is_by_rows = indices.size == indices.shape[1] and source.shape[::2] == out.shape[::2]
    out[...] = source[:, indices.ravel()] if is_by_rows else np.take_along_axis(source, indices, 1)


@routine(1 << 15, lambda out, indices, *_: len(out) * indices.shape[1] * out.shape[2])
def scatter(device: Device, out: Array, indices: Array, values: Array, adds: bool) -> None:
    """``out[o, indices[o, j, i], i] = values[o, j, i]``, the greatest `j` winning, or ``+=``."""
    outer, size, inner = out.shape
    cells = (np.arange(outer)[:, None, None] * size + indices % size) * inner + np.arange(inner)
    terms = np.broadcast_to(values, cells.shape).ravel()
    if adds:
        np.add.at(out.reshape(-1), cells.ravel(), terms)
    else:
        cells, from_end = np.unique(cells.ravel()[::-1], return_index=True)
        out.reshape(-1)[cells] = terms[::-1][from_end]


@routine(1 << 16, lambda out, source, indices, weights: out.size * indices.shape[1])
def sum_taps(device: Device, out: Array, source: Array, indices: Array, weights: Array) -> None:
    """``out[o, j, i]`` is the sum over `k` of ``weights[j, k] * source[o, indices[j, k], i]``."""
    np.sum(source[:, indices] * weights[..., None], 2, out=out)


def _as_3d(device: Device, array: Array, axis: int, shape: Sequence[int]) -> Array:
    """`array` as a C-contiguous ``[outer, axis, inner]``, where it broadcasts to `shape`."""
    dims = (*[1] * (len(shape) - array.ndim), *array.shape)
    # The dims on one side of the axis can stay folded only if none or all of them broadcast.
    before, after = (
        dims[side] if math.prod(dims[side]) == 1 else shape[side]
        for side in (slice(axis), slice(axis + 1, None))
    )
    array = contiguous(device, broadcast_view(device, array, (*before, dims[axis], *after)))
    return array.reshape(math.prod(before), dims[axis], math.prod(after))


def gather_along(
    call: Call, x: Array, indices: Array, axis: int, shape: Sequence[int]
) -> list[Array]:
    """The call's first output, gathered as `shape` by int64 `indices` that are in range."""
    device, out = call.device, call.empty()
    if out.size:
        source, places = (_as_3d(device, each, axis, shape) for each in (x, indices))
        cells = _as_3d(device, out.reshape(shape), axis, shape)
        gather(device, bits_of(cells), bits_of(source), places)
    return [out]


def _only_index(indices: Array, size: int) -> int | None:
    """The one element that `indices` repeats, if that is in host memory and in ``range(size)``."""
    if not (isinstance(indices, np.ndarray) and indices.size):
        return None
    is_repeated = not any(step for step, n in zip(indices.strides, indices.shape) if n > 1)
    return index if is_repeated and 0 <= (index := indices.item(0)) < size else None


@kernel(core.indexing.take)
def take(call: Call, x: Array, indices: Array, *, axis: int) -> list[Array]:
    axis %= x.ndim
    if indices.size == 1 and (index := _only_index(indices, x.shape[axis])) is not None:
        part = x[(*[slice(None)] * axis, index, ...)]
        return [clone(call.device, part).reshape(call.outputs[0].sizes)]
    places = checked_indices(call.device, indices, x.shape[axis])
    places = places.reshape(places.size, *[1] * (x.ndim - axis - 1))
    shape = (*x.shape[:axis], len(places), *x.shape[axis + 1 :])
    return gather_along(call, x, places, axis, shape)


@kernel(nn.interpolation.weighted_take)
def weighted_take(
    call: Call, x: Array, indices: Array, weights: Array, *, axis: int
) -> list[Array]:
    device, axis, [spec] = call.device, axis % x.ndim, call.outputs
    indices = checked_indices(device, indices, x.shape[axis])
    if not (x.size and indices.size):
        return [device.zeros(spec.sizes, spec.dtype)]
    out = call.empty()
    cells, source = (_as_3d(device, each, axis, out.shape) for each in (out, x))
    sum_taps(device, cells, source, indices, contiguous(device, weights))
    return [out]


@kernel(core.indexing.take_along_axis)
def take_along_axis(call: Call, arr: Array, indices: Array, *, axis: int) -> list[Array]:
    places = checked_indices(call.device, indices, arr.shape[axis])
    return gather_along(call, arr, places, axis % arr.ndim, call.outputs[0].sizes)


def _put_slice(call: Call, arr: Array, axis: int, index: int, values: Array) -> Array:
    """Store one slice in host memory. Each layer of a decoder does that twice for each token."""
    place = (*[slice(None)] * axis, slice(index, index + 1))

    def save() -> Callable[[Device, Array], None]:
        old = arr[place].copy()
        return lambda device, array: np.copyto(array[place], old)

    out = call.writable(arr, arr.size // arr.shape[axis], save)
    copy(call.device, out[place], values)
    return out


@kernel(core.indexing.put_along_axis, in_place=True)
def put_along_axis(
    call: Call, arr: Array, indices: Array, values: Array, *, axis: int, reduce: str
) -> list[Array]:
    device, axis, dtype = call.device, axis % arr.ndim, dtype_of(arr)
    is_one_slice = reduce == "assign" and indices.shape[axis] == 1 and arr.size
    if is_one_slice and (index := _only_index(indices, arr.shape[axis])) is not None:
        return [_put_slice(call, arr, axis, index, values)]
    indices = checked_indices(device, indices, arr.shape[axis])
    if not (arr.size and indices.size):
        return [arr]
    adds = reduce == "add"
    shape = (*arr.shape[:axis], indices.shape[axis], *arr.shape[axis + 1 :])

    def save() -> Callable[[Device, Array], None]:
        def folded(array: Array) -> Array:
            return bits_of(_as_3d(device, array, axis, shape))

        old, places = folded(device.empty(shape, dtype)), _as_3d(device, indices, axis, shape)
        gather(device, old, folded(arr), places)
        return lambda device, array: scatter(device, folded(array), places, old, False)

    if adds and arr.itemsize < 4:  # Half floats must round once, and GPU atomics need 32 bits.
        wide = "int32" if compute_type(dtype) == dtype else "float32"
        out, values = cast(device, arr, wide), cast(device, values, wide)
    else:
        out = call.writable(arr, math.prod(shape), save)
    cells, places, terms = (_as_3d(device, a, axis, shape) for a in (out, indices, values))
    if adds and dtype in COMPLEX:
        for part, term in ((cells.real, terms.real), (cells.imag, terms.imag)):
            sums = clone(device, part)
            scatter(device, sums, places, contiguous(device, term), adds)
            copy(device, part, sums)
    elif adds and cells.dtype.kind == "f":
        scatter(device, cells, places, terms, adds)
    else:
        scatter(device, bits_of(cells), places, bits_of(terms), adds)
    return [cast(device, out, dtype)]
