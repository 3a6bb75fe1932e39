"""Products of matrices."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from opwire_ops import dtypes
from opwire_ops.catalog.linalg.products import matmul_shape
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, broadcast
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.attention import as_attention
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    ops,
)
from opwire_shapes.readers.onnx.registry import (
    NONE,
    Lowered,
    Node,
    Result,
    Shape,
    lowering,
    rule,
)

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@rule("MatMul", "MatMulInteger")
def matmul(ctx: Context, a: Spec, b: Spec, *_: Spec | None) -> Result:
    return matmul_shape(ctx, a, b, transpose_x=False, transpose_y=False).shape


@lowering("MatMul")
def lower_matmul(node: Node, a: Tensor, b: Tensor) -> Lowered:
    return as_attention(a, b) or a @ b


@rule("QLinearMatMul")
def quantized_matmul(ctx: Context, a: Spec, scale: Spec, zero: Spec, b: Spec, *_: Spec) -> Result:
    return matmul(ctx, a, b)


@rule("Gemm", ranked=NONE)
def gemm(
    ctx: Context, a: Spec, b: Spec, c: Spec | None = None, *, transA: int, transB: int, opset: int
) -> Result:
    if a.dims is None and opset >= 29:
        raise CannotInfer("the rank of A is unknown.")
    a, b = (
        Spec.of([ctx.fresh(f"axis {n} of {name}") for n in (0, 1)], x.dtype)
        if x.dims is None
        else x
        for name, x in (("A", a), ("B", b))
    )
    ctx.require(b.rank == 2 and (a.rank == 2 or opset >= 29), "A and B must be matrices")
    out = matmul_shape(ctx, a, b, transpose_x=bool(transA), transpose_y=bool(transB)).shape
    if c and c.dims is not None:
        ctx.stretch(c.dims, out, "C")
    return out


def scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if x.dtype in dtypes.FLOAT else x.astype("float64") * factor


@lowering("Gemm")
def lower_gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    transA: int,
    transB: int,
    alpha: float,
    beta: float,
    broadcast: int = 0,
) -> Lowered:
    out = scaled(ops.matmul(a, b, transpose_x=bool(transA), transpose_y=bool(transB)), alpha)
    if not (c and beta):
        return out
    term = scaled(c, beta)
    return out + term if out.dtype == term.dtype else out.astype("float64") + term.astype("float64")


@rule("GroupedMatMul")
def grouped_matmul(
    ctx: Context, x: Spec, weights: Spec, groups: Spec, bias: Spec | None = None, *, transB: int
) -> Result:
    ranks = (x.rank, weights.rank, groups.rank)
    ctx.require(ranks == (2, 3, 2), "the inputs must be [M, K], [G, K, N] and [M, S]")
    _, rows, columns = matmul_shape(
        ctx, x, weights, transpose_x=False, transpose_y=bool(transB)
    ).shape
    return (
        ctx.equal(rows, groups.shape[0], "each row must have its groups"),
        groups.shape[1],
        columns,
    )


@rule("Det")
def determinant(ctx: Context, x: Spec) -> Result:
    ctx.require(x.rank >= 2, "the input must be [..., M, M]")
    ctx.equal(x.shape[-2], x.shape[-1], "the matrices must be square")
    return x.shape[:-2]


@lowering("Det", widens=True)
def lower_determinant(node: Node, x: Tensor) -> Lowered:
    return ops.det(x)


@rule("Einsum")
def einsum(ctx: Context, *inputs: Spec, equation: str) -> Result:
    left, arrow, right = equation.replace(" ", "").partition("->")
    matches = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
    terms = [match.groups("") for match in matches if match]
    is_valid = len(terms) == len(matches) == len(inputs) + 1
    ctx.require_attr(is_valid, f"equation must have {len(inputs)} terms", equation)
    sizes: dict[str, Dim] = {}
    batch: Shape = ()
    for (before, dots, after), x in zip(terms, inputs):
        extra = x.rank - len(before + after)
        ctx.require(
            extra >= 0 if dots else extra == 0, f"the term {before}{dots}{after} must fit its input"
        )
        start, end = len(before), len(before) + extra
        batch = ctx.broadcast(Spec.of(batch, x.dtype), Spec.of(x.shape[start:end], x.dtype))
        for letter, dim in zip(before + after, (*x.shape[:start], *x.shape[end:])):
            pair = (Spec.of([size], x.dtype) for size in (sizes.get(letter, 1), dim))
            [sizes[letter]] = ctx.broadcast(*pair)
    once = "".join(sorted(letter for letter in sizes if left.count(letter) == 1))
    before, dots, after = terms[-1] if arrow else ("", "...", once)
    ctx.require_attr(
        set(before + after) <= set(sizes), "the output must use the inputs' letters", equation
    )
    return (
        *map(sizes.__getitem__, before),
        *(batch if dots else ()),
        *map(sizes.__getitem__, after),
    )


class _Term(NamedTuple):
    """An operand of Einsum, with a label for each axis. Those of "..." are negative numbers."""

    tensor: Value
    labels: Sequence[str | int]

    def size(self, label: str | int) -> Dim:
        return self.tensor.shape[self.labels.index(label)]

    def grouped(self, *groups: Sequence[str | int]) -> Value:
        """The tensor with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.tensor.permute(order).reshape([product(map(self.size, g)) for g in groups])

    def only(self, kept: Sequence[str | int]) -> "_Term":
        """With each label once, and summed over those that are not `kept`."""
        x, labels = self.tensor, list(self.labels)
        while label := next((each for each in labels if labels.count(each) > 1), None):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            x = ops.diagonal(x, axis1=first, axis2=second)
            labels = [*(each for n, each in enumerate(labels) if n not in (first, second)), label]
        if summed := [n for n, each in enumerate(labels) if each not in kept]:
            x = ops.sum(x, axis=summed, dtype=x.dtype)
        return _Term(x, [each for each in labels if each in kept])

    def stretched(self, other: "_Term") -> "_Term":
        pairs = zip(self.labels, self.tensor.shape)
        shape = [broadcast(n, other.size(at)) if at in other.labels else n for at, n in pairs]
        return _Term(self.tensor.broadcast_to(shape), self.labels)


def _labels(term: str, extra: int) -> list[str | int]:
    before, dots, after = term.partition("...")
    return [*before, *range(-extra if dots else 0, 0), *after]


@lowering("Einsum")
def lower_einsum(node: Node, *inputs: Tensor, equation: str) -> Lowered:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    extras = [x.rank - len(text.replace("...", "")) for text, x in zip(texts, inputs)]
    terms = [_Term(x, _labels(text, extra)) for x, text, extra in zip(inputs, texts, extras)]
    once = "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    final, a = _labels(right if arrow else f"...{once}", max(extras)), terms.pop(0)
    while terms:
        b, kept = terms.pop(0), [*final, *(label for term in terms for label in term.labels)]
        a, b = a.only([*kept, *b.labels]), b.only([*kept, *a.labels])
        a, b = a.stretched(b), b.stretched(a)
        batch, inner = (
            [at for at in a.labels if at in b.labels and (at in kept) == keeps]
            for keeps in (True, False)
        )
        rows, columns = ([at for at in x.labels if at not in y.labels] for x, y in ((a, b), (b, a)))
        out = a.grouped(batch, rows, inner) @ b.grouped(batch, inner, columns)
        shape = [*map(a.size, (*batch, *rows)), *map(b.size, columns)]
        a = _Term(out.reshape(shape), [*batch, *rows, *columns])
    return a.only(final).grouped(*([label] for label in final))
