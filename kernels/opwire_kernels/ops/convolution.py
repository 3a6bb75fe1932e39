"""Convolution and its two transposes, whose plain forms multiply blocks of unfolded windows.

The routines take arrays of one float dtype, with 1 to 3 spatial axes. Inputs may be strided, `out`
is C-contiguous, and no array is empty. Sums are kept in the compute dtype, and rounded once. The
number of groups follows from the shapes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.epilogue import Epilogue
from opwire_kernels.fusion.evaluate import cast, copy, fill
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.windows import PIECE, Window, blocks, widened
from opwire_kernels.routine import routine
from opwire_ops.catalog import nn
from opwire_ops.dtypes import compute_type

# In multiply-adds.
_TUNED_FROM = 1 << 22
_MOST_PER_PRODUCT = 1 << 32

Index = tuple[Any, ...]


def _overlaps(
    window: Window, lengths: Sequence[int], box: Sequence[slice]
) -> Iterator[tuple[Index, Index]]:
    """For each element of the window, where it is in a box of unfolded windows and in the image."""
    axes = []
    for size, stride, dilation, before, _, length, part in zip(*window, lengths, box):
        taps = []
        for tap in range(size):
            origin = tap * dilation - before
            first = max(part.start, -(origin // stride))
            stop = min(part.stop, (length - 1 - origin) // stride + 1)
            if first < stop:
                read = slice(first * stride + origin, (stop - 1) * stride + origin + 1, stride)
                taps.append((tap, slice(first - part.start, stop - part.start), read))
        axes.append(taps)
    for each in itertools.product(*axes):
        checkpoint()
        offsets, windows, elements = zip(*each)
        yield (..., *offsets, *windows), (..., *elements)


def _unfolded(x: Array, window: Window, box: Sequence[slice], groups: int) -> Array:
    """A box of the windows of `x` as columns: `[N, groups, C / groups * window, windows]`."""
    counts = [part.stop - part.start for part in box]
    columns = np.zeros((*x.shape[:2], *window.size, *counts), compute_type(dtype_of(x)))
    for unfolded, image in _overlaps(window, x.shape[2:], box):
        columns[unfolded] = x[image]
    return columns.reshape(len(x), groups, -1, math.prod(counts))


def _boxes(result: Array, weight: Array, groups: int) -> Iterator[tuple[slice, list[slice]]]:
    """Samples and boxes of windows, for a convolution with this `result`, in bounded pieces."""
    rows = max(weight[0].size * groups, len(weight))
    most = min(max(PIECE // rows, 16), _MOST_PER_PRODUCT // weight.size)
    for samples, *box in blocks((len(result), *result.shape[2:]), most):
        yield samples, box


def _grouped(array: Array, groups: int) -> Array:
    """`[N, C, ...]` as `[N, groups, C / groups, positions]`, in the compute dtype."""
    return widened(array).reshape(len(array), groups, array.shape[1] // groups, -1)


def by_channel(bias: Array, rank: int) -> Array:
    """A view of `bias` that broadcasts along the channels of an array of `rank`."""
    return bias[(slice(None), *[None] * (rank - 2))]


def _work(out: Array, x: Array, weight: Array, *_: object) -> int:
    """The multiply-adds, and as many as the plain form's copies and epilogue are worth."""
    unfolded = out.size // len(weight) * x.shape[1] * math.prod(weight.shape[2:])
    copies = 256 * (unfolded + out.size) + 64 * weight.size
    return int(out.size * (weight.size // len(weight)) + copies)


@routine(_TUNED_FROM, _work)
def convolve(
    device: Device,
    out: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    epilogue: Epilogue | None = None,
) -> None:
    """Fill `out` `[N, M, ...]` from `x` `[N, C, ...]`, `weight` `[M, C / groups, ...]` and `bias`.

    A form may apply `epilogue` to `out`, and then sets its `is_applied`.
    """
    groups = x.shape[1] // weight.shape[1]
    filters = widened(weight).reshape(groups, len(weight) // groups, -1)
    for samples, box in _boxes(out, weight, groups):
        target = out[(samples, slice(None), *box)]
        sums = (filters @ _unfolded(x[samples], window, box, groups)).reshape(target.shape)
        target[...] = sums if bias is None else sums + by_channel(widened(bias), out.ndim)


@routine(_TUNED_FROM, lambda out, x, weight, *_: x.size * (weight.size // len(weight)))
def convolve_transposed(
    device: Device, out: Array, x: Array, weight: Array, bias: Array | None, window: Window
) -> None:
    """Fill `out` `[N, M, ...]` with `bias`, plus the gradient of `convolve` by its input.

    `x` `[N, C, ...]` is the gradient by that result, and `weight` is `[C, M / groups, ...]`. There
    may be room in `out` for more windows than `x` has.
    """
    groups = out.shape[1] // weight.shape[1]
    filters = widened(weight).reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
    sums = out if out.dtype == filters.dtype else np.empty(out.shape, filters.dtype)
    sums[...] = 0 if bias is None else by_channel(bias, out.ndim)
    for samples, box in _boxes(x, weight, groups):
        piece, target = x[(samples, slice(None), *box)], sums[samples]
        columns = filters @ _grouped(piece, groups)
        columns = columns.reshape(*target.shape[:2], *window.size, *piece.shape[2:])
        for unfolded, image in _overlaps(window, out.shape[2:], box):
            target[image] += columns[unfolded]
    if sums is not out:
        out[...] = sums


@routine(_TUNED_FROM, lambda out, x, grad, *_: grad.size * (out.size // len(out)))
def correlate(device: Device, out: Array, x: Array, grad: Array, window: Window) -> None:
    """Fill `out` `[M, C / groups, ...]` with the gradient of `convolve` by its weight.

    `x` `[N, C, ...]` is its input, and `grad` `[N, M, ...]` the gradient by its result.
    """
    groups = x.shape[1] // out.shape[1]
    sums = np.zeros((groups, len(out) // groups, out[0].size), compute_type(dtype_of(out)))
    for samples, box in _boxes(grad, out, groups):
        pair = (
            _grouped(grad[(samples, slice(None), *box)], groups),
            _unfolded(x[samples], window, box, groups),
        )
        rows, columns = (np.moveaxis(each, 0, 2).reshape(*each.shape[1:3], -1) for each in pair)
        sums += rows @ columns.swapaxes(1, 2)
    out[...] = sums.reshape(out.shape)


def fill_with_bias(device: Device, out: Array, bias: Array | None) -> None:
    if bias is None:
        fill(device, out, 0)
    else:
        copy(device, out, by_channel(cast(device, bias, dtype_of(out)), out.ndim))


@kernel(nn.convolution.conv, takes_epilogue=True)
def conv(
    call: Call, x: Array, weight: Array, bias: Array | None, *, groups: int, **window: Any
) -> list[Array]:
    out = call.empty()
    if x.size and out.size:
        sliding = Window.of(weight.shape[2:], **window)
        convolve(call.device, out, x, weight, bias, sliding, call.epilogue)
    else:
        fill_with_bias(call.device, out, bias)
    return [out]


@kernel(nn.convolution.conv_transpose)
def conv_transpose(
    call: Call,
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    groups: int,
    output_padding: Sequence[int],
    **window: Any,
) -> list[Array]:
    out = call.empty()
    if x.size and out.size:
        convolve_transposed(
            call.device, out, x, weight, bias, Window.of(weight.shape[2:], **window)
        )
    else:
        fill_with_bias(call.device, out, bias)
    return [out]


@kernel(nn.convolution.conv_weight_grad)
def conv_weight_grad(
    call: Call, x: Array, out_grad: Array, *, kernel_size: Sequence[int], groups: int, **window: Any
) -> list[Array]:
    out = call.empty()
    if x.size and out.size:
        correlate(call.device, out, x, out_grad, Window.of(out.shape[2:], **window))
    else:
        fill(call.device, out, 0)
    return [out]
