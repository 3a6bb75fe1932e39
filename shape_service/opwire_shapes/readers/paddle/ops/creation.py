"""Tensors made from attributes or sizes, and lists of tensors."""

import math
from collections.abc import Sequence

import numpy as np

from opwire_ops import dtypes
from opwire_ops.spec import MAX_VALUES
from opwire_shapes.readers.onnx.decoding import CODES
from opwire_shapes.readers.paddle.emitter import (
    Emitter,
    Operand,
    Var,
    listed,
    translation,
)


def _filled(g: Emitter, value: str, shape: Operand) -> str:
    return g("Expand", value, shape)


@translation("full")
def full(g: Emitter, *_: Var, shape: Sequence[int], value: float, dtype: str) -> str:
    if dtype == "int64":  # The double nearest to the greatest int64 is beyond it.
        value = min(max(int(value), dtypes.INT64_MIN), dtypes.INT64_MAX)
    if math.prod(shape) <= MAX_VALUES:
        return g.constant(np.full(shape, value), dtype)
    return _filled(g, g.constant(value, dtype), shape)


@translation("full_int_array")
def full_int_array(g: Emitter, *, value: Sequence[int], dtype: str) -> str:
    return g.constant(value, dtype)


@translation("assign_value")
def assign_value(
    g: Emitter, *_: Var, shape: Sequence[int], values: Sequence[float], dtype: str
) -> str:
    return g.constant(np.reshape(values, shape), dtype)


@translation("full_like")
def full_like(g: Emitter, x: Var, value: Var) -> str:
    return _filled(g, g.scalar(value, g.result.dtype), g("Shape", x))


@translation("full_with_tensor")
def full_with_tensor(g: Emitter, value: Var, shape: Var, *, dtype: str) -> str:
    return _filled(g, g.scalar(value, dtype), g.ints(shape))


@translation("empty")
def empty(g: Emitter, shape: Var, *, dtype: str) -> str:
    return _filled(g, g.constant(0, dtype), g.ints(shape))


@translation("arange")
def arange(g: Emitter, *bounds: Var, dtype: str) -> str:
    return g("Range", *(g.scalar(each, dtype) for each in bounds))


@translation("shape", "shape64")
def shape_(g: Emitter, x: Var) -> str:
    return g.cast(g("Shape", x), g.result.dtype)


@translation("numel")
def numel(g: Emitter, x: Var) -> str:
    return g("Size", x)


@translation("one_hot")
def one_hot(g: Emitter, x: Var, count: Var) -> list[str]:
    if known := listed(count):
        return g.catalog("one_hot", 1, x, num_classes=int(known[0]))
    return g.catalog("one_hot", 1, x, count)


@translation("sequence_mask")
def sequence_mask(g: Emitter, x: Var, width: Var, *, out_dtype: str) -> list[str]:
    if known := listed(width):
        return g.catalog("sequence_mask", 1, x, max_len=int(known[0]), out_dtype=out_dtype)
    return g.catalog("sequence_mask", 1, x, width, out_dtype=out_dtype)


@translation("create_array")
def create_array(g: Emitter, *, dtype: str) -> str:
    return g("SequenceEmpty", dtype=CODES.get(dtype))


@translation("array_length")
def array_length(g: Emitter, array: Var) -> str:
    return g("Reshape", g("SequenceLength", array), [1] * g.result.rank)


@translation("array_read", "slice_array_dense")
def array_read(g: Emitter, array: Var, position: Var) -> str:
    return g("SequenceAt", array, g("Reshape", g.ints(position), []))


@translation("array_write")
def array_write(g: Emitter, array: Var, x: Var, position: Var) -> str:
    at, replaces, appends = g.scalar(position, "int64"), g.nested(), g.nested()
    return g(
        "If",
        g("Less", at, g("SequenceLength", array)),
        then_branch=replaces.give(
            [replaces("SequenceInsert", replaces("SequenceErase", array, at), x, at)]
        ),
        else_branch=appends.give([appends("SequenceInsert", array, x)]),
    )


@translation("array_to_tensor")
def array_to_tensor(g: Emitter, array: Var, *, axis: int, use_stack: bool) -> str:
    return g("ConcatFromSequence", array, axis=axis, new_axis=int(use_stack))
