"""Ops on each element, and reductions."""

from collections.abc import Sequence
from typing import Any

from opwire_ops import dtypes
from opwire_shapes.lowering.operands import refuse_if
from opwire_shapes.readers.onnx.decoding import CODES
from opwire_shapes.readers.paddle.emitter import Emitter, Var, constants, listed, translation

_UNARY = {
    **{op.lower(): op for op in ("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil")},
    **{
        op.lower(): op
        for op in ("Cos", "Cosh", "Erf", "Exp", "Floor", "HardSwish", "IsInf", "IsNaN")
    },
    **{op.lower(): op for op in ("Log", "Reciprocal", "Relu", "Sigmoid", "Sign", "Sin", "Sinh")},
    **{op.lower(): op for op in ("Softsign", "Sqrt", "Tan", "Tanh")},
    **dict.fromkeys(("assign", "memcpy", "memcpy_d2h", "memcpy_h2d", "share_data"), "Identity"),
}
_BINARY = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "remainder": "Mod",
    "maximum": "Max",
    "minimum": "Min",
    "elementwise_pow": "Pow",
    "equal": "Equal",
    "less_than": "Less",
    "less_equal": "LessOrEqual",
    "greater_than": "Greater",
    "greater_equal": "GreaterOrEqual",
    "not_equal": "Equal",
    "floor_divide": "Div",
}
_REDUCTIONS = {op.lower(): f"Reduce{op}" for op in ("Max", "Mean", "Min", "Prod", "Sum")}
_REDUCTIONS |= {"amax": "ReduceMax", "amin": "ReduceMin", "all": "ReduceMin", "any": "ReduceMax"}


@translation(*_UNARY)
def unary(g: Emitter, x: Var, *, op: str) -> str:
    return g(
        _UNARY[op],
        x
        if g.result.dtype in ("bool", x.declared_dtype, dtypes.UNKNOWN)
        else g.cast(x, g.result.dtype),
    )


@translation("assign_out")
def assign_out(g: Emitter, x: Var, target: Var) -> str:
    return x.name


@translation(
    "expm1",
    "isfinite",
    "log10",
    "log1p",
    "log2",
    "square",
    "swish",
    "swiglu",
    "lerp",
    "atan2",
    "masked_select",
    "trunc",
)
def same_in_catalog(g: Emitter, *inputs: Var | None, op: str) -> list[str]:
    return g.catalog(op, 1, *inputs)


@translation("silu")
def silu(g: Emitter, x: Var) -> list[str]:
    return g.catalog("swish", 1, x)


@translation("rsqrt")
def rsqrt(g: Emitter, x: Var) -> str:
    return g("Reciprocal", g("Sqrt", x))


@translation("round")
def round_(g: Emitter, x: Var, *, decimals: int = 0) -> str:
    refuse_if(decimals, "to decimals")
    return g("Round", x)


@translation("relu6")
def relu6(g: Emitter, x: Var) -> str:
    return g("Clip", x, g.like(0, x), g.like(6, x))


@translation("hardtanh")
def hardtanh(g: Emitter, x: Var, *, t_min: float, t_max: float) -> str:
    return g("Clip", x, g.like(t_min, x), g.like(t_max, x))


@translation("clip")
def clip(g: Emitter, x: Var, low: Var, high: Var) -> str:
    return g("Clip", x, g.scalar(low, x.dtype), g.scalar(high, x.dtype))


@translation("hardsigmoid")
def hardsigmoid(g: Emitter, x: Var, *, slope: float, offset: float) -> str:
    return g("HardSigmoid", x, alpha=float(slope), beta=float(offset))


@translation("leaky_relu")
def leaky_relu(g: Emitter, x: Var, *, negative_slope: float) -> str:
    return g("LeakyRelu", x, alpha=float(negative_slope))


@translation("elu")
def elu(g: Emitter, x: Var, *, alpha: float) -> str:
    return g("Elu", x, alpha=float(alpha))


@translation("gelu")
def gelu(g: Emitter, x: Var, *, approximate: bool) -> str:
    return g("Gelu", x, approximate="tanh" if approximate else "none")


@translation("mish")
def mish(g: Emitter, x: Var) -> str:
    return g("Mish", x)


@translation("softplus")
def softplus(g: Emitter, x: Var, *, beta: float, threshold: float) -> str:
    scaled = g("Mul", x, factor := g.like(beta, x))
    return g(
        "Where",
        g("Greater", scaled, g.like(threshold, x)),
        x,
        g("Div", g("Softplus", scaled), factor),
    )


@translation("pow")
def pow_(g: Emitter, x: Var, *, y: float) -> str:
    return g("Pow", x, g.like(y, x))


@translation("cast")
def cast(g: Emitter, x: Var, *, dtype: str) -> str:
    return g("Cast", x, to=CODES[dtype])


@translation("scale")
def scale(g: Emitter, x: Var, factor: Var, *, bias: float, bias_after_scale: bool) -> str:
    def shifted(value: str) -> str:
        return g("Add", value, g.like(bias, x)) if bias else value

    def scaled(value: str) -> str:
        return value if listed(factor) == [1] else g("Mul", value, g.scalar(factor, x.dtype))

    return shifted(scaled(x.name)) if bias_after_scale else scaled(shifted(x.name))


@translation("increment")
def increment(g: Emitter, x: Var, *, value: float) -> str:
    return g("Add", x, g.like(value, x))


def _promoted(g: Emitter, x: Var, y: Var) -> list[str]:
    """Paddle casts a tensor of rank 0 to its partner's dtype, unless that is of a lower kind."""
    if x.dtype == y.dtype:
        return [x.name, y.name]
    ranked = sorted(
        (x, y), key=lambda v: (v.dtype in dtypes.FLOAT, v.rank > 0, dtypes.bits_of(v.dtype))
    )
    dtype = ranked[-1].dtype if g.result.dtype == "bool" else g.result.dtype
    return [g.cast(x, dtype), g.cast(y, dtype)]


@translation(*_BINARY)
def binary(g: Emitter, x: Var, y: Var, *, op: str) -> Any:
    operands = _promoted(g, x, y)
    if op == "floor_divide":
        return g.catalog(op, 1, *operands)
    if op == "divide" and x.dtype == y.dtype != g.result.dtype:
        operands = [g.cast(each, g.result.dtype) for each in operands]
    if x.dtype == y.dtype == "bool" and op in ("add", "multiply"):
        return g("Or" if op == "add" else "And", x, y)
    out = g(_BINARY[op], *operands)
    return g("Not", out) if op == "not_equal" else out


@translation(
    *(f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "xor", "not"))
)
def logical(g: Emitter, *inputs: Var, op: str) -> str:
    name = op.partition("_")[2].title()
    if g.result.dtype != "bool":
        return g(f"Bitwise{name}", *inputs)
    return g(name, *(g.cast(each, "bool") for each in inputs))


@translation("add_n")
def add_n(g: Emitter, inputs: Sequence[Var]) -> str:
    return g("Sum", *inputs)


@translation("where")
def where(g: Emitter, condition: Var, x: Var, y: Var) -> str:
    return g("Where", condition, x, y)


@translation(*_REDUCTIONS)
def reduce(
    g: Emitter,
    x: Var,
    given: Var | None = None,
    *,
    op: str,
    axis: Sequence[int] = (),
    keepdim: bool,
    reduce_all: bool = False,
) -> list[Var]:
    axes = None if reduce_all or not x.rank else g.ints(given) if given else axis
    is_kept = g.result.dtype == x.declared_dtype
    dtype = "bool" if op in ("all", "any") else x.dtype if is_kept else g.result.dtype
    return [Var(g(_REDUCTIONS[op], g.cast(x, dtype), axes, keepdims=int(keepdim)), (), dtype)]


@translation("p_norm")
def p_norm(g: Emitter, x: Var, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> str:
    refuse_if(porder not in (1, 2), f"of order {porder}")
    return g(f"ReduceL{int(porder)}", x, None if asvector else [axis], keepdims=int(keepdim))


@translation("argmax", "argmin")
def arg_extreme(g: Emitter, x: Var, axis: Var, *, op: str, keepdims: bool, flatten: bool) -> str:
    name = "ArgMax" if op == "argmax" else "ArgMin"
    if flatten or not x.rank:
        out = g("Reshape", g(name, g("Reshape", x, [-1])), [1] * g.result.rank)
    else:
        out = g(name, x, axis=int(constants(axis)[0]), keepdims=int(keepdims))
    return g.cast(out, g.result.dtype)


@translation("cumsum")
def cumsum(g: Emitter, x: Var, axis: Var, *, flatten: bool, exclusive: bool, reverse: bool) -> str:
    items = g.cast(g("Reshape", x, [-1]) if flatten else x, g.result.dtype)
    return g(
        "CumSum",
        items,
        0 if flatten else g.scalar(axis, "int64"),
        exclusive=int(exclusive),
        reverse=int(reverse),
    )
