"""Products of matrices."""

from collections.abc import Sequence
from typing import TypeVar

from opwire_ops.catalog.core.reductions import sum_to
from opwire_ops.catalog.core.shaping import interleaved, paired
from opwire_ops.declaration.attributes import Attr
from opwire_ops.declaration.op import Op
from opwire_ops.declaration.shape_context import ShapeContext
from opwire_ops.declaration.signature import Input, Output
from opwire_ops.declaration.value import Value
from opwire_ops.dtypes import FLOAT, NUMERIC, REAL
from opwire_ops.spec import Spec
from opwire_ops.symbolic.dims import product

T = TypeVar("T")

matmul = Op(
    "matmul",
    """The matrix product, by NumPy's rules.

    The last two axes are the matrices, and the dims before them broadcast. A vector is a row on
    the left and a column on the right, and its axis is dropped from the result. An inner dim of
    0 gives zeros. Products are summed in the dtype of the inputs, or float32 for half types.
    """,
    inputs=[Input("x", NUMERIC, "The left factor."), Input("y", NUMERIC, "The right factor.")],
    attrs=[
        Attr("transpose_x", "bool", "Swap the last two axes of `x`, if it has two.", False),
        Attr("transpose_y", "bool", "Swap the last two axes of `y`, if it has two.", False),
    ],
    outputs=[Output("out", "The batch dims, the rows of `x`, and the columns of `y`.")],
)


def _swapped(items: Sequence[T], swap: bool) -> list[T]:
    return [*items[:-2], *reversed(items[-2:])] if swap else list(items)


def _transposed(x: Value, swap: bool) -> Value:
    return x.permute(_swapped(range(x.rank), swap))


@matmul.shape
def matmul_shape(
    ctx: ShapeContext, x: Spec, y: Spec, *, transpose_x: bool, transpose_y: bool
) -> Spec:
    ctx.require(x.rank >= 1 and y.rank >= 1, "x and y must have at least one dim")
    left, right = _swapped(x.shape, transpose_x), _swapped(y.shape, transpose_y)
    inner = right[-min(2, y.rank)]
    remedy = "Did you mean to transpose y?" if y.rank > 1 and left[-1] == right[-1] else ""
    ctx.equal(left[-1], inner, f"the inner sizes {left[-1]} and {inner} must be equal", remedy)
    batch = ctx.broadcast(Spec.of(left[:-2], x.dtype), Spec.of(right[:-2], y.dtype))
    return Spec.of((*batch, *left[-2:-1], *right[1:][-1:]), x.dtype)


@matmul.gradient
def matmul_gradient(
    g: Value, out: Value, x: Value, y: Value, *, transpose_x: bool, transpose_y: bool
) -> list[Value]:
    left = _transposed(x, transpose_x) if x.rank > 1 else x.reshape((1, *x.shape))
    right = _transposed(y, transpose_y) if y.rank > 1 else y.reshape((*y.shape, 1))
    batch = g.shape[: max(left.rank, right.rank) - 2]
    g = g.reshape((*batch, left.shape[-2], right.shape[-1]))
    by_left, rows = sum_to(matmul(g, right, transpose_y=True), left.shape), left
    if right.rank == 2:  # One tall product, not one for each matrix of the batch and their sum.
        count = product(left.shape[:-1])
        rows, g = (each.reshape((count, each.shape[-1])) for each in (left, g))
    by_right = sum_to(matmul(rows, g, transpose_x=True), right.shape)
    return [
        _transposed(by_left, transpose_x).reshape(x.shape),
        _transposed(by_right, transpose_y).reshape(y.shape),
    ]


byte_matmul = Op(
    "byte_matmul",
    """The product of quantized activations and weights, `x @ weight.T`, as int32.

    The sums are exact, and wrap if they do not fit.
    """,
    inputs=[
        Input("x", ("uint8",), "`[..., K]`."),
        Input("weight", ("int8",), "`[N, K]`.", own_dtype=True),
    ],
    outputs=[Output("out", "`[..., N]`.")],
)


@byte_matmul.shape
def byte_matmul_shape(ctx: ShapeContext, x: Spec, weight: Spec) -> Spec:
    ctx.require(x.rank >= 1, "x must have at least one dim")
    ctx.require(weight.rank == 2, "weight must be [N, K]")
    ctx.same_shape(x.shape[-1:], weight.shape[1:], "weight must be [N, K], where x is [..., K]")
    return Spec.of((*x.shape[:-1], weight.shape[0]), "int32")


mv = Op(
    "mv",
    "A matrix times a vector.",
    inputs=[Input("x", FLOAT, "`[M, K]`."), Input("vec", FLOAT, "`[K]`.")],
    outputs=[Output("out", "`[M]`.")],
)


@mv.shape
def mv_shape(ctx: ShapeContext, x: Spec, vec: Spec) -> Spec:
    ctx.require(x.rank == 2, "x must be [M, K]")
    ctx.same_shape(x.shape[1:], vec.shape, "vec must be [K], where x is [M, K]")
    return Spec.of(x.shape[:1], x.dtype)


mv.decomposition(lambda x, vec: matmul(x, vec))

kron = Op(
    "kron",
    """The Kronecker product.

    The shape of lower rank is padded with leading 1s.
    """,
    inputs=[Input("x", REAL, "Scales each block."), Input("y", REAL, "The block.")],
    outputs=[Output("out", "The dims of the two, multiplied pairwise.")],
)
kron.shape(lambda ctx, x, y: Spec.of(map(product, paired(x.shape, y.shape)), x.dtype))


@kron.decomposition
def kron_parts(x: Value, y: Value) -> Value:
    outer, inner = interleaved(x.shape, y.shape)
    blocks = x.widened().reshape(outer) * y.widened().reshape(inner)
    return blocks.astype(x.dtype).reshape([*map(product, paired(x.shape, y.shape))])
