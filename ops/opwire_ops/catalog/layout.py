"""Ops that move elements without computing on them."""

from collections.abc import Sequence

from opwire_ops.attributes import Attr
from opwire_ops.dtypes import ANY, Scalar
from opwire_ops.op import Op
from opwire_ops.shape_context import ShapeContext
from opwire_ops.signature import Input, Output
from opwire_ops.spec import Spec
from opwire_ops.symbolic import at_least

# An empty tensor can claim any length for free, but each output costs time and memory.
MAX_OUTPUTS = 2**18

expand_as = Op(
    "expand_as",
    """`x` stretched to the shape of `y`.

    Counting from the last, each dim of `x` is 1 or equals its partner.
    """,
    inputs=[
        Input("x", ANY, "The tensor to repeat."),
        Input("y", ANY, "Only its shape is used.", own_dtype=True),
    ],
    outputs=[Output("out", "Has the shape of `y` and the dtype of `x`.")],
)


@expand_as.shape
def expand_as_shape(ctx: ShapeContext, x: Spec, y: Spec) -> Spec:
    ctx.stretch(x.shape, y.shape, "x")
    return Spec.of(y.shape, x.dtype)


pad = Op(
    "pad",
    "`x` with a border of one value around it.",
    inputs=[Input("x", ANY, "The tensor to pad.")],
    attrs=[
        Attr(
            "paddings",
            "int",
            "`[before_0, after_0, before_1, after_1, ...]`: first axis first, none negative.",
            required=True,
            is_list=True,
        ),
        Attr("pad_value", "scalar", "What the new cells hold.", 0),
    ],
    outputs=[Output("out", "Dim `i` is `before_i + x.shape[i] + after_i`.")],
)


@pad.shape
def pad_shape(ctx: ShapeContext, x: Spec, *, paddings: Sequence[int], pad_value: Scalar) -> Spec:
    ctx.require(
        len(paddings) == 2 * x.rank,
        f"paddings must have {2 * x.rank} entries, not {len(paddings)}",
        "Give a before and an after for each axis, first axis first.",
    )
    ctx.require_attr(min(paddings, default=0) >= 0, "paddings must be at least 0", paddings)
    ctx.require_fit([pad_value], x.dtype, "pad_value")
    borders = zip(paddings[::2], x.shape, paddings[1::2])
    return Spec.of((before + dim + after for before, dim, after in borders), x.dtype)


split = Op(
    "split",
    "`x` cut along an axis into consecutive pieces of the listed sizes.",
    inputs=[Input("x", ANY, "The tensor to cut.")],
    attrs=[
        Attr(
            "sections",
            "int",
            "The size of each piece. One may be -1, and takes the remainder.",
            required=True,
            is_list=True,
        ),
        Attr("axis", "int", "The axis to cut along.", 0),
    ],
    outputs=[Output("out", "One piece for each entry of `sections`.")],
    variadic=True,
)


@split.shape
def split_shape(ctx: ShapeContext, x: Spec, *, sections: Sequence[int], axis: int) -> list[Spec]:
    axis = ctx.axis(axis, x.rank)
    ctx.require_attr(
        0 < len(sections) <= MAX_OUTPUTS, f"sections must have 1 to {MAX_OUTPUTS} entries", sections
    )
    ctx.require_attr(
        min(sections) >= -1 and sections.count(-1) <= 1,
        "sections must be sizes, with at most one -1",
        sections,
    )
    size, listed = x.shape[axis], sum(section for section in sections if section > 0)
    if -1 in sections:
        ctx.require(at_least(size, listed), f"axis {axis} must hold the {listed} in sections")
    else:
        requirement = f"axis {axis} must have the size that sections add up to, {listed}"
        ctx.equal(size, listed, requirement, "A section of -1 takes the remainder.")
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return [Spec.of((*before, size - listed if s < 0 else s, *after), x.dtype) for s in sections]


unbind = Op(
    "unbind",
    """The slices of `input` along an axis, each without that axis.

    The size of the axis is the number of outputs, so shape inference needs it to be a constant.
    """,
    inputs=[Input("input", ANY, "The tensor to take apart.")],
    attrs=[Attr("axis", "int", "The axis to remove.", 0)],
    outputs=[Output("out", "One tensor for each index along the axis.")],
    variadic=True,
)


@unbind.shape
def unbind_shape(ctx: ShapeContext, input: Spec, *, axis: int) -> list[Spec]:
    axis = ctx.axis(axis, input.rank)
    count = ctx.constant(input.shape[axis], "the number of outputs")
    ctx.require(
        count <= MAX_OUTPUTS,
        f"axis {axis} must have at most {MAX_OUTPUTS} entries",
        "Use split to take fewer, larger pieces.",
    )
    return [Spec.of(input.shape[:axis] + input.shape[axis + 1 :], input.dtype)] * count
