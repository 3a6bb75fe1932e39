"""Attention in blocks, with an online softmax.

A block's scores are a panel with a row for each key and a lane for each query. So softmax needs no
sum across lanes, and the weights are already packed for the product that follows.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from opwire_kernels.cpu.native.arguments import decode, layout_of, list_multiples
from opwire_kernels.cpu.native.blocks import (
    as_real,
    clear,
    count_blocks,
    multiply_add,
    multiply_panel,
    pack,
    panel_width,
    unpack,
    whole_vectors,
)
from opwire_kernels.cpu.native.few_rows import add_rows, dot_columns
from opwire_kernels.cpu.native.ir import Emitter, Operand, Pointer, Value
from opwire_kernels.cpu.native.jobs import Task, task
from opwire_kernels.cpu.native.vector_math import maximum, normal_exp
from opwire_ops.catalog.core.random import GOLDEN, MIXING_ROUNDS
from opwire_ops.dtypes import NUMPY

KEY_BLOCK = 96
_HIDDEN = float("-inf")
# The positions of a job's arrays. Those that a task reads may be strided.
_QUERY, _KEY, _VALUE, _MASK, _OUT, _LOGSUMEXP, _OUT_GRAD, _SEED, _BY_QUERY, _BY_KEY, _BY_VALUE = (
    range(11)
)


class Attending(NamedTuple):
    """The sizes of attention. Heads are counted through the whole batch.

    Attributes:
        share: The query heads that read one head of keys.
        members: The query heads of one task of the backward pass. It is `share` or 1.
        pitch: The elements in a packed row of keys or values.
        causal_offset: At least the number of keys, if nothing is hidden.
    """

    share: int
    members: int
    queries: int
    keys: int
    features: int
    values: int
    pitch: int
    causal_offset: int
    scale: float
    threshold: int
    gain: float


class Variant(NamedTuple):
    """The dtypes of the inputs and of the mask, and whether weights are dropped."""

    stored: str
    mask: str | None
    drops: bool


def _mixed(bits: Value) -> Value:
    for shift, factor in MIXING_ROUNDS:
        bits = (bits ^ bits.shift_unsigned(shift)) * factor
    return bits ^ bits.shift_unsigned(31)


class _Matrix(NamedTuple):
    start: Pointer
    down: Value
    across: Value

    def below(self, row: Value) -> "_Matrix":
        return self._replace(start=self.start + row * self.down)

    @property
    def transposed(self) -> "_Matrix":
        return _Matrix(self.start, self.across, self.down)


def _matrix(task: Task, position: int, dtype: str, head: Value) -> _Matrix:
    """One head of a `[batch, heads, rows, columns]` array."""
    shape, strides = layout_of(task.words[position])
    steps = [strides[axis] >> (NUMPY[dtype].itemsize.bit_length() - 1) for axis in range(4)]
    start = task.array(position, dtype) + (head // shape[1] * steps[0] + head % shape[1] * steps[1])
    return _Matrix(start, steps[2], steps[3])


class _Blocks:
    """Emits what both passes do to blocks of queries and keys."""

    def __init__(self, e: Emitter, task: Task, variant: Variant) -> None:
        self._e, self._task, self._variant, self._width = e, task, variant, panel_width(e)
        self.size = size = decode(Attending, task.sizes)
        longest = e.max(size.pitch, KEY_BLOCK)
        self._offsets, self.units = (task.scratch(longest, "int64") for _ in range(2))
        self.by_pitch, self.by_width = (task.scratch(KEY_BLOCK, "int64") for _ in range(2))
        keys = e.min(size.keys, KEY_BLOCK)
        queries = e.min(size.queries, self._width)
        list_multiples(e, self.units, e.max(e.max(size.pitch, keys), queries), 1)
        list_multiples(e, self.by_pitch, keys, size.pitch)
        list_multiples(e, self.by_width, keys, self._width)
        self._biases = self.panel(KEY_BLOCK)

    def panel(self, rows: Operand) -> Pointer:
        return self._task.scratch(rows * self._width, self._e.real)

    def input(self, position: int, head: Value) -> _Matrix:
        return _matrix(self._task, position, self._variant.stored, head)

    def pack(
        self, source: _Matrix, rows: Operand, columns: Value, out: Pointer, step: Operand
    ) -> None:
        list_multiples(self._e, self._offsets, rows, source.down)
        pack(self._e, source.start, self._offsets, rows, source.across, columns, out, step)

    def unpack_transposed(
        self, panel: Pointer, rows: Operand, queries: Value, out: Pointer
    ) -> None:
        """Write `queries` adjacent rows of `rows` elements."""
        unpack(self._e, panel, self._width, out, self.units, rows, rows, queries)

    def seen(self, row: Value, queries: Value) -> Value:
        """The number of keys that any of these queries sees."""
        return self._e.min(row + queries + self.size.causal_offset, self.size.keys)

    def multiply(
        self, left: Pointer, rows: Value, depth: Value, panel: Pointer, queries: Value, out: Pointer
    ) -> None:
        """``out = left @ panel``, for packed keys or values."""
        factors = (left, self.by_pitch, rows, self.units, depth, panel, queries)
        multiply_panel(self._e, *factors, out, self._width, False, panel)

    def add_transposed(
        self, left: Pointer, rows: Value, depth: Value, panel: Pointer, queries: Value, out: Pointer
    ) -> None:
        """``out += left.T @ panel``, for packed keys or values."""
        factors = (left, self.units, rows, self.by_pitch, depth, panel, queries)
        multiply_panel(self._e, *factors, out, self._width, True, panel)

    def lanes(self, queries: Value) -> Iterator[Value]:
        return self._e.range(queries, step=self._e.lanes)

    def load_mask(self, head: Value, row: Value, queries: Value, first: Value, keys: Value) -> None:
        if self._variant.mask:
            mask = _matrix(self._task, _MASK, self._variant.mask, head).below(row).transposed
            self.pack(mask.below(first), keys, queries, self._biases, self._width)

    def score(self, products: Pointer, at: Value, query: Value, key: Value) -> Value:
        """The scores of the queries from `query` on for one key, from their products at `at`."""
        e, size = self._e, self.size
        score = (products + at).load() * size.scale
        if self._variant.mask:
            score = _masked(score, (self._biases + at).load(), self._variant.mask)
        hidden = e.max(e.min(key - query - size.causal_offset, e.lanes), 0)
        return (e.lane_numbers() < hidden.convert("trunc", "i32")).choose(_HIDDEN, score)

    def dropped(self, weights: Value, head: Value, query: Value, key: Value) -> Value:
        """`weights` times dropout's gains."""
        e, size = self._e, self.size
        if not self._variant.drops:
            return weights
        places = (
            e.lane_numbers().convert("sext", "i64") + (head * size.queries + query)
        ) * size.keys
        seed = _mixed(self._task.array(_SEED, "int64")[0] + GOLDEN)
        words = _mixed(places * GOLDEN + ((key + 1) * GOLDEN + seed))
        is_kept: Value = words.shift_unsigned(40) >= size.threshold
        return weights * is_kept.choose(size.gain, 0.0)


def _masked(score: Value, bias: Value, dtype: str) -> Value:
    return (bias < 0.0).choose(_HIDDEN, score) if dtype == "bool" else score + bias


def _finite_peak(peak: Value) -> Value:
    return peak.equals(_HIDDEN).choose(0.0, peak)


def _log(e: Emitter, x: Value) -> Value:
    return e.call("log" if e.real == "float64" else "logf", [x], e.kind)


@task
def attend_block(e: Emitter, task: Task, index: Value, variant: Variant) -> None:
    """The result for one panel of one head's queries."""
    b, width = _Blocks(e, task, variant), panel_width(e)
    size, count = b.size, count_blocks(b.size.queries, width)
    head, row = index // count, (count - 1 - index % count) * width  # Later queries see more.
    queries = e.min(size.queries - row, width)
    query, sums, scores, state = map(b.panel, (size.features, size.values, KEY_BLOCK, 2))
    key, value = (task.scratch(KEY_BLOCK * size.pitch, e.real) for _ in range(2))
    all_keys, all_values = (b.input(each, head // size.share) for each in (_KEY, _VALUE))
    peaks, totals = state, state + width
    b.pack(b.input(_QUERY, head).below(row).transposed, size.features, queries, query, width)
    for lane in b.lanes(queries):
        for n in e.range(size.values):
            (sums + (n * width + lane)).store(e.vector(0.0))
        (peaks + lane).store(e.vector(_HIDDEN))
        (totals + lane).store(e.vector(0.0))
    for first, keys in e.blocks(b.seen(row, queries), KEY_BLOCK):
        task.checkpoint()
        b.pack(all_keys.below(first), keys, size.features, key, size.pitch)
        b.multiply(key, keys, size.features, query, queries, scores)
        b.load_mask(head, row, queries, first, keys)
        for lane in b.lanes(queries):
            old = (peaks + lane).load()
            peak, total = e.variable(old), e.variable(e.vector(0.0))
            for n in e.range(keys):
                score = b.score(scores, n * width + lane, row + lane, first + n)
                (scores + (n * width + lane)).store(score)
                # A NaN is left out here, and reaches the total.
                peak.set((score > peak.get()).choose(score, peak.get()))
            shift = _finite_peak(peak.get())
            for n in e.range(keys):
                cell = scores + (n * width + lane)
                total.set(total.get() + (weights := normal_exp(cell.load() - shift)))
                cell.store(b.dropped(weights, head, row + lane, first + n))
            shrink = normal_exp(old - shift)
            (peaks + lane).store(peak.get())
            (totals + lane).store(multiply_add((totals + lane).load(), shrink, total.get()))
            with e.when(first > 0):
                _scale_column(e, sums + lane, size.values, shrink)
        b.pack(all_values.below(first), keys, size.values, value, size.pitch)
        b.add_transposed(value, size.values, keys, scores, queries, sums)
    for lane in b.lanes(queries):
        divisor = (totals + lane).load()
        (peaks + lane).store(_reported_peak((peaks + lane).load(), divisor))
        (totals + lane).store(divisor := divisor.equals(0.0).choose(1.0, divisor))
        _scale_column(e, sums + lane, size.values, 1.0 / divisor)
    place = head * size.queries + row
    logsumexp = task.array(_LOGSUMEXP, e.real) + place * 2
    for n in e.range(queries):
        logsumexp[2 * n], logsumexp[2 * n + 1] = peaks[n], _log(e, totals[n])
    b.unpack_transposed(sums, size.values, queries, task.array(_OUT, e.real) + place * size.values)


def _reported_peak(peak: Value, total: Value) -> Value:
    """The greatest score, which is NaN if any is. Only an infinite one also makes the total NaN."""
    return (total.differs(total) & (peak < -_HIDDEN)).choose(total, _finite_peak(peak))


def _scale_column(e: Emitter, top: Pointer, rows: Value, factor: Value) -> None:
    for n in e.range(rows):
        cell = top + n * panel_width(e)
        cell.store(cell.load() * factor)


@task
def attend_row(e: Emitter, task: Task, index: Value, variant: Variant) -> None:
    """The result for one query. The rows of the keys, the values and the mask are contiguous."""
    size = decode(Attending, task.sizes)
    head, row = index // size.queries, index % size.queries
    keys = e.max(e.min(row + 1 + size.causal_offset, size.keys), 0)
    key, value = (
        _matrix(task, each, variant.stored, head // size.share) for each in (_KEY, _VALUE)
    )
    query = _matrix(task, _QUERY, variant.stored, head).below(row).start
    scores, out = (
        task.scratch(whole_vectors(size.keys), e.real),
        task.array(_OUT, e.real) + index * size.values,
    )
    dot_columns(e, query, 0, key.start, key.down, size.features, keys, scores, 0, rows=1)
    peaks, totals = e.variable(e.vector(_HIDDEN)), e.variable(e.vector(0.0))
    if variant.mask:
        biases = _matrix(task, _MASK, variant.mask, head).below(row).start
    for at, mask in e.vectors(keys):
        score = (scores + at).load(mask=mask) * size.scale
        if variant.mask:
            score = _masked(score, as_real(e, (biases + at).load(mask=mask)), variant.mask)
        (scores + at).store(score := score if mask is None else mask.choose(score, _HIDDEN))
        peaks.set(maximum(score, peaks.get()))
    peak = _finite_peak(peaks.get().fold(maximum))
    for at in e.range(keys, step=e.lanes):
        (scores + at).store(weights := normal_exp((scores + at).load() - peak))
        totals.set(totals.get() + weights)
    total = totals.get().fold(operator.add)
    total = total.equals(0.0).choose(1.0, total)
    add_rows(e, scores, 0, value.start, value.down, keys, size.values, out, 0, rows=1)
    for at, mask in e.vectors(size.values):
        (out + at).store((out + at).load(mask=mask) / total, mask)
    logsumexp = task.array(_LOGSUMEXP, e.real) + index * 2
    logsumexp[0], logsumexp[1] = peak, _log(e, total)


def _column_panels(
    e: Emitter, panels: Pointer, columns: Value
) -> Iterator[tuple[Value, Value, Pointer]]:
    """The first column, the width and the place of each square panel of a wide matrix."""
    for column, count in e.blocks(columns, panel_width(e)):
        yield column, count, panels + column * panel_width(e)


@task
def attend_heads_backward(e: Emitter, task: Task, index: Value, variant: Variant) -> None:
    """The gradients for `members` heads of queries, and their sum for the keys and values."""
    b, width, size = _Blocks(e, task, variant), panel_width(e), decode(Attending, task.sizes)
    key, value, by_key, by_value = (task.scratch(size.keys * size.pitch, e.real) for _ in range(4))
    query, grad, by_query, weights, by_scores, state = map(
        b.panel, (*[size.pitch] * 3, KEY_BLOCK, KEY_BLOCK, 3)
    )
    query_rows, grad_rows = (b.panel(count_blocks(size.pitch, width) * width) for _ in range(2))
    pairs: Any = ((_KEY, size.features, key, by_key), (_VALUE, size.values, value, by_value))
    for position, columns, packed, sums in pairs:
        source = b.input(position, index * size.members // size.share)
        for first, keys in e.blocks(size.keys, KEY_BLOCK):
            b.pack(source.below(first), keys, columns, packed + first * size.pitch, size.pitch)
        clear(e, sums, size.keys * size.pitch)

    for head in e.range((index + 1) * size.members, start=index * size.members):
        for row, queries in e.blocks(size.queries, width):
            inputs: Any = (
                (_QUERY, size.features, query, query_rows),
                (_OUT_GRAD, size.values, grad, grad_rows),
            )
            for position, columns, transposed, straight in inputs:
                source = b.input(position, head).below(row)
                b.pack(source.transposed, columns, queries, transposed, width)
                for column, count, panel in _column_panels(e, straight, columns):
                    b.pack(source.transposed.below(column).transposed, queries, count, panel, width)
            b.pack(
                _matrix(task, _LOGSUMEXP, e.real, head).below(row).transposed,
                2,
                queries,
                state,
                width,
            )
            b.pack(b.input(_OUT, head).below(row).transposed, size.values, queries, by_query, width)
            for lane in b.lanes(queries):
                total = e.variable(e.vector(0.0))
                for at in e.range(size.values * width, start=lane, step=width):
                    total.set(multiply_add((grad + at).load(), (by_query + at).load(), total.get()))
                (state + (2 * width + lane)).store(total.get())
            clear(e, by_query, size.features * width)

            for first, keys in e.blocks(b.seen(row, queries), KEY_BLOCK):
                task.checkpoint()
                corner = first * size.pitch
                b.multiply(key + corner, keys, size.features, query, queries, weights)
                b.multiply(value + corner, keys, size.values, grad, queries, by_scores)
                b.load_mask(head, row, queries, first, keys)
                for lane in b.lanes(queries):
                    peak, log_total, mean = ((state + (n * width + lane)).load() for n in range(3))
                    for n in e.range(keys):
                        at, where = n * width + lane, (row + lane, first + n)
                        weight = normal_exp(b.score(weights, at, *where) - peak - log_total)
                        gains = b.dropped(e.vector(1.0), head, *where)
                        (weights + at).store(weight * gains)
                        (by_scores + at).store(
                            ((by_scores + at).load() * gains - mean) * weight * size.scale
                        )
                b.add_transposed(key + corner, size.features, keys, by_scores, queries, by_query)
                products: Any = (
                    (by_scores, query_rows, size.features, by_key),
                    (weights, grad_rows, size.values, by_value),
                )
                for left, right, columns, sums in products:
                    for column, count, panel in _column_panels(e, right, columns):
                        factors = (left, b.by_width, keys, b.units, queries, panel, count)
                        multiply_panel(
                            e,
                            *factors,
                            sums + (corner + column),
                            size.pitch,
                            True,
                            panel,
                        )
            out = task.array(_BY_QUERY, e.real) + (head * size.queries + row) * size.features
            b.unpack_transposed(by_query, size.features, queries, out)

    for (_, columns, _, sums), position in zip(pairs, (_BY_KEY, _BY_VALUE)):
        for n in e.range(size.keys):
            out = task.array(position, e.real) + (index * size.keys + n) * columns
            for at, mask in e.vectors(columns):
                (out + at).store((sums + (n * size.pitch + at)).load(), mask)
