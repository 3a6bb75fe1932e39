"""The com.microsoft ops for attention and rotary embeddings."""

import itertools
from collections.abc import Sequence
from typing import Any

from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, maximum
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    along,
    item,
    ops,
    refuse_if,
    sizes,
    with_absent,
)
from opwire_shapes.readers.onnx.ops.attention import by_head, head_size, merged_heads, split_heads
from opwire_shapes.readers.onnx.ops.layout import padded
from opwire_shapes.readers.onnx.registry import (
    MICROSOFT,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)

_MASKED = -10000.0  # The default score of a key that a mask hides.


@rule("Attention", domain=MICROSOFT)
def attention(
    ctx: Context,
    x: Spec,
    weights: Spec,
    bias: Spec | None = None,
    mask: Spec | None = None,
    past: Spec | None = None,
    *_: Spec | None,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
) -> Result:
    ctx.require(
        (x.rank, weights.rank) == (3, 2), "the input must be [B, S, H], and the weights a matrix"
    )
    ctx.require(not past or past.rank == 5, "past must be [2, B, heads, length, head size]")
    (batch, length, hidden), width = (
        x.shape,
        qkv_hidden_sizes[-1] if qkv_hidden_sizes else weights.shape[1] // 3,
    )
    ctx.equal(hidden, weights.shape[0], "the weights must have a row for each feature")
    total = length + (past.shape[3] if past else 0)
    present = (2, batch, num_heads, total, head_size(ctx, width, num_heads))
    return [Spec.of((batch, length, width), x.dtype), Spec.of(present, x.dtype)]


def _visible(mask: Value, batch: Dim, total: Dim) -> Value:
    """Which keys each query sees. A vector has their ends, and may then have their starts."""
    if mask.rank > 1:
        refuse_if(mask.rank > 3, "with a mask of four dims")
        return ops.expand_dims(mask > 0, axis=[1, 2][: 4 - mask.rank])
    keys, bounds = mask.builder.arange(total), mask.astype("int64")
    if mask.shape[0] == batch:
        return keys < bounds.reshape((batch, 1, 1, 1))
    if not isinstance(mask.shape[0] - 2 * batch, int):
        raise CannotInfer("the length of the mask must be known before the node runs.")
    refuse_if(mask.shape[0] != 2 * batch, "with a mask of packed sequences")
    ends, starts = (item(bounds.reshape((2, batch, 1, 1, 1)), 0, n) for n in (0, 1))
    return (keys < ends) & ops.greater_equal(keys, starts)


def _attended(
    qkv: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    hidden: float,
    scale: float,
    is_causal: int,
) -> Value:
    (batch, _, length, _), total = qkv[0].shape, qkv[1].shape[2]
    if mask:
        scores = ops.where(
            _visible(mask, batch, total), 0, mask.builder.full((), hidden, qkv[0].dtype)
        )
        bias = scores + bias if bias else scores
    causal = {"is_causal": True, "causal_offset": total - length} if is_causal else {}
    return merged_heads(ops.attention(*qkv, bias, scale=scale or None, **causal))


def _pieces(x: Value, widths: Sequence[Dim]) -> list[Value]:
    return [
        along(x, -1, *cut) for cut in itertools.pairwise(itertools.accumulate(widths, initial=0))
    ]


@lowering("Attention", domain=MICROSOFT, widens=True)
def lower_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Lowered:
    refuse_if(do_rotary or past_present_share_buffer, "with do_rotary or a shared buffer")
    projected = x @ weights + bias if bias else x @ weights
    widths: Sequence[Dim] = [*qkv_hidden_sizes] or [weights.shape[1] // 3] * 3
    q, *kv = (split_heads(each, num_heads) for each in _pieces(projected, widths))
    if past:
        kv = [ops.concat(item(past, 0, n), each, axis=2) for n, each in enumerate(kv)]
    out = _attended([q, *kv], mask, attention_bias, mask_filter_value, scale, unidirectional)
    return [out, ops.stack(*kv) if any(node.wanted[1:]) else None]


@rule("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    ctx: Context,
    q: Spec,
    k: Spec | None = None,
    v: Spec | None = None,
    *others: Spec | None,
    num_heads: int,
) -> Result:
    if not (k and v and q.rank == 3):
        raise CannotInfer("packed inputs have no rule.")
    keys, values, past = (
        by_head(ctx, k, num_heads),
        by_head(ctx, v, num_heads),
        with_absent(others, 4)[3],
    )
    ctx.require(not past or past.rank == 4, "past_key must have four dims")
    total = keys[2] + (past.shape[2] if past else 0)
    shapes = [
        (*q.shape[:2], num_heads * values[3]),
        *((*each[:2], total, each[3]) for each in (keys, values)),
    ]
    return [
        Spec.of(shape, q.dtype) for shape in (*shapes, (q.shape[0], num_heads, q.shape[1], total))
    ]


@lowering("MultiHeadAttention", domain=MICROSOFT, widens=True)
def lower_multi_head_attention(
    node: Node,
    *inputs: Any,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
) -> Lowered:
    *qkv, bias, mask, attention_bias, past_key, past_value = with_absent(inputs, 8)
    refuse_if(None in qkv or any(inputs[8:]), "with packed inputs or a shared buffer")
    if bias:  # Keys and values that come by head have theirs already.
        widths = [each.shape[2] if each.rank == 3 else num_heads * each.shape[3] for each in qkv]
        qkv = [x + part if x.rank == 3 else x for x, part in zip(qkv, _pieces(bias, widths))]
    q, *kv = (split_heads(each, num_heads) for each in qkv)
    if past_key:
        kv = [ops.concat(old, new, axis=2) for old, new in zip((past_key, past_value), kv)]
    return [
        _attended([q, *kv], mask, attention_bias, mask_filter_value, scale, unidirectional),
        *kv,
    ]


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """``[batch, heads, length, size]``, with its first features turned by position."""
    half = cos.shape[1]
    cos, sin = (ops.expand_dims(ops.take(table, positions), axis=[1]) for table in (cos, sin))
    axis = 4 if interleaved else 3
    pairs = along(x, 3, 0, 2 * half).reshape(
        (*x.shape[:3], *((half, 2) if interleaved else (2, half)))
    )
    a, b = item(pairs, axis, 0), item(pairs, axis, 1)
    turned = ops.stack(a * cos - b * sin, b * cos + a * sin, axis=axis).reshape(
        (*x.shape[:3], 2 * half)
    )
    return turned if 2 * half == x.shape[3] else ops.concat(turned, along(x, 3, 2 * half), axis=3)


@rule("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(ctx: Context, x: Spec, positions: Spec, cos: Spec, sin: Spec) -> Result:
    ctx.require(
        x.rank in (3, 4) and cos.rank == 2, "the input must have 3 or 4 dims, and a cache 2"
    )
    return Spec.of(x.shape, x.dtype)


@lowering("RotaryEmbedding", domain=MICROSOFT, widens=True)
def lower_rotary_embedding(
    node: Node,
    x: Tensor,
    positions: Value,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Lowered:
    refuse_if(is_packed_batching or scale != 1, "with packed batches or a scale")
    heads = split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.rank < 2:  # It is the first position.
        positions = (positions + node.builder.arange(heads.shape[2])).reshape((1, heads.shape[2]))
    tables = (
        along(t, 1, 0, rotary_embedding_dim // 2) if rotary_embedding_dim else t for t in (cos, sin)
    )
    out = _rotated(heads, positions, next(tables), next(tables), interleaved)
    return out if x.rank == 4 else merged_heads(out)


@rule("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    ctx: Context,
    q: Spec,
    k: Spec | None,
    v: Spec | None,
    past_key: Spec | None,
    past_value: Spec | None,
    last_places: Spec,
    total: Spec,
    *_: Spec | None,
    num_heads: int,
    kv_num_heads: int,
) -> Result:
    ctx.require(
        q.rank == 3 and (not past_key or past_key.rank == 4),
        "the query must have 3 dims, and the cache 4",
    )
    size = head_size(ctx, q.shape[2], num_heads if k else num_heads + 2 * kv_num_heads)
    length = ctx.size(ctx.element(total, "total_sequence_length"), "the total length")
    cache = (
        q.shape[0],
        kv_num_heads,
        ctx.simplify(maximum(length, past_key.shape[2] if past_key else 0)),
        size,
    )
    return [Spec.of(shape, q.dtype) for shape in ((*q.shape[:2], num_heads * size), cache, cache)]


@lowering("GroupQueryAttention", domain=MICROSOFT, widens=True)
def lower_group_query_attention(
    node: Node,
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
) -> Lowered:
    *qkv, past_key, past_value, last_places, total, cos, sin = with_absent(inputs, 9)
    refuse_if(
        softcap or smooth_softmax == 1 or any(inputs[9:]), "with softcap, or inputs after sin_cache"
    )
    heads, builder = (num_heads, kv_num_heads, kv_num_heads), node.builder
    if not qkv[1]:
        qkv = _pieces(qkv[0], [qkv[0].shape[2] // sum(heads) * count for count in heads])
    q, k, v = map(split_heads, qkv, heads)
    (batch, _, length, size), [count] = q.shape, sizes(total)
    room = maximum(count, past_key.shape[2] if past_key else 0)
    # A first prompt is padded at its end, and so starts at 0 in every row.
    starts = ops.maximum(last_places.astype("int64").reshape((batch, 1)) + (1 - length), 0)
    positions = starts + builder.arange(length)
    if do_rotary:
        q, k = (_rotated(each, positions, cos, sin, rotary_interleaved) for each in (q, k))
    column, blank = (
        positions.reshape((batch, 1, length, 1)),
        builder.full((batch, kv_num_heads, 0, size), 0, q.dtype),
    )
    caches = []
    for old, new in ((past_key or blank, k), (past_value or blank, v)):
        grown = padded(old, [0, 0, 0, 0, 0, room - old.shape[2], 0, 0], 0)
        caches.append(ops.put_along_axis(grown, column, new, axis=2))
    is_seen = ops.less_equal(keys := builder.arange(count), column)
    if local_window_size >= 0:
        is_seen &= keys > column - local_window_size
    out = ops.attention(
        q, *(along(each, 2, 0, count) for each in caches), is_seen, scale=scale or None
    )
    return [merged_heads(out), *caches]
