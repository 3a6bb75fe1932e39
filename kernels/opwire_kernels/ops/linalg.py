"""matmul, by NumPy's BLAS or by cuBLAS."""

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.kernel import Call, kernel
from opwire_ops import catalog
from opwire_ops.dtypes import compute_type


def _factor(device: Device, x: Array, transpose: bool) -> Array:
    """`x` in a dtype and a layout that BLAS takes: rows or columns are contiguous."""
    if x.ndim > 1 and not x.flags.c_contiguous and x.swapaxes(-1, -2).flags.c_contiguous:
        x, transpose = x.swapaxes(-1, -2), not transpose
    x = cast(device, x, compute_type(dtype_of(x)))
    return x.swapaxes(-1, -2) if transpose and x.ndim > 1 else x


@kernel(catalog.linalg.matmul)
def matmul(call: Call, x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> list[Array]:
    device, [spec] = call.device, call.outputs
    if not (x.size and y.size):
        return [device.zeros(spec.sizes, spec.dtype)]
    device.check_room(spec.sizes, compute_type(spec.dtype))
    left, right = _factor(device, x, transpose_x), _factor(device, y, transpose_y)
    if left.ndim > 2 and right.ndim <= 2 and left.flags.c_contiguous:
        left = left.reshape(-1, left.shape[-1])  # One large product beats many small ones.
    product = device.xp.asarray(device.xp.matmul(left, right))
    return [cast(device, product, spec.dtype).reshape(spec.sizes)]
