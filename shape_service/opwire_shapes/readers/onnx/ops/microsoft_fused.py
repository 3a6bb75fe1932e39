"""The com.microsoft ops that ONNX Runtime's optimizers fuse from a few standard ones."""

from collections.abc import Sequence
from typing import Any

from opwire_ops.catalog.core.reductions import reduced_shape
from opwire_ops.catalog.linalg.products import matmul_shape
from opwire_ops.declaration.value import Value
from opwire_ops.spec import Spec
from opwire_ops.symbolic import at_least
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    along,
    clipped,
    ops,
    refuse_if,
    with_absent,
)
from opwire_shapes.readers.onnx.ops.elementwise import ACTIVATIONS
from opwire_shapes.readers.onnx.ops.linalg import gemm, lower_gemm, scaled
from opwire_shapes.readers.onnx.ops.norms import normalized
from opwire_shapes.readers.onnx.ops.windows import Ints, conv, convolved
from opwire_shapes.readers.onnx.registry import (
    MICROSOFT,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


@rule("BiasGelu", "FastGelu", "Gelu", "QuickGelu", domain=MICROSOFT)
def gelu(ctx: Context, x: Spec, bias: Spec | None = None) -> Result:
    if bias:
        ctx.same_shape(bias.shape, x.shape[-1:], "the bias must fit the last axis")
    return Spec.of(x.shape, x.dtype)


@lowering("BiasGelu", "FastGelu", "Gelu", "QuickGelu", domain=MICROSOFT, widens=True)
def lower_gelu(
    node: Node, x: Value, bias: Tensor | None = None, *, op: str, alpha: float = 1.702
) -> Lowered:
    if op == "QuickGelu":
        return ACTIVATIONS["Swish"](x, alpha)
    return ops.gelu(x + bias if bias else x, approximate="tanh" if op == "FastGelu" else "none")


def _activated(x: Value, name: str, parameters: Sequence[float]) -> Value:
    refuse_if(name not in ("", "Clip", *ACTIVATIONS), f"with the activation {name}")
    return {"": lambda x: x, "Clip": clipped, **ACTIVATIONS}[name](x, *parameters)  # type: ignore[no-any-return, operator]


@rule("FusedConv", domain=MICROSOFT)
def fused_conv(
    ctx: Context,
    x: Spec,
    w: Spec,
    bias: Spec | None = None,
    addend: Spec | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Result:
    window = {"strides": strides, "dilations": dilations, "pads": pads}
    shape: Any = conv(ctx, x, w, bias, op="Conv", auto_pad=auto_pad, group=group, **window)
    return Spec.of(shape, x.dtype)


@lowering("FusedConv", domain=MICROSOFT)
def lower_fused_conv(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Lowered:
    out = convolved(x, w, bias, auto_pad, group, strides, dilations, pads)
    return _activated(out + addend if addend else out, activation, activation_params)


@rule("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    ctx: Context, a: Spec, b: Spec, c: Spec | None = None, *, transA: int = 0, transB: int = 0
) -> Result:
    shape: Any = gemm(ctx, a, b, c, transA=transA, transB=transB, opset=13)
    return Spec.of(shape, a.dtype)


@lowering("FusedGemm", domain=MICROSOFT)
def lower_fused_gemm(
    node: Node,
    *inputs: Any,
    transA: int = 0,
    transB: int = 0,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Lowered:
    out: Any = lower_gemm(node, *inputs, transA=transA, transB=transB, alpha=alpha, beta=beta)
    given = (activation_alpha, activation_beta, activation_gamma)
    return _activated(out, activation, [each for each in given if each is not None])


def _order(rank: int, moves_batch: int, transposes: int) -> list[int]:
    """The axes of an operand of FusedMatMul. With `moves_batch`, its rows come before its batch."""
    order = [*range(1, rank - 1), 0, rank - 1] if moves_batch and rank > 2 else [*range(rank)]
    return [*order[:-2], *order[:-3:-1]] if transposes else order


@rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    ctx: Context,
    a: Spec,
    b: Spec,
    *,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Result:
    a, b = (
        Spec.of([x.shape[axis] for axis in _order(x.rank, *flags)], x.dtype)
        for x, *flags in ((a, transBatchA, transA), (b, transBatchB, transB))
    )
    return matmul_shape(ctx, a, b, transpose_x=False, transpose_y=False)


@lowering("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def lower_fused_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Lowered:
    left = a.permute(_order(a.rank, transBatchA, transA))
    return scaled(left @ b.permute(_order(b.rank, transBatchB, transB)), alpha)


@rule("SimplifiedLayerNormalization")
def rms_norm(ctx: Context, x: Spec, scale: Spec, *, axis: int = -1) -> Result:
    statistics = reduced_shape(x.shape, range(ctx.axis(axis, x.rank), x.rank))
    return [Spec.of(x.shape, scale.dtype), Spec.of(statistics, "float32")]


@lowering("SimplifiedLayerNormalization", widens=True)
def lower_rms_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Lowered:
    return normalized(x, scale, None, axis, epsilon, centres=False)[::2]


@rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_norm(ctx: Context, x: Spec, skip: Spec, scale: Spec, *others: Spec | None) -> Result:
    ctx.require(x.rank >= 2, "the input must be [..., length, hidden]")
    for each in filter(None, (skip, scale, *others)):
        ctx.stretch(each.shape, x.shape, "the skip, the scale and the biases")
    out, statistics = Spec.of(x.shape, x.dtype), Spec.of((*x.shape[:-1], 1), "float32")
    return [out, statistics, statistics, out]


@lowering(
    "SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT, widens=True
)
def lower_skip_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    *others: Tensor | None,
    op: str,
    epsilon: float = 1e-12,
) -> Lowered:
    centres = op == "SkipLayerNormalization"
    shift, bias = with_absent(others, 2) if centres else (None, *others, None)[:2]
    total = x + bias + skip if bias else x + skip
    return [*normalized(total, scale, shift, -1, epsilon, centres), total]


@rule("EmbedLayerNormalization", domain=MICROSOFT)
def embed_norm(
    ctx: Context, ids: Spec, segments: Spec | None, words: Spec, places: Spec, *others: Spec | None
) -> Result:
    ctx.require(
        ids.rank == words.rank == places.rank == 2, "the ids and the tables must be matrices"
    )
    mask, positions = with_absent(others[3:], 2)
    for each in filter(None, (segments, mask)):
        ctx.same_shape(each.shape, ids.shape, "the segments and the mask must be like the ids")
    if not positions:
        ctx.require(at_least(places.shape[0], ids.shape[1]), "each position must be in its table")
    out = Spec.of((*ids.shape, words.shape[1]), words.dtype)
    return [out, Spec.of(ids.shape[:1], "int32"), out]


@lowering("EmbedLayerNormalization", domain=MICROSOFT, widens=True)
def lower_embed_norm(
    node: Node, *inputs: Any, epsilon: float = 1e-12, mask_index_type: int = 1
) -> Lowered:
    ids, segments, words, places, kinds, scale, bias, mask, positions = with_absent(inputs, 9)
    total = ops.take(words, ids)
    total += ops.take(places, positions) if positions else along(places, 0, 0, ids.shape[1])
    total = total + ops.take(kinds, segments) if segments else total
    lengths = (
        ops.sum(ops.equal(mask, 1), axis=[1])
        if mask
        else node.builder.full(ids.shape[:1], 0, "int32")
    )
    return [normalized(total, scale, bias, -1, epsilon, centres=True)[0], lengths, total]
