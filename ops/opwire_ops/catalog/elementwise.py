"""Elementwise primitives. Their names and meanings are the Array API's."""

from collections.abc import Callable, Sequence

from opwire_ops.attributes import Attr
from opwire_ops.dtypes import ANY, BOOL, FLOAT, INTEGER, NUMBER, REAL
from opwire_ops.op import Op, no_gradients
from opwire_ops.shape_context import ShapeContext
from opwire_ops.signature import Input, Output
from opwire_ops.spec import Spec
from opwire_ops.value import Value


def unary(
    name: str,
    doc: str,
    dtypes: Sequence[str],
    result: str | None = None,
    *,
    attrs: Sequence[Attr] = (),
    primitive: bool = True,
) -> Op:
    """An op that maps each element of one input."""
    gives = f"of `x`, and dtype {result}" if result else "and dtype of `x`"
    op = Op(
        name,
        doc,
        inputs=[Input("x", dtypes, "The operand.")],
        attrs=attrs,
        outputs=[Output("out", f"Has the shape {gives}.")],
        elementwise=primitive,
    )
    op.shape(lambda ctx, x, **_: Spec.of(x.shape, result or x.dtype))
    return op


def binary(
    name: str,
    doc: str,
    dtypes: Sequence[str],
    result: str | None = None,
    *,
    attrs: Sequence[Attr] = (),
    primitive: bool = True,
) -> Op:
    """An op that maps each pair of elements of two inputs, which broadcast."""
    op = Op(
        name,
        doc,
        inputs=[Input("x", dtypes, "The left operand."), Input("y", dtypes, "The right operand.")],
        attrs=attrs,
        outputs=[Output("out", f"Has the broadcast shape, and dtype {result or 'as `x`'}.")],
        elementwise=primitive,
    )
    op.shape(lambda ctx, x, y, **_: Spec.of(ctx.broadcast(x, y), result or x.dtype))
    return op


abs_ = unary("abs", "The magnitude of `x`.", NUMBER)
negative = unary("negative", "`-x`.", NUMBER)
sign = unary("sign", "-1, 0 or 1. NaN stays NaN.", REAL)
sqrt = unary("sqrt", "The square root of `x`.", FLOAT)
exp = unary("exp", "`e` to the power `x`.", FLOAT)
expm1 = unary("expm1", "`exp(x) - 1`, accurate for small `x`.", FLOAT)
log = unary("log", "The natural logarithm of `x`.", FLOAT)
log1p = unary("log1p", "`log(1 + x)`, accurate for small `x`.", FLOAT)
sin = unary("sin", "The sine of `x`, in radians.", FLOAT)
cos = unary("cos", "The cosine of `x`, in radians.", FLOAT)
tanh = unary("tanh", "The hyperbolic tangent of `x`.", FLOAT)
floor = unary("floor", "`x` rounded down.", FLOAT)
ceil = unary("ceil", "`x` rounded up.", FLOAT)
round_ = unary("round", "`x` rounded to the nearest integer. Ties go to the even one.", FLOAT)
isnan = unary("isnan", "Whether `x` is NaN.", FLOAT, "bool")
isinf = unary("isinf", "Whether `x` is infinite.", FLOAT, "bool")
isfinite = unary("isfinite", "Whether `x` is neither infinite nor NaN.", FLOAT, "bool")
logical_not = unary("logical_not", "`not x`.", BOOL)
bitwise_invert = unary("bitwise_invert", "`~x`.", INTEGER)

add = binary("add", "`x + y`. Integers wrap around.", NUMBER)
subtract = binary("subtract", "`x - y`. Integers wrap around.", NUMBER)
multiply = binary("multiply", "`x * y`. Integers wrap around.", NUMBER)
divide = binary("divide", "`x / y`.", FLOAT)
floor_divide = binary("floor_divide", "`x // y`. An integer divided by 0 gives 0.", NUMBER)
remainder = binary("remainder", "`x % y`, with the sign of `y`. An integer `x % 0` is 0.", NUMBER)
pow_ = binary("pow", "`x ** y`. An integer to a negative power is truncated toward 0.", NUMBER)
maximum = binary("maximum", "The larger of `x` and `y`, or NaN if either is.", NUMBER)
minimum = binary("minimum", "The smaller of `x` and `y`, or NaN if either is.", NUMBER)
less = binary("less", "`x < y`.", NUMBER, "bool")
less_equal = binary("less_equal", "`x <= y`.", NUMBER, "bool")
greater = binary("greater", "`x > y`.", NUMBER, "bool")
greater_equal = binary("greater_equal", "`x >= y`.", NUMBER, "bool")
equal = binary("equal", "`x == y`. NaN equals nothing.", ANY, "bool")
not_equal = binary("not_equal", "`x != y`. NaN differs from everything.", ANY, "bool")
logical_and = binary("logical_and", "`x and y`.", BOOL)
logical_or = binary("logical_or", "`x or y`.", BOOL)
logical_xor = binary("logical_xor", "Whether just one of `x` and `y` is true.", BOOL)
bitwise_and = binary("bitwise_and", "`x & y`.", INTEGER + BOOL)
bitwise_or = binary("bitwise_or", "The bits that are set in `x` or `y`.", INTEGER + BOOL)
bitwise_xor = binary("bitwise_xor", "`x ^ y`.", INTEGER + BOOL)
bitwise_left_shift = binary(
    "bitwise_left_shift", "`x << y`. A count out of range gives 0.", INTEGER
)
bitwise_right_shift = binary(
    "bitwise_right_shift", "`x >> y`. A count out of range leaves only the sign.", INTEGER
)

where = Op(
    "where",
    "`x` where `condition` is true, and `y` elsewhere.",
    inputs=[
        Input("condition", BOOL, "Chooses between the two.", own_dtype=True),
        Input("x", ANY, "Taken where it is true."),
        Input("y", ANY, "Taken where it is false."),
    ],
    outputs=[Output("out", "Has the shape that all three broadcast to.")],
    elementwise=True,
)


@where.shape
def where_shape(ctx: ShapeContext, condition: Spec, x: Spec, y: Spec) -> Spec:
    return Spec.of(ctx.broadcast(condition, x, y), x.dtype)


astype = Op(
    "astype",
    """`x` converted to another dtype.

    A float becomes an integer by truncation toward zero. Beyond the integer's range it
    saturates, and NaN gives 0. An integer that does not fit a narrower one wraps around.
    """,
    inputs=[Input("x", ANY, "The tensor to convert.")],
    attrs=[Attr("dtype", "dtype", "The dtype of the result.", required=True, choices=ANY)],
    outputs=[Output("out", "Has the shape of `x`.")],
    elementwise=True,
)


@astype.shape
def astype_shape(ctx: ShapeContext, x: Spec, *, dtype: str) -> Spec:
    return Spec.of(x.shape, dtype)


def _extreme_gradient(g: Value, out: Value, x: Value, y: Value) -> list[Value]:
    share = where(equal(x, y), g / 2, g)
    return [where(equal(x, out), share, 0), where(equal(y, out), share, 0)]


def _pow_gradient(g: Value, out: Value, x: Value, y: Value) -> list[Value]:
    # At 0 the formulas would give 0 * inf, where the function is flat.
    by_base = y * pow_(x, where(equal(y, 0), 1, y - 1))
    by_exponent = out * log(where(equal(x, 0) & greater_equal(y, 0), 1, x))
    return [g * by_base, g * by_exponent]


_GRADIENTS: dict[Op, Callable[..., Sequence[Value | None]]] = {
    abs_: lambda g, out, x: [g * sign(x)],
    negative: lambda g, out, x: [-g],
    sqrt: lambda g, out, x: [g / (out * 2)],
    exp: lambda g, out, x: [g * out],
    expm1: lambda g, out, x: [g * exp(x)],
    log: lambda g, out, x: [g / x],
    log1p: lambda g, out, x: [g / (x + 1)],
    sin: lambda g, out, x: [g * cos(x)],
    cos: lambda g, out, x: [-g * sin(x)],
    tanh: lambda g, out, x: [g * (1 - out * out)],
    add: lambda g, out, x, y: [g, g],
    subtract: lambda g, out, x, y: [g, -g],
    multiply: lambda g, out, x, y: [g * y, g * x],
    divide: lambda g, out, x, y: [g / y, -g * out / y],
    remainder: lambda g, out, x, y: [g, -g * floor_divide(x, y)],
    pow_: _pow_gradient,
    maximum: _extreme_gradient,
    minimum: _extreme_gradient,
    where: lambda g, out, chosen, x, y: [None, where(chosen, g, 0), where(chosen, 0, g)],
    astype: lambda g, out, x, dtype: [g],
    **dict.fromkeys((sign, floor, ceil, round_, floor_divide), no_gradients),
}
for _op, _rule in _GRADIENTS.items():
    _op.gradient(_rule)
