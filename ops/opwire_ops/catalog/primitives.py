"""Primitives that are not elementwise: creation, slicing and summing."""

from collections.abc import Sequence
from dataclasses import replace

from opwire_ops.attributes import Attr
from opwire_ops.catalog import slicing
from opwire_ops.dtypes import ANY, FLOAT, REAL, Scalar
from opwire_ops.op import Op
from opwire_ops.shape_context import ShapeContext
from opwire_ops.signature import Input, Output
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, at_least

full = Op(
    "full",
    "A tensor with one value in every cell.",
    inputs=[],
    attrs=[
        Attr("shape", "dim", "The shape of the result.", required=True, is_list=True),
        Attr("fill_value", "scalar", "The value.", required=True),
        Attr("dtype", "dtype", "The dtype of the result.", required=True, choices=ANY),
    ],
    outputs=[Output("out", "The filled tensor.")],
)


@full.shape
def full_shape(ctx: ShapeContext, *, shape: Sequence[Dim], fill_value: Scalar, dtype: str) -> Spec:
    ctx.require_fit([fill_value], dtype, "fill_value")
    for dim in shape:
        ctx.require(at_least(dim, 0), f"the size {dim} in shape must not be negative")
    return Spec.of(shape, dtype)


slice_ = Op(
    "slice",
    """A region of `x`, chosen by Python slices.

    Axis `axes[i]` is restricted to `starts[i]:ends[i]:steps[i]`. Negative bounds count from
    the end, and bounds out of range are clamped.
    """,
    inputs=[Input("x", ANY, "The tensor to read.")],
    attrs=[
        slicing.AXES,
        replace(slicing.STARTS, kind="dim"),
        replace(slicing.ENDS, kind="dim"),
        slicing.STEPS,
    ],
    outputs=[Output("out", "The region, with the rank of `x`.")],
)


@slice_.shape
def slice_shape(
    ctx: ShapeContext,
    x: Spec,
    *,
    axes: Sequence[int],
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    steps: Sequence[int],
) -> Spec:
    return Spec.of(slicing.sliced_shape(ctx, x.shape, axes, starts, ends, steps), x.dtype)


sum_ = Op(
    "sum",
    """The sum of `x` over some axes, or all of them.

    An empty sum is 0. A rank-0 `x` accepts axis 0 or -1.
    """,
    inputs=[Input("x", ANY, "The terms.")],
    attrs=[
        Attr("axis", "int", "The axes to sum over. Empty means all.", (), is_list=True),
        Attr(
            "dtype",
            "dtype",
            "Elements are cast to this first. By default floats keep theirs, and others use int64.",
            choices=REAL,
        ),
        Attr("keepdim", "bool", "Keep the summed axes, with size 1.", False),
    ],
    outputs=[Output("out", "The sums.")],
)


@sum_.shape
def sum_shape(
    ctx: ShapeContext, x: Spec, *, axis: Sequence[int], dtype: str | None, keepdim: bool
) -> Spec:
    summed = ctx.axes(axis, max(x.rank, 1), "axis") or range(x.rank)
    dims = [1 if i in summed else d for i, d in enumerate(x.shape) if keepdim or i not in summed]
    return Spec.of(dims, dtype or (x.dtype if x.dtype in FLOAT else "int64"))
