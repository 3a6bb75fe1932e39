"""Elementwise primitives. Their names and meanings are the Array API's."""

from collections.abc import Sequence

from opwire_ops.attributes import Attr
from opwire_ops.dtypes import ANY, BOOL, FLOAT, NUMBER
from opwire_ops.op import Op
from opwire_ops.shape_context import ShapeContext
from opwire_ops.signature import Input, Output
from opwire_ops.spec import Spec


def _unary(name: str, doc: str, dtypes: Sequence[str]) -> Op:
    op = Op(
        name,
        doc,
        inputs=[Input("x", dtypes, "The operand.")],
        outputs=[Output("out", "Has the shape and dtype of `x`.")],
        elementwise=True,
    )
    op.shape(lambda ctx, x: Spec.of(x.shape, x.dtype))
    return op


def _binary(name: str, doc: str, dtypes: Sequence[str], result: str | None = None) -> Op:
    op = Op(
        name,
        doc,
        inputs=[Input("x", dtypes, "The left operand."), Input("y", dtypes, "The right operand.")],
        outputs=[Output("out", f"Has the broadcast shape, and dtype {result or 'as `x`'}.")],
        elementwise=True,
    )
    op.shape(lambda ctx, x, y: Spec.of(ctx.broadcast(x, y), result or x.dtype))
    return op


abs_ = _unary("abs", "The magnitude of `x`.", NUMBER)
negative = _unary("negative", "`-x`.", NUMBER)
exp = _unary("exp", "`e` to the power `x`.", FLOAT)
log1p = _unary("log1p", "`log(1 + x)`, accurate for small `x`.", FLOAT)

add = _binary("add", "`x + y`. Integers wrap around.", NUMBER)
subtract = _binary("subtract", "`x - y`. Integers wrap around.", NUMBER)
multiply = _binary("multiply", "`x * y`. Integers wrap around.", NUMBER)
divide = _binary("divide", "`x / y`.", FLOAT)
maximum = _binary("maximum", "The larger of `x` and `y`, or NaN if either is.", NUMBER)
less = _binary("less", "`x < y`.", NUMBER, "bool")
less_equal = _binary("less_equal", "`x <= y`.", NUMBER, "bool")
equal = _binary("equal", "`x == y`. NaN equals nothing.", ANY, "bool")
not_equal = _binary("not_equal", "`x != y`. NaN differs from everything.", ANY, "bool")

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
