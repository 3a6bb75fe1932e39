"""matmul, and its plain form by NumPy's BLAS."""

import math
from typing import Any

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.epilogue import Epilogue
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.routine import routine
from opwire_ops.catalog import linalg
from opwire_ops.dtypes import FLOAT, compute_type

# Work between two checks for cancellation, in integer multiply-adds, which do not use BLAS.
_PIECE = 1 << 27
_BLAS_SPEEDUP = 128
# NumPy keeps the GIL for a product with this few elements, so its pieces are shorter.
_HOLDS_GIL, _PIECE_UNDER_GIL = 500, 1 << 21
# BLAS is quicker than generated code if any of a product's three matrices has fewer elements.
_THIN = 256
_MANY_MATRICES = 256  # But not for this many of them, since each is a call that takes a lock.


def _blas_operand(device: Device, x: Array) -> Array:
    """`x` in a dtype and a layout that BLAS takes: rows or columns are contiguous."""
    if x.ndim > 1 and not x.flags.c_contiguous and x.swapaxes(-1, -2).flags.c_contiguous:
        return _blas_operand(device, x.swapaxes(-1, -2)).swapaxes(-1, -2)
    return cast(device, x, compute_type(dtype_of(x)))


def _work(left: Array, right: Array, shape: tuple[int, ...], _: object) -> int:
    """The multiply-adds of a product of floats, and as many as reading the factors is worth."""
    depth, columns = left.shape[-1], right.shape[-1] if right.ndim > 1 else 1
    rows = left.shape[-2] if min(left.ndim, right.ndim - 1) > 1 else left.size // depth
    is_thin = min(rows * depth, depth * columns, rows * columns) < _THIN
    are_few = math.prod(shape) < _MANY_MATRICES * rows * columns
    if (is_thin and are_few) or dtype_of(left) not in FLOAT:
        return 0
    return int(math.prod(shape) * depth + 16 * (left.size + right.size))


@routine(1 << 21, _work)
def multiply(
    device: Device, left: Array, right: Array, shape: tuple[int, ...], epilogue: Epilogue | None
) -> Array:
    """The elements of ``left @ right``, C-contiguous and in any shape. Neither is empty.

    A form may apply `epilogue`, for which the product has `shape`, and then sets its `is_applied`.
    """
    dtype, left, right = dtype_of(left), _blas_operand(device, left), _blas_operand(device, right)
    if left.ndim > 2 and right.ndim <= 2 and left.flags.c_contiguous:
        left = left.reshape(-1, left.shape[-1])  # One large product beats many small ones.
    return cast(device, _product(device, left, right), dtype)


def matrix_product(
    device: Device,
    left: Array,
    right: Array,
    shape: tuple[int, ...],
    epilogue: Epilogue | None = None,
) -> Array:
    """``left @ right``, which has `shape`."""
    return multiply(device, left, right, shape, epilogue).reshape(shape)


def _product(device: Device, left: Array, right: Array) -> Array:
    """``left @ right``, split over the device's threads if it is large, since BLAS has one."""
    if left.size * right.size // left.shape[-1] <= _PIECE_UNDER_GIL:
        return np.asarray(np.matmul(left, right))
    left, right = np.atleast_2d(left), right[:, None] if right.ndim == 1 else right
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    out = device.empty((*batch, left.shape[-2], right.shape[-1]), dtype_of(left))
    adds = out.size * left.shape[-1] // (_BLAS_SPEEDUP // 2 if out.dtype.kind in "fc" else 1)
    most = max(out.size // (2 * _HOLDS_GIL), 1)  # Smaller parts would hold the GIL.
    threads = len(device.split(most, adds + left.size + right.size))
    left, right = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (left, right))
    device.each(_multiply_into, _split_product(out, left, right, threads))
    return out


def _split_product(out: Array, left: Array, right: Array, count: int) -> list[tuple[Array, ...]]:
    """The product as up to `count` parts of about equal size, of whole matrices if possible."""
    batch = [axis for axis, size in enumerate(out.shape[:-2]) if size % count == 0 or size > 64]
    axis = batch[0] if batch else int(np.argmax(out.shape))
    if count == 1 or out.shape[axis] == 1:
        return [(out, left, right)]
    cut, parts = max(out.shape[axis] * (count // 2) // count, 1), []
    for part, threads in ((slice(cut), count // 2), (slice(cut, None), count - count // 2)):
        at = (*[slice(None)] * axis, part)
        rows = left if axis == out.ndim - 1 else left[at]
        columns = right if axis == out.ndim - 2 else right[at]
        parts += _split_product(out[at], rows, columns, threads)
    return parts


def _multiply_into(out: Array, left: Array, right: Array) -> None:
    """``out[...] = left @ right``, in pieces short enough to cancel between.

    It halves the batch first, and then the longest side.
    """
    (rows, inner), columns = left.shape[-2:], out.shape[-1]
    piece = _PIECE_UNDER_GIL if out.size <= _HOLDS_GIL else _PIECE
    if out.size * inner <= (piece * _BLAS_SPEEDUP if out.dtype.kind in "fc" else piece):
        checkpoint()
        np.matmul(left, right, out=out)
    elif out.ndim > 2:
        for part in _halves(len(out)) if len(out) > 1 else [0]:
            _multiply_into(out[part], left[part], right[part])
    elif inner > 4 * max(rows, columns):  # This takes a temporary, so it comes last.
        (first, second), rest = _halves(inner), np.empty_like(out)
        _multiply_into(out, left[:, first], right[first])
        _multiply_into(rest, left[:, second], right[second])
        out += rest
    elif rows >= columns:
        for part in _halves(rows):
            _multiply_into(out[part], left[part], right)
    else:
        for part in _halves(columns):
            _multiply_into(out[:, part], left, right[:, part])


def _halves(size: int) -> list[Any]:
    return [slice(size // 2), slice(size // 2, None)]


@kernel(linalg.products.matmul, takes_epilogue=True)
def matmul(call: Call, x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> list[Array]:
    device, [spec] = call.device, call.outputs
    if not (x.size and y.size):
        return [device.zeros(spec.sizes, spec.dtype)]
    device.check_room(spec.sizes, spec.dtype)
    left = x.swapaxes(-1, -2) if transpose_x and x.ndim > 1 else x
    right = y.swapaxes(-1, -2) if transpose_y and y.ndim > 1 else y
    return [matrix_product(device, left, right, spec.sizes, call.epilogue)]
