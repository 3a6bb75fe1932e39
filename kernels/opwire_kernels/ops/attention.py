"""Attention and its gradients, whose plain forms take a block of queries at a time.

The routines take `query` `[B, H, L, E]`, `key` `[B, G, S, E]` and `value` `[B, G, S, V]`, of one
float dtype. Query head `h` reads head ``h // (H // G)``. Inputs may be strided, and outputs are
C-contiguous. Only `E` and `V` may be 0.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import cast, fill
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.windows import PIECE, blocks, widened
from opwire_kernels.routine import routine
from opwire_ops.catalog import nn
from opwire_ops.catalog.core.random import GOLDEN, MIXING_ROUNDS
from opwire_ops.dtypes import FLOAT

# In multiply-adds. Reading an element of a key counts as 16.
_TUNED_FROM = 1 << 17
FEWEST_ROWS = 16  # In a block, so that it reuses the keys that it reads.


class Dropout(NamedTuple):
    """Which weights are dropped.

    Attributes:
        seed: A uint64 of rank 0, on the device.
        threshold: A weight is dropped if the top 24 bits of its `random_words` are below this.
        gain: Multiplies the others.
    """

    seed: Array
    threshold: int
    gain: float


class Scoring(NamedTuple):
    """How products become weights.

    Attributes:
        mask: A view of shape `[B, H, L, S]`, often with strides of 0. It is bool or any float.
        causal_offset: If not None, query `i` sees only the keys up to `i` plus this. It is from
            `-L` to `S`.
    """

    scale: float
    mask: Array | None = None
    causal_offset: int | None = None
    dropout: Dropout | None = None


class Gradients(NamedTuple):
    """The arrays for attention's gradients.

    Attributes:
        mask: None unless it is wanted. It has rank 4, and sums over the axes where its size is 1.
    """

    query: Array
    key: Array
    value: Array
    mask: Array | None


def _mixed(bits: Array) -> Array:
    for shift, factor in MIXING_ROUNDS:
        bits = (bits ^ (bits >> shift)) * np.uint64(factor)
    return bits ^ (bits >> 31)


def random_words(seed: Array, places: Array) -> Array:
    """The uint64s behind `random_uniform`, at flat positions in its result."""
    return _mixed((places + 1) * np.uint64(GOLDEN) + _mixed(seed.reshape(1) + np.uint64(GOLDEN)))


class Block(NamedTuple):
    """Some queries, and the keys that they may see, as indices.

    Attributes:
        rows: Into `[B, H, L]`.
        keys: Into `[B, G, S]`.
    """

    rows: tuple[slice, slice, slice]
    keys: tuple[slice, slice, slice]

    def by_group(self, array: Array) -> Array:
        """Its part of `[B, H, L, n]`, with the rows of each group of heads together."""
        return self.grouped(widened(array[self.rows]))

    def grouped(self, part: Array) -> Array:
        groups = self.keys[1].stop - self.keys[1].start
        return part.reshape(
            len(part), groups, part.shape[1] // groups * part.shape[2], part.shape[3]
        )

    def by_head(self, part: Array) -> Array:
        return part.reshape(*(each.stop - each.start for each in self.rows), part.shape[-1])

    def of_mask(self, mask: Array) -> tuple[Array, tuple[int, ...]]:
        """Its part of a mask of rank 4, and the axes along which that is broadcast."""
        axes = tuple(axis for axis, size in enumerate(mask.shape) if size == 1)
        box = enumerate((*self.rows, self.keys[2]))
        return mask[tuple(slice(None) if axis in axes else part for axis, part in box)], axes


def query_blocks(query: Array, key: Array, scoring: Scoring, scores: int) -> Iterator[Block]:
    """Runs of the rows of `[B, H, L]`, each with up to about this many `scores`."""
    (batch, heads, length, _), (_, groups, keys, _) = query.shape, key.shape
    share, most = heads // groups, max(scores // max(keys, query.shape[3]), FEWEST_ROWS)
    for samples, group, member, rows in blocks((batch, groups, share, length), most):
        own = slice(group.start * share + member.start, (group.stop - 1) * share + member.stop)
        offset = scoring.causal_offset
        seen = keys if offset is None else min(max(rows.stop + offset, 1), keys)
        yield Block((samples, own, rows), (samples, group, slice(0, seen)))


def _scores(block: Block, query: Array, key: Array, scoring: Scoring) -> Array:
    scores = block.by_head(block.by_group(query) @ key[block.keys].swapaxes(2, 3))
    scores *= scoring.scale
    if scoring.mask is not None:
        mask = scoring.mask[(*block.rows, block.keys[2])]
        if mask.dtype == bool:
            np.copyto(scores, -np.inf, where=~mask)
        else:
            scores += mask.astype(scores.dtype, copy=False)
    if scoring.causal_offset is not None:
        rows, columns = np.ogrid[block.rows[2], block.keys[2]]
        np.copyto(scores, -np.inf, where=columns > rows + scoring.causal_offset)
    return scores


def _gains(block: Block, query: Array, key: Array, dropout: Dropout) -> Array:
    """What dropout multiplies a block's weights by."""
    sample, head, row, column = np.ogrid[(*block.rows, block.keys[2])]
    places = ((sample * query.shape[1] + head) * query.shape[2] + row) * key.shape[2] + column
    is_kept = random_words(dropout.seed, places.view(np.uint64)) >> 40 >= dropout.threshold
    return is_kept * key.dtype.type(dropout.gain)


def _work(_: Any, query: Array, key: Array, *__: Any) -> int:
    return int(query.size * key.shape[2] + 16 * key.size)


@routine(_TUNED_FROM, lambda out, *others: _work(*others))
def attend(
    device: Device,
    out: Array,
    logsumexp: Array,
    query: Array,
    key: Array,
    value: Array,
    scoring: Scoring,
) -> None:
    """Fill `out` `[B, H, L, V]`, and `logsumexp` `[B, H, L, 2]`, which has the compute dtype.

    That holds each query's greatest score `m`, and ``log(sum(exp(scores - m)))``. Where all scores
    are -inf, both are 0, and so is the row of `out`.
    """
    key, value = widened(key), widened(value)
    for block in query_blocks(query, key, scoring, PIECE // 4):
        weights = _scores(block, query, key, scoring)
        peak = weights.max(axis=3, keepdims=True)
        peak[peak == -np.inf] = 0
        weights -= peak
        total = np.exp(weights, out=weights).sum(axis=3, keepdims=True)
        total[total == 0] = 1
        if scoring.dropout:
            weights *= _gains(block, query, key, scoring.dropout)
        out[block.rows] = block.by_head(block.grouped(weights) @ value[block.keys]) / total
        logsumexp[block.rows] = np.concatenate([peak, np.log(total)], axis=3)


@routine(_TUNED_FROM, _work)
def attend_backward(
    device: Device,
    grads: Gradients,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    out_grad: Array,
    scoring: Scoring,
) -> None:
    """Fill `grads`, from the arguments and results of `attend`, and the gradient by its `out`."""
    key, value = widened(key), widened(value)
    by_key, by_value = np.zeros(key.shape, key.dtype), np.zeros(value.shape, key.dtype)
    by_mask = None if grads.mask is None else np.zeros(grads.mask.shape, key.dtype)
    for block in query_blocks(query, key, scoring, PIECE // 4):
        weights, g = _scores(block, query, key, scoring), block.by_group(out_grad)
        weights -= logsumexp[block.rows][..., :1]
        weights -= logsumexp[block.rows][..., 1:]
        kept = np.exp(weights, out=weights)
        by_scores = block.by_head(g @ value[block.keys].swapaxes(2, 3))
        if scoring.dropout:
            gains = _gains(block, query, key, scoring.dropout)
            kept, by_scores = weights * gains, by_scores * gains
        by_scores -= block.by_head((g * block.by_group(out)).sum(axis=3, keepdims=True))
        by_scores *= weights
        if by_mask is not None:
            part, axes = block.of_mask(by_mask)
            part += by_scores.sum(axis=axes, keepdims=True)
        by_products = block.grouped(by_scores * scoring.scale)
        grads.query[block.rows] = block.by_head(by_products @ key[block.keys])
        by_key[block.keys] += by_products.swapaxes(2, 3) @ block.by_group(query)
        by_value[block.keys] += block.grouped(kept).swapaxes(2, 3) @ g
    grads.key[...], grads.value[...] = by_key, by_value
    if grads.mask is not None:
        grads.mask[...] = by_mask


def _scoring(
    device: Device,
    query: Array,
    key: Array,
    mask: Array | None,
    seed: Array | None,
    *,
    scale: float | None,
    is_causal: bool,
    causal_offset: int,
    dropout_p: float,
) -> Scoring:
    length, keys, dropout = query.shape[2], key.shape[2], None
    if dropout_p:
        threshold = math.ceil(float(np.float32(dropout_p)) * 2**24)
        gain = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
        dropout = Dropout(cast(device, seed, "uint64"), threshold, gain)
    hides_keys = is_causal and causal_offset < keys - 1
    return Scoring(
        1 / math.sqrt(max(query.shape[3], 1)) if scale is None else float(scale),
        None if mask is None else device.xp.broadcast_to(mask, (*query.shape[:3], keys)),
        max(causal_offset, -length) if hides_keys else None,
        dropout,
    )


def _has_scores(query: Array, key: Array) -> bool:
    return all(query.shape[:3]) and key.shape[2] > 0


@kernel(nn.attention.attention_forward)
def attention_forward(
    call: Call, query: Array, key: Array, value: Array, mask: Array, seed: Array, **attrs: Any
) -> list[Array]:
    device, out, logsumexp = call.device, call.empty(0), call.empty(1)
    if _has_scores(query, key):
        scoring = _scoring(device, query, key, mask, seed, **attrs)
        attend(device, out, logsumexp, query, key, value, scoring)
    else:
        fill(device, out, 0)
        fill(device, logsumexp, 0)
    return [out, logsumexp]


@kernel(nn.attention.attention_grad)
def attention_grad(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    out_grad: Array,
    mask: Array | None,
    seed: Array | None,
    **attrs: Any,
) -> list[Array | None]:
    device, grads = call.device, [*map(call.empty, range(4 if call.wanted[3] else 3))]
    if _has_scores(query, key):
        by_mask = None
        if call.wanted[3] and mask is not None and dtype_of(mask) in FLOAT:
            by_mask = grads[3].reshape((1, 1, 1, 1, *mask.shape)[-4:])
        scoring = _scoring(device, query, key, mask, seed, **attrs)
        targets = Gradients(grads[0], grads[1], grads[2], by_mask)
        attend_backward(device, targets, query, key, value, out, logsumexp, out_grad, scoring)
    else:
        for each in grads:
            fill(device, each, 0)
    return [*grads, None][:4]
