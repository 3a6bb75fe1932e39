"""byte_matmul on the CPU, as a Contraction of int32s that each hold four bytes."""

from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.cpu.native.contraction import Contraction
from opwire_kernels.cpu.routines.contraction import contract, round_up
from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.evaluate import cast, copy
from opwire_kernels.ops.byte_products import multiply_bytes


def _words(device: CpuDevice, matrix: Array) -> Array:
    """The rows as int32s, of which a row has at least two: a stride of 1 means another layout."""
    rows, count = matrix.shape
    if count != (length := max(round_up(count, 4), 8)):
        padded = device.zeros((rows, length), dtype_of(matrix))
        copy(device, padded[:, :count], matrix)
        matrix = padded
    return matrix.view("int32")


@multiply_bytes.tuned("cpu")
def _(device: CpuDevice, out: Array, x: Array, weight: Array) -> None:
    if not device.target.multiplies_bytes:
        kept = device.derived.get(
            weight, weight.shape, 4 * weight.size, lambda: cast(device, weight, "float32")
        )
        multiply_bytes.plain(device, out, x, weight if kept is None else kept)
        return
    left, right = _words(device, x), _words(device, weight)
    (rows, depth), columns = left.shape, len(right)
    size = Contraction(
        batches=1,
        rows=rows,
        columns=columns,
        depth=depth,
        left_batch=((1, 0),),
        left_rows=((rows, depth),),
        left_depth=((depth, 1),),
        right_batch=((1, 0),),
        right_depth=((depth, 1),),
        right_step=depth,
        out_batch=((1, 0),),
        out_rows=((rows, columns),),
        out_step=1,
    )
    contract(device, size, out, left, right)
