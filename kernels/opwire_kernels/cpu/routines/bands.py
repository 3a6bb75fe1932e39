"""Cutting a convolution into bands, for the layers whose filters are few."""

import functools
import math
from typing import NamedTuple

import numpy as np

from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.cpu.native.arguments import encode, steps_of
from opwire_kernels.cpu.native.bands import TILE_VECTORS, Banding, filter_band
from opwire_kernels.cpu.native.epilogue import Bound
from opwire_kernels.cpu.native.jobs import Job
from opwire_kernels.cpu.native.target import Target
from opwire_kernels.cpu.routines.contraction import ceil_div, round_up
from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.ops.windows import Window
from opwire_ops.dtypes import NUMPY, compute_type

# A task's planes and sums stay in the second cache. The least band may take twice this.
_BAND_BYTES = 1 << 18
_TASKS_PER_THREAD = 4
_WIDEST_STRIDE = 2
# More filters fill the lanes of a Contraction, and smaller groups suit `filter_groups`.
_MOST_FILTERS, _DEPTHWISE_UP_TO = 32, 4


class Bands(NamedTuple):
    """A job, and where each element of a filter finds its window in the padded planes."""

    job: Job
    taps: Array


@functools.lru_cache(512)
def _plan(
    target: Target,
    stored: str,
    shape: tuple[int, ...],
    steps: tuple[int, ...],
    out_shape: tuple[int, ...],
    groups: int,
    window: Window,
    threads: int,
) -> Bands | None:
    """For 2-D shapes, and a window of one or two axes."""
    window = Window(*(each[1:] for each in window.in_3d()))
    (samples, _, height, width), (*_, rows, columns) = shape, out_shape
    channels, filters, real = shape[1] // groups, out_shape[1] // groups, compute_type(stored)
    itemsize = NUMPY[real].itemsize
    reach = [(size - 1) * step for size, step in zip(window.size, window.dilation)]
    phases = [min(stride, more + 1) for stride, more in zip(window.stride, reach)]
    below, after = (more // stride for more, stride in zip(reach, window.stride))
    planes, tile = channels * math.prod(phases), TILE_VECTORS * target.vector_bytes // itemsize

    room, parts = _BAND_BYTES // itemsize, ceil_div(_TASKS_PER_THREAD * threads, samples * groups)
    band_rows = (room // (columns + after) - planes * below) // (planes + filters)
    band_columns = columns
    if band_rows < 1 or rows == 1:
        longest = min(room // (planes * (1 + below) + filters) - after, ceil_div(columns, parts))
        band_rows, band_columns = 1, min(round_up(max(longest, 1), tile), columns)
    else:
        band_rows = ceil_div(rows, max(ceil_div(rows, band_rows), parts))
    plane_rows, pitch = band_rows + below, band_columns + after
    positions = round_up((band_rows - 1) * pitch + band_columns, tile)
    scratch = (planes * plane_rows * pitch + tile + filters * positions) * itemsize
    # The share of the lanes that hold results, here and with vectors along the filters.
    used = band_rows * band_columns / positions
    if scratch > 2 * _BAND_BYTES or 2 * used < filters / round_up(filters, tile // TILE_VECTORS):
        return None

    channel, *taps = np.indices((channels, *window.size)).reshape(3, -1)
    down, row_phase = divmod(taps[0] * window.dilation[0], window.stride[0])
    across, column_phase = divmod(taps[1] * window.dilation[1], window.stride[1])
    plane = (channel * phases[0] + row_phase) * phases[1] + column_phase
    offsets = (plane * plane_rows + down) * pitch + across
    size = Banding(
        groups=groups,
        channels=channels,
        filters=filters,
        depth=len(offsets),
        height=height,
        width=width,
        sample_step=steps[0],
        channel_step=steps[1],
        row_step=steps[2],
        above=window.before[0],
        before=window.before[1],
        row_stride=window.stride[0],
        row_phases=phases[0],
        column_phases=phases[1],
        rows=rows,
        columns=columns,
        band_rows=band_rows,
        band_columns=band_columns,
        plane_rows=plane_rows,
        pitch=pitch,
        positions=positions,
    )
    tasks = samples * groups * ceil_div(rows, band_rows) * ceil_div(columns, band_columns)
    code = filter_band.address(target, real, stored, window.stride[1])
    return Bands(Job(code, tasks, threads, encode(size), scratch), offsets)


def plan_bands(
    device: CpuDevice, out: Array, x: Array, weight: Array, window: Window
) -> Bands | None:
    """How to convolve `x`, which is `readable`, or None if another form is quicker."""
    groups = x.shape[1] // weight.shape[1]
    filters = len(weight) // groups
    if filters > _MOST_FILTERS or filters * weight.shape[1] <= _DEPTHWISE_UP_TO or x.ndim > 4:
        return None
    if window.stride[-1] > _WIDEST_STRIDE or x.strides[-1] != x.itemsize:
        return None
    if x.ndim == 3:
        x, out = x[:, :, None], out[:, :, None]
    threads = device.threads_for(out.size * (1 + weight.size // len(weight) // 64))
    layout = (dtype_of(x), x.shape, (*steps_of(x),))
    return _plan(device.target, *layout, out.shape, groups, window, threads)


def filter_bands(
    device: CpuDevice, bands: Bands, out: Array, x: Array, weight: Array, epilogue: Bound
) -> None:
    """Fill `out`, which is C-contiguous and has the compute dtype."""
    weight = cast(device, weight, dtype_of(out))
    device.run(bands.job, id(out), id(x), id(weight), id(bands.taps), *epilogue.words)
