"""matmul, by NumPy's BLAS or by cuBLAS."""

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import Call, kernel
from opwire_ops import catalog
from opwire_ops.dtypes import compute_type

_PIECE = 1 << 34  # Multiply-adds: about a third of a second on one core.
_LEAST_ROWS = 512  # BLAS repacks the right factor for each piece.


def _factor(device: Device, x: Array, transpose: bool) -> Array:
    """`x` in a dtype and a layout that BLAS takes: rows or columns are contiguous."""
    if x.ndim > 1 and not x.flags.c_contiguous and x.swapaxes(-1, -2).flags.c_contiguous:
        x, transpose = x.swapaxes(-1, -2), not transpose
    x = cast(device, x, compute_type(dtype_of(x)))
    return x.swapaxes(-1, -2) if transpose and x.ndim > 1 else x


def _product(device: Device, left: Array, right: Array) -> Array:
    """On the CPU a long one goes in pieces. Between them it can be cancelled, and BLAS, which
    runs one threaded product at a time, serves other requests.
    """
    xp = device.xp
    if device.kind != "cpu" or min(left.ndim, right.ndim) < 2 or left.size * right.size < _PIECE:
        return xp.asarray(xp.matmul(left, right))
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    out = device.empty((*batch, left.shape[-2], right.shape[-1]), dtype_of(left))
    _multiply_into(out, *(np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (left, right)))
    return out


def _multiply_into(out: Array, left: Array, right: Array) -> None:
    work_each = out[0].size * left.shape[-1]
    if out.ndim > 2 and work_each > _PIECE:
        for pieces in zip(out, left, right):
            _multiply_into(*pieces)
        return
    step = max(_PIECE // work_each, 1 if out.ndim > 2 else _LEAST_ROWS)
    for start in range(0, len(out), step):
        checkpoint()
        part = slice(start, start + step)
        np.matmul(left[part], right[part] if out.ndim > 2 else right, out=out[part])


@kernel(catalog.linalg.matmul)
def matmul(call: Call, x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> list[Array]:
    device, [spec] = call.device, call.outputs
    if not (x.size and y.size):
        return [device.zeros(spec.sizes, spec.dtype)]
    device.check_room(spec.sizes, compute_type(spec.dtype))
    left, right = _factor(device, x, transpose_x), _factor(device, y, transpose_y)
    if left.ndim > 2 and right.ndim <= 2 and left.flags.c_contiguous:
        left = left.reshape(-1, left.shape[-1])  # One large product beats many small ones.
    product = _product(device, left, right)
    return [cast(device, product, spec.dtype).reshape(spec.sizes)]
