"""Normalizations."""

from opwire_ops.catalog.core.reductions import reduced_shape
from opwire_ops.declaration.value import Value
from opwire_ops.spec import Spec
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    on_axis,
    ops,
    refuse_if,
)
from opwire_shapes.readers.onnx.registry import (
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


@rule("BatchNormalization", "InstanceNormalization")
def channel_norm(ctx: Context, x: Spec, *parameters: Spec, outputs: int) -> Result:
    for each in parameters:
        if each.rank == 1 and x.rank > 1:
            ctx.equal(x.shape[1], each.shape[0], "each parameter must have one entry per channel")
    return [x.shape, *[parameters[0].shape] * (outputs - 1)]


@lowering("BatchNormalization", widens=True)
def lower_batch_norm(
    node: Node,
    x: Tensor,
    *parameters: Tensor,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    is_test: int = 1,
) -> Lowered:
    refuse_if(
        not training_mode and (any(node.wanted[1:]) or not is_test), "in an old training mode"
    )
    axis = min(1, x.rank - 1)
    scale, bias, mean, variance = (on_axis(p.astype(x.dtype), axis, x.rank) for p in parameters)
    if not training_mode:  # One product and one sum, since the setup computes the factors.
        factor = scale / ops.sqrt(variance + epsilon)
        return x * factor + (bias - mean * factor)
    others = [n for n in range(x.rank) if n != axis]
    own = ops.mean(x, axis=others), ops.var(x, axis=others)
    centre, spread = (on_axis(each, axis, x.rank) for each in own)
    pairs = zip(parameters[2:], own)
    running = [old.astype(x.dtype) * momentum + new * (1 - momentum) for old, new in pairs]
    return [(x - centre) / ops.sqrt(spread + epsilon) * scale + bias, *running]


@lowering("InstanceNormalization")
def lower_instance_norm(node: Node, *inputs: Tensor, epsilon: float) -> Lowered:
    return ops.instance_norm(*inputs, epsilon=epsilon)


@rule("LayerNormalization", "RMSNormalization")
def layer_norm(ctx: Context, x: Spec, *parameters: Spec | None, axis: int) -> Result:
    first = ctx.axis(axis, x.rank)
    for each in filter(None, parameters):
        ctx.stretch(each.shape, x.shape, "the scale and the bias")
    statistics = tuple(reduced_shape(x.shape, range(first, x.rank)))
    return [x.shape, statistics, statistics]


def normalized(
    x: Value, scale: Value, bias: Value | None, axis: int, epsilon: float, centres: bool
) -> list[Value]:
    """A layer norm, or without `centres` an RMS norm; the mean; and the inverse deviation."""
    axes = [*range(axis % x.rank, x.rank)]
    mean = ops.mean(x, axis=axes, keepdim=True)
    centred = x - mean if centres else x
    inverse = 1 / ops.sqrt(ops.mean(centred * centred, axis=axes, keepdim=True) + epsilon)
    norm = ops.layer_norm if centres else ops.rms_norm
    out = norm(x, epsilon=epsilon, begin_norm_axis=axes[0]) * scale.astype(x.dtype)
    return [out + bias.astype(x.dtype) if bias else out, mean, inverse]


@lowering("LayerNormalization", "RMSNormalization", widens=True)
def lower_layer_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    op: str,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> Lowered:
    return normalized(x, scale, bias, axis, epsilon, op == "LayerNormalization")


@lowering("LpNormalization", widens=True)
def lower_lp_norm(node: Node, x: Tensor, *, axis: int, p: int) -> Lowered:
    refuse_if(p not in (1, 2), f"with p = {p}")
    total = ops.sum(ops.abs(x) if p == 1 else x * x, axis=[axis], keepdim=True)
    return ops.where(ops.equal(total, 0), 0, x / (total if p == 1 else ops.sqrt(total)))


@lowering("LRN", widens=True)
def lower_local_norm(
    node: Node, x: Tensor, *, size: int, alpha: float, beta: float, bias: float
) -> Lowered:
    squares = (x * x).reshape((x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    padding = [(size - 1) // 2, size // 2, 0, 0]
    means = ops.avg_pool(squares, kernel_size=[size, 1], stride=[1], padding=padding)
    return x / ops.pow(means.reshape(x.shape) * alpha + bias, beta)
