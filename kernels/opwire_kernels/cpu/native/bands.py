"""Convolution with vectors along the pixels, one band of an image's rows at a time.

A task copies its band into padded planes, one for each channel and each phase of the stride. A tap
is then a shift of one plane, taken as a flat run of positions. So short rows waste no lanes. The
sums at the positions between two rows are dropped.
"""

from typing import Any, NamedTuple

from opwire_kernels.cpu.native import epilogue
from opwire_kernels.cpu.native.arguments import decode
from opwire_kernels.cpu.native.blocks import LINE_BYTES, clear, count_blocks, multiply_add
from opwire_kernels.cpu.native.ir import Emitter, Pointer, Value, subroutine
from opwire_kernels.cpu.native.jobs import Task, task

TILE_VECTORS = 3
_OUT, _IMAGE, _FILTERS, _TAPS, _EPILOGUE = range(5)


class Banding(NamedTuple):
    """A 2-D convolution with a C-contiguous result, of an image whose rows are contiguous.

    Attributes:
        channels: Of one group, as is `filters`.
        rows: Of the result, as is `columns`.
        band_rows: It is 1, unless `band_columns` is all of them.
        plane_rows: Of a padded plane, whose rows are `pitch` apart.
        positions: The sums that are computed for each filter. It is a whole number of tiles.
    """

    groups: int
    channels: int
    filters: int
    depth: int
    height: int
    width: int
    sample_step: int
    channel_step: int
    row_step: int
    above: int
    before: int
    row_stride: int
    row_phases: int
    column_phases: int
    rows: int
    columns: int
    band_rows: int
    band_columns: int
    plane_rows: int
    pitch: int
    positions: int


def _copy_row(e: Emitter, source: Pointer, out: Pointer, count: Value, stride: int) -> None:
    """``out[:count] = source[::stride]``, for a stride of 1 or 2."""
    for at, mask in e.vectors(count):
        if stride == 1:
            (out + at).store((source + at).load(mask=mask), mask)
            continue
        # The two vectors overlap, since memory may end with the last element that is taken.
        left = 2 * (count - at) - 1
        low, high = (
            (source + (2 * at + n)).load(mask=None if mask is None else e.first_lanes(left - n))
            for n in (0, e.lanes - 1)
        )
        picks = [n + (n >= e.lanes) for n in range(0, 2 * e.lanes, 2)]
        (out + at).store(low.shuffle(high, picks), mask)


def _inside(start: Value, stride: Value, length: Value, most: Value) -> tuple[Value, Value]:
    """The range of the `n` below `most` for which ``0 <= start + n * stride < length``."""
    e = start.e
    first, stop = (e.min(count_blocks(e.max(n - start, 0), stride), most) for n in (0, length))
    return first, stop


def _fill_planes(
    e: Emitter, size: Any, image: Pointer, planes: Pointer, row: Value, column: Value, stride: int
) -> None:
    area, phases = size.plane_rows * size.pitch, size.row_phases * size.column_phases
    for phase in e.range(phases):
        top = row * size.row_stride + phase // size.column_phases - size.above
        left = column * stride + phase % size.column_phases - size.before
        first_row, stop_row = _inside(top, size.row_stride, size.height, size.plane_rows)
        first, stop = _inside(left, e.value(stride), size.width, size.pitch)
        for channel in e.range(size.channels):
            source = image + (channel * size.channel_step + left + first * stride)
            plane = planes + ((channel * phases + phase) * area + first)
            for n in e.range(stop_row, start=first_row):
                start = source + (top + n * size.row_stride) * size.row_step
                for at in e.range((stop - first) * stride, step=LINE_BYTES // e.itemsize):
                    (start + (size.channel_step + at)).prefetch()
                _copy_row(e, start, plane + n * size.pitch, stop - first, stride)


@subroutine
def _tile(
    e: Emitter,
    weights: Pointer,
    planes: Pointer,
    taps: Pointer,
    depth: Value,
    out: Pointer,
    out_step: Value,
    *,
    filters: int,
) -> None:
    """The sums of some filters at `TILE_VECTORS` vectors of positions."""
    sums = [[e.variable(e.vector(0.0)) for _ in range(TILE_VECTORS)] for _ in range(filters)]
    for k in e.range(depth):
        start = planes + taps[k]
        seen = [(start + n * e.lanes).load() for n in range(TILE_VECTORS)]
        for n, totals in enumerate(sums):
            weight = e.vector(weights[n * depth + k])
            for vector, total in zip(seen, totals):
                total.set(multiply_add(weight, vector, total.get()))
    for n, totals in enumerate(sums):
        for at, total in enumerate(totals):
            (out + (n * out_step + at * e.lanes)).store(total.get())


@task
def filter_band(e: Emitter, task: Task, index: Value, stored: str, stride: int) -> None:
    """The arrays are the result, the image, the C-contiguous filters, and the taps' offsets."""
    size = decode(Banding, task.sizes)
    down = count_blocks(size.rows, size.band_rows)
    across = count_blocks(size.columns, size.band_columns)
    column, row = index % across * size.band_columns, index // across % down * size.band_rows
    number = index // across // down
    sample, group = number // size.groups, number % size.groups
    rows = e.min(size.rows - row, size.band_rows)
    columns = e.min(size.columns - column, size.band_columns)

    volume = size.channels * size.row_phases * size.column_phases * size.plane_rows * size.pitch
    volume += TILE_VECTORS * e.lanes  # Whole tiles are read.
    clear(e, planes := task.scratch(volume, e.real), volume)
    corner = sample * size.sample_step + group * size.channels * size.channel_step
    _fill_planes(e, size, task.array(_IMAGE, stored) + corner, planes, row, column, stride)

    sums, most = task.scratch(size.filters * size.positions, e.real), e.target.registers // 4
    weights = task.array(_FILTERS, e.real) + group * size.filters * size.depth
    taps = task.array(_TAPS, "int64")
    for at in e.range((rows - 1) * size.pitch + columns, step=TILE_VECTORS * e.lanes):
        task.spend(size.depth)
        for first, count in e.blocks(size.filters, most):
            operands = (weights + first * size.depth, planes + at, taps, size.depth)
            for filters in e.cases(count, range(most, 0, -1)):
                cell = sums + (first * size.positions + at)
                _tile(e, *operands, cell, size.positions, filters=filters)

    out, area = task.array(_OUT, e.real), size.rows * size.columns
    for each in e.range(size.filters):
        start = (number * size.filters + each) * area + row * size.columns + column
        for n in e.range(rows):
            line = sums + (each * size.positions + n * size.pitch)
            _copy_row(e, line, out + (start + n * size.columns), columns, 1)
        epilogue.call(task, _EPILOGUE, out, start, 1, rows * columns)
