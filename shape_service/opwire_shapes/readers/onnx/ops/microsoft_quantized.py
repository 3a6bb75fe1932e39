"""The com.microsoft ops on quantized tensors."""

from typing import Any

from opwire_ops.catalog.linalg.products import matmul_shape
from opwire_ops.declaration.value import Value
from opwire_ops.spec import Spec
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    along,
    ops,
    refuse_if,
    vector,
    with_absent,
)
from opwire_shapes.readers.onnx.ops.elementwise import ACTIVATIONS
from opwire_shapes.readers.onnx.ops.quantization import (
    centred,
    dynamically_quantized,
    integer_product,
    per_column,
    per_row,
    saturated,
)
from opwire_shapes.readers.onnx.registry import (
    MICROSOFT,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


@rule("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def requantize(ctx: Context, x: Spec, scale: Spec, zero: Spec | None = None, *, op: str) -> Result:
    return Spec.of(
        x.shape, scale.dtype if op == "DequantizeLinear" else zero.dtype if zero else "uint8"
    )


@rule("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=MICROSOFT)
def integer_matmul(ctx: Context, a: Spec, b: Spec, scale: Spec, *_: Spec | None) -> Result:
    return Spec.of(matmul_shape(ctx, a, b, transpose_x=False, transpose_y=False).shape, scale.dtype)


@lowering("MatMulIntegerToFloat", domain=MICROSOFT, widens=True)
def lower_integer_matmul(
    node: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = integer_product(a, b, a_zero, b_zero).astype("float32")
    out = sums * (per_row(a_scale, a) * per_column(b_scale))
    return out + bias if bias else out


@lowering("DynamicQuantizeMatMul", domain=MICROSOFT)
def lower_dynamic_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Lowered:
    steps, scale, zero = dynamically_quantized(a)
    return lower_integer_matmul(node, steps, b, scale, b_scale, zero, b_zero, bias)


@rule("MatMulNBits", domain=MICROSOFT)
def packed_matmul(ctx: Context, a: Spec, b: Spec, *_: Spec | None, K: int, N: int) -> Result:
    ctx.same_shape(a.shape[-1:], [K], f"the last dim of A must be {K}")
    return Spec.of((*a.shape[:-1], N), a.dtype)


def _unpacked(packed: Value, rows: int, bits: int) -> Value:
    """Each row's bytes as floats, with the low bits of a byte first."""
    width = packed.spec.count // rows
    shifts = vector(packed.builder, range(0, 8, bits), "uint8")  # type: ignore[arg-type]
    codes = ops.bitwise_and(
        ops.bitwise_right_shift(packed.reshape((rows, width, 1)), shifts), 2**bits - 1
    )
    return codes.astype("float32").reshape((rows, width * (8 // bits)))


@lowering("MatMulNBits", domain=MICROSOFT, widens=True)
def lower_packed_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Lowered:
    refuse_if(groups or bits not in (2, 4, 8), "with g_idx, or with bits other than 2, 4 and 8")
    by_block = (N, -(-K // block_size), 1)
    centre: Value | int = 2 ** (bits - 1)
    if zeros:
        is_packed = zeros.dtype == "uint8"
        centre = (
            along(_unpacked(zeros, N, bits), 1, 0, by_block[1]) if is_packed else zeros
        ).reshape(by_block)
    blocks = (_unpacked(b, N, bits).reshape((*by_block[:2], block_size)) - centre) * scales.reshape(
        by_block
    )
    out = ops.matmul(
        a, along(blocks.reshape((N, by_block[1] * block_size)), 1, 0, K), transpose_y=True
    )
    return out + bias if bias else out


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return centred(x, zero and zero.reshape(())) * scale.reshape(())


def _stored(x: Value, scale: Value, zero: Value | None, dtype: str) -> Value:
    return saturated(x / scale.reshape(()), zero and zero.reshape(()), dtype)


@rule("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(
    ctx: Context, a: Spec, scale: Spec, zero: Spec | None, b: Spec, *_: Spec | None
) -> Result:
    return Spec.of(ctx.broadcast(a, b), a.dtype)


@lowering("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def lower_binary(node: Node, *inputs: Any, op: str, out_dtype: str) -> Lowered:
    a, b, (scale, zero) = _real(*inputs[:3]), _real(*inputs[3:6]), with_absent(inputs[6:], 2)
    return _stored(a + b if op == "QLinearAdd" else a * b, scale, zero, out_dtype)


@rule("QLinearLeakyRelu", "QLinearSigmoid", domain=MICROSOFT)
def unary(ctx: Context, x: Spec, *_: Spec | None) -> Result:
    return Spec.of(x.shape, x.dtype)


@lowering("QLinearLeakyRelu", "QLinearSigmoid", domain=MICROSOFT)
def lower_unary(node: Node, *inputs: Any, op: str, out_dtype: str, alpha: float = 0.01) -> Lowered:
    x, (scale, zero) = _real(*inputs[:3]), with_absent(inputs[3:], 2)
    out = ops.sigmoid(x) if op == "QLinearSigmoid" else ACTIVATIONS["LeakyRelu"](x, alpha)
    return _stored(out, scale, zero, out_dtype)


@rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_pool(ctx: Context, x: Spec, *_: Spec, channels_last: int = 0) -> Result:
    ctx.require(x.rank >= 3, "the input must be a batch of images")
    kept = (0, x.rank - 1 if channels_last else 1)
    return Spec.of([size if axis in kept else 1 for axis, size in enumerate(x.shape)], x.dtype)


@lowering("QLinearGlobalAveragePool", domain=MICROSOFT)
def lower_global_pool(node: Node, *inputs: Any, out_dtype: str, channels_last: int = 0) -> Lowered:
    x, (scale, zero) = _real(*inputs[:3]), inputs[3:]
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _stored(ops.mean(x, axis=axes, keepdim=True), scale, zero, out_dtype)
