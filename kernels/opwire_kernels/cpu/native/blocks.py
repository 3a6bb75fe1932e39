"""The pieces that products, convolutions and attention share: the register tile, and packing.

A *panel* is a matrix whose rows are PANEL_BYTES long and adjacent. The right factor of a product
is packed into one. The left factor stays where it is, and is read through two tables of offsets,
one for its rows and one for the axis that is summed. So it can have any strides, or be the
windows of an image.
"""

from collections.abc import Sequence

from opwire_kernels.cpu.native.ir import Emitter, Operand, Pointer, Value, subroutine

PANEL_BYTES, LINE_BYTES = 256, 64
TILE_ROWS = 6
_ELEMENTS_AHEAD = 96


def panel_width(e: Emitter) -> int:
    return PANEL_BYTES // e.itemsize


def count_blocks(size: Value, block: Operand) -> Value:
    return (size + (block - 1)) // block


def whole_vectors(count: Value) -> Value:
    """`count`, rounded up to a multiple of the lanes."""
    return (count + (count.e.lanes - 1)) & -count.e.lanes


@subroutine
def clear(e: Emitter, out: Pointer, count: Value) -> None:
    for at, mask in e.vectors(count):
        (out + at).store(e.vector(0.0), mask)


def multiply_add(left: Value, right: Operand, total: Operand) -> Value:
    """``left * right + total``. An int32 factor is four bytes, which are unsigned on the left."""
    if left.kind != "i32":
        return left.intrinsic("fmuladd", right, total)
    operands = left.e.alike(total, left, right)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * operands[0].lanes}"
    return left.e.call(name, operands, "i32", operands[0].lanes)


@subroutine
def _tile(
    e: Emitter,
    left: Pointer,
    row_offsets: Pointer,
    depth_offsets: Pointer,
    depth: Value,
    panel: Pointer,
    out: Pointer,
    out_step: Value,
    adds: Value,
    ahead: Pointer,
    *,
    rows: int,
    vectors: int,
) -> None:
    """A product whose sums all stay in registers. It prefetches `depth` lines from `ahead`."""
    starts = [left + row_offsets[row] for row in range(rows)]
    cells = [[out + (row * out_step + n * e.lanes) for n in range(vectors)] for row in range(rows)]
    sums = [[e.variable(e.vector(0.0)) for _ in row] for row in cells]
    for line in cells:
        for cell in line[:: LINE_BYTES // e.target.vector_bytes]:
            cell.prefetch()
    for k in e.range(depth):
        right = [(panel + (k * panel_width(e) + n * e.lanes)).load() for n in range(vectors)]
        offset = depth_offsets[k]
        (ahead + k * (LINE_BYTES // e.itemsize)).prefetch()
        # An image's windows are too many streams for the processor's own prefetcher.
        (starts[-1] + offset + 2 * LINE_BYTES // e.itemsize).prefetch()
        for start, totals in zip(starts, sums):
            factor = e.vector(start[offset])
            for column, total in zip(right, totals):
                total.set(multiply_add(factor, column, total.get()))
    pairs = [pair for row in zip(cells, sums) for pair in zip(*row)]
    with e.when(adds):
        for cell, total in pairs:
            total.set(total.get() + cell.load())
    for cell, total in pairs:
        cell.store(total.get())


@subroutine
def multiply_panel(
    e: Emitter,
    left: Pointer,
    row_offsets: Pointer,
    rows: Value,
    depth_offsets: Pointer,
    depth: Value,
    panel: Pointer,
    columns: Value,
    out: Pointer,
    out_step: Value,
    adds: Value,
    next_panel: Pointer,
) -> None:
    """``out (+)= left @ panel``. It writes whole vectors, and meanwhile prefetches `next_panel`."""
    most = e.target.tile_vectors
    for row, height in e.blocks(rows, TILE_ROWS):
        quarter = e.min(row // TILE_ROWS, PANEL_BYTES // LINE_BYTES - 1)
        ahead = next_panel + quarter * depth * (LINE_BYTES // e.itemsize)
        for column, width in e.blocks(columns, most * e.lanes):
            factors = (left, row_offsets + row, depth_offsets, depth, panel + column)
            corner = out + (row * out_step + column)
            for vectors in e.cases((width + (e.lanes - 1)) // e.lanes, range(most, 0, -1)):
                for count in e.cases(height, range(TILE_ROWS, 0, -1)):
                    _tile(e, *factors, corner, out_step, adds, ahead, rows=count, vectors=vectors)


def as_real(e: Emitter, loaded: Value) -> Value:
    """A loaded value as a `real`. A boolean mask becomes the bias that it stands for."""
    if loaded.kind == "i1":
        return loaded.choose(0.0, float("-inf"))
    return loaded.convert("fpext" if e.real == "float64" else "fptrunc", e.kind)


def _transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """A square of vectors, transposed by the shuffles that take one instruction everywhere."""
    lanes, group = len(rows), 128 // rows[0].bits

    def exchange(rows: Sequence[Value], apart: int, low: list[int], high: list[int]) -> list[Value]:
        return [
            rows[n & ~apart].shuffle(rows[n | apart], high if n & apart else low)
            for n in range(lanes)
        ]

    # Within each group of 128 bits, rounds of interleaving.
    low = [n // group * group + n % group // 2 + n % 2 * lanes for n in range(lanes)]
    for apart in (2, 1)[group == 2 :]:
        rows = exchange(rows, apart, low, [pick + group // 2 for pick in low])
    # Then whole groups: the even ones of two vectors, and the odd ones.
    even = [n // group * 2 * group + n % group for n in range(lanes)]
    for apart in (group, 2 * group, 4 * group):
        if apart < lanes:
            rows = exchange(rows, apart, even, [pick + group for pick in even])
    return rows


@subroutine
def transpose(e: Emitter, source: Pointer, step: Value, out: Pointer, out_step: Value) -> None:
    """Transpose a square of whole vectors. `out` may be `source`."""
    rows = [as_real(e, (source + step * n).load()) for n in range(e.lanes)]
    for n, row in enumerate(_transposed(rows)):
        (out + out_step * n).store(row)


def _run_within_vector(e: Emitter, offsets: Pointer, most: Value) -> tuple[Value, Value]:
    """How many of the first `offsets` rise within one vector's span, and that span."""
    count, last = e.variable(1), most - 1

    def continues() -> Value:
        following = offsets[e.min(count.get(), last)]
        return (following > offsets[count.get() - 1]) & (following - offsets[0] < e.lanes)

    with e.loop(continues):
        count.set(count.get() + 1)
    return count.get(), offsets[count.get() - 1] - offsets[0] + 1


@subroutine
def pack(
    e: Emitter,
    source: Pointer,
    row_offsets: Pointer,
    rows: Value,
    step: Value,
    columns: Value,
    out: Pointer,
    out_step: Value,
) -> None:
    """``out[i, j] = source[row_offsets[i] + j * step]``. It fills up each row's last vector."""
    with e.when(step.equals(1)):
        for row in e.range(rows):
            start, ahead = (source + row_offsets[e.min(row + n, rows - 1)] for n in (0, 16))
            for column, mask in e.vectors(columns):
                (ahead + column).prefetch()
                (out + (row * out_step + column)).store(
                    as_real(e, (start + column).load(mask=mask))
                )
        e.leave()
    square = e.local(e.lanes**2, e.real)
    for column, width in e.blocks(columns, e.lanes):
        done = e.variable(0)
        with e.loop(lambda: done.get() < rows):  # noqa: B023
            offsets, corner = row_offsets + done.get(), out + (done.get() * out_step + column)
            count, span = _run_within_vector(e, offsets, rows - done.get())
            start = source + (offsets[0] + column * step)
            for line in range(e.lanes):
                (start + (line * step + _ELEMENTS_AHEAD)).prefetch()
            for is_whole in e.either(count.equals(e.lanes) & width.equals(e.lanes)):
                if is_whole:
                    transpose(e, start, step, corner, out_step)
                    continue
                # Whole vectors may be read if they end before the last row does.
                is_inside = offsets[0] + (e.lanes - 1) <= row_offsets[rows - 1]
                for is_direct in e.either(is_inside & width.equals(e.lanes)):
                    if is_direct:
                        transpose(e, start, step, square, e.lanes)
                        continue
                    for n in e.range(e.lanes):
                        mask = e.first_lanes((n < width).choose(span, 0))
                        (square + n * e.lanes).store(as_real(e, (start + n * step).load(mask=mask)))
                    transpose(e, square, e.lanes, square, e.lanes)
                for n in e.range(count):
                    (corner + n * out_step).store(
                        (square + (offsets[n] - offsets[0]) * e.lanes).load()
                    )
            done.set(done.get() + count)


@subroutine
def unpack(
    e: Emitter,
    source: Pointer,
    source_step: Value,
    out: Pointer,
    row_offsets: Pointer,
    rows: Value,
    step: Value,
    columns: Value,
) -> None:
    """``out[row_offsets[i] + j * step] = source[i, j]``. It reads whole vectors of `source`."""
    with e.when(step.equals(1)):
        for row in e.range(rows):
            start = out + row_offsets[row]
            for column, mask in e.vectors(columns):
                (start + column).store((source + (row * source_step + column)).load(), mask)
        e.leave()
    square = e.local(e.lanes**2, e.real)
    for column, width in e.blocks(columns, e.lanes):
        done = e.variable(0)
        with e.loop(lambda: done.get() < rows):  # noqa: B023
            offsets, corner = row_offsets + done.get(), source + (done.get() * source_step + column)
            count, _ = _run_within_vector(e, offsets, rows - done.get())
            start = out + (offsets[0] + column * step)
            for line in range(e.lanes):
                (start + (line * step + _ELEMENTS_AHEAD)).prefetch()
            for is_whole in e.either(count.equals(e.lanes) & width.equals(e.lanes)):
                if is_whole:
                    transpose(e, corner, source_step, start, step)
                    continue
                written = e.variable(e.first_lanes(e.value(0)))
                for n in e.range(count):
                    lane = offsets[n] - offsets[0]
                    (square + lane * e.lanes).store((corner + n * source_step).load())
                    written.set(
                        written.get() | e.lane_numbers().equals(lane.convert("trunc", "i32"))
                    )
                transpose(e, square, e.lanes, square, e.lanes)
                for n in e.range(width):
                    (start + n * step).store((square + n * e.lanes).load(), written.get())
            done.set(done.get() + count)
