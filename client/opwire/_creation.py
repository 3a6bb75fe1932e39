"""Arrays that are made on the worker, so nothing is uploaded. The arguments are NumPy's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from opwire._array import Array, asarray, call
from opwire._operands import recorder_for
from opwire_ops import dtypes
from opwire_ops.op import OPS

__all__ = ["arange", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like"]


def full(
    shape: int | Sequence[int], fill_value: float | Array, dtype: DTypeLike | None = None
) -> Array:
    """A tensor with one value in every cell. By default it has the dtype of that value."""
    if dtype is None:
        dtype = fill_value.dtype if isinstance(fill_value, Array) else np.asarray(fill_value).dtype
    return call("full", shape=shape, fill_value=fill_value, dtype=dtype)[0]


def arange(
    start: int = 0, stop: int | None = None, step: int = 1, dtype: DTypeLike = "int64"
) -> Array:
    """The integers of Python's `range(start, stop, step)`. A lone argument is `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    return call("arange", start=start, stop=stop, step=step, dtype=dtype)[0]


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> Array:
    """An Array of zeros."""
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> Array:
    """An Array of ones."""
    return full(shape, 1, dtype)


def full_like(x: ArrayLike, fill_value: float | Array, dtype: DTypeLike | None = None) -> Array:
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
