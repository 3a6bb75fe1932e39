"""Attention."""

from collections.abc import Mapping, Sequence
from typing import Any

from opwire_ops.declaration.value import Value
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, equal
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import ops, with_absent
from opwire_shapes.readers.onnx.registry import Lowered, Node, Result, Shape, lowering, rule


def head_size(ctx: Context, hidden: Dim, heads: int) -> Dim:
    ctx.require_attr(heads > 0, "the number of heads must be positive", heads)
    ctx.require(
        equal(hidden % heads, 0), f"{heads} heads must divide the hidden size", sizes=(hidden,)
    )
    return hidden // heads


def by_head(ctx: Context, x: Spec, heads: int) -> Shape:
    """The shape of `x` as [batch, heads, length, head size]."""
    ctx.require(x.rank in (3, 4), "Q, K and V must have three or four dims")
    if x.rank == 4:
        return x.shape
    return x.shape[0], heads, x.shape[1], head_size(ctx, x.shape[2], heads)


@rule("Attention")
def attention(
    ctx: Context,
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None = None,
    past_key: Spec | None = None,
    *_: Spec | None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
) -> Result:
    batch, heads, length, size = by_head(ctx, q, q_num_heads)
    keys, values = by_head(ctx, k, kv_num_heads), by_head(ctx, v, kv_num_heads)
    ctx.equal(size, keys[3], "Q and K must have the same head size")
    total = ctx.equal(keys[2], values[2], "K and V must be equally long")
    if past_key:
        ctx.require(past_key.rank == 4, "past_key must have four dims")
        total += past_key.shape[2]
    return [
        (batch, heads, length, values[3]) if q.rank == 4 else (batch, length, heads * values[3]),
        (*keys[:2], total, keys[3]),
        (*values[:2], total, values[3]),
        (batch, heads, length, total),
    ]


def split_heads(x: Value, heads: Dim) -> Value:
    """``[batch, length, hidden]`` as ``[batch, heads, length, head size]``, unless it is so."""
    if x.rank == 4:
        return x
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).permute((0, 2, 1, 3))


def merged_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return x.permute((0, 2, 1, 3)).reshape((batch, length, heads * size))


def _is_plain(attrs: Mapping[str, Any], inputs: Sequence[Spec | None]) -> bool:
    """Whether the catalog's attention computes all that the node asks for."""
    _, k, _, mask, past, _, lengths = with_absent(inputs, 7)
    has_window = any(attrs.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    if lengths or has_window or attrs["softcap"] or any(attrs["outputs"][3:]):
        return False
    if not (mask and mask.dims):
        return True
    lengths = (dim for each in (k, past) if each and each.dims for dim in each.dims[-2:-1])
    shortfall = sum(lengths, -mask.dims[-1])
    return not (isinstance(shortfall, int) and shortfall)  # A short mask is padded.


@lowering("Attention", covers=_is_plain)
def lower_attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Value | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *_: None,
    is_causal: int,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
) -> Lowered:
    keys, values = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if past_key and past_value:
        keys, values = ops.concat(past_key, keys, axis=2), ops.concat(past_value, values, axis=2)
    if mask and mask.dtype != "bool":
        mask = mask.astype(q.dtype)
    causal = {"is_causal": True, "causal_offset": past_key.shape[2] if past_key else 0}
    operands = split_heads(q, q_num_heads), keys, values.astype(q.dtype), mask
    out = ops.attention(*operands, scale=scale, **causal if is_causal else {})
    return [out if q.rank == 4 else merged_heads(out), keys, values]


@rule("LinearAttention")
def linear_attention(
    ctx: Context,
    q: Spec,
    k: Spec,
    v: Spec,
    *_: Spec | None,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
) -> Result:
    ctx.require(q.rank == v.rank == 3, "query and value must be [batch, length, hidden]")
    batch, length, hidden = q.shape
    heads = v_num_heads or kv_num_heads
    state = (heads, head_size(ctx, hidden, q_num_heads), head_size(ctx, v.shape[2], heads))
    return [
        (batch, length, (v_num_heads or q_num_heads) * state[2]),
        (batch, *state),
        (batch, length, *state),
    ]
