"""Sums."""

from collections.abc import Sequence

from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.kernel import Call, kernel
from opwire_ops import catalog
from opwire_ops.dtypes import FLOAT, compute_type


@kernel(catalog.primitives.sum_)
def sum_(call: Call, x: Array, *, axis: Sequence[int], **_: object) -> list[Array]:
    device, [out] = call.device, call.outputs
    device.check_room(out.sizes, "float64")
    axes = tuple(axis) if axis and x.ndim else None
    if dtype_of(x) == "bool" and axes is None:
        total = device.xp.count_nonzero(x)
    elif out.dtype in FLOAT:
        # NumPy adds along an outer axis one by one, which float32 cannot do accurately.
        terms = cast(device, cast(device, x, out.dtype), compute_type(out.dtype))
        total = terms.sum(axes, dtype="float64")
    else:
        total = cast(device, x, out.dtype).sum(axes, dtype=out.dtype)
    return [cast(device, device.xp.asarray(total), out.dtype).reshape(out.sizes)]
