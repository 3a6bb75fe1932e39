"""Tasks on single channels of images: padding them, and depthwise convolution."""

import operator
from typing import Any, NamedTuple

from opwire_kernels.cpu.native import epilogue
from opwire_kernels.cpu.native.arguments import Walk, decode, list_offsets, offset_at
from opwire_kernels.cpu.native.blocks import LINE_BYTES, clear, multiply_add
from opwire_kernels.cpu.native.ir import Emitter, Pointer, Value
from opwire_kernels.cpu.native.jobs import Task, task

# Independent sums hide the latency of adding.
_TOGETHER = 4
_OUTPUTS_AHEAD = 1024


class Padding(NamedTuple):
    """How the rows of each plane of an image are copied into a larger plane of zeros.

    Attributes:
        block: The planes of a task.
        step: The stride along a row, and `spacing` that in the padded plane.
        corner: Where the first element goes.
        volume: The elements of a padded plane.
    """

    planes: int
    block: int
    source_planes: Walk
    rows: int
    source_rows: Walk
    columns: int
    step: int
    padded_rows: Walk
    spacing: int
    corner: int
    volume: int


class Filtering(NamedTuple):
    """A depthwise convolution with a C-contiguous result. Rows and taps walk a padded plane.

    Attributes:
        multiplier: The filters for each channel.
    """

    channels: int
    multiplier: int
    rows: int
    row_starts: Walk
    columns: int
    taps: int
    tap_offsets: Walk


class _Padder:
    """Emits the copying of planes."""

    def __init__(self, e: Emitter, task: Task, source: Pointer) -> None:
        self.size, self._e, self._source = decode(Padding, task.sizes), e, source
        self._starts = _table(task, self.size.source_rows, self.size.rows)
        self._places = _table(task, self.size.padded_rows, self.size.rows)

    def start_of(self, plane: Value) -> Pointer:
        """A plane of the image, or the last one."""
        plane = self._e.min(plane, self.size.planes - 1)
        return self._source + offset_at(self._e, self.size.source_planes, plane)

    def copy(self, plane: Value, out: Pointer) -> None:
        e, size = self._e, self.size
        source = self.start_of(plane)
        for is_dense in e.either(size.step.equals(1) & size.spacing.equals(1)):
            for row in e.range(size.rows):
                start, place = source + self._starts[row], out + (size.corner + self._places[row])
                if is_dense:
                    for at, mask in e.vectors(size.columns):
                        (place + at).store((start + at).load(mask=mask), mask)
                else:
                    for at in e.range(size.columns):
                        place[at * size.spacing] = start[at * size.step]


def _table(task: Task, axes: Pointer, count: Value) -> Pointer:
    list_offsets(axes.e, table := task.scratch(count, "int64"), axes, 0, count)
    return table


@task
def pad_planes(e: Emitter, task: Task, index: Value, stored: str) -> None:
    padder = _Padder(e, task, task.array(1, stored))
    size = padder.size
    for plane in e.range(e.min((index + 1) * size.block, size.planes), start=index * size.block):
        clear(e, out := task.array(0, e.real) + plane * size.volume, size.volume)
        padder.copy(plane, out)


def _start_filtering(
    e: Emitter, task: Task, stored: str, stride: int
) -> tuple[_Padder, Any, Pointer, Pointer, Pointer]:
    """The padder, the Filtering, a plane of zeros, and the tables of rows and taps."""
    padder, size = (
        _Padder(e, task, task.array(1, stored)),
        decode(Filtering, task.array(3, "int64")),
    )
    room = padder.size.volume + stride * e.lanes  # Whole vectors are read.
    clear(e, padded := task.scratch(room, e.real), room)
    rows, taps = _table(task, size.row_starts, size.rows), _table(task, size.tap_offsets, size.taps)
    return padder, size, padded, rows, taps


def _load_every(start: Pointer, stride: int) -> Value:
    wide = start.load(start.e.lanes * stride)
    return wide.shuffle(wide, range(0, wide.lanes, stride))


def _filter_rows(
    task: Task,
    size: Any,
    padded: Pointer,
    rows: Pointer,
    taps: Pointer,
    weights: Pointer,
    first: Value,
    out: Pointer,
    upcoming: Pointer,
    stride: int,
    count: int,
) -> None:
    """Fill `count` rows from `first`, and prefetch as much of the `upcoming` plane."""
    e = out.e
    group = [first + n for n in range(count)]
    for column, mask in e.vectors(size.columns):
        task.spend(size.taps)
        starts = [padded + (rows[row] + column * stride) for row in group]
        sums = [e.variable(e.vector(0.0)) for _ in group]
        for tap in e.range(size.taps):
            weight, offset = weights[tap], taps[tap]
            for start, total in zip(starts, sums):
                total.set(multiply_add(_load_every(start + offset, stride), weight, total.get()))
        for row, total in zip(group, sums):
            (out + (at := row * size.columns + column)).store(total.get(), mask)
            (out + (at + _OUTPUTS_AHEAD)).prefetch()
            for n in range(0, stride**2 * e.lanes, LINE_BYTES // e.itemsize):
                (upcoming + (at * stride**2 + n)).prefetch()


@task
def filter_planes(e: Emitter, task: Task, index: Value, stored: str, stride: int) -> None:
    """The arrays are the result, the image, the filters (C-contiguous) and the Filtering."""
    padder, size, padded, rows, taps = _start_filtering(e, task, stored, stride)
    out, block, area = task.array(0, e.real), padder.size.block, size.rows * size.columns
    for plane in e.range(e.min((index + 1) * block, padder.size.planes), start=index * block):
        padder.copy(plane, padded)
        upcoming = padder.start_of(plane + 1)
        for result in e.range((plane + 1) * size.multiplier, start=plane * size.multiplier):
            weights = task.array(2, e.real) + result % (size.channels * size.multiplier) * size.taps
            for first, height in e.blocks(size.rows, _TOGETHER):
                operands = (padded, rows, taps, weights, first, out + result * area, upcoming)
                for count in e.cases(height, range(_TOGETHER, 0, -1)):
                    _filter_rows(task, size, *operands, stride, count)
            epilogue.call(task, 4, out, result * area, 1, area)


@task
def correlate_planes(e: Emitter, task: Task, channel: Value, stored: str, stride: int) -> None:
    """The gradient of `filter_planes` by one filter. The third array is that by its result."""
    padder, size, padded, rows, taps = _start_filtering(e, task, stored, stride)
    clear(e, out := task.array(0, e.real) + channel * size.taps, size.taps)
    for plane in e.range(padder.size.planes, start=channel, step=size.channels):
        padder.copy(plane, padded)
        grad = task.array(2, e.real) + plane * size.rows * size.columns
        for first in e.range(size.taps, step=_TOGETHER):
            task.spend(size.rows * size.columns)
            starts = [padded + taps[e.min(first + n, size.taps - 1)] for n in range(_TOGETHER)]
            sums = [e.variable(e.vector(0.0)) for _ in starts]
            for row in e.range(size.rows):
                for column, mask in e.vectors(size.columns):
                    factor = (grad + (row * size.columns + column)).load(mask=mask)
                    for start, total in zip(starts, sums):
                        seen = _load_every(start + (rows[row] + column * stride), stride)
                        seen = seen if mask is None else mask.choose(seen, 0.0)
                        total.set(multiply_add(seen, factor, total.get()))
            for n, total in enumerate(sums):
                with e.when(first + n < size.taps):
                    out[first + n] += total.get().fold(operator.add)
