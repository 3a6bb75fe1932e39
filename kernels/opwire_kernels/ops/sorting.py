"""argsort. Floats are sorted by integer keys, as in unique."""

from opwire_kernels.device import Array, bits_of, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.unique import infinity_bits, order_keys, stable_order
from opwire_ops import catalog


@kernel(catalog.sorting.argsort)
def argsort(call: Call, x: Array, *, axis: int, descending: bool) -> list[Array]:
    device, xp = call.device, call.device.xp
    if not x.size:
        return [call.empty()]
    rows = cast(device, xp.moveaxis(x, axis, -1), "int16" if x.itemsize == 1 else dtype_of(x))
    keys = order_keys(bits_of(rows), infinity_bits(dtype_of(x))).reshape(-1, rows.shape[-1])
    if descending:
        keys = ~keys
    if len(keys) == 1:
        order = stable_order(device, keys.reshape(-1, 1), 0)
    else:
        order = xp.argsort(keys, axis=-1, kind="stable")
    return [xp.moveaxis(cast(device, order, "int64").reshape(rows.shape), -1, axis)]
