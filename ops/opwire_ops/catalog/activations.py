"""Elementwise composites. Their kernels are generated from the decompositions here."""

from opwire_ops.builder import Value
from opwire_ops.catalog.elementwise import abs_, exp, less, where
from opwire_ops.catalog.primitives import slice_
from opwire_ops.dtypes import FLOAT, compute_type
from opwire_ops.op import Mixing, Op
from opwire_ops.shape_context import ShapeContext
from opwire_ops.signature import Input, Output
from opwire_ops.spec import Spec
from opwire_ops.symbolic import equal

lerp = Op(
    "lerp",
    """Linear interpolation: `x + weight * (y - x)`.

    The formula is evaluated as written, so weights outside [0, 1] extrapolate, and an infinite
    `y` with weight 0 gives NaN. float16, bfloat16 and float32 inputs may mix; float64 mixes
    with nothing.
    """,
    inputs=[
        Input("x", FLOAT, "The value at weight 0."),
        Input("y", FLOAT, "The value at weight 1."),
        Input("weight", FLOAT, "How far to go from `x` to `y`."),
    ],
    outputs=[Output("out", "Has the shape that all three broadcast to, and the dtype of `x`.")],
    mixing=Mixing.HALF_WITH_FLOAT32,
)


@lerp.shape
def lerp_shape(ctx: ShapeContext, x: Spec, y: Spec, weight: Spec) -> Spec:
    return Spec.of(ctx.broadcast(x, y, weight), x.dtype)


@lerp.decomposition
def lerp_parts(x: Value, y: Value, weight: Value) -> Value:
    start, end, share = (each.astype(compute_type(x.spec.dtype)) for each in (x, y, weight))
    return (start + share * (end - start)).astype(x.spec.dtype)


swiglu = Op(
    "swiglu",
    """The gated activation `a * sigmoid(a) * b`.

    With `y`, `a` is `x` and `b` is `y`. Without it, they are the first and second halves of
    the last axis of `x`.
    """,
    inputs=[
        Input("x", FLOAT, "The gate, or both halves."),
        Input("y", FLOAT, "The gated values, with exactly the shape of `x`.", optional=True),
    ],
    outputs=[Output("out", "Has the shape of `x`, with the last dim halved if there is no `y`.")],
)


@swiglu.shape
def swiglu_shape(ctx: ShapeContext, x: Spec, y: Spec | None) -> Spec:
    if y:
        shape = ctx.same_shape(
            x.shape, y.shape, "x and y must have the same shape", "This op does not broadcast."
        )
        return Spec.of(shape, x.dtype)
    remedy = "Without y, that axis is cut in half."
    ctx.require(x.rank >= 1, "x must have a last axis", remedy)
    ctx.require(equal(x.shape[-1] % 2, 0), "the last dim of x must be even", remedy)
    return Spec.of((*x.shape[:-1], x.shape[-1] // 2), x.dtype)


def sigmoid(x: Value) -> Value:
    small = exp(-abs_(x))  # Never overflows.
    return where(less(x, 0), small, 1) / (small + 1)


@swiglu.decomposition
def swiglu_parts(x: Value, y: Value | None) -> Value:
    dtype = x.spec.dtype
    if y is None:
        half = x.spec.shape[-1] // 2
        x, y = (slice_(x, axes=[-1], starts=[at], ends=[at + half]) for at in (0, half))
    a, b = x.astype(compute_type(dtype)), y.astype(compute_type(dtype))
    return (a * sigmoid(a) * b).astype(dtype)
