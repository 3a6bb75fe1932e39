"""Padded copies of images, and depthwise convolution, which pads one channel at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.cpu.native.arguments import encode, steps_of, walk
from opwire_kernels.cpu.native.blocks import LINE_BYTES
from opwire_kernels.cpu.native.epilogue import Bound
from opwire_kernels.cpu.native.jobs import Job
from opwire_kernels.cpu.native.loader import Function
from opwire_kernels.cpu.native.planes import (
    Filtering,
    Padding,
    correlate_planes,
    filter_planes,
    pad_planes,
)
from opwire_kernels.cpu.native.target import Target
from opwire_kernels.cpu.routines.contraction import ceil_div, readable
from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.ops.windows import Window
from opwire_ops.dtypes import NUMPY, compute_type

# A depthwise convolution reads a strided row as whole vectors.
WIDEST_STRIDE = 4
_LARGEST_GROUP = 4
_ELEMENTS_PER_TASK = 1 << 13


class Frame(NamedTuple):
    """A padded plane. Along an axis, element `i` of the image is at ``before + i * spacing``."""

    lengths: Sequence[int]
    before: Sequence[int]
    spacing: Sequence[int]

    @classmethod
    @functools.lru_cache(4096)
    def of(cls, window: Window, counts: tuple[int, ...]) -> "Frame":
        """What `counts` windows cover."""
        axes = zip(counts, window.size, window.stride, window.dilation)
        lengths = [(n - 1) * stride + (size - 1) * step + 1 for n, size, stride, step in axes]
        return cls((*lengths,), window.before, (1,) * len(counts))

    @property
    def steps(self) -> list[int]:
        return [math.prod(self.lengths[n + 1 :]) for n in range(len(self.lengths))]


def times(left: Sequence[int], right: Sequence[int]) -> list[int]:
    return [a * b for a, b in zip(left, right, strict=True)]


@functools.lru_cache(4096)
def _padding(
    shape: tuple[int, ...], steps: tuple[int, ...], frame: Frame
) -> tuple[tuple[Any, ...], Padding]:
    """The part of an image that lies within `frame`, and how to copy it there."""
    parts, corner = [], 0
    for length, before, spacing, step in zip(*frame, frame.steps):
        first = max(ceil_div(-before, spacing), 0)
        parts.append(slice(first, max(ceil_div(length - before, spacing), first)))
        corner += (before + first * spacing) * step
    kept = [len(range(length)[part]) for length, part in zip(shape[2:], parts)]
    volume, places = math.prod(frame.lengths), times(frame.steps, frame.spacing)
    if is_empty := 0 in (*shape[:2], *kept):
        kept = [1] * (len(parts) - 1) + [0]
    return (..., *parts), Padding(
        planes=shape[0] * shape[1],
        block=ceil_div(_ELEMENTS_PER_TASK, volume),
        source_planes=walk(shape[:2], steps[:2]),
        rows=math.prod(kept[:-1]),
        source_rows=walk(kept[:-1], steps[2:-1]),
        columns=kept[-1],
        step=steps[-1],
        padded_rows=walk(kept[:-1], places[:-1]),
        spacing=places[-1],
        corner=0 if is_empty else corner,
        volume=volume,
    )


def _cropped(x: Array, frame: Frame) -> tuple[Array, Padding]:
    index, padding = _padding(x.shape, (*steps_of(x),), Frame(*map(tuple, frame)))
    return x[index], padding


def padded(device: CpuDevice, x: Array, frame: Frame) -> Array:
    """`x` `[N, C, ...]` within `frame`, C-contiguous and in its compute dtype."""
    real = compute_type(dtype_of(x))
    x, size = _cropped(readable(device, x), frame)
    out = device.empty((*x.shape[:2], *frame.lengths), real)
    task, count = (
        pad_planes.address(device.target, real, dtype_of(x)),
        ceil_div(size.planes, size.block),
    )
    device.run(
        Job(task, count, device.threads_for(out.size), encode(size), 16 * size.rows), id(out), id(x)
    )
    return out


@functools.lru_cache(4096)
def _depthwise_job(
    function: Function,
    variant: tuple[Target, str, str, int],
    padding: Padding,
    lengths: tuple[int, ...],
    window: Window,
    counts: tuple[int, ...],
    channels: int,
    multiplier: int,
) -> tuple[Job, int, Array]:
    """The job, its work, and its Filtering."""
    steps, (_, real, _, stride) = Frame(lengths, (), ()).steps, variant
    rows, taps = math.prod(counts[:-1]), math.prod(window.size)
    row_starts = walk(counts[:-1], times(steps, window.stride)[:-1])
    tap_offsets = walk(window.size, times(steps, window.dilation))
    size = Filtering(channels, multiplier, rows, row_starts, counts[-1], taps, tap_offsets)
    tables = 8 * (2 * padding.rows + rows + taps)
    scratch = tables + padding.volume * NUMPY[real].itemsize + stride * LINE_BYTES
    count = ceil_div(padding.planes, padding.block) if function is filter_planes else channels
    work = padding.planes * math.prod(counts) * ceil_div(taps * multiplier, 8)
    job = Job(function.address(*variant), count, 1, encode(padding), scratch)
    return job, work, np.frombuffer(encode(size), np.int64)


def _run_depthwise(
    device: CpuDevice,
    function: Function,
    out: Array,
    x: Array,
    other: Array,
    frame: Frame,
    window: Window,
    counts: tuple[int, ...],
    epilogue: Bound,
) -> None:
    x, padding = _cropped(readable(device, x), frame)
    other = cast(device, other, real := dtype_of(out))
    variant = (device.target, real, dtype_of(x), window.stride[-1])
    multiplier = out.shape[1] // x.shape[1] if function is filter_planes else 1
    job, work, sizes = _depthwise_job(
        function, variant, padding, (*frame.lengths,), window, counts, x.shape[1], multiplier
    )
    job = job._replace(threads=device.threads_for(work))
    device.run(job, id(out), id(x), id(other), id(sizes), *epilogue.words)


def suits_planes(filters: Array, stride: Sequence[int]) -> bool:
    """Whether groups of `filters` `[groups, M, C, ...]` are too small for a matrix product."""
    return max(filters.shape[1:3]) <= _LARGEST_GROUP and stride[-1] <= WIDEST_STRIDE


@functools.lru_cache(4096)
def _with_channels(frame: Frame, window: Window, channels: int) -> tuple[Frame, Window]:
    return (
        Frame(*((first, *rest) for first, rest in zip((channels, 0, 1), frame))),
        Window(*((first, *rest) for first, rest in zip((channels, 1, 1, 0, 0), window))),
    )


def filter_groups(
    device: CpuDevice,
    out: Array,
    x: Array,
    filters: Array,
    frame: Frame,
    window: Window,
    epilogue: Bound,
) -> None:
    """Fill `out` from the windows of `x` within `frame`, and `filters` `[groups, M, C, ...]`.

    This is depthwise, with the channels of a group as one more axis that the window spans.
    """
    groups, _, channels = filters.shape[:3]
    x = x.reshape(len(x), groups, channels, *x.shape[2:])
    frame, window = _with_channels(Frame(*map(tuple, frame)), window, channels)
    _run_depthwise(
        device, filter_planes, out, x, filters, frame, window, (1, *out.shape[2:]), epilogue
    )


def correlate_depthwise(
    device: CpuDevice, out: Array, x: Array, grad: Array, window: Window
) -> None:
    """Fill `out` with the gradient of a depthwise convolution by its weight."""
    counts = grad.shape[2:]
    _run_depthwise(
        device, correlate_planes, out, x, grad, Frame.of(window, counts), window, counts, Bound()
    )
