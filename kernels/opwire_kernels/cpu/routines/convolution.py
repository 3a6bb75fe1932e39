"""Convolutions on the CPU, as Contractions that read the windows of a padded image in place."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.cpu.native.arguments import steps_of, walk
from opwire_kernels.cpu.native.contraction import Contraction
from opwire_kernels.cpu.native.epilogue import Bound, bind
from opwire_kernels.cpu.routines import winograd
from opwire_kernels.cpu.routines.bands import filter_bands, plan_bands
from opwire_kernels.cpu.routines.contraction import (
    ceil_div,
    contract,
    panel_width,
    readable,
    round_into,
    sums_for,
)
from opwire_kernels.cpu.routines.planes import (
    WIDEST_STRIDE,
    Frame,
    correlate_depthwise,
    filter_groups,
    padded,
    suits_planes,
    times,
)
from opwire_kernels.cpu.routines.products import product
from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.epilogue import Epilogue
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.fusion.loop import Layouts, layouts_of
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.ops.convolution import convolve, convolve_transposed, correlate
from opwire_kernels.ops.windows import Window
from opwire_ops.dtypes import HALF

# From this many pixels, a window of one element is a plain product with few lanes to spare.
_POINTWISE_FROM = 128
_MOST_PHASES = 4096
# A weight's gradient is summed in parts until each thread has this many tasks of these many rows.
_TASKS_PER_THREAD, _ROWS_PER_TASK = 4, 512


def _is_sparse(frame: Frame, *images: Array) -> bool:
    """Whether padding or dilation makes a padded plane much larger than the real ones."""
    return math.prod(frame.lengths) > 4096 + 16 * sum(math.prod(each.shape[2:]) for each in images)


def _by_channel(device: CpuDevice, bias: Array | None, out: Array) -> Array | None:
    if bias is None:
        return None
    return cast(device, bias, dtype_of(out)).reshape(-1, *[1] * (out.ndim - 2))


def _framed(device: CpuDevice, x: Array, frame: Frame) -> Array:
    """`x` within `frame`, in its compute dtype. That is `x` itself if it needs no padding."""
    is_inside = all(need <= have for need, have in zip(frame.lengths, x.shape[2:]))
    if is_inside and not any(frame.before) and dtype_of(x) not in HALF:
        return x
    return padded(device, x, frame)


@functools.lru_cache(4096)
def _contraction_of(
    layouts: Layouts, stride: tuple[int, ...], dilation: tuple[int, ...], lanes: int
) -> tuple[Contraction, bool]:
    """For the layouts of `_sum_windows`: its Contraction, and whether the filters are its rows."""
    (samples, _, *lengths), _, (groups, count, channels, *window) = (each[0] for each in layouts)
    (o_sample, o_channel, *o_steps), (sample, channel, *steps), (f_group, f_filter, *f_steps) = (
        [each // itemsize for each in strides] for _, strides, itemsize in layouts
    )
    depth, moves = channels * math.prod(window), times(steps, stride)
    image_depth = walk((channels, *window), (channel, *times(steps, dilation)))
    filter_depth = walk((channels, *window), f_steps)
    width = lengths[-1]
    packing = 6 if moves[-1] == 1 else 16  # In rows that could be multiplied meanwhile.
    if count < lanes and ceil_div(width, lanes) * (count + packing) < 1.5 * width:
        batch = (samples, groups, *lengths[:-1])
        size = Contraction(
            batches=math.prod(batch),
            rows=count,
            columns=width,
            depth=depth,
            left_batch=walk(batch, (0, f_group, *[0] * (len(batch) - 2))),
            left_rows=((count, f_filter),),
            left_depth=filter_depth,
            right_batch=walk(batch, (sample, channels * channel, *moves[:-1])),
            right_depth=image_depth,
            right_step=moves[-1],
            out_batch=walk(batch, (o_sample, count * o_channel, *o_steps[:-1])),
            out_rows=((count, o_channel),),
            out_step=o_steps[-1],
        )
        return size, True
    size = Contraction(
        batches=groups,
        rows=samples * math.prod(lengths),
        columns=count,
        depth=depth,
        left_batch=((groups, channels * channel),),
        left_rows=walk((samples, *lengths), (sample, *moves)),
        left_depth=image_depth,
        right_batch=((groups, f_group),),
        right_depth=filter_depth,
        right_step=f_filter,
        out_batch=((groups, count * o_channel),),
        out_rows=((samples, o_sample), *walk(lengths, o_steps)),  # A line ends with its sample.
        out_step=o_channel,
    )
    return size, False


def _sum_windows(
    device: CpuDevice,
    out: Array,
    image: Array,
    filters: Array,
    stride: Sequence[int],
    dilation: Sequence[int],
    epilogue: Bound,
) -> None:
    """Fill strided `out` from the windows of `image`, and `filters` `[groups, M, C, ...]`.

    Vectors run along the filters, or along the rows of `out` if there are too few filters.
    """
    others = (*stride,), (*dilation,), device.target.vector_bytes // out.itemsize
    size, is_by_filters = _contraction_of(layouts_of(out, image, filters), *others)
    if is_by_filters and filters.dtype != out.dtype:
        filters = cast(device, filters, dtype_of(out))
        size, _ = _contraction_of(layouts_of(out, image, filters), *others)
    factors = (filters, image) if is_by_filters else (image, filters)
    contract(device, size, out, *factors, epilogue)


def _by_group(array: Array, groups: int, axis: int = 0) -> Array:
    return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])


def _multiply_pixels(
    device: CpuDevice,
    out: Array,
    x: Array,
    filters: Array,
    epilogue: Epilogue | None,
    bias: Array | None,
) -> None:
    """A convolution whose window is one element, for `x` of the lengths that `out` has."""
    if len(steps := walk(x.shape[2:], steps_of(x)[2:])) > 1 or steps[0][1] != 1:
        x = padded(device, x, Frame(x.shape[2:], [0] * (x.ndim - 2), [1] * (x.ndim - 2)))
    pixels = _by_group(x.reshape(*x.shape[:2], -1), len(filters), 1)
    product(device, out, filters.reshape(filters.shape[:3]), pixels, epilogue, bias)


def _is_pointwise(window: Window, out: Array) -> bool:
    is_padded = any(window.before) or any(window.after)
    return (
        max(window.size + window.stride) == 1
        and not is_padded
        and math.prod(out.shape[2:]) >= _POINTWISE_FROM
    )


@convolve.tuned("cpu")
def _(
    device: CpuDevice,
    out: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    epilogue: Epilogue | None = None,
) -> None:
    frame, groups = Frame.of(window, out.shape[2:]), x.shape[1] // weight.shape[1]
    if _is_sparse(frame, x, out):
        convolve.plain(device, out, x, weight, bias, window)
        return
    sums, filters = sums_for(device, out), _by_group(readable(device, weight), groups)
    epilogue, bias = epilogue if sums is out else None, _by_channel(device, bias, sums)
    pixels = math.prod(out.shape[2:])

    def bound(line: int) -> Bound:
        return bind(device.target, dtype_of(sums), out.shape, line, epilogue, bias)

    is_pointwise, by_winograd = _is_pointwise(window, out), winograd.suits(x, out, window, groups)
    x = readable(device, x)
    if not (is_pointwise or by_winograd) and (bands := plan_bands(device, out, x, weight, window)):
        filter_bands(device, bands, sums, x, weight, bound(pixels))
    elif suits_planes(filters, window.stride):
        filter_groups(device, sums, x, filters, frame, window, bound(pixels))
    elif is_pointwise:
        _multiply_pixels(device, sums, x, filters, epilogue, bias)
    elif not (by_winograd and winograd.convolve(device, sums, x, weight, window, bound(pixels))):
        image, line = _framed(device, x, frame), pixels if pixels > 1 else len(weight)
        _sum_windows(device, sums, image, filters, window.stride, window.dilation, bound(line))
    round_into(device, out, sums)


class _Phase(NamedTuple):
    """Along one axis of a transposed convolution, the outputs that the same taps reach.

    Its output `i` takes tap `t` times the input at ``origin + i - t * spacing``.
    """

    outputs: range
    taps: range
    origin: int
    spacing: int


def _phases(length: int, size: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    common, phases = math.gcd(stride, dilation), []
    for first in range(min(stride, length)):
        reaching = (
            k for k in range(min(size, stride)) if (first + before - k * dilation) % stride == 0
        )
        if (tap := next(reaching, None)) is not None:
            origin, taps = (
                (first + before - tap * dilation) // stride,
                range(tap, size, stride // common),
            )
            phases.append(_Phase(range(first, length, stride), taps, origin, dilation // common))
    return phases


def _frame_of(axes: Sequence[Sequence[_Phase]]) -> Frame:
    lows = [
        min(each.origin - (len(each.taps) - 1) * each.spacing for each in axis) for axis in axes
    ]
    highs = [max(each.origin + len(each.outputs) for each in axis) for axis in axes]
    return Frame(
        [high - low for low, high in zip(lows, highs)], [-low for low in lows], [1] * len(axes)
    )


def _slices(ranges: Sequence[range]) -> list[slice]:
    return [slice(each.start, each.stop, each.step) for each in ranges]


def _transpose_in_phases(
    device: CpuDevice, out: Array, x: Array, filters: Array, bias: Array | None, window: Window
) -> bool:
    """One convolution for each phase of the stride. False if that would be wasteful."""
    if math.prod(window.stride) > _MOST_PHASES:
        return False
    axes = [_phases(*each) for each in zip(out.shape[2:], *window[:4])]
    if not all(axes) or _is_sparse(frame := _frame_of(axes), x, out):
        return False
    image, is_whole = _framed(device, x, frame), max(window.stride) == 1
    line = math.prod(out.shape[2:]) if math.prod(out.shape[2:]) > 1 else out.shape[1]
    bound = bind(device.target, dtype_of(out), out.shape, line, None, bias if is_whole else None)
    if any(sum(len(each.outputs) for each in axis) < n for axis, n in zip(axes, out.shape[2:])):
        out.fill(0)
    for phase in itertools.product(*axes):
        checkpoint()
        outputs, taps, origins, spacings = zip(*phase)
        start = image[(..., *(slice(a + b, None) for a, b in zip(origins, frame.before)))]
        target, some = out[(..., *_slices(outputs))], filters[(..., *_slices(taps))]
        _sum_windows(device, target, start, some, [1] * len(axes), [-n for n in spacings], bound)
    if bias is not None and not is_whole:
        out += bias
    return True


def _transpose_groups(
    device: CpuDevice, out: Array, x: Array, filters: Array, bias: Array | None, window: Window
) -> bool:
    """A convolution of `x`, spread out by the stride, with the reversed filters."""
    ones, reach = (
        (1,) * len(window.size),
        [(n - 1) * step for n, step in zip(window.size, window.dilation)],
    )
    lengths = [length + more for length, more in zip(out.shape[2:], reach)]
    frame = Frame(lengths, [more - less for more, less in zip(reach, window.before)], window.stride)
    if _is_sparse(frame, x, out):
        return False
    bound = bind(device.target, dtype_of(out), out.shape, math.prod(out.shape[2:]), None, bias)
    flipped = np.flip(filters, tuple(range(3, filters.ndim)))
    filter_groups(device, out, x, flipped, frame, window._replace(stride=ones), bound)
    return True


def _transpose_by_winograd(
    device: CpuDevice, out: Array, x: Array, weight: Array, bias: Array | None, window: Window
) -> bool:
    bound = bind(device.target, dtype_of(out), out.shape, math.prod(out.shape[2:]), None, bias)
    window = window._replace(before=tuple(2 - each for each in window.before))
    return winograd.convolve(device, out, x, weight.swapaxes(0, 1), window, bound, is_flipped=True)


@convolve_transposed.tuned("cpu")
def _(
    device: CpuDevice, out: Array, x: Array, weight: Array, bias: Array | None, window: Window
) -> None:
    groups, sums = out.shape[1] // weight.shape[1], sums_for(device, out)
    filters = _by_group(readable(device, weight), groups).swapaxes(1, 2)
    shift, is_done = _by_channel(device, bias, sums), True
    if suits_planes(filters, [max(window.stride)]):
        is_done = _transpose_groups(device, sums, x, filters, shift, window)
    elif _is_pointwise(window, out) and x.shape[2:] == out.shape[2:]:
        _multiply_pixels(device, sums, x, filters, None, shift)
    elif not (
        winograd.suits(x, out, window, groups)
        and _transpose_by_winograd(device, sums, x, weight, shift, window)
    ):
        is_done = _transpose_in_phases(device, sums, x, filters, shift, window)
    # Padding is no term of these sums, but its zeros make NaN of a weight that is not finite.
    # Such a weight shows in every output of its phase.
    if is_done and np.isfinite(sums[(0, ..., *map(slice, window.stride))]).all():
        round_into(device, out, sums)
    else:
        convolve_transposed.plain(device, out, x, weight, bias, window)


def _correlate_windows(
    device: CpuDevice, out: Array, image: Array, grad: Array, window: Window
) -> None:
    """The rows are a filter's elements, and the sum runs over the windows of some samples."""
    channels, (samples, _, *lengths) = out.shape[1], grad.shape
    groups, rows = image.shape[1] // channels, out.size // len(out)
    count = len(out) // groups
    tasks = groups * ceil_div(count, panel_width(dtype_of(out))) * ceil_div(rows, _ROWS_PER_TASK)
    wanted = (
        min(ceil_div(_TASKS_PER_THREAD * device.threads, tasks), samples)
        if device.threads > 1
        else 1
    )
    parts = next(n for n in range(wanted, 0, -1) if samples % n == 0)
    sums, share = (
        device.empty((parts, *out.shape), dtype_of(out)) if parts > 1 else out,
        samples // parts,
    )
    (sample, channel, *steps), (g_sample, g_channel, *g_steps) = steps_of(image), steps_of(grad)
    size = Contraction(
        batches=parts * groups,
        rows=rows,
        columns=count,
        depth=share * math.prod(lengths),
        left_batch=walk((parts, groups), (share * sample, channels * channel)),
        left_rows=walk(out.shape[1:], (channel, *times(steps, window.dilation))),
        left_depth=walk((share, *lengths), (sample, *times(steps, window.stride))),
        right_batch=walk((parts, groups), (share * g_sample, count * g_channel)),
        right_depth=walk((share, *lengths), (g_sample, *g_steps)),
        right_step=g_channel,
        out_batch=((parts * groups, count * rows),),
        out_rows=((rows, 1),),
        out_step=rows,
    )
    contract(device, size, sums, image, grad)
    if parts > 1:
        sums.sum(axis=0, out=out)


@correlate.tuned("cpu")
def _(device: CpuDevice, out: Array, x: Array, grad: Array, window: Window) -> None:
    if _is_sparse(frame := Frame.of(window, grad.shape[2:]), x, grad):
        correlate.plain(device, out, x, grad, window)
        return
    sums = sums_for(device, out)
    if out.shape[:2] == (x.shape[1], 1) and window.stride[-1] <= WIDEST_STRIDE:
        correlate_depthwise(device, sums, x, grad, window)
    elif not (
        winograd.suits(x, grad, window, x.shape[1] // out.shape[1])
        and winograd.correlate(device, sums, x, grad, window)
    ):
        _correlate_windows(device, sums, _framed(device, x, frame), readable(device, grad), window)
    round_into(device, out, sums)
