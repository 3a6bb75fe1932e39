"""Ops whose output has the shape of an input, or the shape that the inputs broadcast to."""

import functools
import math
from collections.abc import Callable

from opwire_ops import dtypes
from opwire_ops.catalog.core.indexing import with_dim
from opwire_ops.declaration.value import Value
from opwire_ops.dtypes import UNKNOWN
from opwire_ops.spec import Spec
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents import compute
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.tensors import bare
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    clipped,
    number,
    on_axis,
    ops,
    refuse_if,
    sizes,
)
from opwire_shapes.readers.onnx.registry import (
    NONE,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)

# The catalog's name for each op whose result is worth computing on small tensors.
_FOLDED = {
    "Add": "add",
    "Sum": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
    "Neg": "negative",
    "Abs": "abs",
    "Sign": "sign",
    "Floor": "floor",
    "Ceil": "ceil",
    "Round": "round",
    "Sqrt": "sqrt",
    "Reciprocal": "reciprocal",
    "Equal": "equal",
    "Less": "less",
    "Greater": "greater",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "Not": "logical_not",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
}


@rule("Abs", "Ceil", "Floor", "Neg", "Not", "Reciprocal", "Round", "Sign", "Sqrt")
def folded_unary(ctx: Context, x: Spec, *, op: str) -> Result:
    return compute.elementwise(ctx, _FOLDED[op], bare(x), x)


@rule(
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Bernoulli", "BitCast", "BitwiseNot"),
    *("Celu", "Cos", "Cosh", "Dropout", "Elu", "Erf", "Exp", "Expm1", "Gelu", "HardSigmoid"),
    *("HardSwish", "IsInf", "IsNaN", "LRN", "LeakyRelu", "Log", "Log1p", "Mish", "RegexFullMatch"),
    *("MeanVarianceNormalization", "RandomNormalLike", "RandomUniformLike", "ReverseSequence"),
    *("RotaryEmbedding", "Selu", "Shrink", "Sigmoid", "Sin", "Sinh", "Softplus", "Softsign"),
    *("Swish", "Tan", "Tanh", "TensorScatter", "ThresholdedRelu", "QuantizeLinear"),
    *("DequantizeLinear", "GroupNormalization", "CumProd"),
    ranked=NONE,
)
def same_shape(ctx: Context, x: Spec, *_: Spec | None, out_dtype: str) -> Result:
    return Spec.unranked(out_dtype) if x.dims is None else x.dims


def _hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clipped(x * alpha + beta, 0, 1)


# Each takes a float tensor, and then the op's attributes: alpha, and beta or gamma.
ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "Celu": lambda x, alpha=1.0: ops.where(x > 0, x, ops.expm1(x / alpha) * alpha),
    "Elu": lambda x, alpha=1.0: ops.elu(x, alpha=alpha),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": lambda x, alpha=0.01: ops.where(x < 0, x * alpha, x),
    "Mish": lambda x: x * ops.tanh(ops.logaddexp(x, 0)),
    "Relu": lambda x: ops.maximum(x, 0),
    "Selu": lambda x, alpha, gamma: ops.elu(x, alpha=alpha) * gamma,
    "Sigmoid": lambda x: ops.sigmoid(x),
    "Softplus": lambda x: ops.logaddexp(x, 0),
    "Softsign": lambda x: x / (ops.abs(x) + 1),
    "Swish": lambda x, alpha: x * ops.sigmoid(x * alpha),
    "Tanh": lambda x: ops.tanh(x),
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(x > alpha, x, 0),
}
# The ops that the catalog has under another name.
_RENAMED = {
    **{op: name for op, name in _FOLDED.items() if op not in ("Div", "Reciprocal")},
    **{op: op.lower() for op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh")},
    **{op: op.lower() for op in ("Erf", "Exp", "Expm1", "IsNaN", "Log", "Log1p", "Sin", "Sinh")},
    **{f"Bitwise{op}": f"bitwise_{op.lower()}" for op in ("And", "Or", "Xor")},
    "BitwiseNot": "bitwise_invert",
    "Tan": "tan",
}


@lowering(*ACTIVATIONS, widens=True)
def lower_activation(
    node: Node,
    x: Tensor,
    *,
    op: str,
    alpha: float | None = None,
    beta: float | None = None,
    gamma: float | None = None,
) -> Lowered:
    return ACTIVATIONS[op](x, *(each for each in (alpha, beta, gamma) if each is not None))


# These jump, so they must see a half float as all its other readers do: rounded.
_STEPS = (
    "Ceil",
    "Equal",
    "Floor",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Round",
    "Sign",
)


@lowering(*_STEPS)
@lowering(*_RENAMED.keys() - {*_STEPS}, widens=True)
def lower_renamed(node: Node, *inputs: Tensor, op: str, broadcast: int = 0) -> Lowered:
    apply = getattr(ops, _RENAMED[op])
    if len(apply.signature.inputs) == 1:
        return apply(*inputs)  # type: ignore[no-any-return]
    return functools.reduce(apply, inputs)


@lowering("Reciprocal", widens=True)
def lower_reciprocal(node: Node, x: Tensor) -> Lowered:
    return 1 / x


@lowering("Gelu")
def lower_gelu(node: Node, x: Tensor, *, approximate: str) -> Lowered:
    return ops.gelu(x, approximate=approximate)


@lowering("Shrink", widens=True)
def lower_shrink(node: Node, x: Value, *, bias: float, lambd: float) -> Lowered:
    x = x if x.dtype in dtypes.FLOAT else x.astype("float64")
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0))


@lowering("IsInf")
def lower_is_inf(node: Node, x: Tensor, *, detect_negative: int, detect_positive: int) -> Lowered:
    ends = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)
    never = node.builder.full(x.shape, False, "bool")
    return functools.reduce(ops.logical_or, (ops.equal(x, end) for end in ends), never)


@lowering("BitCast")
def lower_bit_cast(node: Node, x: Value, *, out_dtype: str) -> Lowered:
    x = x.astype("uint8") if x.dtype == "bool" else x
    return x if out_dtype in ("bool", x.dtype) else ops.bitcast(x, dtype=out_dtype)


@lowering("Dropout")
def lower_dropout(
    node: Node,
    x: Tensor,
    share: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    is_test: int = 1,
) -> Lowered:
    is_training = number(training_mode) if training_mode else not is_test
    refuse_if(is_training and (number(share) if share else ratio), "in training mode")
    return [x, node.builder.full(x.shape, True, "bool") if any(node.wanted[1:]) else None]


@lowering("ReverseSequence")
def lower_reverse_sequence(
    node: Node, x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int
) -> Lowered:
    def spread(vector: Value, axis: int) -> Value:
        return vector.reshape(with_dim([1] * x.rank, axis, x.shape[axis]))

    steps, ends = (
        spread(node.builder.arange(x.shape[time_axis]), time_axis),
        spread(lengths, batch_axis),
    )
    return ops.take_along_axis(x, ops.where(steps < ends, ends - 1 - steps, steps), axis=time_axis)


@lowering("TensorScatter")
def lower_tensor_scatter(
    node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Lowered:
    ones, count = [1] * cache.rank, update.shape[axis]
    places = node.builder.arange(count).reshape(with_dim(ones, axis, count))
    if starts:
        places += starts.reshape(with_dim(ones, 0, cache.shape[0]))
    if mode == "circular":
        places = ops.remainder(places, cache.shape[axis])
    return ops.put_along_axis(cache, places, update, axis=axis)


@rule("Hardmax", "LogCumSumExp", "LogSoftmax", "LpNormalization", "Softmax")
def along_an_axis(ctx: Context, x: Spec, *, axis: int, opset: int) -> Result:
    if opset >= 11:
        ctx.axis(axis, x.rank)
    return x.shape


@lowering("Hardmax")
@lowering("LogSoftmax", "Softmax", widens=True)
def lower_softmax(node: Node, x: Tensor, *, op: str, axis: int, opset: int) -> Lowered:
    rows: Value = x
    if opset < 13:  # All the axes from `axis` on count as one.
        rows, axis = x.reshape((*x.shape[:axis], product(x.shape[axis:]))), -1
    if op == "Softmax":
        return ops.softmax(rows, axis=axis).reshape(x.shape)
    if op == "LogSoftmax":  # ONNX asks for the digits of a log-probability that is nearly 0.
        where = {"axis": [axis], "keepdim": True}
        gaps = rows - ops.max(rows, initial=-math.inf, **where)
        ties = ops.sum(ops.equal(gaps, 0).astype(gaps.dtype), **where) - 1
        others = ops.sum(ops.where(ops.equal(gaps, 0), 0, ops.exp(gaps)), **where)
        return (gaps - ops.log1p(others + ties)).reshape(x.shape)
    places = on_axis(node.builder.arange(rows.shape[axis]), axis, rows.rank)
    return ops.equal(ops.argmax(rows, axis=axis, keepdim=True), places).reshape(x.shape)


@rule("EyeLike", "Trilu")
def matrices(ctx: Context, x: Spec, k: Spec | None = None) -> Result:
    ctx.require(x.rank >= 2, "the input must have at least two dims")
    return x.shape


@lowering("EyeLike")
def lower_eye(node: Node, x: Tensor, *, k: int) -> Lowered:
    rows, columns = map(node.builder.arange, x.shape)
    return ops.equal(rows.reshape((x.shape[0], 1)) + k, columns)


@lowering("Trilu")
def lower_triangle(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int) -> Lowered:
    [offset] = sizes(k, may_be_negative=True) if k else [0]
    return (ops.triu if upper else ops.tril)(x, offset=offset)


@rule("Identity", ranked=NONE)
def identity(ctx: Context, x: Spec) -> Result:
    ctx.copies = 0
    return x


@lowering("Identity")
def lower_identity(node: Node, x: Tensor) -> Lowered:
    return [x]


@rule("Cast", "CastLike", ranked=NONE)
def cast(ctx: Context, x: Spec, like: Spec | None = None, *, out_dtype: str) -> Result:
    if x.dims is None:
        return Spec.unranked(out_dtype)
    return x.dims if out_dtype == UNKNOWN else compute.cast_input(ctx, x, out_dtype)


@lowering("Cast", "CastLike")
def lower_cast(
    node: Node, x: Tensor, like: Tensor | None = None, *, saturate: int = 1, round_mode: str = ""
) -> Lowered:
    return x  # Both attributes are for 8-bit floats.


@rule(
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "GeGLU"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mul", "Or"),
    *("StringConcat", "Sub", "Sum", "SwiGLU", "Xor"),
)
def broadcasting(ctx: Context, *inputs: Spec, op: str, out_dtype: str) -> Result:
    def pair(a: Spec, b: Spec) -> Spec:
        out = Spec.of(ctx.broadcast(a, b), out_dtype)
        return compute.elementwise(ctx, _FOLDED.get(op, ""), out, a, b)

    return functools.reduce(pair, inputs)


def _rounds_down(a: Value, b: Value) -> Value:
    """Where the floor of an integer quotient is not its truncation."""
    return ops.not_equal(ops.remainder(a, b), 0) & ops.logical_xor(a < 0, b < 0)


def divided(a: Value, b: Value) -> Value:
    """``a / b``, truncated for integers."""
    if a.dtype in dtypes.INEXACT:
        return a / b
    return ops.floor_divide(a, b) + _rounds_down(a, b).astype(a.dtype)


@lowering("Div", widens=True)
def lower_divide(node: Node, a: Tensor, b: Tensor, *, broadcast: int = 0) -> Lowered:
    return divided(a, b)


@lowering("Mean", widens=True)
def lower_mean(node: Node, *inputs: Value) -> Lowered:
    return functools.reduce(ops.add, inputs) / len(inputs)


@lowering("BitShift")
def lower_shift(node: Node, x: Tensor, y: Tensor, *, direction: str) -> Lowered:
    return (ops.bitwise_left_shift if direction == "LEFT" else ops.bitwise_right_shift)(x, y)


@rule("Mod")
def mod(ctx: Context, a: Spec, b: Spec, *, fmod: int) -> Result:
    out = Spec.of(ctx.broadcast(a, b), a.dtype)
    return compute.elementwise(ctx, "fmod" if fmod else "remainder", out, a, b)


@lowering("Mod")
def lower_mod(node: Node, a: Tensor, b: Tensor, *, fmod: int) -> Lowered:
    if fmod and a.dtype in dtypes.FLOAT:
        return ops.copysign(ops.remainder(ops.abs(a), ops.abs(b)), a)
    rest = ops.remainder(a, b)
    return ops.where(_rounds_down(a, b), rest - b, rest) if fmod else rest


@rule("Pow")
def pow_(ctx: Context, x: Spec, y: Spec) -> Result:
    out = Spec.of(ctx.broadcast(x, y), x.dtype)
    if x.values is None or (
        y.dtype != x.dtype and any(isinstance(c, float) and c % 1 for c in y.values or ())
    ):
        return out
    exponent = y if y.dtype == x.dtype else compute.converted(ctx, y, x.dtype)
    return compute.elementwise(ctx, "pow", out, x, exponent)


@lowering("Pow", widens=True)
def lower_pow(node: Node, x: Tensor, y: Tensor) -> Lowered:
    if y.elements in ([2], [3]) and y.rank <= x.rank:
        return functools.reduce(ops.multiply, [x] * int(number(y)))
    dtype = "float64" if x.dtype in dtypes.INTEGER and y.dtype in dtypes.FLOAT else x.dtype
    return ops.pow(x.astype(dtype), y.astype(dtype))


@rule("Where")
def where(ctx: Context, condition: Spec, x: Spec, y: Spec, *, out_dtype: str) -> Result:
    out = Spec.of(ctx.broadcast(condition, x, y), out_dtype)
    return compute.elementwise(ctx, "where", out, condition, x, y)


@lowering("Where")
def lower_where(node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Lowered:
    return ops.where(condition, x, y)


@rule("Clip", ranked=NONE)
def clip(
    ctx: Context, x: Spec, low: Spec | None = None, high: Spec | None = None, *, opset: int
) -> Result:
    if x.values is None or opset < 11:
        return bare(x)
    for name, limit in (("maximum", low), ("minimum", high)):
        if limit:
            scalar = compute.filled((), x.dtype, ctx.element(limit, "a limit"))
            x = compute.elementwise(ctx, name, bare(x), x, scalar)
    return x


@lowering("Clip")
def lower_clip(
    node: Node,
    x: Value,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Lowered:
    for limit, given, listed in ((ops.maximum, low, min), (ops.minimum, high, max)):
        if given or listed is not None:
            x = limit(x, given.reshape(()) if given else listed)
    return x


@rule("Relu")
def relu(ctx: Context, x: Spec) -> Result:
    zero = compute.filled((), x.dtype, 0)
    return x.shape if x.values is None else compute.elementwise(ctx, "maximum", bare(x), x, zero)


@rule("PRelu")
def prelu(ctx: Context, x: Spec, slope: Spec) -> Result:
    return ctx.broadcast(x, slope)


@lowering("PRelu")
def lower_prelu(node: Node, x: Tensor, slope: Tensor) -> Lowered:
    return ops.where(x < 0, x * slope, x)
