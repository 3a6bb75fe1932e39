"""Catalog ops by name, and the contents of small tensors as the attributes that those take."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwire_ops import dtypes
from opwire_ops.declaration.op import OPS, Op
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer, InvalidArgument, ShapeError
from opwire_ops.spec import MAX_VALUES
from opwire_ops.symbolic import Dim, Expr
from opwire_shapes.lowering.builder import ModelBuilder, Tensor

_LARGEST_READ = 2**40  # Beyond any size. A slice's open end is read as this.


class _Catalog:
    def __getattr__(self, name: str) -> Op:
        return OPS[name]


ops = _Catalog()


class Unsupported(InvalidArgument):
    """A node that cannot run. The message ends "X with ...", and so names only the feature."""


def refuse_if(holds: object, feature: str) -> None:
    if holds:
        raise Unsupported(feature)


class NeedsValue(CannotInfer):
    """An attribute that only the contents of `tensor` give."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(f"an input, {tensor.spec}, must be known before the model runs.")
        self.tensor = tensor


def with_absent(inputs: Sequence[Any], count: int) -> list[Any]:
    """The first `count` inputs, with None for those that the node leaves out."""
    return [*inputs, *[None] * count][:count]


def is_known(tensor: Tensor) -> bool:
    """Whether `numbers` can give its elements."""
    known = tensor.elements
    return known is not None and all(isinstance(each, int | float) for each in known)


def numbers(tensor: Tensor) -> list[Any]:
    """The elements of a small tensor, which must be constants."""
    if not is_known(tensor):
        raise NeedsValue(tensor)
    return list(tensor.elements or ())


def number(tensor: Tensor) -> Any:
    [only] = numbers(tensor)
    return only


def length_of(tensor: Value) -> int:
    if not isinstance(count := tensor.spec.count, int):
        raise CannotInfer(f"the length of {tensor.spec} must be known before the model runs.")
    if count > MAX_VALUES:
        raise ShapeError(f"{tensor.spec} is too long to hold sizes.")
    return count


def _as_size(scalar: Value) -> Dim:
    """The width of an empty mask, which is how a graph turns data into a size."""
    nothing = scalar.builder.full((0,), 0, "int64")
    return ops.sequence_mask(nothing, scalar, out_dtype="bool").shape[1]


def sizes(tensor: Value, may_be_negative: bool = False) -> list[Dim]:
    """The elements of a small tensor as dims. Those that depend on data are read at each run."""
    found: list[Dim] = []
    assert isinstance(tensor, Tensor)
    for n, known in enumerate(tensor.elements or [None] * length_of(tensor)):
        if known is not None:
            found.append(int(known) if isinstance(known, float) else known)
            continue
        item = along(tensor.reshape([length_of(tensor)]), 0, n, n + 1).astype("int64")
        if not may_be_negative:
            found.append(_as_size(item))
            continue
        item = clipped(item, -_LARGEST_READ, _LARGEST_READ)
        found.append(_as_size(ops.maximum(item, 0)) - _as_size(ops.maximum(-item, 0)))
    return found


def vector(builder: ModelBuilder, elements: Sequence[Dim], dtype: str = "int64") -> Value:
    """A 1-D tensor of integers and sizes."""
    parts = []
    for is_symbolic, run in itertools.groupby(elements, lambda each: isinstance(each, Expr)):
        if is_symbolic:
            parts += [builder.full([1], each, "int64").astype(dtype) for each in run]
        else:
            parts.append(builder.constant(np.array([*run], dtypes.NUMPY[dtype])))
    return joined(parts, 0) if parts else builder.full([0], 0, dtype)


def joined(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else ops.concat(*parts, axis=axis)


def along(x: Value, axis: int, start: Dim, end: Dim = dtypes.INT64_MAX) -> Value:
    """``x[start:end]`` on one axis."""
    if start == 0 and end in (x.shape[axis], dtypes.INT64_MAX):
        return x
    return ops.slice(x, axes=[axis], starts=[start], ends=[end])


def item(x: Value, axis: int, index: Dim) -> Value:
    """``x[index]`` on one axis, for an index that is known to be in range."""
    axis %= x.rank
    piece = along(x, axis, index, dtypes.INT64_MAX if index == -1 else index + 1)
    return piece.reshape((*x.shape[:axis], *x.shape[axis + 1 :]))


def clipped(x: Value, low: Any, high: Any) -> Value:
    return ops.minimum(ops.maximum(x, low), high)


def on_axis(x: Value, axis: int, rank: int) -> Value:
    """A vector or a scalar, shaped to broadcast along one axis of a tensor of `rank`."""
    return x.reshape([x.spec.count, *[1] * (rank - 1 - axis % rank)] if x.spec.count != 1 else [])


def moved(x: Value, source: int, target: int) -> Value:
    """`x` with one axis in another place."""
    order = [*range(x.rank)]
    order.insert(target % x.rank, order.pop(source))
    return x.permute(order)
