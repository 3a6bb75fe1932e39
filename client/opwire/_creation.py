"""Shorthands for `full`. The arrays are made on the worker, so nothing is uploaded."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from opwire._array import Array, asarray, call
from opwire._operands import recorder_for
from opwire_ops import dtypes
from opwire_ops.op import OPS

__all__ = ["full_like", "ones", "ones_like", "zeros", "zeros_like"]


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> Array:
    """An Array of zeros."""
    return call("full", shape=shape, fill_value=0, dtype=dtype)[0]


def ones(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> Array:
    """An Array of ones."""
    return call("full", shape=shape, fill_value=1, dtype=dtype)[0]


def full_like(x: ArrayLike, fill_value: float, dtype: DTypeLike | None = None) -> Array:
    """An Array of one value, with the shape and device of `x`, and by default its dtype."""
    like = x if isinstance(x, Array) else asarray(x)
    name = dtypes.name_of(like.dtype if dtype is None else dtype)
    recorder, number = recorder_for([like]), fill_value
    if isinstance(number, Array):
        return call("expand_as", number.astype(name), like)[0]
    with OPS["full"].blamed():
        return Array(recorder.full(like.shape, number, name))


def zeros_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """An Array of zeros, with the shape and device of `x`, and by default its dtype."""
    return full_like(x, 0, dtype)


def ones_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """An Array of ones, with the shape and device of `x`, and by default its dtype."""
    return full_like(x, 1, dtype)
