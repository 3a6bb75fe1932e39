"""Quantization. Products of 8-bit integers are exact, also where they are computed in floats."""

from typing import Any

import numpy as np

from opwire_ops import dtypes
from opwire_ops.catalog.core.indexing import with_dim
from opwire_ops.declaration.value import Value
from opwire_ops.spec import Spec
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    clipped,
    is_known,
    numbers,
    on_axis,
    ops,
    with_absent,
)
from opwire_shapes.readers.onnx.ops.windows import Ints, convolved
from opwire_shapes.readers.onnx.registry import (
    MICROSOFT,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)

_EXACT_IN_FLOAT32 = 2**24


@rule("DynamicQuantizeLinear")
def dynamic_quantize(ctx: Context, x: Spec) -> Result:
    return [x.shape, (), ()]


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast with `x`."""
    if not block_size or parameter.rank == 0:
        return on_axis(parameter, axis, max(x.rank, 1))
    blocks = ops.floor_divide(x.builder.arange(x.shape[axis]), block_size)
    return ops.take(parameter, blocks, axis=axis)


def saturated(steps: Value, zero: Value | None, dtype: str) -> Value:
    """A number of steps from the zero point, rounded and clipped to the range of `dtype`."""
    limits, whole = np.iinfo(dtype), ops.round(steps).widened()
    whole = whole + zero.astype(whole.dtype) if zero else whole
    return clipped(whole, int(limits.min), int(limits.max)).astype(dtype)


def centred(x: Value, zero: Value | None) -> Value:
    """Integers as floats, counted from their zero point."""
    return x.astype("float32") - zero.astype("float32") if zero else x.astype("float32")


def dynamically_quantized(x: Value) -> list[Value]:
    low, high = ops.min(x, initial=0), ops.max(x, initial=0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = saturated(-low / scale, None, "uint8")
    return [saturated(x / scale, zero, "uint8"), scale, zero]


@lowering("DynamicQuantizeLinear")
def lower_dynamic_quantize(node: Node, x: Tensor) -> Lowered:
    return dynamically_quantized(x)


@lowering("QuantizeLinear")
@lowering("QuantizeLinear", domain=MICROSOFT)
def lower_quantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    out_dtype: str,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
) -> Lowered:
    step = _spread(
        scale.widened() if scale.dtype in dtypes.FLOAT else scale.astype("float32"),
        x,
        axis,
        block_size,
    )
    return saturated(
        x.astype(step.dtype) / step, zero and _spread(zero, x, axis, block_size), out_dtype
    )


@lowering("DequantizeLinear", widens=True)
@lowering("DequantizeLinear", domain=MICROSOFT, widens=True)
def lower_dequantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Lowered:
    steps = centred(x, zero and _spread(zero, x, axis, block_size))
    return steps * _spread(scale, x, axis, block_size)


def per_row(parameter: Value, a: Value) -> Value:
    """A parameter of a product's left side, of which there may be one for each row."""
    return on_axis(parameter, -2, max(a.rank, 2)) if parameter.rank == 1 else parameter


def per_column(parameter: Value) -> Value:
    return on_axis(parameter, -1, 1) if parameter.rank == 1 else parameter


def _reach(x: Tensor, zero: Tensor | None) -> int:
    """The greatest distance of an 8-bit integer from its zero point."""
    if zero and not is_known(zero):
        return 255
    limits = np.iinfo(x.dtype)
    return max(max(limits.max - z, z - limits.min) for z in (zero and numbers(zero)) or [0])  # type: ignore[no-any-return]


def _as_bytes(x: Value, zero: Value | None, dtype: str) -> tuple[Value, Value | None]:
    """The same distances from a zero point, in `dtype`. The zero point is int32, or None for 0."""
    shift = np.iinfo(dtype).min - np.iinfo(x.dtype).min
    if not shift:
        is_zero = isinstance(zero, Tensor) and zero.fill_value == 0
        return x, zero.astype("int32") if zero and not is_zero else None
    moved = zero.astype("int32") + shift if zero else x.builder.full((), shift, "int32")
    return (x.astype("int32") + shift).astype(dtype), moved


def _byte_product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """The product with a matrix. The zero points come out of the sums, as sums of each factor."""
    (a, a_zero), (b, b_zero) = _as_bytes(a, a_zero, "uint8"), _as_bytes(b, b_zero, "int8")
    sums = ops.byte_matmul(a, b.permute((1, 0)))
    if a_zero:
        a_zero = per_row(a_zero, a)
        sums = sums - a_zero * ops.sum(b.astype("int32"), axis=0).astype("int32")
    if b_zero:
        steps = a.astype("int32") - a_zero if a_zero else a.astype("int32")
        sums = sums - per_column(b_zero) * ops.sum(steps, axis=-1, keepdim=True).astype("int32")
    return sums


def integer_product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """``(a - a_zero) @ (b - b_zero)``, as int32."""
    if a.rank >= 2 and b.rank == 2:
        return _byte_product(a, b, a_zero, b_zero)
    left, right = (
        centred(a, a_zero and per_row(a_zero, a)),
        centred(b, b_zero and per_column(b_zero)),
    )
    is_exact = isinstance(terms := a.shape[-1], int) and terms * 255**2 <= _EXACT_IN_FLOAT32
    dtype = "float32" if is_exact else "float64"
    return (left.astype(dtype) @ right.astype(dtype)).astype("int64").astype("int32")


@lowering("MatMulInteger")
def lower_integer_matmul(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Lowered:
    return integer_product(a, b, a_zero, b_zero)


@lowering("QLinearMatMul", widens=True)
def lower_quantized_matmul(node: Node, *inputs: Tensor, out_dtype: str) -> Lowered:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = per_row(a_scale, a) * per_column(b_scale) / per_row(scale, a)
    steps = integer_product(a, b, a_zero, b_zero).astype("float32") * factor
    return saturated(steps, per_row(zero, a), out_dtype)


def _integer_conv(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, *window: Any
) -> Value:
    terms = product(w.shape[1:])
    is_exact = (
        isinstance(terms, int)
        and terms * _reach(x, x_zero) * _reach(w, w_zero) <= _EXACT_IN_FLOAT32
    )
    left = centred(x, x_zero and x_zero.reshape(()))
    right = centred(w, w_zero and on_axis(w_zero, 0, w.rank))
    # A convolution may go through a transform that rounds, and only float64 has the bits to spare.
    dtype = "float32" if is_exact and product(w.shape[2:]) == 1 else "float64"
    return ops.round(convolved(left.astype(dtype), right.astype(dtype), None, *window)).astype(
        "int32"
    )


@lowering("ConvInteger", "QLinearConv")
def lower_integer_conv(
    node: Node,
    *inputs: Any,
    op: str,
    out_dtype: str,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Lowered:
    window = (auto_pad, group, strides, dilations, pads)
    if op == "ConvInteger":
        x, w, x_zero, w_zero = with_absent(inputs, 4)
        return _integer_conv(x, w, x_zero, w_zero, *window)
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = with_absent(inputs, 9)
    sums = _integer_conv(x, w, x_zero, w_zero, *window)
    sums = sums + on_axis(bias, 1, x.rank) if bias else sums
    factor = on_axis(x_scale.reshape(()) * w_scale / scale.reshape(()), 1, x.rank)
    return saturated(sums.astype("float32") * factor, zero.reshape(()), out_dtype)


def _group_bits(ctx: Context, bits: int, radix: int, group_size: int) -> tuple[int, int]:
    """The number of codes in a group, and the bits that the group takes."""
    if bits:
        ctx.require_attr(1 <= bits <= 8, "bits must be from 1 to 8", bits)
        return 1, bits
    is_valid = 2 <= radix <= 256 and 1 <= group_size <= 63
    ctx.require_attr(is_valid, "radix and group_size must be in range", (radix, group_size))
    return group_size, (radix**group_size - 1).bit_length()


@rule("Pack")
def pack(
    ctx: Context,
    x: Spec,
    *,
    axis: int,
    out_dtype: str,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 0,
) -> Result:
    codes, width = _group_bits(ctx, bits, radix, group_size)
    word, size = 32 if out_dtype == "uint32" else 8, x.shape[ctx.axis(axis, x.rank)]
    return with_dim(x.shape, axis, ((size + codes - 1) // codes * width + word - 1) // word)


@rule("Unpack")
def unpack(ctx: Context, x: Spec, count: Spec, *, axis: int) -> Result:
    size = ctx.size(ctx.element(count, "count"), "the number of codes")
    return with_dim(x.shape, ctx.axis(axis, x.rank), size)
