"""Max pooling, average pooling and unpooling.

The routines take `[N, C, ...]` arrays of any float dtype, with 1 to 3 spatial axes. Inputs may be
strided, outputs are C-contiguous, and none is empty. The plain forms pool one axis at a time.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwire_kernels.device import Array, Device, bits_of
from opwire_kernels.fusion.evaluate import contiguous
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.indices import first_outside, refuse_index
from opwire_kernels.ops.windows import PIECE, Window, blocks, widened
from opwire_kernels.routine import routine
from opwire_ops.catalog import nn
from opwire_ops.catalog.nn.windows import per_axis
from opwire_ops.dtypes import HostArray


class Pool(NamedTuple):
    """A pool's attributes. The arrays' shapes say how many windows there are.

    Attributes:
        window: None for adaptive windows.
        counts_padding: A mean counts the padding, but nothing past it.
        divisor: What a mean divides by, or 0 for the number of elements.
    """

    window: Window | None
    counts_padding: bool = False
    divisor: int = 0


class Spans(NamedTuple):
    """The windows along one axis. Window `i` is ``range(starts[i], stops[i], step)``.

    These ranges hold only elements of the input. `counts` are this axis's factors of the divisors.
    """

    starts: HostArray
    stops: HostArray
    step: int
    counts: HostArray


def spans_of(pool: Pool, lengths: Sequence[int], counts: Sequence[int]) -> list[Spans]:
    """The windows along each spatial axis, from the sizes of the input and of the result."""
    spans = []
    for axis, (length, count) in enumerate(zip(lengths, counts)):
        at = np.arange(count)
        if pool.window is None:
            starts, stops = at * length // count, -(-(at + 1) * length // count)
            spans.append(Spans(starts, stops, 1, stops - starts))
            continue
        size, stride, step, before, after = (each[axis] for each in pool.window)
        origins = at * stride - before
        ends = origins + (size - 1) * step + 1
        starts, stops = np.where(origins < 0, origins % step, origins), np.minimum(ends, length)
        padded = np.minimum(ends, length + after) - origins
        counted = -(-(padded if pool.counts_padding else stops - starts) // step)
        spans.append(Spans(starts, stops, step, np.maximum(counted, 1)))
    return spans


def _members(
    starts: HostArray, stops: HostArray, step: int, width: int
) -> Iterator[tuple[slice, HostArray, HostArray]]:
    """For pieces of the ranges: which they are, their members by column, and which of those exist.

    Gathering `width` elements for each member takes bounded memory.
    """
    most = max(-(-int((stops - starts).max()) // step), 1)
    for (part,) in blocks([len(starts)], PIECE // (most * width)):
        members = starts[part] + np.arange(most)[:, None] * step
        exists = members < stops[part]
        yield part, np.where(exists, members, 0), exists[..., None]


def _planes(x: Array, out: Array) -> Iterator[tuple[slice, ...]]:
    volume = math.prod(map(max, x.shape[2:], out.shape[2:]))
    return blocks(x.shape[:2], PIECE // 8 // volume)


def _last_axis_first(x: Array) -> Array:
    """`x` as a matrix with a row for each position on its last axis."""
    return np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T)


def _unrotated(x: Array, shape: Sequence[int]) -> Array:
    """The array of `shape` whose spatial axes have all been moved to the front of `x`."""
    return _last_axis_first(x.reshape(-1, shape[0] * shape[1])).reshape(shape)


def _pool_work(out: Array, *others: Any) -> int:
    return int(max(getattr(each, "size", 0) for each in (out, *others)))


@routine(1 << 13, _pool_work)
def pool_max(device: Device, out: Array, indices: Array | None, x: Array, pool: Pool) -> None:
    """Fill `out` with each window's maximum, and int64 `indices` with its place in its volume.

    The first of equal elements wins, and the last NaN. A window of only padding gives -inf and -1.
    """
    spans = spans_of(pool, x.shape[2:], out.shape[2:])
    for at in _planes(x, out):
        values = widened(x[at])
        places = np.broadcast_to(np.arange(x[0, 0].size).reshape(x.shape[2:]), values.shape)
        for axis in reversed(range(len(spans))):
            shape = (-1, x.shape[2 + axis])
            values, places = (_last_axis_first(each.reshape(shape)) for each in (values, places))
            values, places = _greatest(values, places, spans[axis])
        out[at] = _unrotated(values, out[at].shape)
        if indices is not None:
            indices[at] = _unrotated(places, out[at].shape)


def _greatest(values: Array, places: Array, spans: Spans) -> tuple[Array, Array]:
    """The winner in each span of rows, and its place."""
    shape = (len(spans.starts), values.shape[1])
    best, best_places = np.empty(shape, values.dtype), np.empty(shape, np.int64)
    for part, members, exists in _members(*spans[:3], shape[1]):
        where = np.where(exists, places[members], -1)
        rivals = np.where(exists, values[members], -np.inf)
        top = rivals.max(axis=0)
        winners = ((rivals == top) & (where >= 0)).argmax(axis=0)
        if (is_nan := np.isnan(top)).any():
            last_nan = len(rivals) - 1 - np.isnan(rivals[::-1]).argmax(axis=0)
            winners = np.where(is_nan, last_nan, winners)
        best[part] = np.take_along_axis(rivals, winners[None], 0)[0]
        best_places[part] = np.take_along_axis(where, winners[None], 0)[0]
    return best, best_places


def _divisors(pool: Pool, spans: Sequence[Spans]) -> Array:
    factors = [each.counts.astype(np.float64) for each in spans]
    return pool.divisor or functools.reduce(np.multiply.outer, factors)


@routine(1 << 13, _pool_work)
def pool_mean(device: Device, out: Array, x: Array, pool: Pool) -> None:
    """Fill `out` with each window's sum over its divisor."""
    spans = spans_of(pool, x.shape[2:], out.shape[2:])
    for at in _planes(x, out):
        sums = x[at].astype(np.float64)
        for axis in reversed(range(len(spans))):
            rows = _last_axis_first(sums.reshape(-1, x.shape[2 + axis]))
            sums = np.empty((out.shape[2 + axis], rows.shape[1]))
            for part, members, exists in _members(*spans[axis][:3], rows.shape[1]):
                sums[part] = np.where(exists, rows[members], 0).sum(axis=0)
        out[at] = _unrotated(sums, out[at].shape) / _divisors(pool, spans)


@routine(1 << 13, _pool_work)
def pool_mean_transposed(device: Device, out: Array, grad: Array, pool: Pool) -> None:
    """Fill `out` with the gradient of `pool_mean` by `x`, from `grad`, the one by its result."""
    spans = spans_of(pool, out.shape[2:], grad.shape[2:])
    for at in _planes(grad, out):
        sums = grad[at].astype(np.float64) / _divisors(pool, spans)
        for axis in reversed(range(len(spans))):
            rows = _last_axis_first(sums.reshape(-1, grad.shape[2 + axis]))
            sums = _spread(rows, spans[axis], out.shape[2 + axis])
        out[at] = _unrotated(sums, out[at].shape)


def _spread(rows: Array, spans: Spans, length: int) -> Array:
    """For each of `length` positions, the sum of the rows whose spans hold it."""
    starts, stops, step, _ = spans
    positions, sums = np.arange(length), np.empty((length, rows.shape[1]))
    rising = np.minimum.accumulate(starts[::-1])[::-1]  # Dilation leaves clipped starts unsorted.
    first, last = (np.searchsorted(ends, positions, "right") for ends in (stops, rising))
    for part, members, exists in _members(first, last, 1, rows.shape[1]):
        offsets = (positions[part] - starts[members])[..., None]
        holds = exists & (offsets >= 0) & (offsets % step == 0)
        sums[part] = np.where(holds, rows[members], 0).sum(axis=0)
    return sums


def _pool_of(
    x: Array,
    *,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None,
    padding: Sequence[int],
    dilation: Sequence[int],
    adaptive: bool,
    count_include_pad: bool = False,
    divisor: int | None = None,
    **_: object,
) -> Pool:
    sizes = per_axis(kernel_size, x.ndim - 2)
    window = None if adaptive else Window.of(sizes, stride or sizes, padding, dilation)
    return Pool(window, count_include_pad, divisor or 0)


@kernel(nn.pooling.max_pool_with_index)
def max_pool_with_index(call: Call, x: Array, **attrs: Any) -> list[Array | None]:
    out, indices = call.empty(), call.empty(1) if call.wanted[1] else None
    if out.size:
        pool_max(call.device, out, indices, x, _pool_of(x, **attrs))
    return [out, indices]


@kernel(nn.pooling.avg_pool)
def avg_pool(call: Call, x: Array, **attrs: Any) -> list[Array]:
    if (out := call.empty()).size:
        pool_mean(call.device, out, x, _pool_of(x, **attrs))
    return [out]


@kernel(nn.pooling.avg_pool_grad)
def avg_pool_grad(call: Call, out_grad: Array, **attrs: Any) -> list[Array]:
    if (out := call.empty()).size:
        pool_mean_transposed(call.device, out, out_grad, _pool_of(out_grad, **attrs))
    return [out]


@routine(1 << 14)
def scatter_last(device: Device, values: Array, indices: Array, out: Array) -> int | None:
    """``out[row, indices[row, i]] = values[row, i]`` with the greatest `i` winning, and else 0.

    Returns the flat position of the first index that is out of range.
    """
    if (bad := first_outside(indices, out.shape[1])) is None:
        targets = (indices + np.arange(len(out))[:, None] * out.shape[1]).ravel()
        cells, from_end = np.unique(targets[::-1], return_index=True)
        out.fill(0)
        out.reshape(-1)[cells] = values.ravel()[::-1][from_end]
    return bad


@kernel(nn.pooling.unpool3d)
def unpool3d(call: Call, x: Array, indices: Array, **_: object) -> list[Array]:
    device, [spec] = call.device, call.outputs
    if not x.size:
        return [device.zeros(spec.sizes, spec.dtype)]
    out = call.empty()
    planes, volume = math.prod(x.shape[:2]), math.prod(out.shape[2:])
    values, places, cells = (
        bits_of(contiguous(device, each)).reshape(planes, -1) for each in (x, indices, out)
    )
    bad = scatter_last(device, values, places, cells)
    remedy = "Indices count within one (n, c) volume. Check output_size and strides."
    refuse_index("indices", indices, bad, volume, remedy)
    return [out]
